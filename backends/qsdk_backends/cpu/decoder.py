"""Describes a decoder to the native library, which then runs a whole pass in one call."""

import ctypes
import weakref

import torch
from torch import Tensor

from qsdk.backend import Batch, Decoder, Limits, QuantizedWeight, Runner, steps
from qsdk_backends.cpu import abi, calls
from qsdk_backends.cpu.cache import CpuCache, Run, describe_batch


class CpuRunner(Runner):
    def __init__(self, run: Run, isa: int, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> None:
        caches = [CpuCache(run, isa, step, cache_dtype, limits.blocks[step.window]) for step in decoder.attention]
        super().__init__(decoder, caches)
        self._run, self._weights = run, _describe(isa, decoder)
        self._steps = type(self._weights.steps).from_buffer_copy(self._weights.steps)
        attending = (
            own for own, step in zip(self._steps, decoder.steps, strict=True) if isinstance(step, steps.Attention)
        )
        for own, cache in zip(attending, caches, strict=True):
            own.cache = cache.describe(decoder.windows.index(cache.step.window), own.cache.sinks)
        self._described = abi.Decoder.from_buffer_copy(self._weights.decoder)
        self._described.steps = ctypes.addressof(self._steps)
        self._call = abi.Call(isa, k=decoder.width, operation=abi.DECODE, type=calls.TYPES[decoder.dtype])
        self._call.invariant = self.batch_invariant = limits.batch_invariant

    def compute(self, batch: Batch) -> Tensor:
        out = torch.empty(batch.wanted_count, self.decoder.outputs, dtype=torch.float32, device="cpu")
        whole = abi.Pass(self._call, describe_batch(batch), ctypes.addressof(self._described))
        call = calls.with_buffers(whole.call, batch.tokens, out if batch.wanted_count else batch.tokens)
        call.rows = batch.token_count
        self._run(whole)
        return out


class _Weights:
    """All of a decoder but its cache."""

    def __init__(self, isa: int, decoder: Decoder) -> None:
        self.isa, self._dtype, self.copies = isa, decoder.dtype, list[Tensor]()
        self._rope_numbers = {rope: number for number, rope in enumerate(decoder.ropes)}
        self._ropes = (abi.Rope * len(decoder.ropes))(*map(self._rope, decoder.ropes))
        self.steps = (abi.Step * len(decoder.steps))(*map(self._step, decoder.steps))
        self.decoder = abi.Decoder(
            self._projection(steps.Projection(decoder.embedding), abi.ROWS), self._projection(decoder.head),
            decoder.embedding_scale, decoder.softcap,
            None, ctypes.addressof(self._ropes), len(self.steps), len(self._ropes),
        )  # fmt: skip

    def _address(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> int:
        """Of the tensor itself, unless it is strided or of another dtype."""
        if tensor is None:
            return 0
        if (plain := tensor.to(dtype or self._dtype).resolve_neg().contiguous()) is not tensor:
            self.copies.append(plain)
        return plain.data_ptr()

    def _rope(self, rope: steps.Rope) -> abi.Rope:
        addresses = (self._address(rope.for_length(long), torch.float32) for long in (False, True))
        return abi.Rope(*addresses, len(rope.frequencies), rope.scale)

    def _step(self, step: steps.Step) -> abi.Step:
        if isinstance(step, steps.Norm):
            return abi.Step(self._norm(step))
        described = abi.Step(self._norm(step.norm), self._norm(step.post_norm))
        if isinstance(step, steps.Attention):
            described.main = self._network(steps.Network(step.inputs, step.output))
            described.cache.sinks = self._address(step.sinks)
            described.rope = self._rope_numbers[step.rope]
            described.query_norm, described.key_norm = self._norm(step.query_norm), self._norm(step.key_norm)
            return described
        described.main = self._network(step.network)
        if routing := step.routing:
            described.top, described.normalized = routing.top, routing.normalized
            described.router = self._projection(routing.router)
            described.shared_gate = self._projection(routing.shared_gate)
            described.shared = self._network(routing.shared) if routing.shared else abi.Network()
        return described

    def _norm(self, norm: steps.Norm | None) -> abi.Norm:
        return abi.Norm(self._address(norm.weight), norm.epsilon, norm.offset) if norm else abi.Norm()

    def _network(self, network: steps.Network) -> abi.Network:
        gate = network.gate
        return abi.Network(
            tuple(map(self._projection, network.inputs)),
            self._projection(network.output),
            abi.Gate(gate.slope, gate.cubic, gate.limit, gate.offset, gate.interleaved),
        )

    def _projection(self, projection: steps.Projection | None, operation: int = abi.PRODUCT) -> abi.Projection:
        if projection is None:
            return abi.Projection()
        weight, dtype = projection.weight, self._dtype
        if isinstance(weight, QuantizedWeight):
            call = calls.describe(self.isa, operation, weight, 0, None, dtype)
            described = abi.Projection(call, calls.stack_of(weight.format))
        else:
            described = abi.Projection(abi.Call(self.isa, *weight.shape, type=calls.TYPES[dtype]))
            described.dense = self._address(weight)
        described.call.bias = self._address(projection.bias)
        return described


_described = weakref.WeakKeyDictionary[Decoder, _Weights]()  # `model.generate` binds the same one on every call


def _describe(isa: int, decoder: Decoder) -> _Weights:
    if not ((known := _described.get(decoder)) and known.isa == isa and not known.copies):  # a copy may be stale
        known = _described[decoder] = _Weights(isa, decoder)
    return known
