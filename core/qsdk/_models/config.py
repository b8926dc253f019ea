import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from qsdk._errors import InvalidTypeError, InvalidValueError, unknown
from qsdk._first_use import announce_use
from qsdk._models.calibration_option import BATCHES, SELF, kind_of, read_calibration
from qsdk._spec.format import VERSION
from qsdk._spec.schemes import check_options

ANY_BITS = 32.0  # for `bits`, until a size has been turned into them
LEAST_TOKENS, MOST_TOKENS = 64, 2**20  # of calibration


class LoosePattern(str):
    """An entry of `skip` that was written for several models, so that it need not match in this one."""


class TransformersPattern(LoosePattern):
    """One from a `BitsAndBytesConfig`, which transformers also takes as a regular expression, or as a name's end."""


def _check_skip(skip: Iterable[str] | str | None) -> list[str] | None:
    if skip is None:
        return None
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidTypeError(f"skip={skip!r} must be a list of module names or patterns")
    return patterns


def _check_number(name: str, value: Any, kind: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise InvalidTypeError(f"{name}={value!r} must be {'an integer' if kind is Integral else 'a number'}")
    if not low <= value < high:
        limits = f", which is {low:,} to {high - 1:,}" if kind is Integral and low else ""
        raise InvalidValueError(f"{name}={value} is out of range{limits}")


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
    calibration: Any = dataclasses.field(default=None, repr=False, compare=False)
    bits: float | None = None
    seed: int = 0
    calibration_tokens: int | None = None

    quant_method = "qsdk"

    def __post_init__(self) -> None:
        announce_use()  # a pipeline of diffusers must be ready for this object before it has made any layer
        self.scheme = check_options(self.scheme, self.group_size, self.symmetric, for_model=True)
        self.skip = _check_skip(self.skip)
        if not isinstance(self.layers, Mapping | None) or not all(isinstance(key, str) for key in self.layers or ()):
            raise InvalidTypeError(f"layers={self.layers!r} must be a dict from patterns to schemes")
        self.layers = {pattern: _own_config(value) for pattern, value in (self.layers or {}).items()} or None
        self.group_size = None if self.group_size is None else int(self.group_size)
        _check_number("seed", self.seed, Integral, 0, 2**63)
        self.calibration, self.seed = read_calibration(self.calibration), int(self.seed)
        if self.bits is not None:
            _check_number("bits", self.bits, Real, 0, math.inf)
            if (self.scheme, self.group_size, self.symmetric) != ("nf4", None, True):
                raise InvalidValueError("bits= chooses each layer's scheme and group size; leave those unset")
            self.bits, self.calibration = float(self.bits), SELF if self.calibration is None else self.calibration
        if self.calibration_tokens is not None:
            _check_number("calibration_tokens", self.calibration_tokens, Integral, LEAST_TOKENS, MOST_TOKENS + 1)
            if self.calibrates_on == BATCHES:
                raise InvalidValueError("a tensor or batches are used whole; leave calibration_tokens unset")
            self.calibration_tokens, self.calibration = int(self.calibration_tokens), self.calibration or SELF

    @property
    def calibrates_on(self) -> str | None:
        """ "self", "texts", "token rows" or "batches"."""
        return kind_of(self.calibration)

    def to_dict(self) -> dict[str, Any]:
        """It names the kind of calibration, and holds none of the data."""
        options = self._options()
        if self.calibrates_on:
            options |= {"calibration": self.calibrates_on, "seed": self.seed}
        if self.calibration_tokens:
            options["calibration_tokens"] = self.calibration_tokens
        if self.bits is not None:
            options |= {"scheme": "mixed", "bits": self.bits}
        return {"quant_method": self.quant_method, "format_version": VERSION, **options}

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("scheme", "group_size", "symmetric", "skip", "embeddings")}
        layers = {pattern: own and own._options() for pattern, own in (self.layers or {}).items()}
        return options | ({"layers": layers} if layers else {})


# In `layers`: pack it as the budget or the mix says. It has the defaults, and its making announces no use.
BUDGETED = object.__new__(QuantizationConfig)


def _own_config(value: Any) -> QuantizationConfig | None:
    if isinstance(value, QuantizationConfig) and value.calibrates_on:
        raise InvalidValueError("calibration and bits are for the whole model, and not for an entry of layers")
    if value is None or isinstance(value, QuantizationConfig):
        return value
    return from_record(value) if isinstance(value, Mapping) else QuantizationConfig(value)


def from_record(record: Mapping[str, Any]) -> QuantizationConfig:
    """The inverse of `to_dict`."""
    if any(record.get(name) is not None for name in ("calibration", "bits", "calibration_tokens")):
        raise InvalidValueError("calibration and bits are options of qsdk.load_pretrained and qsdk.quantize_model only")
    names = [option.name for option in dataclasses.fields(QuantizationConfig)]
    for key in record.keys() - {*names, "quant_method", "format_version"}:
        raise unknown("option", key, names)
    return QuantizationConfig(**{name: record[name] for name in names if name in record})
