"""Fits a checkpoint to a transformers model that is still on the meta device."""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._checkpoints.layer import StoredLayer, StoredStack, StoredWeight
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError
from qsdk._memory import release_freed_memory
from qsdk._models.experts import gather_stacks
from qsdk._models.names import Names
from qsdk._models.plan import obstacle
from qsdk._models.swap import experts_stand_in, install, stand_ins
from qsdk._ops import dequantize
from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.state import HEADER, header_tensor
from qsdk._spec.weight import QuantizedWeight, empty_weight
from qsdk.nn._linear import is_conv1d

_NO_PLACE = "belongs to no layer of the model that the config describes"


@dataclass
class Fit:
    """`state` is the model's state dict, with each value read only when transformers asks for it."""

    state: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    decoded: list[str] = field(default_factory=list)  # layers that cannot stay packed in this model
    packed: dict[str, StoredWeight] = field(default_factory=dict)  # by the model's name for the layer
    # From the model's name for a dense tensor to its name in `state`, or to those that transformers merges into it.
    sources: dict[str, str] = field(default_factory=dict)
    merged: dict[str, list[str]] = field(default_factory=dict)

    def add(self, name: str, tensor: Stored, key: str, converts: bool) -> None:
        self.state[name] = tensor
        if converts:
            self.merged.setdefault(key, []).append(name)
        else:
            self.sources[key] = name

    def offer(self, name: str, format: Format, load: Callable[[], QuantizedWeight], origin: Stored) -> None:
        """Puts a quantized layer's tensors in `state`."""
        pending = _Pending(format, load)
        for part, shape, dtype in (*format.stored, (HEADER, (len(format.text),), torch.uint8)):
            key = f"{name}.{part}"
            self.state[key] = Stored(origin.file, key, shape, dtype, functools.partial(pending.take, part))

    def require_sound(self) -> None:
        if self.problems:
            more = f" (and {len(self.problems) - 1} more problems)" * (len(self.problems) > 1)
            raise CheckpointError(self.problems[0] + more)
        if self.decoded:
            warnings.warn(
                f"{len(self.decoded)} quantized layers, such as {self.decoded[0]}, are decoded to dense weights, "
                "because this model does not use them as plain linear layers or embeddings",
                stacklevel=2,
            )


def fit_checkpoint(model: Any, checkpoint: Checkpoint, whole: bool = True) -> Fit:
    """Swaps in an empty quantized layer for each that the checkpoint has, and checks every name and shape.

    Without `whole`, the model may be another class than was saved, with a new head or none.
    """
    fit, names, dense = Fit(), Names(model), dict(checkpoint.dense)
    stacks, fit.problems = gather_stacks(model, checkpoint, names)
    given = {f"{owner}.{leaf}" for owner in stacks for leaf in ("gate_up_proj", "up_proj", "down_proj")}
    in_stacks, packed = {name for _, used in stacks.values() for name in used}, {}
    for name, layer in checkpoint.layers.items():
        key, converts = names(f"{name}.weight")
        if name in in_stacks:
            dense.pop(f"{name}.bias", None)
            continue
        if isinstance(layer, StoredStack) or key not in names.expected or (key in given and not converts):
            if whole:
                fit.problems.append(str(layer.origin.error(_NO_PLACE)))
            continue
        module = model.get_submodule(owner := key.rpartition(".")[0])
        needed = tuple(names.expected[key].shape)[:: -1 if is_conv1d(module) else 1]
        if not converts and layer.format.shape != needed:
            problem = f"holds a weight of shape {list(layer.format.shape)}, but the config needs {list(needed)}"
            fit.problems.append(str(layer.origin.error(problem)))
        elif not converts and _can_hold(module, layer):
            packed[owner] = layer
            _match_bias(module, dense, f"{name}.bias", names.expected, f"{owner}.bias")
        elif not whole:  # transformers reads the file itself, so nothing can be decoded for it
            fit.problems.append(str(layer.origin.error("cannot stay packed in this model; use qsdk.load_pretrained")))
        else:
            fit.decoded.append(name)
            fit.add(f"{name}.weight", _decoded(layer, is_conv1d(module)), key, converts)
        given.add(key)

    for name, tensor in dense.items():
        key, converts = names(name)
        if whole and not converts and key in names.expected and tensor.shape != names.expected[key].shape:
            problem = f"has shape {list(tensor.shape)}, but the config needs {list(names.expected[key].shape)}"
            fit.problems.append(str(tensor.error(problem)))
        elif whole and key not in names.expected and _is_extra_layer(model, key):
            fit.problems.append(str(tensor.error(_NO_PLACE)))
        fit.add(name, tensor, key, converts)
        given.add(key)
    fit.problems += _missing_experts(fit, names, checkpoint) if whole else []

    ties: dict[str, str] = model.all_tied_weights_keys
    filled = given | {source for target, source in ties.items() if target in given}
    filled |= {target for target, source in ties.items() if source in filled}
    buffers = dict(model.named_buffers())
    filled |= {names(f"{name}.weight")[0] for name in checkpoint.problems}
    if not fit.merged:  # after a conversion, transformers reports what is missing
        absent = (key for key in names.expected if key not in filled and key not in buffers)
        # Only a task's head may be new. Anything of the base model that is missing would come out random.
        base = f"{model.base_model_prefix}." if model.base_model is not model else ""
        fit.problems += [
            f"{checkpoint.where}: tensor {key} is missing" for key in absent if whole or key.startswith(base)
        ]
    if not fit.problems:
        _swap_in(model, packed, {t: s for t, s in ties.items() if t not in given}, fit)
        for owner, (roles, _) in stacks.items():
            _swap_in_experts(model, owner, roles, fit)
    return fit


def _missing_experts(fit: Fit, names: Names, checkpoint: Checkpoint) -> list[str]:
    problems = []
    for key, sources in fit.merged.items():
        place = names.stacked(sources[0]) if key in names.expected else None
        if place and len(sources) != (needed := len(names.expected[key]) * (1 if place[1] is None else 2)):
            problems.append(f"{checkpoint.where} has {len(sources)} matrices for {key}, but the config needs {needed}")
    return problems


def _can_hold(module: nn.Module, layer: StoredLayer) -> bool:
    if isinstance(module, nn.Embedding):
        return isinstance(layer.format, GroupedFormat) and not obstacle(module)
    return (isinstance(module, nn.Linear) or is_conv1d(module)) and not obstacle(module)


def _is_extra_layer(model: Any, key: str) -> bool:
    """A numbered block past the last one, which the model's class does not say to ignore."""
    match = re.match(r"(.+?)\.(\d+)\.", key)
    blocks = dict(model.named_modules()).get(match[1]) if match else None
    ignored = any(re.search(pattern, key) for pattern in model._keys_to_ignore_on_load_unexpected or ())
    return isinstance(blocks, nn.ModuleList) and match is not None and int(match[2]) >= len(blocks) and not ignored


def _match_bias(module: nn.Module, dense: dict[str, Stored], name: str, expected: dict[str, Tensor], key: str) -> None:
    """A file can have a bias that the config does not: AutoGPTQ's are all zero, and GGUF's are real."""
    if name not in dense or key in expected or not isinstance(module, nn.Linear):
        return
    if dense[name].read().any():
        expected[key] = module.bias = nn.Parameter(module.weight.new_empty(module.out_features))
    else:
        del dense[name]


def _swap_in(model: Any, packed: dict[str, StoredLayer], ties: dict[str, str], fit: Fit) -> None:
    twins = {}
    for name, layer in packed.items():
        modules = {name: model.get_submodule(name)}
        for target in (target for target, source in ties.items() if source == f"{name}.weight"):
            owner = target.rpartition(".")[0]
            if not _can_hold(follower := model.get_submodule(owner), layer):
                fit.problems.append(str(layer.origin.error(f"is tied to {target}, which cannot be quantized")))
                return
            modules[owner] = follower
        twins.update(stand_ins(modules, empty_weight(layer.format, modules[name].weight.dtype, "meta")))
        _offer(fit, name, layer)
    install(model, twins)


def _swap_in_experts(model: Any, name: str, stacks: dict[str, StoredStack], fit: Fit) -> None:
    dense = model.get_submodule(name)
    twin = experts_stand_in(dense)
    for role, stack in stacks.items():
        twin.hold(role, empty_weight(stack.format, dense.down_proj.dtype, "meta"))
        _offer(fit, f"{name}.{role}", stack)
    install(model, {name: twin})


def _offer(fit: Fit, name: str, layer: StoredWeight) -> None:
    fit.packed[name] = layer
    fit.offer(name, layer.format, functools.partial(layer.load, torch.float32), layer.origin)


class _Pending:
    """Converts a layer when its first tensor is asked for, and lets go of each as it is taken."""

    _one_at_a_time = threading.Lock()  # transformers loads on several threads, and each conversion needs scratch

    def __init__(self, format: Format, load: Callable[[], QuantizedWeight]) -> None:
        self._format, self._load = format, load
        self._tensors: dict[str, Tensor] = {}

    def take(self, part: str) -> Tensor:
        if part == HEADER:
            return header_tensor(self._format, torch.device("cpu"))
        with self._one_at_a_time:
            if part not in self._tensors:
                self._tensors = dict(self._load().tensors)
                release_freed_memory()
            return self._tensors.pop(part)


def _decoded(layer: StoredLayer, transposed: bool) -> Stored:
    def read() -> Tensor:
        values = dequantize(layer.load(torch.float32))
        return values.T.contiguous() if transposed else values

    return Stored(layer.origin.file, layer.origin.name, layer.format.shape, torch.float32, read)
