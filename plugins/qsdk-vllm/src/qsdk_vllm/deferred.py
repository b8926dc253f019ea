"""Tensors with no data, by which a model's own `load_weights` tells which slice of a checkpoint goes where.

vLLM's models rename, split, join, transpose and shard their weights, each in its own code, and end in
`parameter.copy_(loaded)`. Here both sides of that copy only keep track of positions. Whatever else is done to one
reads its values, so a model that does more is still right, though that layer is then dense.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from vllm.logger import init_logger

from qsdk_vllm.releases import UnsupportedError

logger = init_logger(f"vllm.{__name__}")
aten = torch.ops.aten
_VIEWS = {
    aten.alias, aten.detach, aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.t,
    aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze,
}  # fmt: skip
_RESHAPES = {aten.view.default, aten._unsafe_view.default}


class Axis(NamedTuple):
    """How a view runs through one dimension of the whole."""

    dim: int | None  # of the view; None if it has only one position
    positions: Tensor

    @property
    def around(self) -> range:
        return range(int(self.positions.min()), int(self.positions.max()) + 1)

    @property
    def is_run(self) -> bool:
        return bool((self.positions.diff() == 1).all())


@dataclasses.dataclass(eq=False)
class Source:
    """A checkpoint's tensor."""

    name: str
    tensor: Any  # qsdk's lazy one
    decoded: set[str]  # shared among sources: the names of those that are packed, and were read as dense

    def values(self, view: Deferred) -> Tensor:
        if self.tensor.packed:
            self.decoded.add(self.name)
        axes = view.axes()
        if axes is None:
            return self.tensor.read(dtype=view.dtype)[tuple(map(_compact, view.origins))].expand(view.shape)
        block = self.tensor.read(*(axis.around for axis in axes), dtype=view.dtype)
        for dim, axis in enumerate(axes):
            if not axis.is_run:
                block = block.index_select(dim, axis.positions - axis.around.start)
        order = sorted(range(len(axes)), key=lambda dim: axes[dim].dim or 0)
        return block.permute(order).reshape(view.shape)


@dataclasses.dataclass(eq=False)
class Target:
    """A layer's weight on this rank, as the copies that were made into it. None stands for zeros."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    copies: list[tuple[Deferred, Tensor | None]] = dataclasses.field(default_factory=list)
    name: str = "a layer"

    def is_filled(self) -> bool:
        return sum(place.numel() for place, _ in self.copies) >= torch.Size(self.shape).numel()

    def dense(self) -> Tensor:
        whole = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        for place, values in self.copies:
            part = place.view_of(whole)
            part.zero_() if values is None else part.copy_(values)
        return whole

    def values(self, view: Deferred) -> Tensor:
        logger.warning_once("this model's code reads a packed weight, which is decoded each time: %s", self.name)
        return view.view_of(self.dense())


class Deferred(Tensor):
    """A view of a Source or a Target."""

    whole: Source | Target
    like: Tensor  # on the meta device
    origins: tuple[Tensor, ...]  # for each dimension of the whole, every element's position in it

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, whole: Source | Target, like: Tensor, origins: Sequence[Tensor], device: torch.device) -> Deferred:
        layout = like.shape, like.stride(), like.storage_offset()
        view = Tensor._make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
        view.whole, view.like, view.origins = whole, like, tuple(origins)
        return view

    @classmethod
    def of(cls, whole: Source | Target) -> Deferred:
        described = whole.tensor if isinstance(whole, Source) else whole
        origins = torch.meshgrid([torch.arange(side, device="cpu") for side in described.shape], indexing="ij")
        device = whole.device if isinstance(whole, Target) else torch.device("cpu")
        return cls(whole, torch.empty(described.shape, dtype=described.dtype, device="meta"), origins, device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self.whole.name}, {list(self.shape)})"

    def view_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.like.shape, self.like.stride(), self.like.storage_offset())

    def axes(self) -> list[Axis] | None:
        """One for each dimension of the whole. None if the view has split or merged some."""
        axes: list[Axis] = []
        for index in map(_compact, self.origins):
            dims = [dim for dim, side in enumerate(index.shape) if side > 1]
            if len(dims) > 1 or any(axis.dim in dims for axis in axes):
                return None
            axes.append(Axis(dims[0] if dims else None, index.flatten()))
        return axes

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if isinstance(first := args[0], Deferred) and (result := first._track(func, args[1:], kwargs)) is not None:
            return result
        if func is aten.cat.default and _are_of_one_source(first):
            return _concatenated(*args, **kwargs)
        if isinstance(first, Deferred) and func._schema.is_mutable:
            raise UnsupportedError(f"this model changes {first.whole.name} by {func} as it loads; qsdk cannot follow")
        args, kwargs = tree_map_only(Deferred, Deferred._values, (args, kwargs))
        return func(*args, **kwargs)

    def _values(self) -> Tensor:
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        return self.whole.values(self).to(self.device)

    def _track(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The operation's result, or None if that needs values."""
        if func.overloadpacket in _VIEWS:
            return self._viewed(func, args, kwargs)
        if func in _RESHAPES:
            try:
                return self._viewed(func, args, kwargs)
            except RuntimeError:  # it merges rows with columns
                return None
        if func is aten._to_copy.default and kwargs.get("device") == torch.device("meta"):
            return func(self.like, **kwargs)
        if isinstance(self.whole, Target):
            return self._written(self.whole, func, args)
        is_cast = func is aten._to_copy.default and (kwargs.get("dtype") or self.dtype).is_floating_point
        if func is aten.clone.default or is_cast:
            like = func(self.like, **{name: kwargs[name] for name in kwargs.keys() & {"dtype", "memory_format"}})
            origins = [_compact(index).contiguous().expand(like.shape) for index in self.origins]
            return Deferred(self.whole, like, origins, kwargs.get("device") or self.device)
        return None

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        like, *origins = (func(tensor, *args, **kwargs) for tensor in (self.like, *self.origins))
        if isinstance(like, Tensor):
            return Deferred(self.whole, like, origins, self.device)
        return [Deferred(self.whole, own, rest, self.device) for own, *rest in zip(like, *origins, strict=True)]

    def _written(self, target: Target, func: Any, args: Any) -> Deferred | None:
        if func is aten.zero_.default or (func is aten.fill_.Scalar and args[0] == 0):
            values = None
        elif func is aten.copy_.default:
            values = self._kept(args[0])
        else:
            return None
        if self.numel():
            target.copies.append((self, values))
        return self

    def _kept(self, given: Tensor) -> Tensor:
        if given.numel() != self.numel():  # torch would repeat it, as for experts that the ranks cannot share evenly
            shapes = f"{list(given.shape)} of the checkpoint into {list(self.shape)}"
            raise UnsupportedError(f"vLLM's model copies {shapes} of {self.whole.name}; try other parallel sizes")
        given = given.reshape(self.shape)
        if not isinstance(given, Deferred):
            return given.detach().to("cpu", copy=True)
        return given if isinstance(given.whole, Source) else given._values()


def _are_of_one_source(tensors: Sequence[Tensor]) -> bool:
    wholes = {tensor.whole if isinstance(tensor, Deferred) else None for tensor in tensors}
    return len(wholes) == 1 and isinstance(wholes.pop(), Source)


def _concatenated(views: Sequence[Deferred], dim: int = 0) -> Deferred:
    """Some models put a weight's rows in another order so."""
    like, origins = torch.cat([view.like for view in views], dim), []
    for indices in zip(*(map(_compact, view.origins) for view in views), strict=True):
        if all(index.shape[dim] == 1 and torch.equal(index, indices[0]) for index in indices):
            origins.append(indices[0].expand(like.shape))
            continue
        sides = [max(each) for each in zip(*(index.shape for index in indices), strict=True)]
        parts = []
        for index, view in zip(indices, views, strict=True):
            sides[dim] = view.shape[dim]
            parts.append(index.expand(sides))
        origins.append(torch.cat(parts, dim).expand(like.shape))
    return Deferred(views[0].whole, like, origins, views[0].device)


def _compact(index: Tensor) -> Tensor:
    """Without the dimensions along which it only repeats."""
    return index[tuple(slice(None) if stride else slice(1) for stride in index.stride())]
