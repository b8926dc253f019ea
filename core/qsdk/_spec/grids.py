"""A grid is the values that a format's codes stand for. It finds the nearest one, and keeps no state."""

import torch
from torch import Tensor

from qsdk._spec.format import GroupedFormat
from qsdk._spec.scales import E4M3


class Integers:
    def __init__(self, format: GroupedFormat) -> None:
        self.format, self.lowest, self.highest, zero = format, 0, 2**format.bits - 1, format.zero_point
        # Where to try a group's largest value. Scales are signed, so it can take the longer, negative side.
        peaks: list[float] = [min(zero, self.highest - zero) or self.highest, self.highest - zero]
        if format.bits < 8:
            peaks += [step - zero for step in (0.0, 1.0, 0.5, 0.25, -0.25, -0.5, -0.9)]
        self.peaks = tuple(dict.fromkeys(peaks))

    def levels(self, values: Tensor, factor: Tensor | float, zero: Tensor | float) -> Tensor:
        """The nearest `entry - zero` to each `value * factor`."""
        return (values * factor).round_().clamp_(-zero, self.highest - zero)

    def codes(self, values: Tensor, zero: Tensor | float) -> Tensor:
        return self.levels(values, 1.0, zero).add_(zero).to(torch.uint8)


class Table:
    """The nearest entry is found by indexing fine bins, which beats a search."""

    BINS = 2**13  # on each side of zero

    def __init__(self, format: GroupedFormat, table: Tensor, device: torch.device) -> None:
        table = table.cpu()
        self.format, (self.lowest, self.highest) = format, (end.item() for end in table.aminmax())
        self._reach = reach = max(-self.lowest, self.highest) or 1.0
        centres = torch.arange(-self.BINS, self.BINS + 1, device="cpu").float() * (reach / self.BINS)
        nearest = (centres[:, None] - table).abs().argmin(1)
        self._codes, self._levels = nearest.to(device, torch.uint8), table[nearest].to(device)
        sides = (1,) if torch.equal(table.unique(), (-table).unique()) else (1, -1)
        stretches = (1.0, 0.92, 1.08, 0.84) if len(sides) == 2 else (1.0, 0.92, 1.08, 0.84, 0.76, 2 / 3)
        self.peaks = tuple(side * stretch * reach for stretch in stretches for side in sides)

    def _look_up(self, entries: Tensor, values: Tensor, factor: Tensor | float, zero: Tensor | float) -> Tensor:
        per_unit = self.BINS / self._reach
        bins = (values * (factor * per_unit)).add_(zero * per_unit + self.BINS + 0.5).clamp_(0, 2 * self.BINS)
        # gather runs on every thread, where index_select takes one. A fresh result would cost page faults.
        reused = bins if entries.dtype == bins.dtype else None
        return torch.gather(entries.expand(len(values), -1), 1, bins.long(), out=reused)

    def levels(self, values: Tensor, factor: Tensor | float, zero: Tensor | float) -> Tensor:
        levels = self._look_up(self._levels, values, factor, zero)
        return levels - zero if isinstance(zero, Tensor) or zero else levels

    def codes(self, values: Tensor, zero: Tensor | float) -> Tensor:
        return self._look_up(self._codes, values, 1.0, zero)


class Floats:
    """E4M3. Its precision is the same in every binade, so only one place for the peak is worth trying."""

    lowest, highest, peaks = -E4M3.LARGEST, E4M3.LARGEST, (E4M3.LARGEST,)

    def __init__(self, format: GroupedFormat) -> None:
        self.format = format

    def levels(self, values: Tensor, factor: Tensor | float, zero: Tensor | float) -> Tensor:
        return E4M3.decode(E4M3.encode(values * factor))

    def codes(self, values: Tensor, zero: Tensor | float) -> Tensor:
        return E4M3.encode(values)


Grid = Integers | Table | Floats
