"""Runs the cases around a failure, to find the smallest that still fails, and what the failure depends on.

They all have the failure's data, or a corner of it: see `draws.py`.
"""

import dataclasses
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

from qsdk._conformance.case import CORE_WEIGHTS, DTYPES, Case
from qsdk._conformance.outcome import FAILED, PASSED, Result
from qsdk._conformance.recipes import recipe_format
from qsdk._conformance.step_operands import is_possible, sizes_in
from qsdk._conformance.steps import STEP_SCENES

SECONDS = 20.0
SEEDS = 3  # a tiny case can pass by chance
ENOUGH = 8  # while one axis is searched the others keep this size, so that a fault still has elements to show in
LARGEST_BLOCK = 256
_PLAIN = {
    "layout": ("contiguous", "a contiguous layout"),
    "bias": (False, "no bias"),
    "group": (None, "the usual group size"),
    "data": ("exact", "exact data"),
}


@dataclasses.dataclass
class Shrunk:
    case: Case
    result: Result
    findings: list[str]


def _kind(result: Result) -> str:
    """So that the search does not wander from one fault to another."""
    found = re.search(r"^raised \D{,20}|process \w+|was declined", result.message)
    return found[0] if found else "wrong"


def _axes(case: Case) -> dict[str, int | str]:
    """By the name of each, its field, its place in `lead`, or a + and the part that it is the size of."""
    if case.category == "steps":
        past = {} if case.operator in ("feed_forward", "advance") or not case.n else {"earlier tokens": "n"}
        return {"batch": 0, "tokens": 1, **past, **{part: f"+{part}" for part in sizes_in(case)}}
    sizes: dict[str, int | str] = {"N": "n", "K": "k"}
    if case.stacked:
        return {**({"tokens": 0, "top": 1} if len(case.lead) == 2 else {}), "E": "experts", **sizes}
    return {**({"M": 0} if len(case.lead) == 1 and case.category != "lifecycle" else {}), **sizes}


def _size(case: Case, axis: int | str) -> int:
    if isinstance(axis, int):
        return case.lead[axis]
    return sizes_in(case)[axis[1:]] if axis.startswith("+") else getattr(case, axis)


def _resized(case: Case, axis: int | str, size: int) -> Case:
    if isinstance(axis, str) and axis.startswith("+"):
        return dataclasses.replace(case, routing=re.sub(rf"(?<![^+])({axis[1:]})\d+", rf"\g<1>{size}", case.routing))
    changes: dict[str, Any] = (
        {"lead": (*case.lead[:axis], size, *case.lead[axis + 1 :])} if isinstance(axis, int) else {axis: size}
    )
    return dataclasses.replace(case, **changes)


def _is_possible(case: Case) -> bool:
    """At some sizes a recipe cannot keep its features: a lattice needs whole blocks, for one."""
    if case.category == "steps":
        return is_possible(case)
    usual, own = (recipe_format(case.weight, case.n, k, case.group) for k in (LARGEST_BLOCK, case.k))
    return own.features == usual.features


def shrink(case: Case, failure: Result, run: Callable[[Case], Result]) -> Shrunk:
    """`run` starts in a new process."""
    if run(case).status == PASSED:
        return Shrunk(case, failure, ["it passes alone in a new process, so it depends on earlier calls, or on chance"])
    search = _Search(case, failure, run)
    findings = [*search.options(), *search.sizes()]
    return Shrunk(*search.smallest(), findings + ["the search ran out of time"] * search.late)


class _Search:
    def __init__(self, case: Case, failure: Result, run: Callable[[Case], Result]) -> None:
        self._run, self._kind, self._deadline = run, _kind(failure), time.monotonic() + SECONDS
        self._verdicts: dict[Case, bool | None] = {case: True}
        self._failures = {case: (case, failure)}
        self.case, self.late, self._least = case, False, dict[int | str, int]()

    def fails(self, case: Case | None) -> bool | None:
        """None if there is no telling: it is impossible, it was declined, it failed in another way, or time is up."""
        if case and case not in self._verdicts and not _is_possible(case) and _is_possible(self.case):
            return None
        if case and case not in self._verdicts:
            self.late |= time.monotonic() > self._deadline
            self._verdicts[case] = None if self.late else self._verdict(case)
        return self._verdicts[case] if case else None

    def _verdict(self, case: Case) -> bool | None:
        for seed in range(SEEDS if case.elements < 2**18 else 1):
            result = self._run(seeded := dataclasses.replace(case, seed=case.seed + seed))
            if result.status == FAILED and _kind(result) == self._kind:
                self._failures[case] = seeded, result
                return True
            if result.status != PASSED:
                return None
        return False

    def adopt(self, case: Case | None) -> bool | None:
        if (fails := self.fails(case)) and case:
            self.case = case
        return fails

    def options(self) -> Iterator[str]:
        if self.case.category in ("large", "huge") and not self.adopt(
            self.case.varied(category="size") if self.case.elements <= 2**24 else None
        ):
            return
        if len(self.case.lead) > 1 and self.case.category != "steps" and not self.case.stacked:
            self.adopt(self.case.varied(lead=(self.case.rows,)))
        yield from self._parts()
        for axis in _axes(self.case).values():
            self.adopt(_resized(self.case, axis, min(ENOUGH, _size(self.case, axis))))
        for name, (value, words) in _PLAIN.items():
            if (name, self.case.category) != ("data", "steps") and self.adopt(
                self.case.varied(**{name: value})
            ) is False:
                yield f"passes with {words}"
        for name, values, words in (("dtype", DTYPES, "in {}"), ("weight", CORE_WEIGHTS, "with {} weights")):
            if passing := [value for value in values if self.fails(self.case.varied(**{name: value})) is False]:
                yield "passes " + words.format(" and ".join(passing))

    def _parts(self) -> Iterator[str]:
        """Leaves out each word of the case that it can."""
        words = self.case.routing.split("+") if self.case.category in ("steps", "pairs") else []
        for word in (word for word in words if word not in ("", "plain", *STEP_SCENES)):
            rest = "+".join(own for own in self.case.routing.split("+") if own != word)
            routing = rest or "plain" * (self.case.category == "steps")
            is_size = word != "int8" and re.fullmatch(r"(?!window|experts|period|latent|inputs)[a-z]+\d+", word)
            if self.adopt(self.case.varied(routing=routing)) is False and not is_size:
                yield f"passes without {word}"

    def sizes(self) -> Iterator[str]:
        for name, axis in _axes(self.case).items() if self.case.category not in ("large", "huge") else ():
            case, given = self.case, _size(self.case, axis)

            def fails(size: int, case: Case = case, axis: int | str = axis) -> bool | None:
                return self.fails(_resized(case, axis, size))

            least = self._least[axis] = _least_failing(given, fails)
            if finding := _rule(name, least, given, fails):
                yield finding
            self.adopt(_resized(case, axis, max(least, min(ENOUGH, given))))

    def smallest(self) -> tuple[Case, Result]:
        for axis, size in self._least.items():
            self.adopt(_resized(self.case, axis, size))
        return self._failures[self.case]


def _least_failing(given: int, fails: Callable[[int], bool | None]) -> int:
    """By doubling and then by halves, so a size that fails alone between two that pass may be missed."""
    high = next((2**power for power in range(given.bit_length()) if fails(2**power)), given)
    low = 1 << (high - 1).bit_length() >> 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fails(middle) else (middle, high)
    return high


def _rule(name: str, least: int, given: int, fails: Callable[[int], bool | None]) -> str | None:
    """What the sizes that were tried show about one axis."""

    def multiples_pass(block: int) -> bool:
        first = least // block + 1 | 1  # odd, so that they are not all multiples of a larger block
        return all(fails(block * count) is False for count in (first, first + 1, first + 2))

    if given % LARGEST_BLOCK and multiples_pass(LARGEST_BLOCK):
        for block in (2**power for power in range(1, LARGEST_BLOCK.bit_length())):
            if given % block and multiples_pass(block) and fails(given + block):
                return f"passes where {name} is a multiple of {block}"
    if least < 2 or fails(least - 1) is not False:
        return f"fails at {name} = 1, passes at 2" if least == 1 and fails(2) is False else None
    later = {size: fails(size) for size in (least + 1, least + 2, 2 * least)}
    if all(later.values()):
        return f"passes at {name} = {least - 1}, fails from {least}"
    passing = ", ".join(str(size) for size, verdict in {least - 1: False, **later}.items() if verdict is False)
    return f"fails at {name} = {least}, passes at {passing}"
