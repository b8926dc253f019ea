"""A weight as a flat set of named tensors: what `state_dict` holds, and so what gets saved."""

import torch
from torch import Tensor

from qsdk._errors import InvalidValueError
from qsdk._spec.format import Format, parse_format

HEADER = "format"  # the tensor that holds `Format.text`
MAX_HEADER_BYTES = 4096


def header_tensor(format: Format, device: torch.device) -> Tensor:
    data = bytearray(format.text.encode())
    if device.type == "meta":
        return torch.empty(len(data), dtype=torch.uint8, device=device)
    return torch.frombuffer(data, dtype=torch.uint8).clone().to(device)


def read_header(header: Tensor) -> Format:
    if header.dtype != torch.uint8 or header.dim() != 1 or len(header) > MAX_HEADER_BYTES:
        raise InvalidValueError(
            f"a format header is at most {MAX_HEADER_BYTES} bytes of uint8, not {header.dtype} {list(header.shape)}"
        )
    format = parse_format(bytes(header.tolist()).decode(errors="replace"))
    if format != format.as_saved():
        raise InvalidValueError("a saved weight's format has neither a layout nor activations")
    return format


def marker_name(layer: str, format: Format) -> str:
    """What the dense weight was called. A saved model holds a line of text there."""
    return layer if format.experts else f"{layer}.weight"
