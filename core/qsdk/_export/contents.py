"""A model as something to write out: every tensor under the model's own name, and none of them read yet."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, StoredStack, StoredWeight
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import Stored
from qsdk._compat.transformers import experts_layout, extra_files, is_conv1d, note_prefixes
from qsdk._dispatch.selection import default_device
from qsdk._errors import concerning, warn
from qsdk._integrations.transformers.building import build_model, generation_config
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._integrations.transformers.ties import tie_now
from qsdk._loading.pretrained import FitPlan, plan_for_dense
from qsdk._models.config import QuantizationConfig
from qsdk._models.matching import plan_loading
from qsdk._models.plan import Plan, Step
from qsdk._ops import dequantize
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.format import Format, one_expert
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._experts import FUSED, HALVES, joined

T = TypeVar("T")


@dataclass(frozen=True)
class Contents:
    """Of tied tensors it has only the one that the others follow."""

    skeleton: Any  # the dense model, on the meta device
    packed: Mapping[str, StoredWeight]  # by layer; a stack has its dense parameter's name, or that of a half of it
    dense: Mapping[str, Stored]
    generation: Any  # its generation config, if it generates
    record: Mapping[str, Any]  # how it came to be quantized, for a config in qsdk's format
    spare: Mapping[str, Stored] = field(default_factory=dict)  # see `spare_tensors`; by the checkpoint's names
    unpacked_by_adapter: int = 0  # how many layers were packed until an adapter was merged into them


def lazy(name: str, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[], Tensor]) -> Stored:
    return _cast(Stored(Path("the model"), name, tuple(shape), dtype, read), dtype)


def lazy_group(
    likes: Mapping[str, tuple[Any, torch.dtype]], make: Callable[[], dict[str, Tensor]]
) -> dict[str, Stored]:
    """Tensors that are made together, by their shapes and dtypes. Each is let go when it is read."""
    take = once_each(make)
    return {name: lazy(name, *like, functools.partial(take, name)) for name, like in likes.items()}


def once_each(make: Callable[[], dict[str, T]]) -> Callable[[str], T]:
    waiting: dict[str, T] = {}

    def take(name: str) -> T:
        if name not in waiting:
            waiting.update(make())
        return waiting.pop(name)

    return take


def _cast(tensor: Stored, dtype: torch.dtype) -> Stored:
    read = tensor.checked(dtype).read
    offset = tensor.offset if dtype == tensor.dtype else None
    return dataclasses.replace(tensor, dtype=dtype, read=lambda: read().to(dtype), offset=offset)


def lazily_packed(name: str, format: Format, load: Callable[[int], QuantizedWeight]) -> StoredWeight:
    """`load` is given an expert's number, or else 0."""
    origin = lazy(name, (), torch.uint8, torch.Tensor)

    def layer(index: int) -> StoredLayer:
        return StoredLayer(one_expert(format), lambda window: window.cut_from(load(index)).tensors, origin)

    return StoredStack(format, layer, origin) if format.experts else layer(0)


def matrix_of(weight: StoredWeight, expert: int = 0) -> QuantizedWeight:
    return (weight.expert(expert) if isinstance(weight, StoredStack) else weight).load(torch.float32)


def from_checkpoint(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Contents | None:
    """None if only transformers can put its tensors together, by loading them all."""
    model, _ = build_model(checkpoint, dtype or checkpoint.dtype)
    names = TransformersNames(model)
    plan = plan_loading(model, checkpoint, names)
    for message in checkpoint.warnings:
        warn(message)
    dense, pieces = dict[str, Stored](), defaultdict[str, dict[tuple[int, int], Stored]](dict)
    for name, (tensor, key, converted) in plan.dense.items():
        if converted and (place := names.stacked(name)):
            number = next(int(part) for part in reversed(name.split(".")) if part.isdecimal())
            pieces[key][number, place[1] or 0] = tensor
        elif converted:
            return None
        elif key in names.expected:
            dense[key] = _cast(tensor, names.expected[key].dtype)
    dense |= {key: _stacked(key, names.expected[key], parts) for key, parts in pieces.items()}
    packed = {step.layers[0]: step.source for step in plan.steps if step.source}
    for target, source in names.ties.items():
        if target in dense and source not in dense and source.removesuffix(".weight") not in packed:
            dense[source] = dense.pop(target)
        elif target in dense and source in dense and torch.equal(dense[target].read(), dense[source].read()):
            del dense[target]
    held = {*dense, *names.ties, *(key for step in plan.steps for key in step.keys), *dict(model.named_buffers())}
    held |= {name.removesuffix(HALVES[0]) + FUSED for name in packed if name.endswith(HALVES[0])}
    if extra_files(model.config) or names.expected.keys() - held:
        return None
    note_prefixes(model, names.rules)
    generation = generation_config(checkpoint, model) if model.can_generate() else None
    return untied(Contents(model, packed, dense, generation, {"source": checkpoint.method}))


def untied(contents: Contents) -> Contents:
    """A head that has a weight of its own must not follow the embedding when it is loaded."""
    model, own = contents.skeleton, {*contents.dense, *(f"{name}.weight" for name in contents.packed)}
    if apart := own & model.all_tied_weights_keys.keys():
        model.all_tied_weights_keys = {t: s for t, s in model.all_tied_weights_keys.items() if t not in apart}
        if not model.all_tied_weights_keys:
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return contents


def spare_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Of parts that the model's class lacks, but another may use, such as BERT's pooler or a head for speculation."""
    model, _ = build_model(checkpoint, checkpoint.dtype)
    names, modules = TransformersNames(model), dict(model.named_modules(remove_duplicate=False))
    stored = dict(checkpoint.dense)
    for name, weight in checkpoint.layers.items():
        if not weight.format.experts:
            read = functools.partial(_matrix, weight, checkpoint.dtype, False)
            stored[f"{name}.weight"] = lazy(name, weight.format.shape, checkpoint.dtype, read)

    def is_spare(name: str) -> bool:
        key, converted = names(name)
        owners = [key.rsplit(".", depth)[0] for depth in (1, 2, 3)]
        if any(experts_layout(modules.get(owner)) for owner in owners) or (converted and key in names.expected):
            return False
        return "." in key and owners[0] not in modules and not key.endswith("inv_freq")

    return {name: tensor for name, tensor in stored.items() if is_spare(name)}


def _stacked(key: str, like: Tensor, parts: Mapping[tuple[int, int], Stored]) -> Stored:
    """`parts` has each expert's matrix, or its two halves."""

    def read() -> Tensor:
        stack, halves = torch.empty_like(like, device="cpu"), len(parts) // len(like)
        for expert, matrix in enumerate(stack):
            for half, place in enumerate(matrix.chunk(halves)):
                part = parts[expert, half].expect(tuple(place.shape), because="the config")
                place.copy_(part.checked(like.dtype).read())
        return stack

    return lazy(key, like.shape, like.dtype, read)


def decoded(contents: Contents, chosen: Callable[[str], bool] = lambda layer: True) -> Contents:
    """With these layers dense."""
    model, dense = contents.skeleton, dict(contents.dense)
    for name, weight in contents.packed.items():
        owner, _, leaf = name.rpartition(".")
        if chosen(name) and not weight.format.experts:
            like, turned = model.get_parameter(f"{name}.weight"), is_conv1d(model.get_submodule(name))
            read = functools.partial(_matrix, weight, like.dtype, turned)
            dense[f"{name}.weight"] = lazy(f"{name}.weight", like.shape, like.dtype, read)
        elif chosen(name) and not (leaf == HALVES[1] and f"{owner}.{HALVES[0]}" in contents.packed):
            key, roles = (f"{owner}.{FUSED}", HALVES) if leaf == HALVES[0] else (name, (leaf,))
            like, stacks = model.get_parameter(key), [contents.packed[f"{owner}.{role}"] for role in roles]
            read = functools.partial(_stack, stacks, like, experts_layout(model.get_submodule(owner)))
            dense[key] = lazy(key, like.shape, like.dtype, read)
    packed = {name: weight for name, weight in contents.packed.items() if not chosen(name)}
    return dataclasses.replace(contents, packed=packed, dense=dense)


def _roomy(dtype: torch.dtype) -> torch.dtype:
    """To decode in, so that a value which is too large for the dtype shows."""
    return torch.float32 if dtype == torch.float16 else dtype


def _matrix(weight: StoredWeight, dtype: torch.dtype, transposed: bool) -> Tensor:
    values = dequantize(matrix_of(weight), _roomy(dtype))
    return values.T if transposed else values


def _stack(halves: list[StoredWeight], like: Tensor, layout: Any) -> Tensor:
    stack = torch.empty_like(like, device="cpu", dtype=_roomy(like.dtype))
    for index, place in enumerate(stack):
        matrix = joined([dequantize(matrix_of(half, index), stack.dtype).T for half in halves], layout)
        place.copy_(matrix if layout.transposed else matrix.T)
    return stack


def quantized(contents: Contents, config: QuantizationConfig, head_scheme: Any, fit_plan: FitPlan | None) -> Contents:
    """Each weight is quantized when it is read."""
    contents = decoded(contents)
    tie_now(contents.skeleton)
    plan, recorded = plan_for_dense(contents.skeleton, Plan(()), config, head_scheme, None, fit_plan)
    dense, packed = dict(contents.dense), {}
    for step in plan.steps:
        held = [key for key in step.keys if key in contents.dense]
        source = contents.dense[held[0] if held else contents.skeleton.all_tied_weights_keys[step.keys[0]]]
        layer = step.layers[step.keys.index(held[0])] if held else step.layers[0]
        packed[layer] = lazily_packed(layer, step.format, _quantizer(step, source))
        for key in held:
            del dense[key]
    return untied(dataclasses.replace(contents, packed=packed, dense=dense, record=recorded.to_dict()))


def _quantizer(step: Step, source: Stored) -> Callable[[int], QuantizedWeight]:
    matrices = by_expert(source)

    def load(expert: int) -> QuantizedWeight:
        values = matrices(expert).to(default_device())
        with concerning(f"cannot quantize {step.layers[0]}"):
            return quantize_as(values.mT if step.transposed else values, one_expert(step.format)).to("cpu")

    return load


def by_expert(tensor: Stored) -> Callable[[int], Tensor]:
    """For a matrix, or a stack that is gone through in order. One that cannot be read in part is held until its end."""
    if len(tensor.shape) < 3 or tensor.offset is not None:
        return lambda expert: (tensor.entry(expert) if len(tensor.shape) > 2 else tensor).read()
    whole = functools.cache(tensor.read)

    def read(expert: int) -> Tensor:
        matrix = whole()[expert]
        if expert == tensor.shape[0] - 1:
            whole.cache_clear()
        return matrix

    return read
