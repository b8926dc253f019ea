"""Describes a decoder to the native library, which then runs a whole pass in one call."""

import ctypes
import weakref

import torch
from torch import Tensor

from qsdk.backend import Batch, Decoder, Limits, QuantizedWeight, Runner, steps
from qsdk_backends.cpu import abi, calls
from qsdk_backends.cpu.cache import CpuCache, Run, describe_batch
from qsdk_backends.cpu.state import CpuState


class CpuRunner(Runner):
    def __init__(self, run: Run, isa: int, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> None:
        caches = [CpuCache(run, isa, step, cache_dtype, limits.blocks[step.window]) for step in decoder.attention]
        states = [CpuState(run, isa, step, limits.states) for step in decoder.recurrent]
        super().__init__(decoder, caches, states)
        self._run, self._weights = run, _describe(isa, decoder)
        self._steps = type(self._weights.steps).from_buffer_copy(self._weights.steps)
        own_caches, own_states = iter(caches), iter(states)
        for own, step in zip(self._steps, decoder.steps, strict=True):
            if isinstance(step, steps.Attention):
                cache = next(own_caches) if step.shares is None else caches[step.shares]
                own.cache = cache.describe(decoder.windows.index(step.window), own.cache.sinks)
            elif isinstance(step, steps.DeltaRule):
                own.state = next(own_states).describe(own.state.convolution, own.state.log_rates, own.state.time_biases)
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
    """All of a decoder but its caches and states."""

    def __init__(self, isa: int, decoder: Decoder) -> None:
        self.isa, self._dtype, self.copies = isa, decoder.dtype, list[Tensor]()
        self._rope_numbers = {rope: number for number, rope in enumerate(decoder.ropes)}
        self._ropes = (abi.Rope * len(decoder.ropes))(*map(self._rope, decoder.ropes))
        self.steps = (abi.Step * len(decoder.steps))(*map(self._step, decoder.steps))
        self.decoder = described = abi.Decoder(self._embedding(decoder.embedding, decoder.embedding_scale))
        described.head, described.softcap = self._projection(decoder.head), decoder.softcap
        described.step_count, described.remembering_steps = len(self.steps), decoder.remembering_steps
        described.ropes, described.rope_count = ctypes.addressof(self._ropes), len(self._ropes)
        if inputs := decoder.layer_inputs:
            described.layer_embedding = self._embedding(inputs.embedding, inputs.embedding_scale)
            described.layer_projection = self._projection(inputs.projection)
            described.layer_norm, described.layer_input_size = self._norm(inputs.norm), len(inputs.norm.weight)

    def _embedding(self, table: QuantizedWeight | Tensor, scale: float) -> abi.Embedding:
        return abi.Embedding(self._projection(steps.Projection(table), abi.ROWS), scale)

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
            return abi.Step(abi.NORM, self._norm(step))
        if isinstance(step, steps.Scale):
            return abi.Step(abi.SCALE, abi.Norm(self._address(step.factor)))
        norms = self._norm(step.norm), self._norm(step.post_norm)
        if isinstance(step, steps.FeedForward):
            described = abi.Step(abi.FEED_FORWARD, *norms, self._network(step.network))
            described.layer_input = -1 if step.layer_input is None else step.layer_input
            described.routing = self._routing(step.routing) if step.routing else abi.Routing()
            return described
        main = self._network(steps.Network(step.inputs, step.output))
        if isinstance(step, steps.Attention):
            return self._attention(abi.Step(abi.ATTENTION, *norms, main), step)
        described = abi.Step(abi.DELTA_RULE, *norms, main, value_norm=self._norm(step.head_norm))
        for name in ("convolution", "log_rates", "time_biases"):
            setattr(described.state, name, self._address(getattr(step, name)))
        return described

    def _attention(self, described: abi.Step, step: steps.Attention) -> abi.Step:
        described.cache.sinks, described.rope = self._address(step.sinks), self._rope_numbers[step.rope]
        for name in ("query_norm", "key_norm", "value_norm"):
            setattr(described, name, self._norm(getattr(step, name)))
        described.gated, described.shares = step.gated, step.shares is not None
        described.query_gain, described.query_period = step.query_gain, step.query_period
        if latent := step.latent:
            projections = map(self._projection, (latent.keys, latent.values, latent.queries))
            described.latent = abi.Latent(self._norm(latent.norm), *projections, latent.interleaved)
        return described

    def _routing(self, routing: steps.Routing) -> abi.Routing:
        wide = isinstance(routing.router.weight, Tensor) and routing.router.weight.dtype == torch.float32
        return abi.Routing(
            self._projection(routing.router, dtype=torch.float32 if wide else None),
            self._projection(routing.shared_gate),
            self._network(routing.shared) if routing.shared else abi.Network(),
            routing.top, routing.normalized, routing.sigmoid, routing.groups, routing.top_groups,
            self._address(routing.bias, torch.float32), self._address(routing.gains),
            *map(self._norm, (routing.router_norm, routing.shared_norm, routing.post_norm)),
        )  # fmt: skip

    def _norm(self, norm: steps.Norm | None) -> abi.Norm:
        return abi.Norm(self._address(norm.weight), norm.epsilon, norm.offset) if norm else abi.Norm()

    def _network(self, network: steps.Network) -> abi.Network:
        gate = network.gate
        return abi.Network(
            tuple(map(self._projection, network.inputs)),
            self._projection(network.output),
            abi.Gate(gate.slope, gate.cubic, gate.limit, gate.offset, gate.interleaved),
        )

    def _projection(
        self, projection: steps.Projection | None, operation: int = abi.PRODUCT, dtype: torch.dtype | None = None
    ) -> abi.Projection:
        """`dtype` is that of a dense weight."""
        if projection is None:
            return abi.Projection()
        weight, dtype = projection.weight, dtype or self._dtype
        if isinstance(weight, QuantizedWeight):
            call = calls.describe(self.isa, operation, weight, 0, None, dtype)
            described = abi.Projection(call, calls.stack_of(weight.format))
        else:
            n, k = weight.shape[-2:]
            call = abi.Call(self.isa, n, k, type=calls.TYPES[self._dtype], scale_type=calls.TYPES[dtype])
            call.tensors[0] = self._address(weight, dtype)
            stack = abi.Stack(len(weight), (n * k * dtype.itemsize,)) if weight.dim() == 3 else abi.Stack()
            described = abi.Projection(call, stack, dense=True)
        described.call.bias = self._address(projection.bias, dtype)
        described.scale, described.norm = projection.scale, self._norm(projection.norm)
        return described


_described = weakref.WeakKeyDictionary[Decoder, _Weights]()  # `model.generate` binds the same one on every call


def _describe(isa: int, decoder: Decoder) -> _Weights:
    if not ((known := _described.get(decoder)) and known.isa == isa and not known.copies):  # a copy may be stale
        known = _described[decoder] = _Weights(isa, decoder)
    return known
