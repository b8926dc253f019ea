"""Few rows in which every pair of levels of two factors meets: a covering array, built greedily."""

import itertools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

Row = dict[str, Any]  # a level for each factor
Factors = Mapping[str, Sequence[Any]]  # each one's levels, of which the first is the plainest
Cost = Callable[[Row], float | None]  # None for a row that is impossible
MOST_COST = 12  # of a row that has a pair and is otherwise plain


def covering(factors: Factors, cost: Cost, about: str | None = None) -> Iterator[Row]:
    """A row costs at most 1, unless one pair alone costs more. With `about`, only that factor's pairs count."""
    pick, plain = random.Random(0), {name: levels[0] for name, levels in factors.items()}
    missing = dict.fromkeys(_pairs(factors, about))
    while missing:
        row = dict(next(reversed(missing)))
        if not (start := _least_with(row, plain, factors, cost)):
            missing.popitem()
            continue
        row, budget = start, max(1, cost(plain | start) or 0)
        for name in pick.sample([name for name in factors if name not in row], len(factors) - len(row)):
            levels = pick.sample(list(factors[name]), len(factors[name]))
            levels.sort(key=lambda level: -sum(_pair(own, (name, level)) in missing for own in row.items()))
            row[name] = next(level for level in levels if (cost(plain | row | {name: level}) or budget + 1) <= budget)
        for one, other in itertools.combinations(row.items(), 2):
            missing.pop(_pair(one, other), None)
        yield {name: row[name] for name in factors}


def _pair(one: tuple[str, Any], other: tuple[str, Any]) -> tuple[tuple[str, Any], ...]:
    return (one, other) if one[0] < other[0] else (other, one)


def _pairs(factors: Factors, about: str | None) -> Iterator[tuple[tuple[str, Any], ...]]:
    """Those of the factors with the most levels come last, and are placed first."""
    names = (pair for pair in itertools.combinations(factors, 2) if about in (None, *pair))
    for one, other in sorted(names, key=lambda pair: len(factors[pair[0]]) * len(factors[pair[1]])):
        yield from (_pair((one, a), (other, b)) for a in factors[one] for b in factors[other])


def _least_with(pair: Row, plain: Row, factors: Factors, cost: Cost) -> Row | None:
    """The pair, with one more level if it needs that to be possible."""
    helped = (pair | {name: level} for name in factors if name not in pair for level in factors[name][1:])
    least = next((row for row in itertools.chain([pair], helped) if cost(plain | row) is not None), None)
    return least if least and (cost(plain | least) or 0) <= MOST_COST else None
