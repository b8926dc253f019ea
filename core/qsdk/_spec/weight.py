"""QuantizedWeight: a format and the tensors that it calls for."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.torch import pytree
from qsdk._errors import BackendError, InvalidTypeError, InvalidValueError, MismatchError, OutOfRangeError, public
from qsdk._memory import use_huge_pages
from qsdk._spec.format import FLOAT_DTYPES, Format, check_float, dtype_name, one_expert, parse_format
from qsdk._spec.packing import ceil_div, tile
from qsdk._spec.resident import HANDLE, Resident, held_by, new_handle
from qsdk._spec.scales import ENCODINGS

SLAB_ELEMENTS = 2**19  # dense values that tile-by-tile code holds at once, unless one tile is larger


class QuantizedWeight:
    """An [N, K] matrix in few bits, or a stack of them. Get one from `qsdk.quantize`, a checkpoint or a layer.

    `tensors` is what gets saved, with the bytes of floats held as integers; `part` gives them their own dtype.
    `dtype` is only the default for `dequantize`: a product follows its input.
    """

    __slots__ = ("__weakref__", "device", "dtype", "format", "tensors")

    format: Format
    tensors: dict[str, Tensor]
    dtype: torch.dtype
    device: torch.device

    def __init__(self, format: Format, tensors: Mapping[str, Any], dtype: torch.dtype) -> None:
        # A layer makes one of these on every call, so the path with nothing wrong is kept short.
        checked = {}
        device = None
        for name, shape, stored in format.stored:
            tensor = tensors.get(name)
            if tensor is None or tensor.dtype is not stored or tensor.shape != shape:
                tensor = _as_stored(format, name, tensor)
            if device is None:
                device = tensor.device
            elif tensor.device != device:
                raise MismatchError(
                    f"the weight's {name} tensor is on {tensor.device} but its {format.stored[0][0]} tensor "
                    f"is on {device}; move the whole weight with .to(device)"
                )
            checked[name] = tensor.contiguous()
        if dtype not in FLOAT_DTYPES:
            check_float("the weight", dtype)
        assert device is not None
        self.format, self.tensors, self.dtype, self.device = format, checked, dtype, device

    @property
    def shape(self) -> torch.Size:
        """Of the dense weight that it stands for."""
        return torch.Size(self.format.sizes)

    @property
    def resident(self) -> Any:
        """What the backend's `upload` gave, if the weight is in a device's own memory. Or else None."""
        return held_by(self.tensors[HANDLE]).resident if self.format.is_resident else None

    @property
    def nbytes(self) -> int:
        """Of its codes, scales and other parts."""
        if self.format.is_resident:
            return self.resident.nbytes
        return sum(tensor.numel() * tensor.element_size() for tensor in self.tensors.values())

    @property
    def bits_per_weight(self) -> float:
        """All bytes held, table and padding included, over the number of weights."""
        return 8 * self.nbytes / math.prod(self.format.sizes)

    @public
    def part(self, name: str) -> Tensor:
        """A view of one tensor in the dtype that its bits mean."""
        tensor, (shape, dtype, _) = self.tensors[name], self.format.parts[name]
        view = tensor if tensor.dtype == dtype else tensor.view(dtype)
        return view if shape else view.view(())

    @public
    def to(self, *args: Any, **kwargs: Any) -> QuantizedWeight:
        """As `Tensor.to`. A dtype changes only `dtype`: codes and scales are never rounded."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        weight = self if target.device == self.device else in_spec_layout(self)
        non_blocking = kwargs.get("non_blocking", False)
        moved = {name: t.to(target.device, non_blocking=non_blocking) for name, t in weight.tensors.items()}
        return QuantizedWeight(weight.format, moved, target.dtype)

    @public
    def expert(self, index: int) -> QuantizedWeight:
        """One [N, K] weight of a stack. Copies nothing."""
        if not 0 <= index < self.format.experts:
            raise OutOfRangeError(f"there is no expert {index} in {self.format}")
        if self.format.is_resident:
            one = self.resident.expert(index)
            return with_resident(one_expert(self.format), one, self.dtype) if one else on_host(self).expert(index)
        tensors = {name: tensor[index] for name, tensor in self.tensors.items()}
        return QuantizedWeight(one_expert(self.format), tensors, self.dtype)

    def slabs(self, elements: int = SLAB_ELEMENTS) -> Iterator[tuple[slice, QuantizedWeight]]:
        """Runs of whole tiles, as (outputs, weight), each small enough to decode at once. Copies nothing."""
        if self.format.experts:
            raise InvalidValueError(f"a stack has no slabs; take them from each expert of {self.format}")
        n = self.format.shape[0]
        for rows in slab_rows(self.format, elements):
            if rows.stop - rows.start == n:
                yield rows, self
                continue
            format = resized(self.format, rows.stop - rows.start)
            tensors = {name: slab_of(self.format, name, t, rows) for name, t in self.tensors.items()}
            yield rows, QuantizedWeight(format, tensors, self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        weight = in_spec_layout(self)
        return QuantizedWeight, (weight.format, weight.tensors, weight.dtype)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, dtype={self.dtype}, device={self.device})"


def check_weight(weight: object) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise InvalidTypeError(
            f"qweight must be a QuantizedWeight, not {type(weight).__name__}; "
            "make one with qsdk.quantize, or take a layer's .qweight"
        )


Unprepare = Callable[[QuantizedWeight], Mapping[str, Tensor]]
_unpreparers: dict[str, Unprepare] = {}


def register_layout(backend: str, unprepare: Unprepare) -> None:
    """Says how to get back from this backend's own layout."""
    _unpreparers[backend] = unprepare


def in_spec_layout(weight: QuantizedWeight) -> QuantizedWeight:
    if weight.format.layout is None:
        return weight
    if weight.format.is_resident:
        with torch.inference_mode(False):
            tensors = weight.resident.download()
    elif (backend := weight.format.layout.backend) in _unpreparers:
        tensors = _unpreparers[backend](weight)
    else:
        raise BackendError(f"this weight is in the {backend} backend's own layout; call qsdk.set_backend({backend!r})")
    return QuantizedWeight(dataclasses.replace(weight.format, layout=None), tensors, weight.dtype)


def on_host(weight: QuantizedWeight) -> QuantizedWeight:
    """As `in_spec_layout`, for a call that only reads it and may come again. A resident weight is read back once."""
    if not weight.format.is_resident:
        return in_spec_layout(weight)
    held = held_by(weight.tensors[HANDLE])
    held.on_host = held.on_host or in_spec_layout(weight).tensors
    return QuantizedWeight(dataclasses.replace(weight.format, layout=None), held.on_host, weight.dtype)


def with_resident(format: Format, resident: Resident, dtype: torch.dtype) -> QuantizedWeight:
    return QuantizedWeight(format, {HANDLE: new_handle(resident)}, dtype)


def _as_stored(format: Format, name: str, tensor: Tensor | None) -> Tensor:
    part = format.parts[name]
    if tensor is None:
        raise InvalidValueError(f"{format} needs a {name} tensor, and there is none")
    shape, stored = part.stored
    if tensor.dtype not in (part.dtype, stored):
        raise InvalidTypeError(f"{name} has dtype {tensor.dtype}, but {format} stores it as {stored}")
    if tensor.shape != (needed := shape if tensor.dtype == stored else part.shape):
        raise MismatchError(f"{name} has shape {list(tensor.shape)}, but {format} needs {list(needed)}")
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])  # `view` would keep a lone element's stride
    aligned = flat.storage_offset() * flat.element_size() % stored.itemsize == 0
    return (flat if aligned else flat.clone()).view(stored).view(shape)


def slab_rows(format: Format, elements: int = SLAB_ELEMENTS) -> Iterator[slice]:
    n, k = format.shape
    step = math.lcm(*(part.rows for part in format.parts.values() if part.rows)) if not format.layout else n
    height = step * max(1, elements // (step * k))
    return (slice(start, min(start + height, n)) for start in range(0, n, height))


def slab_of(format: Format, name: str, tensor: Tensor, rows: slice) -> Tensor:
    per_index = format.parts[name].rows
    return tensor[rows.start // per_index : ceil_div(rows.stop, per_index)] if per_index else tensor


@functools.lru_cache(maxsize=1024)
def resized(format: Format, rows: int) -> Format:
    return dataclasses.replace(format, shape=(rows, format.shape[1]))


def empty_weight(format: Format, dtype: torch.dtype, device: torch.device | str | None) -> QuantizedWeight:
    """A weight whose tensors are allocated and not yet filled."""
    tensors = {name: torch.empty(shape, dtype=stored, device=device) for name, shape, stored in format.stored}
    return QuantizedWeight(format, {name: use_huge_pages(tensor) for name, tensor in tensors.items()}, dtype)


@torch.inference_mode(False)
def assemble(format: Format, parts: Mapping[str, Tensor | Callable[[slice], Tensor]]) -> QuantizedWeight:
    """A grouped weight on the CPU, a slab at a time, from [N, length] matrices or functions of their rows."""
    weight = empty_weight(format, torch.float32, "cpu")
    for rows in slab_rows(format):
        for name, part in format.parts.items():
            source = parts[name]
            if part.rows:
                values = source(rows) if callable(source) else source[rows]
                # Other writers end a row of codes at a word, and not at a whole block.
                values = torch.nn.functional.pad(values, (0, part.shape[1] - values.shape[1]))
                slab_of(format, name, weight.part(name), rows).copy_(tile(values))
            elif rows.start == 0:
                assert isinstance(source, Tensor)
                weight.part(name).copy_(source)
    return weight


def check_values(weight: QuantizedWeight) -> None:
    """The checks that read data, for tensors that come from outside."""
    if weight.device.type == "meta":
        return
    encoding = ENCODINGS.get(getattr(weight.format, "scale_type", ""))
    for name in weight.format.parts:
        values = weight.part(name)
        if encoding and encoding.optional and name.endswith("scales") and values.dtype == encoding.dtype:
            values = encoding.decode(values)
        if _holds_e4m3(weight.format, name) and (values.view(torch.uint8) | 128).amax() == 255:
            raise InvalidValueError(f"{name} holds NaN")
        if name == "permutation":
            in_order = torch.arange(values.shape[-1], dtype=values.dtype, device=values.device)
            if not torch.equal(values.sort().values, in_order.expand_as(values)):
                raise InvalidValueError(f"permutation does not name each of the {len(in_order)} columns once")
        elif values.is_floating_point() and not all(end.isfinite() for end in values.aminmax()):
            raise InvalidValueError(f"{name} holds NaN or infinite values")


def _holds_e4m3(format: Format, name: str) -> bool:
    return {"codes": "float_codes", "scales": "e4m3_scales"}.get(name) in format.features


def _flatten(weight: QuantizedWeight) -> tuple[list[Tensor], list[str]]:
    return list(weight.tensors.values()), [weight.format.text, dtype_name(weight.dtype)]


def _flatten_with_keys(weight: QuantizedWeight) -> tuple[list[tuple[Any, Tensor]], list[str]]:
    return [(_PartKey(name), tensor) for name, tensor in weight.tensors.items()], _flatten(weight)[1]


@dataclasses.dataclass(frozen=True)
class _PartKey(pytree.MappingKey):
    def __str__(self) -> str:
        return f".tensors[{self.key!r}]"

    def get(self, weight: Any) -> Any:
        return weight.tensors[self.key]


def _unflatten(leaves: Iterable[Any], context: list[str]) -> QuantizedWeight:
    format, dtype = parse_format(context[0]), getattr(torch, context[1])
    tensors = dict(zip(format.parts, leaves, strict=True))
    if all(isinstance(leaf, Tensor) for leaf in tensors.values()):
        return QuantizedWeight(format, tensors, dtype)
    # torch builds trees of placeholders (shapes, graph nodes). They have no device, so no kernel takes one.
    skeleton = object.__new__(QuantizedWeight)
    skeleton.format, skeleton.tensors, skeleton.dtype = format, tensors, dtype
    return skeleton


pytree.register_pytree_node(
    QuantizedWeight,
    _flatten,
    _unflatten,
    serialized_type_name="qsdk.QuantizedWeight",
    flatten_with_keys_fn=_flatten_with_keys,
)
