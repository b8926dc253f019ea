"""qsdk's own format: each layer's `state_dict`."""

from qsdk._checkpoints.source import Source, StoredLayer
from qsdk._spec.format import VERSION
from qsdk._spec.state import HEADER, read_header

SUFFIXES = (HEADER, "codes")


def read_layer(source: Source, name: str) -> StoredLayer:
    if (version := source.settings.get("format_version", default=VERSION)) != VERSION:
        raise source.settings.invalid("format_version", version, f"version {VERSION}; upgrade qsdk")
    header = source.take(f"{name}.{HEADER}")
    format = read_header(header.read())
    parts = {part: source.take(f"{name}.{part}").expect(shape, dtype) for part, shape, dtype in format.stored}
    source.take_if_present(f"{name}.weight")  # the marker that stops a loader without qsdk
    return StoredLayer(format, lambda: {part: tensor.read() for part, tensor in parts.items()}, header)
