"""A case's data, on the host. It depends on nothing but the case."""

import dataclasses
import functools
import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.cases import DTYPES, Case
from qsdk._conformance.recipes import EXACT_DATA, make_weight, recipe_format
from qsdk._spec.weight import QuantizedWeight


@dataclass(frozen=True)
class Operands:
    weight: QuantizedWeight
    dense: oracle.Dense
    x: Tensor  # [rows, K], or for the backward product [rows, N]
    bias: Tensor | None
    exact: bool
    random_signs: bool


def _generator(*key: object) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))


@functools.lru_cache(maxsize=2)  # neighbouring cases often share a weight, and decoding it is the slow part
def _weight(name: str, n: int, k: int, group: int | None, data: str, seed: int) -> tuple[QuantizedWeight, oracle.Dense]:
    weight = make_weight(name, recipe_format(name, n, k, group), data, _generator(name, n, k, group, data, seed))
    return weight, oracle.decode(weight)


def make_operands(case: Case) -> Operands:
    generator, dtype, exact = _generator(case.id), DTYPES[case.dtype], case.data in EXACT_DATA
    weight, dense = _weight(case.weight, case.n, case.k, case.group, case.data, case.seed)

    def draw(*shape: int) -> Tensor:
        if exact:
            return torch.randint(-3, 4, shape, generator=generator).float()
        return torch.randn(shape, generator=generator)

    x = draw(math.prod(case.lead), case.n if case.operator == "backward" else case.k)
    alternating = 1 - 2 * (torch.arange(x.shape[1]) % 2)
    match case.data:
        case "overflow":  # one group's unscaled sum is past 65504
            x[:] = 4096 * alternating
        case "cancelling":  # the scaled sum passes 65504 and comes back
            x[:] = 512 * alternating
            x[:, x.shape[1] // 2 + 8 :] *= -1
        case "long-sum":  # a running sum in 16 bits stops growing
            x[:] = alternating
        case "huge-weights":
            x *= 2.0**-12
        case "huge-inputs" | "tiny-inputs":
            x *= 2.0 ** (80 if case.data == "huge-inputs" else -80)
        case "faint-inputs":  # 127 over the largest is past float32. No input or term is subnormal, to be flushed.
            x = (x + x.sign() / 4) * 2.0**-124
        case "tiny":
            x *= 2.0**12
        case "outliers":
            x[:, ::37] *= 200
        case "spread":  # inputs of every size, as real ones are
            x *= 2.0 ** (draw(*x.shape) * (1 + torch.arange(len(x)) % 2)[:, None]).round().clamp(-10, 6)
        case "sparse":  # tiny inputs meet the only weights that are not zero, so rounding them away shows
            x[:, 5::32] *= 2.0**-16
        case "positive":
            x.abs_()
        case "nan-row" | "inf-row":
            x[1, 0] = x[1, -1] = torch.nan if case.data == "nan-row" else torch.inf
    if case.category == "int8":
        weight = QuantizedWeight(dataclasses.replace(weight.format, activations="int8"), weight.tensors, dtype)
        if case.data == "exact":  # a 127 in each block makes its step a power of two, and rounding then changes nothing
            order = weight.tensors.get("permutation", torch.arange(case.k))
            x[:, order[:: oracle.INT8_BLOCK]] = 127
            x[:, order[oracle.INT8_BLOCK : 2 * oracle.INT8_BLOCK]] /= 4
        exact = case.data == "exact" and not getattr(weight.format, "table", False)
    if case.layout == "expanded":
        x = x[:1].repeat(len(x), 1)
    bias = draw(case.n).to(dtype) if case.bias else None
    patterned = case.data in ("positive", "overflow", "cancelling", "long-sum")
    random_signs = not patterned and (case.category != "int8" or case.data not in EXACT_DATA)
    return Operands(weight.to(dtype), dense, x.to(dtype), bias, exact, random_signs)
