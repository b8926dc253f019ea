import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qsdk._errors import InvalidTypeError, unknown
from qsdk._spec.format import VERSION
from qsdk._spec.schemes import check_options


def _check_skip(skip: Iterable[str] | str | None) -> list[str] | None:
    if skip is None:
        return None
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidTypeError(f"skip={skip!r} must be a list of module names or patterns")
    return patterns


@dataclass
class QuantizationConfig:
    """`quantize_model`'s options, for `load_pretrained(quantize=)` and transformers' `quantization_config=`."""

    scheme: str = "nf4"
    _: dataclasses.KW_ONLY
    group_size: int | None = None
    symmetric: bool = True
    skip: Sequence[str] | None = None
    embeddings: bool = False
    layers: Mapping[str, Any] | None = None  # for each pattern a scheme, a config, or None to leave it dense

    quant_method = "qsdk"

    def __post_init__(self) -> None:
        check_options(self.scheme, self.group_size, self.symmetric)
        self.skip = _check_skip(self.skip)
        if not isinstance(self.layers, Mapping | None) or not all(isinstance(key, str) for key in self.layers or ()):
            raise InvalidTypeError(f"layers={self.layers!r} must be a dict from patterns to schemes")
        self.layers = {pattern: _own_config(value) for pattern, value in (self.layers or {}).items()} or None
        self.group_size = None if self.group_size is None else int(self.group_size)

    def to_dict(self) -> dict[str, Any]:
        options = {name: value for name, value in dataclasses.asdict(self).items() if name != "layers" or value}
        return {"quant_method": self.quant_method, "format_version": VERSION, **options}


def _own_config(value: Any) -> QuantizationConfig | None:
    if value is None or isinstance(value, QuantizationConfig):
        return value
    return from_record(value) if isinstance(value, Mapping) else QuantizationConfig(value)


def from_record(record: Mapping[str, Any]) -> QuantizationConfig:
    """The inverse of `to_dict`."""
    names = [option.name for option in dataclasses.fields(QuantizationConfig)]
    for key in record.keys() - {*names, "quant_method", "format_version"}:
        raise unknown("option", key, names)
    return QuantizationConfig(**{name: record[name] for name in names if name in record})
