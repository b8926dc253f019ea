import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from torch import Tensor

from qsdk._errors import InvalidTypeError, InvalidValueError, unknown
from qsdk._files import read_text
from qsdk._first_use import announce_use
from qsdk._spec.format import VERSION
from qsdk._spec.schemes import check_options

SELF = "self"
MAX_BATCHES = 256  # each one waits on a thread of its own
MAX_TEXTS = 2**20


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


def _check_calibration(given: Any) -> str | Tensor | list[Any] | None:
    """An iterator is read now, since calibration goes over it several times."""
    kinds = 'it takes "self", a list of texts, the Path of a text file, or batches of inputs'
    if isinstance(given, str) and given != SELF:
        raise InvalidValueError(f"calibration={given[:40]!r} is a plain string; {kinds}")
    if given is None or isinstance(given, str | Tensor):
        return given
    if isinstance(given, os.PathLike):
        return [read_text(Path(given).expanduser())]
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidTypeError(f"calibration is a {type(given).__name__}; {kinds}")
    rest = iter([given] if isinstance(given, Mapping) else given)
    if not (items := list(itertools.islice(rest, MAX_BATCHES + 1))):
        raise InvalidValueError("calibration is empty")
    texts = isinstance(items[0], str)
    items += itertools.islice(rest, MAX_TEXTS) if texts else ()
    if any(isinstance(item, str) != texts for item in items):
        raise InvalidTypeError("calibration mixes texts with other things")
    if len(items) > (limit := MAX_TEXTS if texts else MAX_BATCHES):
        raise InvalidValueError(f"calibration has more than {limit} {'texts' if texts else 'batches'}, the limit")
    return items


def _check_number(name: str, value: Any, kind: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind):
        raise InvalidTypeError(f"{name}={value!r} must be {'an integer' if kind is Integral else 'a number'}")
    if not low <= value < high:
        raise InvalidValueError(f"{name}={value} is out of range")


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

    quant_method = "qsdk"

    def __post_init__(self) -> None:
        announce_use()  # a pipeline of diffusers must be ready for this object before it has made any layer
        check_options(self.scheme, self.group_size, self.symmetric)
        self.skip = _check_skip(self.skip)
        if not isinstance(self.layers, Mapping | None) or not all(isinstance(key, str) for key in self.layers or ()):
            raise InvalidTypeError(f"layers={self.layers!r} must be a dict from patterns to schemes")
        self.layers = {pattern: _own_config(value) for pattern, value in (self.layers or {}).items()} or None
        self.group_size = None if self.group_size is None else int(self.group_size)
        _check_number("seed", self.seed, Integral, 0, 2**63)
        self.calibration, self.seed = _check_calibration(self.calibration), int(self.seed)
        if self.bits is not None:
            _check_number("bits", self.bits, Real, 0, math.inf)
            if (self.scheme, self.group_size, self.symmetric) != ("nf4", None, True):
                raise InvalidValueError("bits= chooses each layer's scheme and group size; leave those unset")
            self.bits, self.calibration = float(self.bits), SELF if self.calibration is None else self.calibration

    @property
    def calibrates_on(self) -> str | None:
        """ "self", "texts" or "batches"."""
        if isinstance(self.calibration, str | None):
            return self.calibration
        return "texts" if isinstance(self.calibration, list) and isinstance(self.calibration[0], str) else "batches"

    def to_dict(self) -> dict[str, Any]:
        """It names the kind of calibration, and holds none of the data."""
        options = self._options()
        if self.calibrates_on:
            options |= {"calibration": self.calibrates_on, "seed": self.seed}
        if self.bits is not None:
            options |= {"scheme": "mixed", "bits": self.bits}
        return {"quant_method": self.quant_method, "format_version": VERSION, **options}

    def _options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("scheme", "group_size", "symmetric", "skip", "embeddings")}
        layers = {pattern: own and own._options() for pattern, own in (self.layers or {}).items()}
        return options | ({"layers": layers} if layers else {})


# In `layers`: pack it, and let the budget say how. It has the defaults, and its making announces no use.
BUDGETED = object.__new__(QuantizationConfig)


def _own_config(value: Any) -> QuantizationConfig | None:
    if isinstance(value, QuantizationConfig) and value.calibrates_on:
        raise InvalidValueError("calibration and bits are for the whole model, and not for an entry of layers")
    if value is None or isinstance(value, QuantizationConfig):
        return value
    return from_record(value) if isinstance(value, Mapping) else QuantizationConfig(value)


def from_record(record: Mapping[str, Any]) -> QuantizationConfig:
    """The inverse of `to_dict`."""
    if record.get("calibration") is not None or record.get("bits") is not None:
        raise InvalidValueError("calibration and bits are options of qsdk.load_pretrained and qsdk.quantize_model only")
    names = [option.name for option in dataclasses.fields(QuantizationConfig)]
    for key in record.keys() - {*names, "quant_method", "format_version"}:
        raise unknown("option", key, names)
    return QuantizationConfig(**{name: record[name] for name in names if name in record})
