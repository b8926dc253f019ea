"""The stages of a calibration, and the progress that is shown of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from qsdk._progress import track

T = TypeVar("T")
WRITING, MEASURING = "Writing calibration text", "Measuring sensitivity"
SHARING, ROUNDING = "Sharing out the bits", "Calibrating"
_TIMES = {WRITING: 1.0, MEASURING: 3.5, SHARING: 2.7, ROUNDING: 6.7}  # relative, as SmolLM2-1.7B took on a CPU


@dataclass(frozen=True)
class Stages:
    has_budget: bool
    quiet: bool

    def track(self, stage: str, items: Sequence[T], done: int = 0) -> Iterable[T]:
        """The time left is that of all stages, at this one's pace."""
        names = [name for name in _TIMES if self.has_budget or name != SHARING]
        later = sum(_TIMES[name] for name in names[names.index(stage) + 1 :])
        return track(items, None if self.quiet else stage, logged=True, then=later / _TIMES[stage], done=done)
