"""qsdk's own format: each layer's `state_dict`."""

import functools

from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, StoredStack, StoredWeight, Window
from qsdk._checkpoints.source import Source
from qsdk._checkpoints.stored import Stored
from qsdk._spec.format import VERSION, Format, GroupedFormat, one_expert
from qsdk._spec.packing import TILE, ceil_div
from qsdk._spec.slicing import entries_of
from qsdk._spec.state import HEADER, marker_name, read_header

SUFFIXES = (HEADER, "codes")


def read_layer(source: Source, name: str) -> StoredWeight:
    if (version := source.settings.get("format_version", default=VERSION)) != VERSION:
        raise source.settings.invalid("format_version", version, f"version {VERSION}; upgrade qsdk")
    header = source.take(f"{name}.{HEADER}")
    format = read_header(header.read())
    parts = {part: source.take(f"{name}.{part}").expect(shape, dtype) for part, shape, dtype in format.stored}
    source.take_if_present(marker_name(name, format))
    if not format.experts:
        return StoredLayer(format, functools.partial(_read, format, parts), header, parts)

    def expert(index: int) -> StoredLayer:
        own = {part: tensor.entry(index) for part, tensor in parts.items()}
        return StoredLayer(one_expert(format), functools.partial(_read, one_expert(format), own), header)

    return StoredStack(format, expert, header, parts)


def _read(format: Format, parts: dict[str, Stored], window: Window) -> dict[str, Tensor]:
    def read(name: str) -> Tensor:
        if not isinstance(format, GroupedFormat) or not format.parts[name].rows:
            return parts[name].read()
        along = entries_of(format, name, window.columns)
        return parts[name].block(slice(window.rows.start // TILE, ceil_div(window.rows.stop, TILE)), along)

    return {name: read(name) for name in parts}
