"""More wrong backends: slips in the optional methods, past a size, on rare values, and in state that is kept."""

import collections
import ctypes
import dataclasses
import itertools
import threading
import time
import weakref

import torch

from keepers import Keeper, WholeKeeper
from qsdk.backend import Cache, ComposedDecoder, QuantizedWeight, State
from wrong_backends import RIGHT, Right, wrong


def at_address(tensor):
    """A function that gives the tensor's memory, and does not keep it alive."""
    if tensor is None:
        return lambda: None
    memory, dtype, shape = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), tensor.dtype, tensor.shape
    return lambda: torch.frombuffer(memory, dtype=dtype).view(shape)


class MoreScales(Right):
    features = (*Right.features, "super_scales", "e8m0")

    def part(self, w, name):
        if not w.format.super_size or name == "zeros":
            stored = super().part(w, name)
            return 2 ** (stored - 127) if w.format.scale_type == "e8m0" and name != "zeros" else stored
        wide = w.part(f"super_{name}").float().transpose(1, 2).flatten(0, 1)[: w.shape[0]]
        return super().part(w, name) * wide[:, torch.arange(w.shape[1]) // w.format.super_size]


class Whole(MoreScales):
    """A correct backend with every optional method but a layout of its own."""

    def hold(self, name, tensor):
        return at_address(tensor)

    def bind(self, x, w, bias):
        parts, format, dtype = {name: self.hold(name, t) for name, t in w.tensors.items()}, w.format, w.dtype
        own_bias, shape = self.hold("bias", bias), (*x.shape[:-1], w.shape[0])

        def product(x):
            weight = QuantizedWeight(format, {name: part() for name, part in parts.items()}, dtype)
            return self.matmul(x.view(-1, x.shape[-1]), weight, own_bias()).view(shape)

        return product

    def embedding(self, indices, w, dtype):
        if (indices < 0).any():
            raise IndexError
        return self.dequantize(w, dtype)[indices]

    def matmul_backward(self, grad, w):
        return (grad.float() @ self.values(w)).to(grad.dtype)

    def matmul_experts(self, x, w, experts, bias):
        x = (x if x.dim() == 3 else x[:, None]).expand(*experts.shape, -1)
        out = x.new_full((*experts.shape, w.shape[1]), torch.nan)
        for index in (index for index in experts.unique().tolist() if 0 <= index < w.shape[0]):
            out[experts == index] = self.one_expert(x[experts == index], w, index, bias)
        return out

    def one_expert(self, x, w, index, bias):
        return self.matmul(x, w.expert(index), None if bias is None else bias[index])

    def new_cache(self, step, dtype, blocks):
        return Cache(step, dtype, blocks)

    def bind_decoder(self, *arguments):
        return ComposedDecoder(*arguments)


class Repacks(MoreScales):
    """Its own layout has every tensor backwards."""

    def prepare(self, w):
        return {name: t.view(torch.uint8).flatten().flip(0) for name, t in w.tensors.items()}

    def unprepare(self, w):
        parts = w.format.as_saved().parts
        return {name: t.flip(0).view(parts[name].dtype).view(parts[name].shape) for name, t in w.tensors.items()}

    def values(self, w):
        return super().values(
            QuantizedWeight(w.format.as_saved(), self.unprepare(w), w.dtype) if w.format.layout else w
        )


RIGHT += [Whole, Repacks, Keeper, WholeKeeper]


# bind


@wrong("output buffer is reused", "state/bound")
class BoundCallReusesItsOutput(Whole):
    buffers = 1

    def bind(self, x, w, bias):
        product = super().bind(x, w, bias)
        ring = itertools.cycle([x.new_empty(*x.shape[:-1], w.shape[0]) for _ in range(self.buffers)])
        return lambda x: next(ring).copy_(product(x))


@wrong("output buffer is reused", "state/bound")
class BoundCallHasARingOfOutputs(BoundCallReusesItsOutput):
    buffers = 64


@wrong("written to bias", "rewritten")
class BindConvertsTheBiasOnce(Whole):
    copied = "bias"

    def hold(self, name, tensor):
        return tensor.clone().clone if name == self.copied and tensor is not None else at_address(tensor)


@wrong("written to weight.table", "rewritten")
class BindCopiesTheTable(BindConvertsTheBiasOnce):
    copied = "table"


@wrong("bound function still holds", "released")
class BindKeepsTheTensors(Whole):
    def hold(self, name, tensor):
        return lambda: tensor


@wrong("at a new address", "state/bound/nf4/m19-n40-k96/bf16-random-kept")
class BindKeepsTheAddressOfX(Whole):
    def bind(self, x, w, bias):
        product, first = super().bind(x, w, bias), at_address(x)
        return lambda x: product(first())


@wrong("function that bind gave", "shape/")
class BoundCallFlattensItsResult(Whole):
    def bind(self, x, w, bias):
        product = super().bind(x, w, bias)
        return lambda x: product(x).view(-1, w.shape[0])


@wrong("function that bind gave", "/gptq/", cause="bias is not added")
class BindForgetsTheBiasWithActOrder(Whole):
    def bind(self, x, w, bias):
        return super().bind(x, w, None if w.format.permuted else bias)


# A path that starts at a size


@wrong(start="-k2048/", cause="bias is added twice")
class EachHalfOfALongSumAddsTheBias(Whole):
    def matmul(self, x, w, bias):
        return super().matmul(x, w, bias if bias is None or w.shape[1] < 2048 else 2 * bias)


@wrong("only in rows 1024 to", "m1100")
class RowsPast1024StayZero(Whole):
    def matmul(self, x, w, bias):
        return super().matmul(x, w, bias).index_fill(0, torch.arange(len(x))[1024:], 0)


@wrong(start="-k4096/fp16")
class WrongOnlyAtAnEvenKOfFloat16(Whole):
    def sums(self, x, w):
        return super().sums(x.roll(1, 1) if w.shape[1] % 4096 == 0 and x.dtype == torch.float16 else x, w)


@wrong(start="m1030-n1088", cause="bias is not added")
class ABlasPathForgetsTheBias(Whole):
    def matmul(self, x, w, bias):
        return super().matmul(x, w, None if min(len(x), *w.shape) >= 512 else bias)


@wrong(start="size/backward")
class BackwardStopsAt4096Outputs(Whole):
    def matmul_backward(self, grad, w):
        return (grad[:, :4096].float() @ self.values(w)[:4096]).to(grad.dtype)


@wrong("in the rows of expert", "size/matmul_experts")
class AnExpertHasRoomFor128Tokens(Whole):
    def one_expert(self, x, w, index, bias):
        return super().one_expert(x, w, index, bias).index_fill(0, torch.arange(len(x))[128:], 0)


# A narrow index


@wrong(start="n65600", cause="weight's row wraps at 16 bits")
class TheOutputsIndexHas16Bits(Whole):
    def sums(self, x, w):
        return super().sums(x, w)[:, torch.arange(w.shape[0]) % 2**16]


@wrong("in the rows of expert", "-e384", "wraps at 8 bits")
class TheExpertsIndexHas8Bits(Whole):
    def one_expert(self, x, w, index, bias):
        return super().one_expert(x, w, index % 256, bias)


@wrong(start="/gptq/m1-n8-k65600")
class ThePermutationHas16Bits(Whole):
    def unpermute(self, w, values):
        if not w.format.permuted:
            return values
        return torch.zeros_like(values).index_add(1, w.part("permutation") % 2**16, values)


@wrong(start="m5-n65600", cause="weight's row wraps at 16 bits")
class TheEmbeddingsIndexHas16Bits(Whole):
    def embedding(self, indices, w, dtype):
        super().embedding(indices, w, dtype)
        return super().embedding(indices % 2**16, w, dtype)


# Rare values


@wrong(start="subnormal-scales", cause="subnormal scales are flushed")
class FlushesSubnormalScales(Whole):
    def part(self, w, name):
        values = super().part(w, name)
        flushes = name == "scales" and w.format.scale_type == "float16" and not w.format.super_size
        return values * (values.abs() >= 2.0**-14) if flushes else values


@wrong(start="subnormal-inputs", cause="subnormal inputs are flushed")
class FlushesSubnormalInputs(Whole):
    def sums(self, x, w):
        return super().sums(x * (x.abs() >= 2.0**-14) if x.dtype == torch.float16 else x, w)


@wrong(start="past-float16", cause="is clamped")
class SaturatesItsResult(Whole):
    def matmul(self, x, w, bias):
        out, largest = super().matmul(x.float(), w, bias), torch.finfo(x.dtype).max
        return torch.where(out.isfinite(), out.clamp(-largest, largest), out).to(x.dtype)


@wrong(start="large-bias")
class TheBiasPassesThroughFloat16(Whole):
    def matmul(self, x, w, bias):
        return super().matmul(x, w, bias.half() if bias is not None and x.dtype == torch.bfloat16 else bias)


@wrong("outside the stack", "experts/")
class ClampsABadExpert(Whole):
    def matmul_experts(self, x, w, experts, bias):
        return super().matmul_experts(x, w, experts.clamp(0, w.shape[0] - 1), bias)


@wrong("outside the stack", "32bit")
class ChecksAnExpertAfterNarrowingIt(Whole):
    def matmul_experts(self, x, w, experts, bias):
        return super().matmul_experts(x, w, experts.int().long(), bias)


@wrong("no IndexError", "negative")
class EmbeddingCountsFromTheEnd(Whole):
    def embedding(self, indices, w, dtype):
        return self.dequantize(w, dtype)[indices]


@wrong("embedding returned", "/embedding/")
class EmbeddingIgnoresTheDtype(Whole):
    def embedding(self, indices, w, dtype):
        return super().embedding(indices, w, torch.float32)


# State that is kept between calls, weights and threads


@wrong(start="state/")
class CachesTheTableByFormat(Whole):
    def __init__(self):
        self.tables = {}

    def levels(self, w):
        if not w.format.table:
            return super().levels(w)
        return self.tables.setdefault(w.format, w.part("table").clone())[self.codes(w)] - self.zeros(w)


@wrong("written to x", "rewritten")
class CachesTheConvertedInput(Whole):
    key = None

    def sums(self, x, w):
        if (key := (x.data_ptr(), x.shape, x.dtype, x._version, w.tensors["codes"].data_ptr())) != self.key:
            self.key, self.wide = key, x.float().clone()
        return self.wide @ self.values(w).T


@wrong("after a call with NaN", "neighbours")
class LeavesOldInputsInItsPadding(Whole):
    def __init__(self):
        self.scratch = collections.defaultdict(lambda: torch.zeros(256))

    def sums(self, x, w):
        if w.shape[1] > 256:
            return super().sums(x, w)
        scratch = self.scratch[threading.get_ident()]
        scratch[: w.shape[1]] = x[-1].float().roll(w.shape[1] // 2)
        return super().sums(x, w) + 0 * scratch[w.shape[1] :].sum()


@wrong("in call", "many", "bias is not added")
class SwitchesToAWrongKernelOnceWarm(Whole):
    last, count = None, 0

    def gemv(self, x, w, bias):
        self.last, self.count = x.data_ptr(), self.count * (self.last == x.data_ptr()) + 1
        return super().gemv(x, w, bias if self.count < 100 else None)


@wrong("several threads", "state/dequantize/nf4/n40-k96/bf16-random-threads")
class DequantizesThroughSharedScratch(Whole):
    def dequantize(self, w, dtype):
        self.scratch = self.values(w)
        time.sleep(0.0002)
        return self.scratch.to(dtype, copy=True)


@wrong("set_num_threads(3)", "thread-counts")
class DropsWhatItsThreadsCannotShareEvenly(Whole):
    def sums(self, x, w):
        shared = w.shape[0] - w.shape[0] % torch.get_num_threads()
        return super().sums(x, w).index_fill(1, torch.arange(shared, w.shape[0]), 0)


@wrong("flushes subnormals")
class LeavesSubnormalsFlushed(Whole):
    def gemv(self, x, w, bias):
        torch.set_flush_denormal(True)
        return super().gemv(x, w, bias)


@wrong("after prepare", "twins")
class PreparesIntoOneWorkspace(Repacks):
    def __init__(self):
        self.workspace = {}

    def prepare(self, w):
        own = super().prepare(w)
        return {**own, "scales": self.workspace.setdefault(w.format, own["scales"]).copy_(own["scales"])}


@wrong("activate was called again", "reactivated")
class ActivateClearsItsWorkspace(Repacks):
    def __init__(self):
        self.made = weakref.WeakValueDictionary()

    def activate(self):
        for tensor in self.made.values():
            tensor.zero_()

    def prepare(self, w):
        own = super().prepare(w)
        own["codes"] = own["codes"].clone()
        self.made[id(own["codes"])] = own["codes"]
        return own


# The decoder and its cache


def steps_with(words, start):
    """Makes a wrong backend of a subclass of ComposedDecoder, of Cache or of State."""

    def add(cls):
        method = "new_cache" if issubclass(cls, Cache) else "new_state" if issubclass(cls, State) else "bind_decoder"
        wrong(words, start)(type(cls.__name__, (Whole,), {method: lambda self, *arguments: cls(*arguments)}))
        return cls

    return add


class Attending(Cache):
    """It attends as `changed` has the step."""

    def attend(self, queries, batch):
        step, self.step = self.step, dataclasses.replace(self.step, **self.changed(batch))
        batch.table = lambda window: type(batch).table(batch, step.window)
        try:
            return super().attend(queries, batch)
        finally:
            self.step = step


@steps_with("are wrong", "attention/int4/m1x1-n4200")
class AttendsToTheLast4096Keys(Attending):
    def changed(self, batch):
        return {"window": self.step.window or 4096}


@steps_with("are wrong", "attention/int4")
class SeesOneKeyTooFewOfAWindow(Attending):
    def changed(self, batch):
        return {"window": max(1, self.step.window - 1) if self.step.window else 0}


@steps_with("are wrong", "attend/int4/m3x1-n600")
class CountsASinkInEachRunOf512Keys(Attending):
    def changed(self, batch):
        runs = 1 + batch.spans[0].end // 512
        return {} if self.step.sinks is None else {"sinks": self.step.sinks + torch.tensor(runs).log()}


@steps_with("are wrong", "attend/int4/m2x1")
class HoldsEightHeadsForAKeyHead(Cache):
    def attend(self, queries, batch):
        grouped = super().attend(queries, batch).unflatten(1, (self.step.key_heads, -1))
        return grouped.index_fill(2, torch.arange(grouped.shape[2])[8:], 0).flatten(1, 2)


@steps_with("are wrong", "attend/int4")
class TakesBlocksToLieInOrder(Cache):
    def attend(self, queries, batch):
        table = batch.table(self.step.window)
        batch.table = lambda window: (table[:, :1] + torch.arange(batch.width)).clamp(max=self.blocks - 1)
        return super().attend(queries, batch)


@steps_with("are wrong", "attend/int4")
class MultipliesWhatItDoesNotSeeByZero(Cache):
    def attend(self, queries, batch):
        last = batch.slots(self.step.window)[-1] | 15
        return super().attend(queries, batch) + 0 * self.read(last[None])[1].sum().to(queries.dtype)


@steps_with("outside the slots", "write_cache/int4")
class ClearsABlockBeforeWritingToIt(Cache):
    def write(self, keys, values, batch):
        self.keys[batch.slots(self.step.window) & ~15] = 0
        super().write(keys, values, batch)


@steps_with("read back", "write_cache/int4")
class SharesAScaleBetweenKeysAndValues(Cache):
    def write(self, keys, values, batch):
        super().write(keys, values, batch)
        if self.scales is not None:
            self.scales[..., 1] = self.scales[..., 0]


@steps_with("are wrong", "fp32-loud-fenced-heads")
class TakesTheSoftmaxOfRawScores(Cache):
    def attend(self, queries, batch):
        keys = self.read(batch.slots(self.step.window))[0].repeat_interleave(self.step.heads // self.step.key_heads, 1)
        overflows = (torch.einsum("qhd,khd->qk", queries.float(), keys.float()) * self.step.scale).exp().isinf().any()
        return super().attend(queries, batch) * (torch.nan if overflows and not self.step.softcap else 1)


@steps_with("are wrong", "fp16-loud")
class SquaresInTheInputsDtype(ComposedDecoder):
    def add_and_norm(self, x, update, post_norm, norm):
        summed, normed = super().add_and_norm(x, update, post_norm, norm)
        return summed, normed * summed.square().isfinite().all(-1, keepdim=True)


@steps_with("written to the steps' tensors", "rewritten")
class ConvertsANormsWeightOnce(ComposedDecoder):
    def __init__(self, decoder, *rest):
        *steps, last = decoder.steps
        copied = dataclasses.replace(last, weight=last.weight.clone()) if steps else last
        super().__init__(dataclasses.replace(decoder, steps=(*steps, copied)), *rest)


@steps_with("output buffer is reused", "growing")
class StepsReuseTheirOutput(ComposedDecoder):
    def compute(self, batch):
        out = super().compute(batch)
        return vars(self).setdefault(str(out.shape), out).copy_(out)


@steps_with("are wrong", "growing")
class KeepsTheFirstAngles(ComposedDecoder):
    def rotate(self, step, queries, keys, angles):
        return super().rotate(step, queries, keys, vars(self).setdefault(f"{id(step)} {angles.shape}", angles))


@steps_with("are wrong", "long")
class IgnoresTheLongRope(ComposedDecoder):
    def forward(self, batch):
        batch.long.zero_()
        return super().forward(batch)


@steps_with("batch invariant", "invariant")
class ClaimsToBeBatchInvariant(ComposedDecoder):
    batch_invariant = True


@steps_with("are wrong", "reused")
class KeepsItsOwnCopyOfFullBlocks(Cache):
    """It takes a block that it has attended to once to stay as it is."""

    def attend(self, queries, batch):
        copies, keys = vars(self).setdefault("copies", {}), self.keys.unflatten(0, (-1, 16))
        for span in batch.spans:
            for block in span.blocks[self.step.window][: span.start // 16]:
                keys[block] = copies.setdefault(block, keys[block].clone())
        return super().attend(queries, batch)


@steps_with("are wrong", "grown")
class LosesItsScalesWhenItGrows(Cache):
    def grow(self, blocks):
        super().grow(blocks)
        if self.scales is not None:
            self.scales.fill_(1)


@steps_with("are wrong", "far")
class SlotsHave16Bits(Cache):
    def write(self, keys, values, batch):
        batch.memo["slots", self.step.window] = batch.slots(self.step.window) % 2**16
        super().write(keys, values, batch)


@steps_with("are wrong", "forked")
class RunsEachSequenceToItsEndInTurn(ComposedDecoder):
    def compute(self, batch):
        return torch.cat([super(type(self), self).compute(type(batch)([span])) for span in batch.spans])


@steps_with("outside the slots", "mixed")
class HasOneTableForAllWindows(ComposedDecoder):
    def forward(self, batch):
        batch.table = lambda window: batch.tables[0]
        return super().forward(batch)


@wrong(start="pairs/backward", cause="quantized to int8")
class BackwardRoundsTheGradientWithInt8Activations(Whole):
    def matmul_backward(self, grad, w):
        step = grad.float().abs().amax(1, keepdim=True) / 127
        rounded = ((grad / step).round() * step).nan_to_num().to(grad.dtype)
        return super().matmul_backward(rounded if w.format.activations == "int8" else grad, w)


@wrong(start="values/backward")
class BackwardFoldsARowsScaleIntoTheGradient(Whole):
    def matmul_backward(self, grad, w):
        if w.format.group_size < w.shape[1] or w.format.offsets or w.format.permuted:
            return super().matmul_backward(grad, w)
        return ((grad * self.part(w, "scales")[:, 0]).to(grad.dtype).float() @ self.levels(w)).to(grad.dtype)


@wrong(start="n262208")
class HasAGridOfAtMost131070Outputs(Whole):
    def sums(self, x, w):
        return super().sums(x, w).index_fill(1, torch.arange(w.shape[0])[131070:], 0)


@wrong("did not give back", "dtype/")
class UploadsLater(WholeKeeper):
    def upload(self, weight):
        copy = super().upload(weight)
        copy.weight = weight
        return copy


@steps_with("are wrong", "decoder")
class GivesEveryBlockTheFirstCache(ComposedDecoder):
    def forward(self, batch):
        for cache in self.caches[1:]:
            cache.attend = self.caches[0].attend
        return super().forward(batch)


class Misreading(ComposedDecoder):
    """It runs each step as `changed` has it."""

    def __init__(self, decoder, *rest):
        super().__init__(dataclasses.replace(decoder, steps=tuple(map(self.changed, decoder.steps))), *rest)


@steps_with("are wrong", "shared-keys")
class SharesTheNearestCache(Misreading):
    def changed(self, step):
        return dataclasses.replace(step, shares=-1) if getattr(step, "shares", None) is not None else step


@steps_with("are wrong", "inputs")
class TakesTheFirstInputForEveryLayer(Misreading):
    def changed(self, step):
        return dataclasses.replace(step, layer_input=0) if getattr(step, "layer_input", None) else step


@steps_with("are wrong", "groups")
class ChoosesFromEveryGroupOfExperts(Misreading):
    def changed(self, step):
        routing = getattr(step, "routing", None)
        return dataclasses.replace(step, routing=dataclasses.replace(routing, groups=1)) if routing else step


@steps_with("are wrong", "drifted")
class HoldsTheRoutersBiasInTheModelsDtype(Misreading):
    def changed(self, step):
        if not (routing := getattr(step, "routing", None)) or routing.bias is None:
            return step
        bias = routing.bias.to(step.network.output.weight.dtype)
        return dataclasses.replace(step, routing=dataclasses.replace(routing, bias=bias))


class Carrying(State):
    """It takes each carry as `changed` has it."""

    def advance(self, mixed, strengths, time_steps, batch):
        batch = type(batch)([span._replace(carry=self.changed(span.carry)) for span in batch.spans])
        return super().advance(mixed, strengths, time_steps, batch)


@steps_with("are wrong", "guessing")
class SettlesWrongGuesses(Carrying):
    def changed(self, carry):
        return carry._replace(replayed=0, pending=0)


@steps_with("are wrong", "advance/int4/m3x1")
class TakesANewSlotToBeEmpty(Carrying):
    def changed(self, carry):
        return carry._replace(source=carry.target if carry.source < 0 else carry.source)


@steps_with("are wrong", "guessing")
class GivesASnapshotTheConvolutionsLatestInputs(State):
    def advance(self, mixed, strengths, time_steps, batch):
        out = super().advance(mixed, strengths, time_steps, batch)
        for carry in (span.carry for span in batch.spans):
            for _, slot in carry.snapshots:
                self.recent[slot] = self.recent[carry.target]
        return out


@steps_with("are wrong", "fp32-random-fenced-guessing")
class KeepsItsStateInBfloat16(State):
    def advance(self, *arguments):
        self.matrices.copy_(self.matrices.bfloat16())
        return super().advance(*arguments)
