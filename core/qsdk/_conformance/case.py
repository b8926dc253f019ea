"""A case describes work; `operands` makes its data and `checks` runs it. Its id says all that there is to it."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from qsdk._conformance.draws import Draws
from qsdk._conformance.recipes import bits_of, recipe
from qsdk._errors import InvalidValueError

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
CORE_WEIGHTS = ("nf4", "int4", "int8")
LAYOUTS = ("transposed", "stepped", "padded", "last-token", "expanded", "unaligned", "fenced", "fenced-front")
DATA = (
    "exact", "random", "positive", "outliers", "spread", "sparse", "long-sum", "cancelling", "nan-row", "inf-row",
    "nan-inside", "overflow", "past-float16", "zero-inputs", "huge-inputs", "tiny-inputs", "faint-inputs",
    "subnormal-inputs", "largest-inputs", "large-bias", "zero-groups", "tiny", "huge-weights", "subnormal-scales",
    "largest-scales", "far-scales", "uneven-scales", "one-sign", "far-zeros", "extreme-codes", "large-table",
    "small-table", "loud", "silent",
)  # fmt: skip
USUAL_EXPERTS = 9
LONG_SIDE = 2200
MAX_ELEMENTS = 2**26  # of the weight, x or the result, in a case that is given by its id alone


def _one_of(words: tuple[str, ...]) -> str:
    return "|".join(sorted(words, key=len, reverse=True))


_ID = re.compile(
    r"(?P<category>\w+)/(?P<operator>[\w-]+)/(?P<weight>[\w-]+?)(?:-g(?P<group>[1-9]\d{0,8})|(?P<row>-row))?/"
    r"(?:m(?P<lead>none|\d{1,9}(?:x\d{1,9}){0,3})-)?n(?P<n>\d{1,9})-k(?P<k>[1-9]\d{0,8})"
    r"(?:-e(?P<experts>[1-9]\d{0,3}))?/"
    rf"(?P<dtype>{_one_of(tuple(DTYPES))})-(?P<data>{_one_of(DATA)})(?:-(?P<layout>{_one_of(LAYOUTS)}))?"
    r"(?:-(?P<routing>[\w+-]{1,200}?))??(?P<bias>-bias)?(?:-seed(?P<seed>\d{1,18}))?",
    re.ASCII,
)


@dataclass(frozen=True)
class Case:
    category: str
    operator: str  # as `jobs.py` and `steps.py` name them, or in the category lifecycle what happens to the layer
    weight: str = "nf4"  # the name of a recipe
    n: int = 72
    k: int = 160
    lead: tuple[int, ...] = (3,)  # the input's shape without its last dimension; for experts, (tokens, top)
    dtype: str = "bf16"
    group: int | None = None
    data: str = "exact"
    layout: str = "contiguous"
    bias: bool = False
    seed: int = 0
    routing: str = ""  # which experts the tokens choose, a step's parts, or a scene of `state.py`; joined by +
    experts: int = USUAL_EXPERTS

    @functools.cached_property
    def id(self) -> str:
        group = {None: "", -1: "-row"}.get(self.group, f"-g{self.group}")
        rows = "" if self.operator == "dequantize" else f"m{'x'.join(map(str, self.lead)) or 'none'}-"
        sizes = f"{rows}n{self.n}-k{self.k}" + f"-e{self.experts}" * (self.experts != USUAL_EXPERTS)
        options = [self.dtype, self.data, self.layout, self.routing, "bias" * self.bias]
        options.append(f"seed{self.seed}" * bool(self.seed))
        tail = "-".join(option for option in options if option not in ("", "contiguous"))
        return f"{self.category}/{self.operator}/{self.weight}{group}/{sizes}/{tail}"

    @classmethod
    def parse(cls, text: str) -> "Case":
        found = _ID.fullmatch(text)
        if found and (recipe(found["weight"]) or (found["category"], found["weight"]) == ("steps", "dense")):
            fields: dict[str, Any] = {name: value for name, value in found.groupdict().items() if value}
            numbers = {name: int(fields[name]) for name in fields.keys() & {"n", "k", "group", "seed", "experts"}}
            if fields.pop("row", None):
                numbers["group"] = -1
            lead = tuple(map(int, re.findall(r"\d+", fields.get("lead", ""))))
            if (case := cls(**{**fields, **numbers, "lead": lead, "bias": "bias" in fields})).id == text:
                return case
        raise InvalidValueError(f"there is no case {text}; --list shows the ids")

    def varied(self, **changes: Any) -> "Case | None":
        """With these changes, and an operator that takes the weight, if there is one."""
        case = dataclasses.replace(self, **changes) if changes else self
        if case.operator == "matmul_4bit" and bits_of(case.weight) != 4:
            return dataclasses.replace(case, operator="linear")
        return None if case.operator == "embedding" and not bits_of(case.weight) else case

    @property
    def draws(self) -> Draws:
        """The same for the cases around it, whatever their sizes and options."""
        return Draws("size" if self.category in ("large", "huge") else self.category, self.seed)

    @property
    def rows(self) -> int:
        return math.prod(self.lead)

    @property
    def words(self) -> set[str]:
        return set(self.routing.split("+"))

    @property
    def stacked(self) -> bool:
        return "experts" in self.operator

    @property
    def backward(self) -> bool:
        return self.operator.endswith("backward")

    @property
    def elements(self) -> int:
        """Of its largest tensor."""
        return max(self.n * self.k * (self.experts if self.stacked else 1), self.rows * max(self.n, self.k))

    @property
    def long(self) -> bool:
        """Whether an emulator leaves it out, unless asked for all."""
        if self.category == "steps":  # there, a number after a part's name is its size
            parts = map(int, re.findall(r"[a-z](\d+)", self.routing))
            queries = self.lead[0] * (self.lead[1] if self.operator != "feed_forward" else 1)
            if self.operator in ("advance", "delta_rule") or "recurrent" in self.words:  # it takes a token at a time
                return self.rows > 14 or max(parts, default=0) > 8
            return (
                max(self.n, self.k, self.rows, self.rows * max(parts, default=0)) > 1000
                or queries > 64
                or "farthest" in self.words
            )
        sized = self.category in ("size", "state", "large", "pairs")
        return sized and (max(self.rows, self.n, self.k) > LONG_SIDE or self.elements > 2**18)

    @property
    def required(self) -> bool:
        """Whether a backend may not decline it. A test pins this set for each API version."""
        return (
            self.category in ("shape", "layout", "dtype", "numerics")
            and self.operator in ("dequantize", "gemv", "matmul_4bit", "linear")
            and self.weight in CORE_WEIGHTS
            and self.dtype != "fp32"
        )


def grid(category: str, **axes: Any) -> Iterator[Case]:
    """Every combination of the axes given as lists. `size` stands for (n, k)."""
    lists = {name: values if isinstance(values, list) else [values] for name, values in axes.items()}
    for values in itertools.product(*lists.values()):
        fields = dict(zip(lists, values, strict=True))
        if "size" in fields:
            fields["n"], fields["k"] = fields.pop("size")
        if fields["operator"] == "dequantize":
            fields.update(lead=(), bias=False)
        if case := Case(category, **fields).varied():
            yield case


def rows(*counts: int) -> list[tuple[int, ...]]:
    return [(count,) for count in counts]


def kernels(category: str, few: int = 2, many: int = 37, **axes: Any) -> Iterator[Case]:
    """The three operators, each at a row count that reaches the kernel it stands for."""
    yield from grid(category, operator="dequantize", **axes)
    yield from grid(category, operator="gemv", lead=(few,), **axes)
    yield from grid(category, operator="matmul_4bit", lead=(many,), **axes)
