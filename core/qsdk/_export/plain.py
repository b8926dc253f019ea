"""A packed weight as plain matrices, from which another format's are made."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from qsdk._errors import InvalidValueError
from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.packing import ceil_div, pack_bits, unpack_bits, untile
from qsdk._spec.scales import ENCODINGS, NARROW
from qsdk._spec.weight import QuantizedWeight


class NoExactForm(InvalidValueError):
    """Says why. `refusing` adds which layer, and the way out."""


@contextlib.contextmanager
def refusing(layer: str, format: Format, target: str, scheme: str) -> Iterator[None]:
    try:
        yield
    except NoExactForm as why:
        way_out = f"--quantize {scheme}, or quantize={scheme!r} in Python, gives one that has"
        raise InvalidValueError(
            f"{layer} is {format.scheme}, which has no exact form in {target}: {why}; {way_out}"
        ) from None


@dataclasses.dataclass
class Plain:
    """In the weight's own order of columns, with an entry of each other part for every `group_size` of them."""

    weight: QuantizedWeight
    group_size: int

    def __post_init__(self) -> None:
        format = self.weight.format
        assert isinstance(format, GroupedFormat) and not format.lattice
        self.format, places = format, torch.arange(format.shape[1], device="cpu")
        self._stored = self.weight.part("permutation").argsort() if format.permuted else places  # of each column
        groups = self._stored // format.group_size
        if not torch.equal(groups, groups[places // self.group_size * self.group_size]):
            what = (
                "act-order scatters its groups" if format.permuted else f"its groups have {format.group_size} columns"
            )
            raise NoExactForm(f"each run of {self.group_size} columns must share a scale, but {what}")

    def _part(self, name: str, width: int) -> Tensor:
        return untile(self.weight.part(name), self.format.shape[0])[:, self._stored[:: self.group_size] // width]

    def codes(self) -> Tensor:
        codes = unpack_bits(
            untile(self.weight.part("codes"), self.format.shape[0]), self.format.bits, len(self._stored)
        )
        return codes[:, self._stored] if self.format.permuted else codes

    def words(self) -> Tensor:
        """Each row's bit stream, which ends at a word."""
        (n, k), bits = self.format.shape, self.format.bits
        words = pack_bits(self.codes(), bits) if self.format.permuted else untile(self.weight.part("codes"), n)
        return words[:, : ceil_div(k * bits, 32)]

    def stored(self, name: str) -> Tensor:
        return self._part(name, self.format.super_size if name.startswith("super_") else self.format.group_size)

    def zeros(self) -> Tensor:
        if self.format.zeros:
            return self.stored("zeros").int()
        return torch.full_like(self.stored("scales"), self.format.zero_point, dtype=torch.int32)

    def reals(self, name: str) -> Tensor:
        """Scales or offsets, in float32."""
        decode = ENCODINGS[self.format.scale_type].decode
        if not self.format.super_size:
            return decode(self.stored(name))
        return NARROW[self.format.narrow_type].decode(self.stored(name)) * decode(self.stored(f"super_{name}"))


def as_bytes(values: Tensor) -> Tensor:
    """Each row's. `contiguous` would not do: it leaves any stride on a side of 1."""
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def check_table(weight: QuantizedWeight, table: tuple[float, ...]) -> None:
    if not torch.equal(weight.part("table"), torch.tensor(table, dtype=torch.float32, device="cpu")):
        raise NoExactForm("its table of levels is not the one that its scheme names")
