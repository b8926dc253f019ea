"""Makes the plan for quantizing a dense model: which weights, and why not each of the others."""

import dataclasses
import fnmatch
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._compat.torch import own_parameters
from qsdk._compat.transformers import is_conv1d, is_experts
from qsdk._errors import warn
from qsdk._models.config import QuantizationConfig, check_skip
from qsdk._models.experts import expert_sizes, experts_obstacle
from qsdk._models.plan import Plan, Step
from qsdk._spec.format import FLOAT_DTYPES
from qsdk._spec.schemes import scheme_format
from qsdk.nn._experts import QuantizedExperts, QuantizedStack
from qsdk.nn._packed import PackedModule

_HEADS = ("lm_head", "embed_out", "score", "classifier", "qa_outputs", "head", "output")


def plan_quantizing(model: nn.Module, config: QuantizationConfig, activations: str = "float") -> Plan:
    skip = check_skip(config.skip)
    names: dict[Any, list[str]] = defaultdict(list)  # a module may be registered in several places
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    tokens, head = _ask(model, "get_input_embeddings"), _ask(model, "get_output_embeddings")
    tables = {id(own_parameters(m).get("weight")) for m in names if isinstance(m, nn.Embedding)} - {id(None)}

    def named_by_skip(module: nn.Module, *leaves: str) -> str | None:
        known = [*names[module], *(f"{name}.{leaf}" for name in names[module] for leaf in leaves)]
        return next((p for p in skip or () for name in known if _matches(name, p)), None)

    def embedding_reason(module: nn.Module) -> str | None:
        if not config.embeddings:
            return "an embedding; pass embeddings=True to quantize it"
        shares_tokens = module is tokens or getattr(tokens, "weight", None) is module.weight
        return None if tokens is None or shares_tokens else "not the token embedding"

    def default_reason(module: nn.Module, packed_tables: set[int]) -> str | None:
        name = names[module][0]
        if id(module.weight) in packed_tables:
            return None  # a dense head would keep the very matrix that the embedding just gave up
        if module is head or name in _HEADS[: None if head or tokens else 2] or id(module.weight) in tables:
            return "the output head; pass skip=[] to quantize it"
        parent, _, leaf = name.rpartition(".")
        beside_experts = hasattr(model.get_submodule(parent), "experts")
        if "router" in name.split(".")[-2:] or (beside_experts and leaf.endswith("gate")):
            return "an expert router; pass skip=[] to quantize it"
        return None

    def step(layers: list[str], dense: Tensor, transposed: bool) -> Step:
        *experts, n, k = (dense.mT if transposed else dense).shape
        format = scheme_format((n, k), config.scheme, config.group_size, config.symmetric)
        format = dataclasses.replace(format, experts=sum(experts), activations=activations)
        return Step(tuple(layers), format, dense.dtype, transposed=transposed)

    steps: dict[object, Step] = {}
    skipped: dict[str, str] = {}
    packed_tables: set[int] = set()
    # Embeddings go first, because a tied head follows its embedding.
    for module in sorted(names, key=lambda module: not isinstance(module, nn.Embedding)):
        if is_experts(module):
            stacks = list(expert_sizes(module)) if not (reason := experts_obstacle(module)) else []
            if not reason and (pattern := named_by_skip(module, *stacks)):
                reason = f"named by skip ({pattern})"
            if reason:
                skipped.update(dict.fromkeys(names[module], reason))
                continue
            for leaf in stacks:
                layers = [f"{name}.{leaf}" for name in names[module]]
                steps[module, leaf] = step(layers, getattr(module, leaf), bool(module.is_transposed))
            continue
        if isinstance(module, QuantizedStack | QuantizedExperts):
            skipped.update(dict.fromkeys(names[module], "already quantized"))
            continue
        if not (isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)):
            for leaf, parameter in module.named_parameters(recurse=False):
                if parameter.dim() >= 2:
                    name = f"{names[module][0]}.{leaf}".lstrip(".")
                    skipped[name] = f"a {parameter.dim()}-D parameter of {type(module).__name__}, not a linear layer"
            continue
        reason = obstacle(module, names[module][0])
        if not reason and (pattern := named_by_skip(module)):
            reason = f"named by skip ({pattern})"
        if not reason and isinstance(module, nn.Embedding):
            reason = embedding_reason(module)
        elif not reason and skip is None:
            reason = default_reason(module, packed_tables)
        if reason:
            skipped.update(dict.fromkeys(names[module], reason))
            continue
        if isinstance(module, nn.Embedding):
            packed_tables.add(id(module.weight))
        earlier = steps.get(shared := (id(module.weight), is_conv1d(module)))
        steps[shared] = step([*(earlier.layers if earlier else ()), *names[module]], module.weight, is_conv1d(module))
    every_name = [*(name for aliases in names.values() for name in aliases), *dict(model.named_parameters())]
    for pattern in skip or ():
        if not any(_matches(name, pattern) for name in every_name):
            warn(f"skip names {pattern!r}, but the model has no such module")
    return Plan(tuple(steps.values()), skipped)


def obstacle(module: nn.Module, name: str = "") -> str | None:
    """Why a quantized layer could not stand in for this one."""
    if isinstance(module, PackedModule):
        return "already quantized"
    if not is_conv1d(module) and type(module).forward not in (nn.Linear.forward, nn.Embedding.forward):
        return f"{type(module).__name__} has a forward of its own"
    if any(part.startswith("lora_") for part in name.split(".")):
        return "part of a LoRA adapter"
    weight = own_parameters(module).get("weight")
    if not isinstance(weight, Tensor) or isinstance(weight, nn.UninitializedParameter):
        return "its weight is computed or not yet made"
    if weight.dtype not in (*FLOAT_DTYPES, torch.float64) or weight.dim() != 2 or not weight.numel():
        return f"its weight is {weight.dtype} {list(weight.shape)}"
    if getattr(module, "max_norm", None) is not None:
        return "max_norm rewrites its weight"
    return None


def _ask(model: nn.Module, method: str) -> nn.Module | None:
    try:
        return getattr(model, method, lambda: None)()
    except NotImplementedError:
        return None


def _matches(name: str, pattern: str) -> bool:
    """A pattern names whole dotted parts: `mlp` takes `layers.0.mlp.up_proj`, and `layers.1` not `layers.10`."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
