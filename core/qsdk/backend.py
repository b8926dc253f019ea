"""The interface for backend plugins. docs/writing-a-backend.md walks through it."""

from qsdk._dispatch.interface import Backend, BackendInfo, Call, InputRounding, hookimpl
from qsdk._dispatch.tuning import read_tuned, tuned_file, write_tuned
from qsdk._ops.composed_decoder import ComposedDecoder
from qsdk._spec import steps
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import BLOCK, MOST_PENDING, NO_SLOT, Batch, Carry, Decoder, Limits, Span
from qsdk._spec.format import CodebookFormat, Format, GroupedFormat
from qsdk._spec.lattices import LATTICES
from qsdk._spec.packing import TILE, pack_bits, tile, unpack_bits, untile
from qsdk._spec.recurrent import State
from qsdk._spec.resident import Resident
from qsdk._spec.runner import Runner
from qsdk._spec.weight import QuantizedWeight

__all__ = [
    "BLOCK", "LATTICES", "MOST_PENDING", "NO_SLOT", "TILE", "Backend", "BackendInfo", "Batch", "Cache", "Call", "Carry",
    "CodebookFormat", "ComposedDecoder", "Decoder", "Format", "GroupedFormat", "InputRounding", "Limits",
    "QuantizedWeight", "Resident", "Runner", "Span", "State", "hookimpl", "pack_bits", "read_tuned", "steps", "tile",
    "tuned_file", "unpack_bits", "untile", "write_tuned",
]  # fmt: skip
