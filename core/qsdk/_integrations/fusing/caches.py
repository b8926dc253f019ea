"""Lengthens transformers' dynamic cache without copying it. Its keys and values become views with room behind them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qsdk._integrations.fusing.recognizing import Unfusable
from qsdk._spec.steps import Attention

# An attribute of the newest view. Whoever takes it may write there, so two copies of a cache never write to one place.
_ROOM = "room_behind"
LEAST_ROOM = 128  # tokens

Shape = tuple[int, int, int]  # key heads, head size and window


def shapes_of(steps: Sequence[Attention]) -> list[Shape]:
    return [(step.key_heads, step.head_size, step.window) for step in steps]


def layers_of(cache: Any, shapes: Sequence[Shape], seen: int) -> list[Any]:
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        raise Unfusable(
            f"the cache is a {type(cache).__name__}{' that offloads' * getattr(cache, 'offloading', False)}"
        )
    layers = cache.layers
    if not layers and cache.layer_class_to_replicate is DynamicLayer:
        layers += [DynamicLayer() for _ in shapes]
    if len(layers) < len(shapes):
        raise Unfusable("the cache has fewer layers than the model")
    for layer, (_, _, window) in zip(layers, shapes, strict=False):
        slides = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == window
        if not (slides or type(layer) is DynamicLayer) or layer.get_seq_length() != seen:
            raise Unfusable(
                f"the cache has a {type(layer).__name__} that does not go with the model or its other layers"
            )
    return layers


def lengthened(layer: Any, shape: Shape, x: Tensor) -> tuple[Tensor, Tensor]:
    """Its keys and values, with a place for each token of x that holds nothing yet. With no layer, only those places."""
    (batch, tokens, _), (heads, size, window) = x.shape, shape
    keys, values = (layer.keys, layer.values) if layer is not None and layer.is_initialized else (x[:0], x[:0])
    if length := keys.numel() and keys.shape[2]:
        if not keys.shape == values.shape == (batch, heads, length, size) or not keys.dtype == values.dtype == x.dtype:
            raise Unfusable(f"the cache holds {keys.dtype} {list(keys.shape)}, which does not go with the input")
        room, partner = vars(keys).pop(_ROOM, (0, 0))
        # torch lets only inference mode write to what was made in it.
        usable = partner == values.data_ptr() and keys.is_inference() == torch.is_inference_mode_enabled()
        if room >= tokens and usable and keys.device == x.device:
            wanted, strides = (batch, heads, length + tokens, size), keys.stride()
            return _marked(keys.as_strided(wanted, strides), values.as_strided(wanted, strides), room - tokens)
    room = 0 if layer is None else max(LEAST_ROOM, min(length + tokens, window or 2**31) // 4)
    new = [x.new_empty(batch, heads, length + tokens + room, size)[:, :, : length + tokens] for _ in "kv"]
    if length:
        new[0][:, :, :length], new[1][:, :, :length] = keys, values
    return _marked(new[0], new[1], room)


def _marked(keys: Tensor, values: Tensor, room: int) -> tuple[Tensor, Tensor]:
    vars(keys)[_ROOM] = room, values.data_ptr()
    return keys, values


def keep(layer: Any, keys: Tensor, values: Tensor, tokens: int) -> None:
    """Leaves the layer as its own `update` would."""
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    if layer.is_sliding:
        layer.cumulative_length += tokens
        if not layer.record_past and keys.shape[2] >= layer.sliding_window:
            kept = slice(1 - layer.sliding_window, None)
            keys, values = _marked(keys[:, :, kept], values[:, :, kept], vars(keys).pop(_ROOM)[0])
    layer.keys, layer.values = keys, values
