"""Finds places for new tokens in transformers' caches, without copying them.

A dynamic cache's keys and values become views with room behind them.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticCache, StaticLayer

from qsdk._compat.torch import add_to_each
from qsdk._integrations.fusing.recognizing import Unfusable

LEAST_ROOM = 128  # tokens
_keys, _values = operator.attrgetter("keys"), operator.attrgetter("values")


class Shape(NamedTuple):
    heads: int
    size: int
    window: int


Pairs = list[tuple[Tensor, Tensor]]  # keys and values, for each block


class _Room:
    """For all the layers of one shape. What a view has once shown is never written again.

    Saving a view writes all the memory under it. So each has memory of its own, and its room starts as zeros.
    """

    def __init__(self, layers: Sequence[Any], shape: Shape, x: Tensor) -> None:
        (batch, tokens, _), self._layers, self._start = x.shape, layers, 0
        old = [t for get in (_keys, _values) for t in map(get, layers) if t is not None and t.numel()]
        self._end = old[0].shape[2] if old else 0
        wanted = batch, shape.heads, self._end, shape.size
        for tensor in (t for t in old if t.shape != wanted or t.dtype != x.dtype or len(old) < 2 * len(layers)):
            raise Unfusable(f"the cache holds {tensor.dtype} {list(tensor.shape)}, which does not go with the input")
        room = max(LEAST_ROOM, min(self._end + tokens, shape.window or 2**31) // 4)
        sizes = batch, shape.heads, self._end + tokens + room, shape.size
        self._stores = [x.new_zeros(sizes) for _ in range(2 * len(layers))]
        for store, tensor in zip(self._stores, old, strict=False):
            store[:, :, : self._end] = tensor
        for layer in layers:
            layer.__getstate__ = functools.partial(_without_room, weakref.ref(layer))
        self._shown: Sequence[Tensor] = ()

    def takes(self, layers: Sequence[Any], x: Tensor) -> bool:
        """Whether the layers still hold just what they were given, and the tokens of x fit behind that."""
        first, held = self._stores[0], (*map(_keys, layers), *map(_values, layers))
        same = layers == self._layers and len(held) == len(self._shown) and all(map(operator.is_, held, self._shown))
        # torch lets only inference mode write to what was made in it.
        usable = first.dtype == x.dtype and first.is_inference() == torch.is_inference_mode_enabled()
        return same and usable and len(first) == len(x) and self._end + x.shape[1] <= first.shape[2]

    def lengthen(self, tokens: int) -> Pairs:
        self._end += tokens
        self._shown = [store.narrow(2, self._start, self._end - self._start) for store in self._stores]
        return list(zip(self._shown, self._shown[len(self._layers) :], strict=False))

    def keep(self, tokens: int) -> None:
        """Leaves the layers as their own `update` would."""
        first = self._layers[0]
        if first.is_sliding and not first.record_past and self._end - self._start >= first.sliding_window > 1:
            self._start = self._end - first.sliding_window + 1
            self.lengthen(0)
        for layer, keys, values in zip(self._layers, self._shown, self._shown[len(self._layers) :], strict=False):
            if not layer.is_initialized:
                layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length += tokens


def _without_room(layer: weakref.ref[Any]) -> dict[str, Any]:
    """What a pickle or a copy of the layer holds: only the tokens that it shows."""
    state = {name: value for name, value in vars(layer()).items() if name != "__getstate__"}
    return state | {name: state[name].clone() for name in ("keys", "values") if isinstance(state[name], Tensor)}


# A copy of a cache has no rooms, so two never write to one place.
_rooms: weakref.WeakKeyDictionary[Any, dict[Shape, _Room]] = weakref.WeakKeyDictionary()


class Lengthening:
    """Places for the tokens of x in each block's keys and values. The cache is unchanged until `keep`."""

    places = None

    def __init__(self, cache: Any, blocks: dict[Shape, list[int]], x: Tensor) -> None:
        self._tokens, self._rooms, count = x.shape[1], list[_Room](), sum(map(len, blocks.values()))
        self.pairs: Pairs = [None] * count  # type: ignore[list-item]
        for shape, indices in blocks.items():
            if cache is None:  # nothing is kept, so the blocks take turns with one pair
                pairs = [fresh_pair(shape, x)] * len(indices)
            else:
                self._rooms.append(_room_in(cache, indices, shape, x, count))
                pairs = self._rooms[-1].lengthen(self._tokens)
            for index, pair in zip(indices, pairs, strict=True):
                self.pairs[index] = pair

    def keep(self) -> None:
        for room in self._rooms:
            room.keep(self._tokens)


class Filling:
    """The same for a static cache. Its length stays on the device, so that a graph can replay the call."""

    def __init__(self, cache: Any, shapes: Sequence[Shape], x: Tensor) -> None:
        self._layers, self._tokens, length = cache.layers[: len(shapes)], x.shape[1], cache.layers[0].max_cache_len
        if len(self._layers) < len(shapes):
            raise Unfusable("the cache has fewer layers than the model")
        for layer, shape in zip(self._layers, shapes, strict=True):
            if not layer.is_initialized:
                layer.lazy_initialization(*fresh_pair(shape, x[:, :0]))
            wanted = (len(x), shape.heads, length, shape.size), x.dtype, x.device, True
            if any((t.shape, t.dtype, t.device, t.is_contiguous()) != wanted for t in (layer.keys, layer.values)):
                raise Unfusable("the static cache does not go with the input")
        self.pairs: Pairs = [(layer.keys, layer.values) for layer in self._layers]
        wanted_places = torch.arange(self._tokens, device=x.device) + self._layers[0].cumulative_length
        # The look-up makes a full cache fail as it does in the model's own code, and waits for nothing.
        self.places = torch.arange(length, device=x.device).index_select(0, wanted_places)

    def keep(self) -> None:
        add_to_each([layer.cumulative_length for layer in self._layers], self._tokens)


def fresh_pair(shape: Shape, x: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = x.new_empty(2, x.shape[0], shape.heads, x.shape[1], shape.size)
    return keys, values


def is_static(cache: Any) -> bool:
    layers = cache.layers if type(cache) is StaticCache else ()
    counted = (type(layer) is StaticLayer and type(vars(layer).get("cumulative_length")) is Tensor for layer in layers)
    return bool(layers) and all(counted)


def check_kind(cache: Any) -> None:
    if not (type(cache) is DynamicCache or is_static(cache)) or cache.offloading or "update" in vars(cache):
        raise Unfusable(f"the cache is a {type(cache).__name__}{' that offloads' * getattr(cache, 'offloading', 0)}")


def _room_in(cache: Any, indices: list[int], shape: Shape, x: Tensor, count: int) -> _Room:
    if not cache.layers and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers += [DynamicLayer() for _ in range(count)]
    if len(cache.layers) < count:
        raise Unfusable("the cache has fewer layers than the model")
    layers, rooms = [cache.layers[index] for index in indices], _rooms.setdefault(cache, {})
    if not (shape in rooms and rooms[shape].takes(layers, x)):
        rooms.pop(shape, None)
        for layer in layers:
            slides = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == shape.window
            alike = type(layer) is type(layers[0]) and layer.get_seq_length() == cache.get_seq_length()
            alike &= layer.keys is None or not layer.keys.numel() or layer.keys.shape[2] <= layer.get_seq_length()
            if not (alike and (slides or type(layer) is DynamicLayer)):
                raise Unfusable(f"a {type(layer).__name__} in the cache does not go with the model or the others")
        rooms[shape] = _Room(layers, shape, x)
    return rooms[shape]
