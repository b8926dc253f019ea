"""Backends that each make one mistake that real kernels make. The suite must catch them all."""

import random
import time

import torch

from qsdk.backend import Backend, unpack_bits, untile

WRONG = {}  # name -> (class, words that a failure must contain, the cases to try first, the only cause to be named)


def wrong(words="", start="", cause=None):
    def add(cls):
        WRONG[cls.__name__] = (cls, words or cause or "", start, cause)
        return cls

    return add


class Right(Backend):
    """A correct backend, in small steps for the others to get wrong."""

    bits = (2, 4, 8)
    features = ("table", "zeros", "offsets", "permutation")

    def codes(self, w):
        return unpack_bits(untile(w.part("codes"), w.shape[0]), w.format.bits, w.shape[1])

    def groups(self, w):
        return torch.arange(w.shape[1]) // w.format.group_size

    def part(self, w, name):
        return untile(w.part(name), w.shape[0]).float()[:, self.groups(w)]

    def zeros(self, w):
        return self.part(w, "zeros") if w.format.zeros else w.format.zero_point

    def levels(self, w):
        return (w.part("table")[self.codes(w)] if w.format.table else self.codes(w).float()) - self.zeros(w)

    def offsets(self, w):
        return self.part(w, "offsets") if w.format.offsets else 0

    def unpermute(self, w, values):
        return values[:, w.part("permutation").argsort()] if w.format.permuted else values

    def values(self, w):
        return self.unpermute(w, self.levels(w) * self.part(w, "scales") + self.offsets(w))

    def dequantize(self, w, dtype):
        return self.values(w).to(dtype)

    def sums(self, x, w):
        return x.float() @ self.values(w).T

    def matmul(self, x, w, bias):
        return (self.sums(x, w) + (0 if bias is None else bias.float())).to(x.dtype)

    def gemv(self, x, w, bias):
        return self.matmul(x, w, bias)


def plain(w):
    return not w.format.offsets and not w.format.permuted


# Liberties that the contract allows. None of these may be accused.


class RoundsEachWeight(Right):
    def sums(self, x, w):
        values = self.values(w)
        rounded = values.to(x.dtype).float()
        return x.float() @ torch.where(rounded.isfinite(), rounded, values).T


class RoundsFactorsAndFoldsZeros(Right):
    def sums(self, x, w):
        def rounded(values):
            fits = (values.abs() >= torch.finfo(x.dtype).tiny) & (values.abs() <= torch.finfo(x.dtype).max)
            return torch.where(fits, values.to(x.dtype).float(), values)

        levels = rounded(w.part("table"))[self.codes(w)] if w.format.table else self.codes(w).float()
        scales = rounded(self.part(w, "scales"))
        shifts = (rounded(self.offsets(w)) if w.format.offsets else 0) - scales * self.zeros(w)
        return x.float() @ self.unpermute(w, levels * scales).T + x.float() @ self.unpermute(w, shifts).T


class SumsInOneChain(Right):
    strided_input = True

    def sums(self, x, w):
        total, values, x = torch.zeros(len(x), w.shape[0]), self.values(w), x.float()
        for k in range(w.shape[1]):
            total.addcmul_(x[:, k, None], values[:, k])
        return total


RIGHT = [Right, RoundsEachWeight, RoundsFactorsAndFoldsZeros, SumsInOneChain]


# Reading the weight


@wrong(cause="nibbles are swapped")
class SwappedNibbles(Right):
    def codes(self, w):
        k = torch.arange(w.shape[1]) ^ (w.format.bits == 4)
        return unpack_bits(untile(w.part("codes"), w.shape[0]), w.format.bits, w.shape[1] + w.shape[1] % 2)[:, k]


@wrong(cause="transposed")
class Transposed(Right):
    def dequantize(self, w, dtype):
        return super().dequantize(w, dtype).T


@wrong(start="n128-k128", cause="transposed")
class TransposedWhenSquare(Right):
    def values(self, w):
        return super().values(w).T if w.shape[0] == w.shape[1] else super().values(w)


@wrong(cause="zero point is off by one (too high)")
class ZerosStoredMinusOne(Right):
    def zeros(self, w):
        return super().zeros(w) + w.format.zeros


@wrong(cause="read as signed")
class SignedBytes(Right):
    def codes(self, w):
        return super().codes(w).to(torch.int8).int()


@wrong(start="asym")
class SignedZeros(Right):
    def zeros(self, w):
        return super().zeros(w).int().to(torch.int8) if w.format.zeros else w.format.zero_point


@wrong()
class AssumesTheMiddleZeroPoint(Right):
    def zeros(self, w):
        return 2 ** (w.format.bits - 1) if w.format.zero_point else super().zeros(w)


@wrong()
class BuiltInNf4Table(Right):
    def levels(self, w):
        from qsdk._spec.tables import NF4

        return torch.tensor(NF4)[self.codes(w)] if w.format.table else super().levels(w)


@wrong(cause="permutation is ignored")
class IgnoresActOrder(Right):
    def unpermute(self, w, values):
        return values


@wrong(cause="permutation is applied backwards")
class InvertsActOrder(Right):
    def unpermute(self, w, values):
        return values[:, w.part("permutation")] if w.format.permuted else values


@wrong(cause="offsets are ignored")
class IgnoresOffsets(Right):
    def offsets(self, w):
        return 0


@wrong()
class ShortGroupTakesThePreviousScale(Right):
    def groups(self, w):
        return super().groups(w).clamp(max=max(0, w.shape[1] // w.format.group_size - 1))


@wrong()
class WrongOnlyForGroupsOf16(Right):
    def groups(self, w):
        return super().groups(w) // 2 * 2 if w.format.group_size == 16 else super().groups(w)


@wrong()
class GroupByShift(Right):
    def groups(self, w):
        size = w.format.group_size
        return super().groups(w) if size == w.shape[1] else torch.arange(w.shape[1]) >> (size - 1).bit_length()


@wrong()
class ScalesInFloat16(Right):
    def part(self, w, name):
        return super().part(w, name).half().float()


@wrong("errors are small")
class DequantizesInBfloat16(Right):
    def dequantize(self, w, dtype):
        if dtype != torch.bfloat16 or not plain(w):
            return super().dequantize(w, dtype)
        return self.levels(w).bfloat16() * self.part(w, "scales").bfloat16()


@wrong("NaN")
class DividesByTheScale(Right):
    def values(self, w):
        return super().values(w) * (self.part(w, "scales") / self.part(w, "scales"))


# Arithmetic


@wrong()
class SumsInFloat16(Right):
    def sums(self, x, w):
        if x.dtype != torch.float16:
            return super().sums(x, w)
        total = torch.zeros(len(x), w.shape[0], dtype=x.dtype)
        for a, b in zip(x.split(16, 1), self.values(w).split(16, 1), strict=True):
            total += (a.float() @ b.T).half()
        return total.float()


@wrong("not finite", "overflow")
class ScaleAppliedLate(Right):
    """Keeps float32's precision, and only float16's range."""

    def sums(self, x, w):
        if x.dtype == torch.float16 and plain(w):
            raw = x[:, : w.format.group_size].float() @ self.levels(w)[:, : w.format.group_size].T
            return torch.where(raw.half().isinf(), raw.half(), super().sums(x, w))
        return super().sums(x, w)


@wrong()
class SplitKPartialsIn16Bits(Right):
    def sums(self, x, w):
        halves = zip(x.chunk(2, 1), self.values(w).chunk(2, 1), strict=True)
        return sum((a.float() @ b.T).to(x.dtype).float() for a, b in halves)


@wrong(cause="as in float16 or TF32")
class Float32AsTf32(Right):
    def sums(self, x, w):
        return super().sums(
            (x.view(torch.int32) + 0x1000 & ~0x1FFF).view(x.dtype) if x.dtype == torch.float32 else x, w
        )


@wrong(cause="x is rounded to bfloat16")
class Float16ThroughBfloat16(Right):
    def sums(self, x, w):
        return super().sums(x.bfloat16() if x.dtype == torch.float16 else x, w)


@wrong(start="inputs", cause="x passes through float16")
class Bfloat16ThroughFloat16(Right):
    def sums(self, x, w):
        return super().sums(x.half() if x.dtype == torch.bfloat16 else x, w)


@wrong(cause="x is quantized to int8")
class QuantizesActivations(Right):
    def sums(self, x, w):
        step = x.float().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        return super().sums((x / step).round() * step, w)


@wrong(start="sparse")
class RoundsInputsToFixedPoint(Right):
    def sums(self, x, w):
        if x.dtype != torch.bfloat16 or not x.isfinite().all():
            return super().sums(x, w)
        step = 2 ** (x.float().abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor() - 14)
        return super().sums((x / step).round() * step, w)


@wrong(start="int8/", cause="x is quantized to int8")
class Int8WithOneScaleARow(Right):
    def sums(self, x, w):
        return QuantizesActivations().sums(x, w) if w.format.activations == "int8" else super().sums(x, w)


@wrong(cause="rounded toward zero")
class TruncatesTheResult(Right):
    def matmul(self, x, w, bias):
        if x.dtype != torch.bfloat16:
            return super().matmul(x, w, bias)
        return (super().matmul(x.float(), w, bias).view(torch.int32) & ~0xFFFF).view(torch.float32).bfloat16()


@wrong(cause="added after the result is rounded")
class AddsBiasAfterRounding(Right):
    def matmul(self, x, w, bias):
        return super().matmul(x, w, None) + (0 if bias is None else bias)


@wrong(cause="bias is not added")
class GemvForgetsBias(Right):
    def gemv(self, x, w, bias):
        return self.matmul(x, w, None)


@wrong("NaN")
class NanSpreadsAcrossRows(Right):
    def sums(self, x, w):
        return super().sums(x, w) + 0 * x.float().max()


@wrong("came out finite")
class HidesNan(Right):
    def sums(self, x, w):
        return super().sums(x.nan_to_num(0, 0, 0), w)


@wrong("different bits", "/repeat/")
class AddsInAnyOrder(Right):
    def sums(self, x, w):
        parts = [a.float() @ b.T for a, b in zip(x.chunk(8, 1), self.values(w).chunk(8, 1), strict=True)]
        return sum(random.sample(parts, len(parts)))


# Shapes and memory


@wrong(cause="are left out")
class DropsTheTailOfK(Right):
    def sums(self, x, w):
        kept = w.shape[1] // 64 * 64
        return x[:, :kept].float() @ self.values(w)[:, :kept].T


@wrong("only in columns 64 to 71")
class DropsTheTailOfN(Right):
    def matmul(self, x, w, bias):
        out, kept = x.new_empty(len(x), w.shape[0]), w.shape[0] // 16 * 16
        out[:, :kept] = super().matmul(x, w, bias)[:, :kept]
        return out


@wrong(cause="from the first row of x")
class GemvAssumesOneRow(Right):
    def gemv(self, x, w, bias):
        return self.matmul(x[:1], w, bias).repeat(len(x), 1)


@wrong()
class WrongOnlyAt13RowsOfBfloat16(Right):
    def sums(self, x, w):
        return super().sums(x.roll(1, 0) if len(x) == 13 and x.dtype == torch.bfloat16 else x, w)


@wrong(start="m577", cause="row of x wraps at 8 bits")
class WrongOnlyAbove256Rows(Right):
    def sums(self, x, w):
        return super().sums(x[torch.arange(len(x)) % 256], w)


@wrong(start="-k11008/", cause="are left out")
class WrongOnlyForLongRows(Right):
    def sums(self, x, w):
        return x[:, :8192].float() @ self.values(w)[:, :8192].T


@wrong()
class IgnoresStrides(Right):
    strided_input = True

    def sums(self, x, w):
        return super().sums(x.as_strided(x.shape, (x.shape[1], 1)), w)


@wrong()
class AssumesAlignment(Right):
    def sums(self, x, w):
        return super().sums(x.as_strided(x.shape, x.stride(), x.storage_offset() // 4 * 4), w)


@wrong("wrote past the end")
class WritesPastTheEnd(Right):
    def matmul(self, x, w, bias):
        out = torch.empty(len(x), w.shape[0], dtype=x.dtype)
        out.as_strided((out.numel() + -w.shape[0] % 16,), (1,)).zero_()
        return out.copy_(super().matmul(x, w, bias))


@wrong("NaN")
class ReadsPastTheEnd(Right):
    def sums(self, x, w):
        beyond = x.as_strided((1,), (1,), x.storage_offset() + x.numel() - (w.shape[1] % 8 == 0))
        return super().sums(x, w) + 0 * beyond


@wrong("changed x")
class PermutesTheInputInPlace(Right):
    def matmul(self, x, w, bias):
        out = super().matmul(x, w, bias)
        x.copy_(x.flip(1))
        return out


@wrong("changed the weight's codes")
class RepacksInForward(Right):
    def gemv(self, x, w, bias):
        out = super().gemv(x, w, bias)
        w.tensors["codes"].bitwise_xor_(0x08080808)
        return out


@wrong("returned")
class AlwaysReturnsFloat32(Right):
    def gemv(self, x, w, bias):
        return super().gemv(x, w, bias).float()


@wrong("required case was declined")
class DeclinesOddSizes(Right):
    def supports(self, call):
        return call.format.shape[1] % 32 == 0 or "K must be a multiple of 32"


# State


@wrong("in place", "/refill/")
class CachesTheWeight(Right):
    def values(self, w):
        codes = w.tensors["codes"]
        if not hasattr(codes, "decoded"):
            codes.decoded = super().values(w)
        return codes.decoded.clone()


@wrong("still holds the weight", start="/free/")
class KeepsTheLastWeight(Right):
    def values(self, w):
        self.last = w
        return super().values(w)


@wrong("output buffer is reused", start="/repeat/")
class ReusesItsOutput(Right):
    def __init__(self):
        self.buffers = {}

    def gemv(self, x, w, bias):
        out = super().gemv(x, w, bias)
        with torch.inference_mode(False):
            return self.buffers.setdefault((out.shape, out.dtype), out.clone()).copy_(out)


@wrong(start="/threads/")
class SharesScratchBetweenThreads(Right):
    def sums(self, x, w):
        self.scratch = x.float().clone()
        time.sleep(0.0002)
        return self.scratch @ self.values(w).T


@wrong()
class BackwardIgnoresScales(Right):
    def matmul_backward(self, grad, w):
        return (grad.float() @ self.levels(w)).to(grad.dtype)


@wrong("in the rows of expert", "experts/")
class GivesEveryExpertTheFirstInput(Right):
    def matmul_experts(self, x, w, experts, bias):
        def product(row, index):
            return self.matmul(row.view(-1, w.shape[2])[:1], w.expert(index), None if bias is None else bias[index])

        tokens = zip(x, experts.tolist(), strict=True)
        return torch.stack([torch.cat([product(row, index) for index in chosen]) for row, chosen in tokens])


@wrong("unprepare did not give back", start="/prepare/")
class PrepareRoundsTheTable(Right):
    def prepare(self, w):
        return {name: w.part(name).clone() for name in w.tensors}

    def unprepare(self, w):
        return {name: w.part(name).clone() if name != "table" else w.part(name).half().float() for name in w.tensors}
