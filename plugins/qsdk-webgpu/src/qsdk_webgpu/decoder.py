"""A whole pass as one submission and one read. Its launches are recorded once for each shape of batch."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qsdk.backend import Batch, Decoder, Limits, QuantizedWeight, Runner, steps
from qsdk_webgpu.cache import DeviceCache, places_of
from qsdk_webgpu.device import THREADS, Buffer, Device, Launch, ceil_div
from qsdk_webgpu.weights import DeviceWeight

_KEPT_PASSES = 16
_LARGEST_FLOAT = 3e38


def why_not(decoder: Decoder, limits: Limits, device: Device) -> str | None:
    if decoder.recurrent or any(step.latent for step in decoder.attention):
        return "it has no kernels for the delta rule or for latent attention"
    if not all(weight.resident for weight in steps.parts_of(decoder, QuantizedWeight)):
        return "a weight is not on the device"
    if decoder.head.norm if decoder.head else decoder.softcap:
        return "its logits have a norm, or a cap with no head"
    top = max((routing.top for routing in steps.parts_of(decoder, steps.Routing)), default=1)
    inner = (own.weight.shape for own in decoder.projections() if own is not decoder.head)
    widest = max((max(shape[-2:]) * (top if len(shape) == 3 else 1) for shape in inner), default=decoder.width)
    return (
        f"a pass of {limits.tokens} tokens needs too large a buffer"
        if 4 * limits.tokens * widest > device.largest
        else None
    )


class DeviceDecoder(Runner):
    caches: list[Any]

    def __init__(self, device: Device, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits, slices: int) -> None:
        caches = [DeviceCache(device, step, cache_dtype, limits.blocks[step.window]) for step in decoder.attention]
        super().__init__(decoder, caches)
        self.row_counts = [
            *(n for n in (1, 2, 4, 8, 16, *range(32, limits.tokens, 32)) if n < limits.tokens),
            limits.tokens,
        ]
        self.device, self.slices = device, slices
        self.scratch = functools.cache(lambda place, width: device.empty(limits.tokens * width))

        tables = [decoder.embedding, *([decoder.layer_inputs.embedding] if decoder.layer_inputs else [])]
        matrices = [own for own in (*tables, *(p.weight for p in decoder.projections())) if isinstance(own, Tensor)]
        self._matrices = {key: DeviceWeight(device, own) for key, own in {_key(m): m for m in matrices}.items()}
        vectors = (own for own in steps.parts_of(decoder, Tensor) if _key(own) not in self._matrices)
        self._vectors = {_key(own): device.holding(own) for own in vectors}
        self._passes, self._blocks = collections.OrderedDict[Any, _Pass](), list[int]()

    def matrix(self, weight: QuantizedWeight | Tensor) -> DeviceWeight:
        return self._matrices[_key(weight)] if isinstance(weight, Tensor) else weight.resident

    def vector(self, tensor: Tensor | None) -> Buffer | None:
        return None if tensor is None else self._vectors[_key(tensor)]

    def compute(self, batch: Batch) -> Tensor:
        if self._blocks != (blocks := [cache.blocks for cache in self.caches]):  # a cache that grew has new buffers
            self._passes.clear()
            self._blocks = blocks
        self._passes[batch.shape] = recorded = self._passes.pop(batch.shape, None) or _Pass(self, batch)
        if len(self._passes) > _KEPT_PASSES:
            self._passes.popitem(last=False)
        for buffer, derive in recorded.inputs.values():
            self.device.write(buffer, derive(batch))
        if not batch.wanted_count:  # so the host goes on to the prompt's next chunk meanwhile
            self.device.submit(recorded.launches)
            return torch.empty(0, self.decoder.outputs)
        return self.device.read(recorded.launches, recorded.results).view(batch.wanted_count, -1)


def _key(tensor: Tensor) -> tuple[Any, ...]:
    """A tied head has its embedding's."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _angles(rope: steps.Rope, batch: Batch) -> Tensor:
    frequencies = torch.where(batch.long[:, None] != 0, rope.for_length(True), rope.frequencies)
    angles = batch.positions[:, None].float() * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1) * rope.scale


class _Rows(NamedTuple):
    """float32 [tokens, width]"""

    buffer: Buffer
    width: int


class _Pass:
    """Its methods run nothing. They add launches, and say where the results will be."""

    def __init__(self, runner: DeviceDecoder, batch: Batch) -> None:
        self.launches, self.results = list[Launch](), list[tuple[Buffer, int]]()
        self.inputs: dict[Any, tuple[Buffer, Callable[[Batch], Tensor]]] = {}
        self._runner, self._batch, self._tokens = runner, batch, batch.token_count
        self._scope, self._taken, self._caches = "start", 0, iter(runner.caches)
        self._record(runner.decoder)
        del self._runner, self._batch  # or the runner would be in a cycle, and keep the device's memory for a while

    def _record(self, decoder: Decoder) -> None:
        x, spare = self._embed(decoder.embedding, decoder.embedding_scale), self._new(decoder.width)
        if inputs := decoder.layer_inputs:
            self._layer_inputs, size = self._embed(inputs.embedding, inputs.embedding_scale), len(inputs.norm.weight)
            projected = self._project(x, inputs.projection)
            self._norm(projected, inputs.norm, self._layer_inputs, projected.width // size, adds=True, factor=0.5**0.5)
        for step in decoder.steps:
            self._scope, self._taken = "step", 0  # each step uses the scratch of the one before it again
            if isinstance(step, steps.Norm):
                x, spare = self._norm(x, step, spare), x
            elif isinstance(step, steps.Scale):
                x, spare = self._norm(x, None, spare, factor=float(step.factor)), x
            else:
                assert isinstance(step, steps.Attention | steps.FeedForward)
                update = self._attention(x, step) if isinstance(step, steps.Attention) else self._feed_forward(x, step)
                self._norm(update, step.post_norm, x, adds=True)
        if self._batch.wanted_count:
            self._tokens = self._batch.wanted_count
            self._head(self._norm(x, None, spare, picked=self._given("wanted", lambda batch: batch.wanted)), decoder)

    def _head(self, x: _Rows, decoder: Decoder) -> None:
        if not decoder.head:
            self.results.append((x.buffer, self._tokens * x.width))
            return
        most = self._runner.device.largest // (4 * decoder.outputs)
        for first in range(0, self._tokens, most):
            rows = min(most, self._tokens - first)
            self.results.append((out := self._runner.device.empty(rows * decoder.outputs), rows * decoder.outputs))
            self._multiply(rows, decoder.head, x=x.buffer, out=out, first_input=first, cap=float(decoder.softcap))

    def _given(self, name: Any, derive: Callable[[Batch], Tensor]) -> Buffer:
        """A buffer that is filled from each batch."""
        if name not in self.inputs:
            self.inputs[name] = self._runner.device.empty(derive(self._batch).numel()), derive
        return self.inputs[name][0]

    def _new(self, width: int) -> _Rows:
        self._taken += 1
        return _Rows(self._runner.scratch((self._scope, self._taken), width), width)

    def _launch(self, kernel: str, groups: int, **arguments: Any) -> None:
        self.launches.append(self._runner.device.launch(kernel, groups, **arguments))

    def _embed(self, table: QuantizedWeight | Tensor, scale: float) -> _Rows:
        out, tokens = self._new(table.shape[1]), self._given("tokens", lambda batch: batch.tokens)
        matrix = self._runner.matrix(table)
        self.launches += matrix.by_columns("rows", self._tokens, indices=tokens, out=out.buffer, scale=float(scale))
        return out

    def _norm(
        self,
        x: _Rows,
        norm: steps.Norm | None,
        out: _Rows | None = None,
        heads: int = 1,
        adds: bool = False,
        **more: Any,
    ) -> _Rows:
        """norm.wgsl has `more`. With no norm it copies."""
        out = out or self._new(x.width)
        size, weight = out.width // heads, self._runner.vector(norm and norm.weight)
        arguments = {"start": 0, "token_stride": x.width, "head_stride": size, "factor": 1.0, **more}
        arguments |= {"epsilon": float(norm.epsilon if norm else 0), "offset": float(norm.offset if norm else 0)}
        arguments |= {"x": x.buffer, "out": out.buffer, "weight": weight, "heads": heads, "size": size, "ADDS": adds}
        self._launch("norm", self._tokens * heads, **arguments)
        return out

    def _normed(self, x: _Rows, norm: steps.Norm | None) -> _Rows:
        return self._norm(x, norm) if norm else x

    def _multiply(self, rows: int, projection: steps.Projection, **arguments: Any) -> None:
        arguments |= {"bias": self._runner.vector(projection.bias), "scale": float(projection.scale)}
        self.launches += self._runner.matrix(projection.weight).product(rows, self._runner.slices, **arguments)

    def _project(self, x: _Rows, projection: steps.Projection, chosen: _Rows | None = None) -> _Rows:
        """With `chosen`, a token has a row for each of its experts, side by side."""
        (n, k), top = projection.weight.shape[-2:], chosen.width if chosen else 1
        out, sharing = self._new(top * n), top if x.width == k else 1
        self._multiply(
            self._tokens * top, projection, x=x.buffer, out=out.buffer, chosen=chosen and chosen.buffer, top=sharing
        )
        return self._norm(out, projection.norm, heads=top) if projection.norm else out

    def _gate(self, gate: steps.Gate | None, g: _Rows, up: _Rows, size: int, top: int = 1, **places: int) -> _Rows:
        """With no gate it is the sigmoid of g that multiplies up. gate.wgsl has `places`."""
        out, own = self._new(top * size), gate or steps.Gate()
        arguments: dict[str, Any] = {"gate_stride": g.width // top, "up_stride": up.width // top}
        arguments |= {"gate_step": 1, "up_step": 1, "up_start": 0, **places, "BARE": not gate}
        arguments |= {
            name: float(min(getattr(own, name), _LARGEST_FLOAT)) for name in ("slope", "cubic", "limit", "offset")
        }
        arguments |= {"gates": g.buffer, "ups": up.buffer, "out": out.buffer, "rows": self._tokens * top, "size": size}
        self._launch("gate", ceil_div(self._tokens * out.width, THREADS), **arguments)
        return out

    def _attention(self, x: _Rows, step: steps.Attention) -> _Rows:
        h, size, window = self._normed(x, step.norm), step.head_size, step.window
        parts, query_stride = [self._project(h, projection) for projection in step.inputs], size * (1 + step.gated)
        angles = self._given(step.rope, functools.partial(_angles, step.rope))

        def heads(part: _Rows, count: int, norm: steps.Norm | None, turns: bool, **places: int) -> _Rows:
            out = self._norm(part, norm, self._new(count * size), count, **places)  # type: ignore[arg-type]
            if turns:
                pairs = len(step.rope.frequencies)
                self._launch(
                    "turn", self._tokens * count, angles=angles, out=out.buffer, heads=count, size=size, pairs=pairs
                )
            return out

        queries = heads(parts[0], step.heads, step.query_norm, True, head_stride=query_stride)
        cache = next(self._caches) if step.shares is None else self._runner.caches[step.shares]
        if step.shares is None:
            joined, key_start = len(parts) == 1, step.heads * query_stride
            keys = heads(parts[not joined], step.key_heads, step.key_norm, True, start=joined * key_start)
            values = heads(parts[-1], step.key_heads, step.value_norm, False, start=joined * (key_start + keys.width))
            slots = self._given(("slots", window), lambda batch: batch.slots(window))
            self.launches += cache.storing(self._tokens, keys.buffer, values.buffer, slots)

        mixed = self._new(queries.width)
        buffers = {"queries": queries.buffer, "out": mixed.buffer, "sinks": self._runner.vector(step.sinks)}
        buffers["places"] = self._given("places", places_of)
        buffers["table"] = self._given(("table", window), lambda batch: batch.table(window))
        gains = step.query_gain, step.query_period
        self.launches.append(cache.attending(self._tokens, *gains, table_width=self._batch.width, **buffers))
        if step.gated:
            gates = heads(parts[0], step.heads, None, False, start=size, head_stride=query_stride)
            mixed = self._gate(None, gates, mixed, mixed.width)
        return self._project(mixed, step.output)

    def _network(
        self, x: _Rows, network: steps.Network, chosen: _Rows | None = None, layer_input: int | None = None
    ) -> _Rows:
        parts, size = [self._project(x, own, chosen) for own in network.inputs], network.output.weight.shape[-1]
        places = {}
        if layer_input is not None:
            parts.append(self._layer_inputs)
            places = {"up_start": layer_input * size}
        elif len(parts) == 1:
            places = {"gate_step": 2, "up_step": 2, "up_start": 1} if network.gate.interleaved else {"up_start": size}
        inner = self._gate(network.gate, parts[0], parts[-1], size, chosen.width if chosen else 1, **places)
        return self._project(inner, network.output, chosen)

    def _feed_forward(self, x: _Rows, step: steps.FeedForward) -> _Rows:
        h = self._normed(x, step.norm)
        if not (routing := step.routing):
            return self._network(h, step.network, layer_input=step.layer_input)
        scores = self._project(self._norm(x, routing.router_norm) if routing.router_norm else h, routing.router)
        chosen, weights = self._route(scores, routing)
        each, total = self._network(h, step.network, chosen), self._new(x.width)
        buffers = {"x": each.buffer, "weights": weights.buffer, "out": total.buffer}
        groups = ceil_div(self._tokens * x.width, THREADS)
        self._launch("mix", groups, rows=self._tokens, size=x.width, top=routing.top, **buffers)
        total = self._normed(total, routing.post_norm)
        if routing.shared:
            own = self._norm(x, routing.shared_norm) if routing.shared_norm else h
            shared = self._network(own, routing.shared)
            if routing.shared_gate:
                shared = self._gate(None, self._project(own, routing.shared_gate), shared, x.width, gate_step=0)
            self._norm(shared, None, total, adds=True)
        return total

    def _route(self, scores: _Rows, routing: steps.Routing) -> tuple[_Rows, _Rows]:
        chosen, weights, ranks = self._new(routing.top), self._new(routing.top), self._new(scores.width)
        arguments: dict[str, Any] = {"scores": scores.buffer, "ranks": ranks.buffer}
        arguments |= {"chosen": chosen.buffer, "weights": weights.buffer}
        arguments |= {"bias": self._runner.vector(routing.bias), "gains": self._runner.vector(routing.gains)}
        arguments |= {
            "SIGMOID": bool(routing.sigmoid),
            "NORMALIZED": bool(routing.normalized),
            "GROUPS": routing.groups,
        }
        arguments |= {
            "rows": self._tokens,
            "experts": scores.width,
            "top": routing.top,
            "top_groups": routing.top_groups,
        }
        self._launch("route", ceil_div(self._tokens, THREADS), **arguments)
        return chosen, weights
