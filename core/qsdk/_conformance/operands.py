"""A case's data, on the host. It depends on nothing but the case."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.case import DTYPES, USUAL_EXPERTS, Case
from qsdk._conformance.draws import Draws
from qsdk._conformance.recipes import EXACT_DATA, make_weight, recipe_format, repeated
from qsdk._errors import InvalidValueError
from qsdk._spec.format import parse_format
from qsdk._spec.state import HEADER, header_tensor
from qsdk._spec.weight import QuantizedWeight, check_values

# Indices outside a stack of nine. Cut to 8, 16 or 32 bits, or counted from the end, some would be inside.
BAD_INDICES = {"next": 9, "negative": -1, "8bit": 2**8 + 1, "16bit": 2**16 + 1, "32bit": 2**32 + 1}
SLAB_ELEMENTS = 2**22  # the oracle holds 24 bytes for each
_PATTERNED = ("positive", "overflow", "cancelling", "long-sum", "extreme-codes")


@dataclass(frozen=True)
class Operands:
    weight: QuantizedWeight
    decoded: tuple[oracle.Dense, ...]  # the weight, or the experts that a stack repeats; or none, to decode it in slabs
    x: Tensor  # [rows, K], or for the backward product [rows, N]
    bias: Tensor | None
    exact: bool
    random_signs: bool
    indices: Tensor | None = None  # of an embedding's rows, or of each token's experts

    @property
    def dense(self) -> oracle.Dense:
        return self.decoded[0]

    def expert(self, index: int, rows: Tensor) -> "Operands":
        decoded = (self.decoded[index % len(self.decoded)],) if self.decoded else ()
        bias = None if self.bias is None else self.bias[index]
        return Operands(self.weight.expert(index), decoded, self.x[rows], bias, self.exact, self.random_signs)

    def decode_if_small(self) -> tuple[oracle.Dense, ...]:
        small = not self.weight.format.experts and self.weight.shape.numel() <= SLAB_ELEMENTS
        return (oracle.decode(self.weight),) if small else ()

    def slabs(self) -> Iterator[tuple[slice, "Operands"]]:
        """Runs of outputs, each with its weight decoded."""
        for outputs, weight in self.weight.slabs(SLAB_ELEMENTS):
            bias = None if self.bias is None else self.bias[outputs]
            yield outputs, dataclasses.replace(self, weight=weight, decoded=(oracle.decode(weight),), bias=bias)

    def saved(self) -> dict[str, Tensor]:
        flags = {"exact": torch.tensor(self.exact), "random_signs": torch.tensor(self.random_signs)}
        return {**self.tensors(), f"weight.{HEADER}": header_tensor(self.weight.format, torch.device("cpu")), **flags}

    @classmethod
    def from_saved(cls, tensors: Mapping[str, Tensor]) -> "Operands":
        format, x = parse_format(tensors[f"weight.{HEADER}"].numpy().tobytes().decode()), tensors["x"]
        weight = QuantizedWeight(format, {name: tensors[f"weight.{name}"] for name in format.parts}, x.dtype)
        check_values(weight)
        flags = (bool(tensors[name].all()) for name in ("exact", "random_signs"))
        return cls(weight, (), x, tensors.get("bias"), next(flags), next(flags), tensors.get("indices"))

    def check_against(self, case: Case) -> None:
        """For a file that was edited."""
        sizes = (case.experts,) * case.stacked + (case.n, case.k)
        shapes = {"weight": sizes, "x": (case.rows, case.n if case.backward else case.k)}
        shapes |= {"bias": sizes[:-1]} if self.bias is not None else {}
        shapes |= {"indices": case.lead} if case.stacked or case.operator == "embedding" else {}
        for name, shape in shapes.items():
            if getattr(getattr(self, name), "shape", None) != shape:
                raise InvalidValueError(f"its case needs {name} of shape {list(shape)}")

    def tensors(self) -> dict[str, Tensor]:
        others = {"x": self.x, "bias": self.bias, "indices": self.indices}
        parts = {f"weight.{name}": tensor for name, tensor in self.weight.tensors.items()}
        return parts | {name: tensor for name, tensor in others.items() if tensor is not None}

    def holding(self, tensors: Mapping[str, Tensor]) -> "Operands":
        """With these in place of some of its `tensors`."""
        own = {**self.tensors(), **tensors}
        changed = dataclasses.replace(self, x=own["x"], bias=own.get("bias"), indices=own.get("indices"))
        if not any(name.startswith("weight.") for name in tensors):
            return changed
        parts = {name: own[f"weight.{name}"] for name in self.weight.tensors}
        weight = QuantizedWeight(self.weight.format, parts, self.weight.dtype)
        each = map(weight.expert, range(len(self.decoded))) if weight.format.experts else [weight]
        return dataclasses.replace(changed, weight=weight, decoded=tuple(map(oracle.decode, each)))


def _new_weight(
    name: str, n: int, k: int, group: int | None, data: str, seed: int
) -> tuple[QuantizedWeight, oracle.Dense]:
    weight = make_weight(name, recipe_format(name, n, k, group), data, seed)
    return weight, oracle.decode(weight)


# Neighbouring cases often share a weight, and making it is the slow part.
_small_weight, _large_weight = (functools.lru_cache(maxsize=count)(_new_weight) for count in (128, 3))


def _weight(case: Case, seed: int) -> tuple[QuantizedWeight, oracle.Dense]:
    make = _small_weight if case.n * case.k <= 2**16 else _large_weight
    return make(case.weight, case.n, case.k, case.group, case.data, seed)


def make_operands(case: Case) -> Operands:
    dtype, exact = DTYPES[case.dtype], case.data in EXACT_DATA

    def draw(name: str, *shape: int) -> Tensor:
        draws = case.draws.of(name)
        return draws.integers(-3, 4, *shape).float() if exact else draws.normal(*shape)

    if case.stacked:  # no power of two is a multiple of the period, so an index that wraps finds another expert
        period = range(min(case.experts, USUAL_EXPERTS))
        weights, decoded = zip(*(_weight(case, USUAL_EXPERTS * case.seed + index + 1) for index in period), strict=True)
        weight = repeated(weights, case.experts)
    else:
        weight, dense = _weight(case, case.seed)
        decoded = (dense,)
    x = _shaped(draw("x", case.rows, case.n if case.backward else case.k), case.data, case.draws.of("sizes"))
    allowed = case.category == "int8" or "int8" in case.words
    if allowed or "unrounded" in case.words:
        format = dataclasses.replace(weight.format, activations="int8" if allowed else "exact")
        weight = QuantizedWeight(format, weight.tensors, dtype)
    rounds = allowed and not case.backward
    if rounds and case.data == "exact":  # a 127 in each block makes its step a power of two, so no input is rounded
        order = weight.tensors.get("permutation", torch.arange(case.k))
        x[:, order[:: oracle.INT8_BLOCK]] = 127
        x[:, order[oracle.INT8_BLOCK : 2 * oracle.INT8_BLOCK]] /= 4
    if case.layout == "expanded":
        x = x[:1].repeat(len(x), 1)
    if shares_inputs(case):
        x = x[:: case.lead[-1]].repeat_interleave(case.lead[-1], 0)
    bias = draw("bias", *weight.shape[:-1]) * 2.0 ** (20 * (case.data == "large-bias")) if case.bias else None
    random_signs = case.data not in _PATTERNED and not (rounds and exact)
    exact &= not rounds or (case.data == "exact" and not getattr(weight.format, "table", False))
    bias = None if bias is None else bias.to(dtype)
    return Operands(weight.to(dtype), decoded, x.to(dtype), bias, exact, random_signs, _indices(case))


def shares_inputs(case: Case) -> bool:
    """Whether each token has one input for all its experts."""
    return case.operator == "matmul_experts" and (
        "shared" in case.words or (case.lead[-1] == 2 and "own" not in case.words)
    )


def _indices(case: Case) -> Tensor | None:
    if not case.stacked and case.operator != "embedding":
        return None
    slots, count = torch.arange(case.rows), case.experts if case.stacked else case.n
    if "spread" in case.words:
        indices = (slots * 5 + case.seed) % count
    elif "one-expert" in case.words:
        indices = torch.full_like(slots, count - 1)
    elif "idle-experts" in case.words:  # none for the first, the last and some between
        indices = (1 + slots % 3 * 2) % count
    elif "uneven" in case.words:  # each expert has half the rows of the one before
        indices = (slots + 1 & -(slots + 1)).log2().long() * 4 % count
    else:  # the last first, and then far apart
        indices = (-1 - case.seed - slots * (count * 5 // 13 | 1)) % count
    for word in case.words & BAD_INDICES.keys():
        indices[len(indices) // 2] = count if word == "next" else BAD_INDICES[word]
    return indices.view(case.lead)


def _shaped(x: Tensor, data: str, draws: Draws) -> Tensor:
    alternating = 1 - 2 * (torch.arange(x.shape[1]) % 2)
    match data:
        case "overflow":  # one group's unscaled sum is past 65504
            x[:] = 4096 * alternating
        case "cancelling":  # the scaled sum passes 65504 and comes back
            x[:] = 512 * alternating
            x[:, x.shape[1] // 2 + 8 :] *= -1
        case "past-float16":  # some true results are, and must come out infinite
            x *= 2.0**14
        case "long-sum":  # a running sum in 16 bits stops growing
            x[:] = alternating
        case "extreme-codes":  # every term is the largest that integers can give
            x[:] = 1 - 2 * (torch.arange(len(x))[:, None] % 2)
        case "huge-weights" | "largest-scales":
            x *= 2.0**-12
        case "huge-inputs" | "tiny-inputs":
            x *= 2.0 ** (80 if data == "huge-inputs" else -80)
        case "faint-inputs":  # 127 over the largest is past float32. No input or term is subnormal, to be flushed.
            x = (x + x.sign() / 4) * 2.0**-124
        case "subnormal-inputs":  # in float16, and so are the results
            x *= 2.0**-18
        case "largest-inputs":
            x = (x * 40000).clamp(-65504, 65504)
        case "tiny" | "subnormal-scales":
            x *= 2.0**12
        case "outliers":
            x[:, ::37] *= 200
        case "spread":  # inputs of every size, as real ones are
            sizes = draws.normal(*x.shape) * (1 + torch.arange(len(x)) % 2)[:, None]
            x *= 2.0 ** sizes.round().clamp(-10, 6)
        case "sparse":  # tiny inputs meet the only weights that are not zero, so rounding them away shows
            x[:, 5::32] *= 2.0**-16
        case "zero-inputs":  # of both signs: whole runs, and a whole row
            x[:, :64] *= 0
            x[1:2] *= 0
        case "positive":
            x.abs_()
        case "nan-row" | "inf-row":
            x[1:2, 0] = x[1:2, -1] = torch.nan if data == "nan-row" else torch.inf
        case "nan-inside":
            x[-1, x.shape[1] * 3 // 7] = torch.nan
    return x
