"""The interface for backend plugins. docs/writing-a-backend.md walks through it."""

from qsdk._dispatch.interface import Backend, BackendInfo, Call, InputRounding, hookimpl
from qsdk._ops.composed_decoder import ComposedDecoder
from qsdk._spec import steps
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import BLOCK, Batch, Decoder, Limits, Span
from qsdk._spec.format import CodebookFormat, Format, GroupedFormat
from qsdk._spec.lattices import LATTICES
from qsdk._spec.packing import TILE, pack_bits, tile, unpack_bits, untile
from qsdk._spec.runner import Runner
from qsdk._spec.weight import QuantizedWeight

__all__ = [
    "BLOCK", "LATTICES", "TILE", "Backend", "BackendInfo", "Batch", "Cache", "Call", "CodebookFormat",
    "ComposedDecoder", "Decoder", "Format", "GroupedFormat", "InputRounding", "Limits", "QuantizedWeight", "Runner",
    "Span", "hookimpl", "pack_bits", "steps", "tile", "unpack_bits", "untile",
]  # fmt: skip
