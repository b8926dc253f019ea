"""Makes the plan for loading a checkpoint into a model, and checks every name and shape on the way."""

import re
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from qsdk._checkpoints.layer import StoredLayer, StoredStack
from qsdk._checkpoints.source import Checkpoint, Complain, stop
from qsdk._checkpoints.stored import Stored
from qsdk._compat.transformers import is_conv1d, layers_needed_dense, unused_in_inference
from qsdk._errors import CheckpointError
from qsdk._models.experts import plan_experts
from qsdk._models.names import Names
from qsdk._models.obstacles import obstacle
from qsdk._models.plan import Dense, Plan, Step
from qsdk._ops import dequantize
from qsdk._spec.format import GroupedFormat

_NO_PLACE = "belongs to no layer of the model that the config describes"


@dataclass(frozen=True)
class Leeway:
    """How far the model may differ from the one that was saved."""

    new_head: bool = False  # it may be of another class, with a new head or none
    new_sizes: bool = False  # a tensor of another shape is left out, to be made anew
    can_decode: bool = True  # or else the model's library reads the file itself


_NONE = Leeway()


def plan_loading(
    model: nn.Module, checkpoint: Checkpoint, names: Names, complain: Complain = stop, leeway: Leeway = _NONE
) -> Plan:
    experts, whole = plan_experts(model, checkpoint, names, complain), not leeway.new_head
    owners = {name.rpartition(".")[0] for step in experts.steps for name in step.layers}
    given = {f"{owner}.{leaf}" for owner in owners for leaf in ("gate_up_proj", "up_proj", "down_proj")}
    given |= experts.dense.keys()
    tensors = {name: t for name, t in checkpoint.dense.items() if name.rpartition(".")[0] not in experts.used}
    packed, dense, made_anew = [], dict(experts.dense), set()
    decoded = dict.fromkeys(sorted(experts.decoded), "the experts of one projection differ in their format")
    written = {layer for module in model.modules() for layer in layers_needed_dense(module)}
    for name, layer in checkpoint.layers.items():
        if name in experts.used:
            continue
        key, converted = names(f"{name}.weight")
        if isinstance(layer, StoredStack) or key not in names.expected or (key in given and not converted):
            if whole and not _is_ignored(names, f"{name}.weight", key):
                complain(layer.origin.error(_NO_PLACE))
            continue
        module = model.get_submodule(owner := key.rpartition(".")[0])
        needed = tuple(names.expected[key].shape)[:: -1 if is_conv1d(module) else 1]
        if not converted and layer.format.shape != needed:
            made_anew.add(key)
            if not leeway.new_sizes:
                problem = f"holds a weight of shape {list(layer.format.shape)}, but the config needs {list(needed)}"
                complain(layer.origin.error(problem))
        elif not converted and _can_hold(module, layer) and module not in written:
            packed.append((owner, layer, _adds_bias(module, tensors, f"{name}.bias", names.expected, f"{owner}.bias")))
        elif not leeway.can_decode:
            complain(layer.origin.error("cannot stay packed in this model; use qsdk.load_pretrained"))
        else:
            unusual = "this model does not use them as plain linear layers or embeddings"
            decoded[name] = "the model's own code needs them dense" if module in written else unusual
            dense[f"{name}.weight"] = Dense(_decoded(layer, is_conv1d(module)), key, converted)
        given.add(key)

    for name, tensor in tensors.items():
        key, converted = names(name)
        if (
            key == name
            and key in names.expected
            and tensor.shape != names.expected[key].shape
            and names.transposes(key)
        ):
            tensor = tensor.transposed()
        if not converted and key in names.expected and tensor.shape != (shape := names.expected[key].shape):
            if leeway.can_decode and not leeway.new_sizes:  # a library that reads the file itself also checks it
                complain(tensor.error(f"has shape {list(tensor.shape)}, but the config needs {list(shape)}"))
        elif whole and key not in names.expected and _is_extra_layer(model, key) and not _is_ignored(names, name, key):
            complain(tensor.error(_NO_PLACE))
        dense[name] = Dense(tensor, key, converted)
        given.add(key)
    unused = {key for key in names.expected.keys() - given if unused_in_inference(model, key)}
    for key in unused if leeway.can_decode else ():
        dense[key] = Dense(_uniform(checkpoint, key, tuple(names.expected[key].shape)), key, False)
    for problem in _missing(model, checkpoint, names, dense, given | unused, whole):
        complain(CheckpointError(problem))

    steps = []
    for owner, layer, adds_bias in packed:
        tied = [target for target, source in names.ties.items() if source == f"{owner}.weight" and target not in given]
        for target in (t for t in tied if not _can_hold(model.get_submodule(t.rpartition(".")[0]), layer)):
            complain(layer.origin.error(f"is tied to {target}, which cannot be quantized"))
        layers, dtype = (owner, *(t.rpartition(".")[0] for t in tied)), names.expected[f"{owner}.weight"].dtype
        steps.append(Step(layers, layer.format, dtype, layer, adds_bias=adds_bias))
    return Plan((*steps, *experts.steps), decoded, dense, frozenset(made_anew))


def _missing(
    model: nn.Module, checkpoint: Checkpoint, names: Names, dense: dict[str, Dense], given: set[str], whole: bool
) -> list[str]:
    merged, problems = defaultdict(list), []
    for name in (name for name, entry in dense.items() if entry.converted):
        merged[dense[name].key].append(name)
    for key, sources in merged.items():
        place = names.stacked(sources[0]) if whole and key in names.expected else None
        if place and len(sources) != (needed := len(names.expected[key]) * (1 if place[1] is None else 2)):
            problems.append(f"{checkpoint.where} has {len(sources)} matrices for {key}, but the config needs {needed}")
    if merged:  # only once the tensors are converted is it known what else is missing
        return problems
    filled = given | {source for target, source in names.ties.items() if target in given}
    filled |= {target for target, source in names.ties.items() if source in filled}
    filled |= {names(f"{name}.weight")[0] for name in checkpoint.unreadable} | dict(model.named_buffers()).keys()
    # Only a task's head may be new. Anything of the base model that is missing would come out random.
    absent = (key for key in names.expected if key not in filled and (whole or key.startswith(names.base)))
    return [f"{checkpoint.where}: tensor {key} is missing" for key in absent]


def _can_hold(module: nn.Module, layer: StoredLayer) -> bool:
    if isinstance(module, nn.Embedding):
        return isinstance(layer.format, GroupedFormat) and not obstacle(module)
    return (isinstance(module, nn.Linear) or is_conv1d(module)) and not obstacle(module)


def _is_extra_layer(model: nn.Module, key: str) -> bool:
    """A numbered block past the last one."""
    match = re.match(r"(.+?)\.(\d+)\.", key)
    blocks = dict(model.named_modules()).get(match[1]) if match else None
    return isinstance(blocks, nn.ModuleList) and match is not None and int(match[2]) >= len(blocks)


def _is_ignored(names: Names, *keys: str) -> bool:
    return any(re.search(pattern, key) for pattern in names.ignored for key in keys)


def _adds_bias(module: nn.Module, tensors: dict[str, Stored], name: str, expected: dict[str, Tensor], key: str) -> bool:
    """A file can have a bias that the config does not: AutoGPTQ's are all zero, and GGUF's are real."""
    if name not in tensors or key in expected or not isinstance(module, nn.Linear):
        return False
    if tensors[name].read().any():
        expected[key] = module.weight.new_empty(module.out_features)
    else:
        del tensors[name]
    return key in expected


def _uniform(checkpoint: Checkpoint, key: str, shape: tuple[int, ...]) -> Stored:
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return Stored(checkpoint.where, key, shape, torch.float32, values.clone)


def _decoded(layer: StoredLayer, transposed: bool) -> Stored:
    def read() -> Tensor:
        values = dequantize(layer.load(torch.float32))
        return values.T.contiguous() if transposed else values

    return Stored(layer.origin.file, layer.origin.name, layer.format.shape, torch.float32, read)
