"""Device functions that decode a codebook weight. `w` and `F` come from `arguments.describe`."""

import triton
import triton.language as tl

from qsdk_backends._triton.bits import locate, real, straddling


@triton.jit
def _fields(streams, stream, index, count, mask, BITS: tl.constexpr):
    """Field `index` of a stream of `count`, with whatever follows it in the higher bits."""
    words = count // 32 * BITS + (count % 32 * BITS + 31) // 32
    word, bit = locate(index, BITS)
    place = streams + stream * words + word
    return straddling(
        tl.load(place, mask=mask, other=0), tl.load(place + 1, mask=mask & (word + 1 < words), other=0), bit
    )


@triton.jit
def _entries(table, book, fields, outputs, mask, BITS: tl.constexpr, LENGTH: tl.constexpr, F: tl.constexpr):
    vector = (book << BITS) + (fields & ((1 << BITS) - 1))
    return real(tl.load(table + vector * LENGTH + outputs % LENGTH, mask=mask, other=0), F)


@triton.jit
def codebook_values(w, outputs, columns, F: tl.constexpr):
    inside = (outputs < w.n) & (columns < w.k)
    width, own = (w.k - F.outlier_columns) // F.codebooks, tl.maximum(columns - F.outlier_columns, 0)
    book, mask = (own // width).to(tl.int64), inside & (columns >= F.outlier_columns)
    stream = (outputs // F.vector_length).to(tl.int64) * F.codebooks + book
    fields = _fields(w.indices, stream, own % width, width, mask, F.index_bits + F.residual_bits)
    weights = _entries(w.centroids, book, fields, outputs, mask, F.index_bits, F.vector_length, F)
    if w.residuals is not None:
        fields >>= F.index_bits
        weights += _entries(w.residuals, book, fields, outputs, mask, F.residual_bits, F.vector_length, F)
    if w.outlier_indices is not None:
        mask, stream = inside & (columns < F.outlier_columns), (outputs // F.outlier_length).to(tl.int64)
        fields = _fields(w.outlier_indices, stream, columns, F.outlier_columns, mask, F.outlier_bits)
        weights += _entries(w.outlier_centroids, 0, fields, outputs, mask, F.outlier_bits, F.outlier_length, F)
    if w.column_scales is not None:
        if w.permutation is not None:
            columns = tl.load(w.permutation + columns, mask=columns < w.k, other=0)
        mask = (columns >= 0) & (columns < w.k)
        weights *= real(tl.load(w.column_scales + columns, mask=mask, other=0), F)
        weights += real(tl.load(w.column_offsets + columns, mask=mask, other=0), F)
    return weights
