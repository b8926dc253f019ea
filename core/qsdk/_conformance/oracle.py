"""What the operators mean, in float64, and how far from it a backend may be. docs/spec.md derives the bounds.

It reads the stored bytes with numpy, and shares no code with the packer or with any backend.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from qsdk._dispatch.interface import InputRounding
from qsdk._ops.operators import LINEAR
from qsdk._spec.format import CodebookFormat, Format, GroupedFormat
from qsdk._spec.lattices import LATTICES
from qsdk._spec.weight import QuantizedWeight

Array = np.ndarray
UNIT_ROUNDOFF = {torch.float32: 2.0**-24, torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}
# What underflow may cost: half of float16's last place, or a float32 subnormal flushed to zero.
UNDERFLOW = {torch.float32: 2.0**-126, torch.bfloat16: 2.0**-126, torch.float16: 2.0**-25}
SUM_ROUNDOFF = 2.0**-23  # twice float32's, because matrix units truncate their sums
INT8_BLOCK = 32
_E4M3 = np.array([s * ((e > 0) + f / 8) * 2.0 ** (max(e, 1) - 7) for s in (1, -1) for e in range(16) for f in range(8)])
SIGMAS = 7  # by Hoeffding's inequality, a right element fails less than once in 10**10


@dataclass(frozen=True)
class Dense:
    """A weight's true values, with the two magnitudes that its error bounds need. All are [N, K]."""

    values: Array
    rounded: Array  # the sum of the terms that a product may round to the input's dtype
    reach: Array  # the largest that any term of a sum can be, before a zero point cancels it

    @property
    def T(self) -> Dense:
        return Dense(self.values.T, self.rounded.T, self.reach.T)


def numbers(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def rounded(values: Array, dtype: torch.dtype) -> Array:
    return numbers(torch.tensor(values, dtype=dtype))


def arrays(weight: QuantizedWeight) -> dict[str, Array]:
    """With an integer for each real."""
    stored = {name: tensor.detach().cpu().numpy() for name, tensor in weight.tensors.items()}
    return {name: a.view("<i2") if weight.format.parts[name].dtype.itemsize == 2 else a for name, a in stored.items()}


def decode(weight: QuantizedWeight) -> Dense:
    return decode_arrays(weight.format, arrays(weight))


def decode_arrays(format: Format, stored: Mapping[str, Array]) -> Dense:
    assert isinstance(format, GroupedFormat | CodebookFormat)
    terms = _grouped(format, stored) if isinstance(format, GroupedFormat) else _codebook(format, stored)
    if format.permuted:
        terms = [term[:, np.argsort(stored["permutation"])] for term in terms]
    return Dense(*terms)


def _codebook(format: CodebookFormat, stored: Mapping[str, Array]) -> list[Array]:
    n, k = format.shape
    outputs = np.arange(n)[:, None]

    def look_up(table: str, book: int, indices: Array) -> Array:
        vectors = _reals(stored[table], format.value_type)[book]
        return vectors[indices[outputs[:, 0] // vectors.shape[1]], outputs % vectors.shape[1]]

    main, residual = np.zeros((n, k)), np.zeros((n, k))
    start, width = format.outlier_columns, format.codebook_columns
    if start:
        fields = _fields(stored["outlier_indices"], format.outlier_bits, start)
        main[:, :start] = look_up("outlier_centroids", 0, fields)
    for book in range(format.codebooks):
        columns = slice(start + book * width, start + (book + 1) * width)
        fields = _fields(stored["indices"][:, book], format.index_bits + format.residual_bits, width).astype(np.int64)
        main[:, columns] = look_up("centroids", book, fields % 2**format.index_bits)
        if format.residual_bits:
            residual[:, columns] = look_up("residuals", book, fields // 2**format.index_bits)
    scale, offset = np.ones(k), np.zeros(k)
    if format.normalized:
        own = stored["permutation"] if format.permuted else np.arange(k)
        scale, offset = (_reals(stored[name], format.value_type)[own] for name in ("column_scales", "column_offsets"))
    size = (np.abs(main) + np.abs(residual)) * np.abs(scale)
    return [(main + residual) * scale + offset, (1 + format.normalized) * size + np.abs(offset), size + np.abs(offset)]


def _grouped(format: GroupedFormat, stored: Mapping[str, Array]) -> list[Array]:
    n, k = format.shape

    def matrix(name: str) -> Array:
        return stored[name].swapaxes(1, 2).reshape(-1, stored[name].shape[1])[:n]

    def spread(values: Array, size: int) -> Array:
        return values.repeat(size, 1)[:, :k] if size < k else values

    def factor(name: str) -> Array:
        if not format.super_size:
            return spread(_reals(matrix(name), format.scale_type), format.group_size)
        wide = _reals(matrix(f"super_{name}"), format.scale_type)
        narrow = _E4M3[matrix(name)] if format.narrow_type == "e4m3" else matrix(name)
        narrow = 2.0 * _fields(narrow, 4, k // format.group_size) + 1 if format.lattice else narrow
        return spread(narrow, format.group_size) * spread(wide, format.super_size)

    table = _reals(stored["table"], "float32") if format.table else np.arange(2.0**format.bits)
    codes = _on_lattice(format, matrix("codes")) if format.lattice else _fields(matrix("codes"), format.bits, k)
    level = (_E4M3 if format.float_codes else table)[codes]
    zero = spread(matrix("zeros"), format.group_size) if format.zeros else np.float64(format.zero_point)
    scale = factor("scales")
    offset = factor("offsets") if format.offsets else np.float64(0)
    scaled = scale * (level - zero)
    rounded = np.abs(scaled) + np.abs(offset) + (np.abs(scale * level) if format.table else 0)
    reach = np.abs(scale) * (np.abs(level) if format.float_codes else np.abs(table).max() + zero) + np.abs(offset)
    return [scaled + offset, rounded, reach + np.zeros(k) if reach.shape[1] < k else reach]


def _on_lattice(format: GroupedFormat, words: Array) -> Array:
    lattice, within = LATTICES[format.lattice], np.arange(256)
    blocks = words.reshape(len(words), -1, lattice.words)
    indices = _fields(blocks, lattice.index_bits, 256 // lattice.length)[..., within // lattice.length]
    codes = np.array(lattice.points)[indices] >> 4 * (within % lattice.length) & 15
    if lattice.signed:
        codes += 8 * _fields(blocks[..., -8:], 1, 256)[..., within // 32 * 32 + within % 8 * 4 + within % 32 // 8]
    return codes.reshape(len(words), -1)


def _fields(words: Array, bits: int, count: int) -> Array:
    """Field i is bits [i * bits, (i + 1) * bits) of each row, read as one little-endian number."""
    stream = np.unpackbits(np.ascontiguousarray(words, "<i4").view(np.uint8), axis=-1, bitorder="little")
    fields = np.zeros((*words.shape[:-1], count), np.uint8 if bits <= 8 else np.int64)
    for bit in range(bits):
        fields |= stream[..., bit : count * bits : bits].astype(fields.dtype) << bit
    return fields


def _reals(patterns: Array, kind: str) -> Array:
    if kind == "e8m0":
        return 2.0 ** (patterns.astype(np.float64) - 127)
    if kind == "bfloat16":
        patterns, kind = patterns.astype(np.int32) << 16, "float32"
    return np.ascontiguousarray(patterns).view(kind).astype(np.float64)


def dequantize_bound(weight: Dense, dtype: torch.dtype) -> Array:
    arithmetic = 3 * UNIT_ROUNDOFF[torch.float32] * weight.rounded
    return arithmetic + UNIT_ROUNDOFF[dtype] * (np.abs(weight.values) + arithmetic) + UNDERFLOW[dtype]


def product(x: Array, values: Array, bias: Array | None) -> Array:
    return LINEAR.oracle(*(None if a is None else torch.from_numpy(a) for a in (x, values, bias))).numpy()


def product_bound(x: Array, weight: Dense, bias: Array | None, dtype: torch.dtype, random_signs: bool) -> Array:
    """The contract's bound on each element. It is much tighter if x's signs are independent coin flips."""
    u, depth = UNIT_ROUNDOFF[dtype], x.shape[1] + 8  # 8 more roundings for decoding, scaling and the bias
    weight_error = u * (1 + u) * weight.rounded + UNDERFLOW[dtype]
    added = 0 if bias is None else np.abs(bias)
    error = _times(np.abs(x), weight_error + depth * SUM_ROUNDOFF * weight.reach)
    if random_signs:
        spread = np.sqrt(_times(x**2, (weight_error + depth**0.5 * SUM_ROUNDOFF * weight.reach) ** 2))
        error = np.minimum(error, SIGMAS * spread)
    error = error + (depth**0.5 if random_signs else depth) * SUM_ROUNDOFF * added
    return error + u * (np.abs(product(x, weight.values, bias)) + error) + UNDERFLOW[dtype]


def int8_allowance(x: Array, weight: QuantizedWeight, dense: Dense, random_signs: bool) -> Array:
    """What activations="int8" adds to the bound, for x's own rounding and the table's."""
    x_error = _run_peaks(x, weight, INT8_BLOCK) / 254 * (1 + 2.0**-10)
    table_error = dense.reach / 125 * getattr(weight.format, "table", False)
    return _allowance([(x_error, np.abs(dense.values) + table_error), (np.abs(x), table_error)], random_signs)


def rounding_allowance(
    x: Array, weight: QuantizedWeight, dense: Dense, rounding: InputRounding, random_signs: bool
) -> Array:
    """What a backend's declared rounding of x adds. A zero point or an offset may meet the unrounded x."""
    format = weight.format
    shifted = isinstance(format, GroupedFormat) and (
        format.zeros or format.offsets or format.zero_point != (0 if format.table else 2 ** (format.bits - 1))
    )
    x_error = _run_peaks(x, weight, rounding.run) * rounding.fraction
    return _allowance([(x_error, dense.reach if shifted else np.abs(dense.values))], random_signs)


def _run_peaks(x: Array, weight: QuantizedWeight, run: int) -> Array:
    """For each input, the largest magnitude in its run of stored columns."""
    k = x.shape[1]
    order = arrays(weight)["permutation"] if weight.format.permuted else np.arange(k)
    peaks = np.maximum.reduceat(np.abs(x[:, order]), np.arange(0, k, run), axis=1)
    return peaks[:, np.argsort(order) // run]


def _allowance(factors: list[tuple[Array, Array]], random_signs: bool) -> Array:
    # Rounding x is symmetric about zero, so its errors have random signs if x does.
    worst = sum(_times(inputs, weights) for inputs, weights in factors)
    spread = sum(np.sqrt(_times(inputs**2, weights**2)) for inputs, weights in factors)
    return (1 + 2.0**-7) * np.minimum(worst, SIGMAS * spread if random_signs else np.inf)


def _times(x: Array, matrix: Array) -> Array:
    # Through torch, because numpy's BLAS has threads of its own, which would spin against the backend's.
    return (torch.from_numpy(x) @ torch.from_numpy(matrix).T).numpy()
