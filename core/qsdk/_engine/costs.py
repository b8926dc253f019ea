"""What a pass costs on this machine, now. It is measured, since it depends on the model, the chip and the load."""

import itertools
import statistics
from collections import deque

Point = tuple[int, float]  # guesses, and seconds
_SAMPLES = 5
_LIFE = 512  # passes, after which a time says little of today's contexts
_FREE_ROWS = 8  # until it is measured, reading the weights is taken to cost as much as this many rows


class Costs:
    """The seconds of a pass, by its number of requests, and of guesses beside their tokens."""

    def __init__(self) -> None:
        self._samples: dict[int, dict[int, deque[float]]] = {}
        self._ages: dict[tuple[int, int], int] = {}
        self._medians: dict[int, dict[int, float]] = {}
        self._passes = 0

    def add(self, requests: int, guesses: int, seconds: float) -> None:
        self._passes += 1
        if self._passes % (_LIFE // 4) == 0:
            self._forget_old()
        samples = self._samples.setdefault(requests, {}).setdefault(guesses, deque(maxlen=_SAMPLES))
        samples.append(seconds)
        self._ages[requests, guesses] = self._passes
        if len(samples) > 1:  # the first time is often slow
            self._medians.setdefault(requests, {})[guesses] = statistics.median_low(samples)

    def plain(self, requests: int) -> float | None:
        """With no guesses, if that has been measured."""
        return self._medians.get(requests, {}).get(0)

    def curve(self, requests: int, most: int) -> list[float]:
        """For each number of guesses up to `most`.

        Each further row costs at least what the one before did. So a time above the line between two others was bad
        luck, and is passed over.
        """
        known, corners = self._medians[requests], list[Point]()
        for point in sorted((count, max(seconds, known[0])) for count, seconds in known.items()):
            while len(corners) > 1 and _slope(corners[-2], corners[-1]) >= _slope(corners[-2], point):
                corners.pop()
            corners.append(point)
        slopes = [_slope(low, high) for low, high in itertools.pairwise(corners) for _ in range(high[0] - low[0])]
        beyond = max([known[0] / (requests + _FREE_ROWS), *slopes[-1:]])
        return list(itertools.accumulate([*slopes, *[beyond] * most][:most], initial=known[0]))

    def _forget_old(self) -> None:
        for requests, guesses in [key for key, age in self._ages.items() if self._passes - age > _LIFE]:
            del self._ages[requests, guesses], self._samples[requests][guesses]
            self._medians.get(requests, {}).pop(guesses, None)


def _slope(low: Point, high: Point) -> float:
    return (high[1] - low[1]) / (high[0] - low[0])
