"""The experts that a checkpoint stores, as the stacks of the modules that hold them all."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, StoredStack, StoredWeight
from qsdk._checkpoints.source import Checkpoint, Complain
from qsdk._checkpoints.stored import Stored
from qsdk._compat.transformers import ExpertsLayout, experts_layout
from qsdk._errors import MismatchError
from qsdk._models.names import Names
from qsdk._models.obstacles import expert_sizes, experts_obstacle
from qsdk._models.plan import Dense, Step
from qsdk._ops import dequantize
from qsdk._spec.stacks import common_format
from qsdk.nn._experts import FUSED, HALVES, joined

_Roles = dict[str, dict[int | None, str]]  # for each projection and expert, the checkpoint's layer; None is all of them
_STACK = re.compile(r"(.+\.experts)\.((?:gate|up|gate_up|down)_proj)\.weight")  # unquantized, in GGUF's or MLX's way
_APART = re.compile(r"(.+)\.(\d+)\.(\w+)")
_APART_BY_ROLE = re.compile(r"(.+)\.(gate_up_proj|down_proj)s\.(\d+)")


class StoredExperts(NamedTuple):
    steps: list[Step]
    dense: dict[str, Dense]  # biases, and stacks that cannot stay packed
    used: set[str]  # the checkpoint's layers that went into those
    decoded: set[str]  # of those, the ones that went into dense stacks


def plan_experts(model: Any, checkpoint: Checkpoint, names: Names, complain: Complain) -> StoredExperts:
    modules, result = dict(model.named_modules()), StoredExperts([], {}, set(), set())
    for owner, roles in (stored := _by_module(checkpoint, names)).items():
        module = modules.get(owner)
        if module is None or not (layout := experts_layout(module)) or experts_obstacle(module):
            continue
        sizes = expert_sizes(module)
        if "gate_proj" in roles and FUSED in sizes:
            count, n, k = sizes.pop(FUSED)
            sizes = {**dict.fromkeys(HALVES, (count, n // 2, k)), **sizes}
        if roles.keys() != sizes.keys() or not all(_is_whole(roles[role], sizes[role][0]) for role in sizes):
            continue
        layers = {role: [roles[role][index] for index in sorted(roles[role])] for role in sizes}  # type: ignore[type-var]
        result.used.update(*layers.values())
        stacks = {role: _as_stack([_stored(checkpoint, name) for name in layers[role]]) for role in sizes}
        for role, (count, *shape) in sizes.items():
            for layer in (_stored(checkpoint, name) for name in layers[role]):
                found = list(layer.shape if isinstance(layer, Stored) else layer.format.sizes)
                if found != (needed := [count] * (len(found) > 2) + shape):
                    complain(_origin(layer).error(f"makes a stack of shape {found}, but the config needs {needed}"))
        if all(stacks.values()):
            dtype = module.down_proj.dtype
            tied = [t.rpartition(".")[0] for t, source in names.ties.items() if source == f"{owner}.down_proj"]
            owners = [owner, *(other for other in tied if other not in stored)]
            for role, stack in stacks.items():
                assert stack
                result.steps.append(Step(tuple(f"{each}.{role}" for each in owners), stack.format, dtype, stack))
        else:
            result.decoded.update(name for part in layers.values() for name in part if name in checkpoint.layers)
        for name in expert_sizes(module):
            parts, key = [layers[role] for role in ((name,) if name in layers else HALVES)], f"{owner}.{name}"
            if not all(stacks.values()):
                result.dense[key] = Dense(_decoded(checkpoint, parts, layout, names.expected[key]), key, False)
            result.dense.update(_bias(checkpoint, parts, layout, f"{key}_bias", names, complain))
    return result


def _by_module(checkpoint: Checkpoint, names: Names) -> dict[str, _Roles]:
    def owner(parent: str) -> str:
        return names(f"{parent}.down_proj")[0].rpartition(".")[0]

    found: dict[str, _Roles] = defaultdict(lambda: defaultdict(dict))
    for name, layer in checkpoint.layers.items():
        if isinstance(layer, StoredStack):
            parent, _, role = name.rpartition(".")
            found[owner(parent)][role][None] = name
        elif (apart := _APART.fullmatch(name)) and (place := names.stacked(f"{name}.weight")):
            module, _, role = place[0].rpartition(".")
            found[module][role if place[1] is None else HALVES[place[1]]][int(apart[2])] = name
        elif apart:  # the model's own files have stacks, and only a quantizer took them apart
            found[owner(apart[1])][apart[3]][int(apart[2])] = name
        elif apart := _APART_BY_ROLE.fullmatch(name):
            found[owner(apart[1])][apart[2]][int(apart[3])] = name
    for name, tensor in checkpoint.dense.items():
        if len(tensor.shape) == 3 and (stack := _STACK.fullmatch(name)):
            found[owner(stack[1])][stack[2]][None] = name.removesuffix(".weight")
    return found


def _stored(checkpoint: Checkpoint, name: str) -> StoredWeight | Stored:
    return checkpoint.layers.get(name) or checkpoint.dense[f"{name}.weight"]


def _origin(layer: StoredWeight | Stored) -> Stored:
    return layer if isinstance(layer, Stored) else layer.origin


def _is_whole(layers: dict[int | None, str], count: int) -> bool:
    return layers.keys() in ({None}, set(range(count)))


def _as_stack(layers: Sequence[Any]) -> StoredStack | None:
    if not isinstance(layers[0], StoredLayer):
        return layers[0] if isinstance(layers[0], StoredStack) else None
    try:
        return StoredStack.of(layers, common_format([layer.format for layer in layers]))
    except MismatchError:
        return None


def _decoded(checkpoint: Checkpoint, parts: list[list[str]], layout: ExpertsLayout, like: Tensor) -> Stored:
    def expert(part: list[str], index: int) -> Tensor:
        layer = _stored(checkpoint, part[min(index, len(part) - 1)])
        if isinstance(layer, Stored):
            return layer.entry(index).read().to(like.dtype)
        return dequantize((layer.expert(index) if isinstance(layer, StoredStack) else layer).load(like.dtype))

    def read() -> Tensor:
        stack = torch.empty_like(like, device="cpu")
        for index in range(len(stack)):
            matrix = joined([expert(part, index).T for part in parts], layout)
            stack[index] = matrix if layout.transposed else matrix.T
        return stack

    first = _origin(_stored(checkpoint, parts[0][0]))
    return Stored(first.file, first.name, tuple(like.shape), like.dtype, read)


def _bias(
    checkpoint: Checkpoint, parts: list[list[str]], layout: ExpertsLayout, key: str, names: Names, complain: Complain
) -> dict[str, Dense]:
    biases = [[checkpoint.dense.get(f"{name}.bias") for name in part] for part in parts]
    present = [bias for part in biases for bias in part if bias]
    if key not in names.expected:
        for bias in (bias for bias in present if bias.read().any()):  # AutoGPTQ writes zeros for every layer
            complain(bias.error("is a bias, which this model's experts do not have"))
    elif len(present) == sum(map(len, parts)):
        shape = names.expected[key].shape
        each = (*shape[: len(present[0].shape) - 1], shape[1] // len(parts))  # one expert's, or a whole stack's
        whole = [[bias.expect(each) for bias in part if bias] for part in biases]

        def read() -> Tensor:
            return joined([torch.stack([bias.read() for bias in part]).view(shape[0], -1) for part in whole], layout)

        return {key: Dense(Stored(present[0].file, key, tuple(shape), present[0].dtype, read), key, False)}
    return {}
