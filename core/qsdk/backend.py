"""The interface for backend plugins. docs/writing-a-backend.md walks through it."""

from qsdk._dispatch.interface import Backend, BackendInfo, Call, InputRounding, hookimpl
from qsdk._ops.composed_steps import ComposedSteps
from qsdk._spec import steps
from qsdk._spec.format import CodebookFormat, Format, GroupedFormat
from qsdk._spec.lattices import LATTICES
from qsdk._spec.packing import TILE, pack_bits, tile, unpack_bits, untile
from qsdk._spec.weight import QuantizedWeight

__all__ = [
    "LATTICES", "TILE", "Backend", "BackendInfo", "Call", "CodebookFormat", "ComposedSteps", "Format", "GroupedFormat",
    "InputRounding", "QuantizedWeight", "hookimpl", "pack_bits", "steps", "tile", "unpack_bits", "untile",
]  # fmt: skip
