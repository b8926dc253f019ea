"""What a decoder's steps mean, in float64, and how far from it a backend may be. docs/spec.md explains the bound."""

import functools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._conformance.cache_oracle import times
from qsdk._spec.decoder import LayerInputs
from qsdk._spec.steps import Attention, DeltaRule, FeedForward, Latent, Network, Norm, Projection, Routing, Scale, Step
from qsdk._spec.weight import QuantizedWeight

DISTURBED_RUNS = 8


@functools.lru_cache(maxsize=4)
def _pool(bits: int) -> Tensor:
    return torch.randn(2**bits, generator=torch.Generator().manual_seed(0)).double()


class Past(NamedTuple):
    """Of one attention step."""

    keys: Tensor  # [sequences, earlier tokens, key_heads, head_size], as are the values
    values: Tensor
    starts: Tensor  # [sequences]: how many of those each one has, which are the last
    frequencies: Tensor  # [sequences, R / 2]


class Run:
    """Its batch is `copies` of the real one. In all but the first, noise plays each rounding that is allowed."""

    def __init__(self, dtype: torch.dtype, copies: int = 1, cache_dtype: torch.dtype | None = None) -> None:
        self._cache_dtype = cache_dtype or dtype
        self._dtype, self._copies, self._starts = dtype, copies, random.Random(0)
        self._cached: list[tuple[Past, Tensor, Tensor]] = []  # for each cache, with all of its keys and values
        self._layer_inputs = torch.empty(0)

    def _noisy(self, values: Tensor, deviation: Tensor | float = 0.0, dtype: torch.dtype | None = None) -> Tensor:
        """`deviation` is for one copy. `dtype` is what it may be rounded to, if that is not x's."""
        copies, dtype = values.unflatten(0, (self._copies, -1)), dtype or self._dtype
        unit = oracle.UNIT_ROUNDOFF[dtype] + 4 * oracle.SUM_ROUNDOFF
        size = unit * copies[0].abs() + oracle.UNDERFLOW[dtype] + deviation
        noisy = copies.clone()
        noisy[1:].addcmul_(size, self._noise(copies[1:].shape))
        return noisy.flatten(0, 1)

    def _noise(self, shape: torch.Size) -> Tensor:
        """A run of numbers that were drawn once, from a random start. Drawing would take most of the time."""
        pool = _pool(max(20, shape.numel().bit_length() + 1))
        start = self._starts.randrange(len(pool) - shape.numel())
        return pool[start : start + shape.numel()].view(shape)

    def _stored(self, values: Tensor) -> Tensor:
        """As a cache reads them back."""
        if self._cache_dtype in (self._dtype, torch.float32):
            return values
        if self._cache_dtype != torch.int8:
            return self._noisy(values, dtype=self._cache_dtype)
        return self._noisy(values, values[: len(values) // self._copies].abs().amax(-1, keepdim=True) / 254)

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if not norm:
            return x
        return self._noisy(
            x / (x.square().mean(-1, keepdim=True) + norm.epsilon).sqrt() * (norm.weight.double() + norm.offset)
        )

    def project(self, x: Tensor, projection: Projection, expert: int | None = None) -> Tensor:
        out = self._multiply(x, projection, expert)
        return self.norm(out if projection.scale == 1 else self._noisy(out * projection.scale), projection.norm)

    def _multiply(self, x: Tensor, projection: Projection, expert: int | None) -> Tensor:
        weight, bias = (
            projection.weight,
            0 if projection.bias is None else projection.bias.double()[... if expert is None else expert],
        )
        if not isinstance(weight, QuantizedWeight):
            return self._noisy(x @ weight[... if expert is None else expert].double().T + bias, dtype=weight.dtype)
        own, true = weight if expert is None else weight.expert(expert), x[: len(x) // self._copies]
        dense, rows = oracle.decode(own), true.reshape(-1, x.shape[-1]).numpy()
        bound = oracle.product_bound(rows, dense, None, self._dtype, random_signs=True)
        if own.format.activations == "int8":
            bound = bound + oracle.int8_allowance(rows, own, dense, random_signs=True)
        deviation = torch.from_numpy(bound).view(*true.shape[:-1], -1) / oracle.SIGMAS
        return self._noisy(x @ torch.from_numpy(dense.values).T + bias, deviation)

    def _turn(self, x: Tensor, past: Past, scale: float) -> Tensor:
        positions = past.starts[:, None] + torch.arange(x.shape[2])
        angles = (positions[..., None].float() * past.frequencies[:, None]).double()[:, None]
        cos, sin, half = angles.cos() * scale, angles.sin() * scale, angles.shape[-1]
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return self._noisy(torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1))

    def _heads(self, x: Tensor, step: Attention) -> list[Tensor]:
        """Those of the queries, gates, keys and values that it has, each [sequences, heads, tokens, head_size]."""
        parts = [self.project(x, each) for each in step.inputs]
        if step.latent:
            parts = self._into_latent(step, step.latent, *parts)
        heads = torch.cat([*parts, *parts[1:]] if len(parts) == 2 else parts, -1).unflatten(-1, (-1, step.head_size))
        own, others = heads.transpose(1, 2).tensor_split([step.heads * (1 + step.gated)], 1)
        return [own[:, :: 1 + step.gated], own[:, 1::2], *others.tensor_split(2, 1)]

    def _into_latent(self, step: Attention, latent: Latent, queries: Tensor, kept: Tensor) -> list[Tensor]:
        rank, plain = latent.keys.weight.shape[1:]
        order = torch.arange(step.head_size - rank)
        order = order.view(-1, 2).T.flatten() if latent.interleaved else order
        queries = (self.project(queries, latent.queries) if latent.queries else queries).unflatten(-1, (step.heads, -1))
        absorbed = torch.stack([self.project(queries[:, :, h, :plain], latent.keys, h) for h in range(step.heads)], 2)
        key = torch.cat((kept[..., rank + order], self.norm(kept[..., :rank], latent.norm)), -1)
        return [torch.cat((queries[..., plain + order], absorbed), -1).flatten(2), key]

    def _attend(self, x: Tensor, step: Attention, past: Past | None) -> tuple[Tensor, ...]:
        """The update, and the new keys and values if it has any."""
        (queries, gates, keys, values), written = self._heads(x, step), []
        if past:
            keys, values = (
                self._turn(self.norm(keys, step.key_norm), past, step.rope.scale),
                self.norm(values, step.value_norm),
            )
            pairs = (past.keys, keys), (past.values, values)
            whole = [self._stored(torch.cat((old.transpose(1, 2).double(), new), 2)) for old, new in pairs]
            self._cached.append((past, whole[0], whole[1]))
            written = [own[:, :, -x.shape[1] :].transpose(1, 2) for own in whole]
        past, *whole = self._cached[-1 if step.shares is None else step.shares]
        earlier, length = past.keys.shape[1], past.keys.shape[1] + x.shape[1]
        all_keys, all_values = whole

        queries = self._turn(self.norm(queries, step.query_norm), past, step.rope.scale)
        if step.query_gain:
            periods = (past.starts[:, None] + torch.arange(x.shape[1])) // step.query_period
            queries = self._noisy(queries * (1 + step.query_gain * periods.double().log1p())[:, None, :, None])
        scores = times(queries, all_keys.mT) * step.scale
        scores = step.softcap * (scores / step.softcap).tanh() if step.softcap else scores
        age = torch.arange(earlier, length)[:, None] - torch.arange(length)
        exists = torch.arange(length) >= earlier - past.starts[:, None]
        seen = (age >= 0) & (age < (step.window or math.inf)) & exists[:, None, None]
        scores = self._noisy(scores).masked_fill(~seen, -math.inf)
        best = scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
        weights = self._noisy((scores - best).exp()) * seen
        sunk = 0 if step.sinks is None else (step.sinks.double()[:, None, None] - best).exp()
        total = weights.sum(-1, keepdim=True) + sunk
        mixed = self._noisy((times(weights, all_values) / total).nan_to_num(0))
        if step.gated:
            mixed = self._noisy(mixed * self._noisy(gates.sigmoid()))
        if latent := step.latent:
            latents = mixed[..., -len(latent.norm.weight) :]
            mixed = torch.stack([self.project(latents[:, h], latent.values, h) for h in range(step.heads)], 1)
        return self.project(mixed.transpose(1, 2).flatten(2), step.output), *written

    def advance(self, step: DeltaRule, mixed: Tensor, strengths: Tensor, time_steps: Tensor) -> Tensor:
        """From no state, a token at a time: [sequences, tokens, heads, value_size]."""
        taps, keys = step.convolution.shape[1], step.key_heads * step.key_size
        windows = F.pad(mixed, (0, 0, taps - 1, 0)).unfold(1, taps, 1)
        terms = self._noisy(windows * step.convolution.double(), dtype=torch.float32)
        parts = self._noisy(F.silu(self._noisy(terms.sum(-1)))).tensor_split([keys, 2 * keys], -1)
        owners = torch.arange(step.heads) * step.key_heads // step.heads
        units = (part.unflatten(-1, (step.key_heads, -1))[:, :, owners] for part in parts[:2])
        queries, keys_ = (self._noisy(unit / (unit.square().sum(-1, keepdim=True) + 1e-6).sqrt()) for unit in units)
        values, shares = parts[2].unflatten(-1, (step.heads, -1)), self._noisy(strengths.sigmoid())
        logs = -step.log_rates.double().exp() * F.softplus(time_steps + step.time_biases.double())
        decays = self._noisy(self._noisy(logs, dtype=torch.float32).exp(), dtype=torch.float32)

        state, results = mixed.new_zeros(len(mixed), step.heads, step.key_size, step.value_size), []
        for t in range(mixed.shape[1]):
            state = state * decays[:, t, :, None, None]
            missing = values[:, t] - (keys_[:, t, :, :, None] * state).sum(2)
            state = state + keys_[:, t, :, :, None] * (shares[:, t, :, None] * missing)[:, :, None]
            state = self._noisy(state, dtype=torch.float32)
            results.append((queries[:, t, :, :, None] * state).sum(2))
        return self._noisy(torch.stack(results, 1) / math.sqrt(step.key_size))

    def _delta_rule(self, x: Tensor, step: DeltaRule) -> Tensor:
        *inputs, gates = (self.project(x, each) for each in step.inputs)
        results = self.norm(self.advance(step, *inputs), step.head_norm).flatten(2)
        return self.project(self._noisy(results * self._noisy(F.silu(gates))), step.output)

    def take_layer_inputs(self, x: Tensor, inputs: LayerInputs) -> None:
        """x has a token for each row of their embedding, in order."""
        table, sizes = inputs.embedding, (-1, len(inputs.norm.weight))
        rows = table.double() if isinstance(table, Tensor) else torch.from_numpy(oracle.decode(table).values)
        rows = self._noisy(self._noisy(rows.repeat(self._copies, 1)) * inputs.embedding_scale).view(*x.shape[:2], -1)
        projected = self.norm(self.project(x, inputs.projection).unflatten(-1, sizes), inputs.norm)
        self._layer_inputs = self._noisy(self._noisy(projected + rows.unflatten(-1, sizes)) / math.sqrt(2))

    def _network(self, x: Tensor, network: Network, expert: int | None = None, ups: Sequence[Tensor] = ()) -> Tensor:
        both, gate = torch.cat([*(self.project(x, each, expert) for each in network.inputs), *ups], -1), network.gate
        g, up = (both[..., 0::2], both[..., 1::2]) if gate.interleaved else both.chunk(2, -1)
        g, up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
        opened = self._noisy(g / (1 + (-gate.slope * g - gate.cubic * g**3).exp()))
        return self.project(self._noisy(opened * (up + gate.offset)), network.output, expert)

    def scores(self, x: Tensor, h: Tensor, routing: Routing) -> Tensor:
        """`h` is x after the step's norm."""
        return self.project(self.norm(x, routing.router_norm) if routing.router_norm else h, routing.router)

    def _feed_forward(self, x: Tensor, h: Tensor, step: FeedForward) -> Tensor:
        if not (routing := step.routing):
            ups = [] if step.layer_input is None else [self._layer_inputs[:, :, step.layer_input]]
            return self._network(h, step.network, ups=ups)
        scores = self.scores(x, h, routing)
        chosen, _ = choice(scores, routing)
        shares = (scores.sigmoid() if routing.sigmoid else scores.softmax(-1)) * chosen
        shares = shares / shares.sum(-1, keepdim=True) if routing.normalized else shares
        shares = shares if routing.gains is None else shares * routing.gains.double()
        used = chosen.flatten(0, -2).any(0).nonzero()[:, 0].tolist()
        total = torch.as_tensor(sum(shares[..., e, None] * self._network(h, step.network, e) for e in used))
        total = self.norm(self._noisy(total), routing.post_norm) if routing.post_norm else total
        if routing.shared:
            own = self.norm(x, routing.shared_norm) if routing.shared_norm else h
            share = self.project(own, routing.shared_gate).sigmoid() if routing.shared_gate else 1
            total = total + share * self._network(own, routing.shared)
        return self._noisy(total)

    def logits(self, x: Tensor, head: Projection, softcap: float) -> Tensor:
        logits = self.project(x, head)
        return self._noisy(softcap * (logits / softcap).tanh()) if softcap else logits

    def results(self, step: Step, x: Tensor, past: Past | None) -> list[Tensor]:
        """The new x and, for attention, the new keys and values."""
        if isinstance(step, Norm):
            return [self.norm(x, step)]
        if isinstance(step, Scale):
            return [self._noisy(x * step.factor.double())]
        h, written = self.norm(x, step.norm), list[Tensor]()
        if isinstance(step, FeedForward):
            update = self._feed_forward(x, h, step)
        elif isinstance(step, DeltaRule):
            update = self._delta_rule(h, step)
        else:
            update, *written = self._attend(h, step, past)
        return [self._noisy(x + self.norm(update, step.post_norm)), *written]


def choice(scores: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """A flag for each expert that a token goes to, and how near its closest decision was to falling the other way."""
    ranks = scores.sigmoid() if routing.sigmoid else scores.softmax(-1) if routing.bias is not None else scores
    ranks = ranks if routing.bias is None else ranks + routing.bias.double()

    def best(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
        ordered = F.pad(values, (0, 1), value=-math.inf).topk(count + 1).values
        return values >= ordered[..., -2:-1], ordered[..., -2] - ordered[..., -1]

    grouped = ranks.unflatten(-1, (routing.groups, -1))
    kept, group_margin = best(grouped.topk(2 if routing.sigmoid else 1).values.sum(-1), routing.top_groups)
    chosen, margin = best(grouped.masked_fill(~kept[..., None], -math.inf).flatten(-2), routing.top)
    return chosen, torch.minimum(margin, group_margin)


def _repeated(tensor: Tensor) -> Tensor:
    return tensor.expand(1 + DISTURBED_RUNS, *tensor.shape).flatten(0, 1)


def _bounded(result: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # So few runs may find too little, so an element gets no less than its row does, or than its own rounding is.
    copies = result.unflatten(0, (1 + DISTURBED_RUNS, -1))
    spread = (copies[1:] - copies[0]).square().mean(0)
    deviation = torch.maximum(spread, spread.mean(-1, keepdim=True)).sqrt()
    return copies[0], oracle.SIGMAS * torch.maximum(deviation, oracle.UNIT_ROUNDOFF[dtype] * copies[0].abs())


def advanced(step: DeltaRule, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """What `State.advance` gives for these, which are [sequences, tokens, width], and its bound."""
    run = Run(inputs[0].dtype, 1 + DISTURBED_RUNS)
    return _bounded(run.advance(step, *(_repeated(each.double()) for each in inputs)).flatten(2), inputs[0].dtype)


def expected_and_bounds(
    steps: Sequence[Step],
    x: Tensor,
    pasts: Sequence[Past] = (),
    head: Projection | None = None,
    softcap: float = 0,
    layer_inputs: LayerInputs | None = None,
    cache_dtype: torch.dtype | None = None,
) -> list[list[tuple[Tensor, Tensor]]]:
    """For each step in turn and then the head, and each of their results. x is [sequences, tokens, width]."""
    run = Run(x.dtype, 1 + DISTURBED_RUNS, cache_dtype)
    remaining = (Past(*map(_repeated, past)) for past in pasts)
    results = [[_repeated(x.double())]]
    if layer_inputs:
        run.take_layer_inputs(results[0][0], layer_inputs)
    for step in steps:
        has_cache = isinstance(step, Attention) and step.shares is None
        results.append(run.results(step, results[-1][0], next(remaining) if has_cache else None))
    if head:
        results.append([run.logits(results[-1][0], head, softcap)])
    return [[_bounded(result, x.dtype) for result in own] for own in results[1:]]
