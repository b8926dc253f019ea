"""The launches of one pass, for one shape of batch. This is where each step of the spec meets its kernels."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from qsdk.backend import Batch, Decoder, QuantizedWeight, steps
from qsdk_webgpu.cache import places_of
from qsdk_webgpu.device import THREADS, Buffer, Launch, ceil_div
from qsdk_webgpu.state import spans_of

if TYPE_CHECKING:
    from qsdk_webgpu.decoder import DeviceDecoder

_LARGEST_FLOAT = 3e38


def _angles(rope: steps.Rope, batch: Batch) -> Tensor:
    frequencies = torch.where(batch.long[:, None] != 0, rope.for_length(True), rope.frequencies)
    angles = batch.positions[:, None].float() * frequencies
    return torch.stack((angles.cos(), angles.sin()), 1) * rope.scale


class _Rows(NamedTuple):
    """float32 [tokens, width]"""

    buffer: Buffer
    width: int


class Pass:
    """Its methods run nothing. They add launches, and say where the results will be."""

    def __init__(self, runner: "DeviceDecoder", batch: Batch) -> None:
        self.launches, self.results = list[Launch](), list[tuple[Buffer, int]]()
        self.inputs: dict[Any, tuple[Buffer, Callable[[Batch], Tensor]]] = {}
        self._runner, self._batch, self._tokens = runner, batch, batch.token_count
        self._scope, self._taken = "start", 0
        self._caches, self._states = iter(runner.caches), iter(runner.states)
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
                self._norm(self._update(x, step), step.post_norm, x, adds=True)
        if self._batch.wanted_count:
            self._tokens = self._batch.wanted_count
            self._head(self._norm(x, None, spare, picked=self._given("wanted", lambda batch: batch.wanted)), decoder)

    def _update(self, x: _Rows, step: steps.Attention | steps.DeltaRule | steps.FeedForward) -> _Rows:
        if isinstance(step, steps.Attention):
            return self._attention(x, step)
        return self._delta_rule(x, step) if isinstance(step, steps.DeltaRule) else self._feed_forward(x, step)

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
        size, weight = more.get("size", out.width // heads), self._runner.vector(norm.weight if norm else None)
        arguments = {"start": 0, "token_stride": x.width, "head_stride": size, "step": 1, "size": size}
        arguments |= {"out_start": 0, "out_stride": out.width // heads, "factor": 1.0, **more}
        arguments |= {"epsilon": float(norm.epsilon if norm else 0), "offset": float(norm.offset if norm else 0)}
        arguments |= {"x": x.buffer, "out": out.buffer, "weight": weight, "heads": heads, "ADDS": adds}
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
        if step.latent:
            parts = self._into_latent(step, step.latent, *parts)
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
        if latent := step.latent:
            rank = len(latent.norm.weight)
            latents = self._norm(
                mixed, None, self._new(step.heads * rank), step.heads, start=size - rank, head_stride=size
            )
            mixed = self._by_head(latents, latent.values)
        if step.gated:
            gates = heads(parts[0], step.heads, None, False, start=size, head_stride=query_stride)
            mixed = self._gate(None, gates, mixed, mixed.width)
        return self._project(mixed, step.output)

    def _by_head(self, x: _Rows, stack: steps.Projection) -> _Rows:
        heads = stack.weight.shape[0]
        numbers = self._given(("heads", heads), lambda batch: torch.arange(heads).repeat(batch.token_count))
        return self._project(x, stack, _Rows(numbers, heads))

    def _into_latent(self, step: steps.Attention, latent: steps.Latent, queries: _Rows, kept: _Rows) -> list[_Rows]:
        """The queries and the key, as plain attention takes them: the columns that turn, and then the latent."""
        queries = self._project(queries, latent.queries) if latent.queries else queries
        heads, rank, plain = latent.keys.weight.shape
        turning = step.head_size - rank
        absorbed = self._norm(queries, None, self._new(heads * plain), heads, head_stride=plain + turning)
        absorbed = self._by_head(absorbed, latent.keys)

        def joined(given: _Rows, start: int, rest: _Rows, norm: steps.Norm | None, count: int) -> _Rows:
            out, runs = self._new(count * step.head_size), 2 if latent.interleaved else 1
            for run in range(runs):
                places = {"start": start + run, "step": runs, "head_stride": given.width // count}
                self._norm(given, None, out, count, size=turning // runs, out_start=run * turning // runs, **places)  # type: ignore[arg-type]
            return self._norm(rest, norm, out, count, size=rank, out_start=turning)

        return [joined(queries, plain, absorbed, None, heads), joined(kept, rank, kept, latent.norm, 1)]

    def _delta_rule(self, x: _Rows, step: steps.DeltaRule) -> _Rows:
        h = self._normed(x, step.norm)
        *parts, gates = (self._project(h, projection) for projection in step.inputs)
        inputs, results, start = self._new(sum(part.width for part in parts)), self._new(gates.width), 0
        for part in parts:
            self._norm(part, None, inputs, size=part.width, out_start=start)
            start += part.width
        given = {"inputs": inputs.buffer, "spans": self._given("spans", spans_of)}
        given["snapshots"] = self._given("snapshots", lambda batch: batch.snapshots)
        self.launches += next(self._states).advancing(self._batch.shape.sequences, results.buffer, **given)
        results = self._norm(results, step.head_norm, heads=step.heads)
        return self._project(self._gate(steps.Gate(), gates, results, gates.width), step.output)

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
