"""Decides which of a model's weights get quantized, and why each of the others does not."""

from __future__ import annotations

import fnmatch
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qsdk._errors import InvalidTypeError
from qsdk._models.experts import expert_sizes, experts_obstacle, is_experts
from qsdk._spec.format import FLOAT_DTYPES
from qsdk.nn._experts import QuantizedExperts, QuantizedStack
from qsdk.nn._linear import is_conv1d
from qsdk.nn._packed import PackedModule

_HEADS = ("lm_head", "embed_out", "score", "classifier", "qa_outputs", "head", "output")


@dataclass
class Job:
    """One dense weight, and the layers that will share its quantized form."""

    layers: dict[str, nn.Module] = field(default_factory=dict)
    transposed: bool = False
    parameter: str = "weight"  # or the name of a stack of experts

    @property
    def dense(self) -> Tensor:
        return getattr(next(iter(self.layers.values())), self.parameter)

    @property
    def names(self) -> list[str]:
        """Of the quantized layers."""
        return [name if self.parameter == "weight" else f"{name}.{self.parameter}" for name in self.layers]


@dataclass
class Plan:
    jobs: list[Job]
    skipped: dict[str, str]  # name -> reason


def check_skip(skip: Iterable[str] | str | None) -> list[str] | None:
    if skip is None:
        return None
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidTypeError(f"skip={skip!r} must be a list of module names or patterns")
    return patterns


def make_plan(model: nn.Module, skip: list[str] | None, embeddings: bool) -> Plan:
    names: dict[nn.Module, list[str]] = defaultdict(list)  # a module may be registered in several places
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    tokens, head = _ask(model, "get_input_embeddings"), _ask(model, "get_output_embeddings")
    tables = {id(m._parameters.get("weight")) for m in names if isinstance(m, nn.Embedding)} - {id(None)}

    def named_by_skip(module: nn.Module, *leaves: str) -> str | None:
        known = [*names[module], *(f"{name}.{leaf}" for name in names[module] for leaf in leaves)]
        return next((p for p in skip or () for name in known if _matches(name, p)), None)

    def embedding_reason(module: nn.Module) -> str | None:
        if not embeddings:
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

    jobs: dict[tuple[int, bool], Job] = {}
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
                layers, transposed = dict.fromkeys(names[module], module), bool(module.is_transposed)
                jobs[id(getattr(module, leaf)), transposed] = Job(layers, transposed, leaf)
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
        job = jobs.setdefault((id(module.weight), is_conv1d(module)), Job(transposed=is_conv1d(module)))
        job.layers.update(dict.fromkeys(names[module], module))
    every_name = [*(name for aliases in names.values() for name in aliases), *dict(model.named_parameters())]
    for pattern in skip or ():
        if not any(_matches(name, pattern) for name in every_name):
            warnings.warn(f"skip names {pattern!r}, but the model has no such module", stacklevel=3)
    return Plan(list(jobs.values()), skipped)


def obstacle(module: nn.Module, name: str = "") -> str | None:
    """Why a quantized layer could not stand in for this one."""
    if isinstance(module, PackedModule):
        return "already quantized"
    if not is_conv1d(module) and type(module).forward not in (nn.Linear.forward, nn.Embedding.forward):
        return f"{type(module).__name__} has a forward of its own"
    if any(part.startswith("lora_") for part in name.split(".")):
        return "part of a LoRA adapter"
    weight = module._parameters.get("weight")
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
