"""The packed layers of a model: finding, counting, checking and saving them."""

from collections.abc import Container

import torch
from torch import Tensor, nn

from qsdk._checkpoints.stored import blaming
from qsdk._spec.state import HEADER, marker_name
from qsdk._spec.weight import check_values
from qsdk.nn._packed import PackedModule

# transformers only warns of a quant_method that it does not know, and would go on with random weights.
# A `weight` of the wrong shape makes it stop.
MARKER = b"This layer is quantized: install qsdk, and import it before loading."


def packed_layers(model: nn.Module) -> list[tuple[str, PackedModule]]:
    return [(n, m) for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, PackedModule)]


def has_packed(model: nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def uncounted_weights(model: nn.Module, exclude_embeddings: bool = False) -> int:
    """What to add to a count of the elements of `parameters()`, for that of the dense model."""
    counts: dict[Tensor, int] = {}  # by header, which tied layers share
    for _, layer in packed_layers(model):
        weights = (
            0 if exclude_embeddings and isinstance(layer, nn.Embedding) else torch.Size(layer._format.sizes).numel()
        )
        counts.setdefault(
            getattr(layer, HEADER), weights - sum(getattr(layer, n).numel() for n in layer._packed_names())
        )
    return sum(counts.values())


def check_loaded(model: nn.Module) -> None:
    """For tensors that another library has read."""
    for name, layer in packed_layers(model):
        with blaming(f"layer {name}"):
            check_values(layer.qweight)


def with_markers(model: nn.Module, state: dict[str, Tensor], tied: Container[str] = ()) -> dict[str, Tensor]:
    """A layer that is tied to another is not saved, and gets none."""
    saved = ((name, layer) for name, layer in packed_layers(model) if f"{name}.{HEADER}" in state)
    names = (marker_name(name, layer._format) for name, layer in saved if f"{name}.{HEADER}" not in tied)
    return state | {name: torch.tensor(list(MARKER), dtype=torch.uint8, device="cpu") for name in names}
