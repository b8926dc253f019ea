"""What a decoder's steps mean, in float64, and how far from it a backend may be. docs/spec.md explains the bound."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._conformance import oracle
from qsdk._spec.steps import Attention, FeedForward, Network, Norm, Projection, Step
from qsdk._spec.weight import QuantizedWeight

DISTURBED_RUNS = 8


class Past(NamedTuple):
    """Of one attention step."""

    keys: Tensor  # [sequences, earlier tokens, key_heads, head_size], as are the values
    values: Tensor
    starts: Tensor  # [sequences]: how many of those each one has, which are the last
    frequencies: Tensor  # [sequences, R / 2]


class Run:
    """Its batch is `copies` of the real one. In all but the first, noise plays each rounding that is allowed."""

    def __init__(self, dtype: torch.dtype, copies: int = 1) -> None:
        self._dtype, self._copies, self._draws = dtype, copies, torch.Generator().manual_seed(0)

    def _noisy(self, values: Tensor, deviation: Tensor | float = 0.0) -> Tensor:
        """`deviation` is for one copy."""
        copies = values.unflatten(0, (self._copies, -1))
        unit = oracle.UNIT_ROUNDOFF[self._dtype] + 4 * oracle.SUM_ROUNDOFF
        size = unit * copies[0].abs() + oracle.UNDERFLOW[self._dtype] + deviation
        noise = torch.randn(copies.shape, generator=self._draws)
        noise[0] = 0
        return torch.addcmul(copies, size, noise).flatten(0, 1)

    def norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if not norm:
            return x
        return self._noisy(
            x / (x.square().mean(-1, keepdim=True) + norm.epsilon).sqrt() * (norm.weight.double() + norm.offset)
        )

    def project(self, x: Tensor, projection: Projection, expert: int | None = None) -> Tensor:
        weight, bias = (
            projection.weight,
            0 if projection.bias is None else projection.bias.double()[... if expert is None else expert],
        )
        if not isinstance(weight, QuantizedWeight):
            return self._noisy(x @ weight.double().T + bias)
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

    def _attend(self, x: Tensor, step: Attention, past: Past) -> tuple[Tensor, ...]:
        earlier, length = past.keys.shape[1], past.keys.shape[1] + x.shape[1]
        heads = torch.cat([self.project(x, each) for each in step.inputs], -1).unflatten(-1, (-1, step.head_size))
        queries, keys, values = heads.transpose(1, 2).split([step.heads, step.key_heads, step.key_heads], 1)
        queries, keys = (
            self._turn(self.norm(queries, step.query_norm), past, step.rope.scale),
            self._turn(self.norm(keys, step.key_norm), past, step.rope.scale),
        )
        owners = torch.arange(step.heads) * step.key_heads // step.heads
        all_keys, all_values = (
            torch.cat((old.transpose(1, 2).double(), new), 2)[:, owners]
            for old, new in ((past.keys, keys), (past.values, values))
        )
        scores = queries @ all_keys.mT * step.scale
        scores = step.softcap * (scores / step.softcap).tanh() if step.softcap else scores
        age = torch.arange(earlier, length)[:, None] - torch.arange(length)
        exists = torch.arange(length) >= earlier - past.starts[:, None]
        seen = (age >= 0) & (age < (step.window or math.inf)) & exists[:, None, None]
        scores = self._noisy(scores).masked_fill(~seen, -math.inf)
        best = scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
        weights = self._noisy((scores - best).exp()) * seen
        sunk = 0 if step.sinks is None else (step.sinks.double()[:, None, None] - best).exp()
        total = weights.sum(-1, keepdim=True) + sunk
        mixed = self._noisy((weights / total).nan_to_num(0) @ all_values)
        return self.project(mixed.transpose(1, 2).flatten(2), step.output), keys.transpose(1, 2), values.transpose(1, 2)

    def _network(self, x: Tensor, network: Network, expert: int | None = None) -> Tensor:
        both, gate = torch.cat([self.project(x, each, expert) for each in network.inputs], -1), network.gate
        g, up = (both[..., 0::2], both[..., 1::2]) if gate.interleaved else both.chunk(2, -1)
        g, up = g.clamp(max=gate.limit), up.clamp(-gate.limit, gate.limit)
        opened = self._noisy(g / (1 + (-gate.slope * g - gate.cubic * g**3).exp()))
        return self.project(self._noisy(opened * (up + gate.offset)), network.output, expert)

    def _feed_forward(self, x: Tensor, step: FeedForward) -> Tensor:
        if not (routing := step.routing):
            return self._network(x, step.network)
        scores = self.project(x, routing.router)
        chosen = scores >= scores.topk(routing.top).values[..., -1:]
        shares = scores.masked_fill(~chosen & routing.normalized, -math.inf).softmax(-1) * chosen
        used = chosen.flatten(0, -2).any(0).nonzero()[:, 0].tolist()
        total = sum(shares[..., e, None] * self._network(x, step.network, e) for e in used)
        if routing.shared:
            share = self.project(x, routing.shared_gate).sigmoid() if routing.shared_gate else 1
            total = total + share * self._network(x, routing.shared)
        return self._noisy(torch.as_tensor(total))

    def logits(self, x: Tensor, head: Projection, softcap: float) -> Tensor:
        logits = self.project(x, head)
        return self._noisy(softcap * (logits / softcap).tanh()) if softcap else logits

    def results(self, step: Step, x: Tensor, past: Past | None) -> list[Tensor]:
        """The new x and, for attention, the new keys and values."""
        if isinstance(step, Norm):
            return [self.norm(x, step)]
        h = self.norm(x, step.norm)
        if isinstance(step, FeedForward):
            update, written = self._feed_forward(h, step), []
        else:
            assert past
            update, *written = self._attend(h, step, past)
        return [self._noisy(x + self.norm(update, step.post_norm)), *written]


def expected_and_bounds(
    steps: Sequence[Step], x: Tensor, pasts: Sequence[Past] = (), head: Projection | None = None, softcap: float = 0
) -> list[list[tuple[Tensor, Tensor]]]:
    """For each step in turn and then the head, and each of their results. x is [sequences, tokens, width]."""
    copies = 1 + DISTURBED_RUNS

    def repeated(tensor: Tensor) -> Tensor:
        return tensor.expand(copies, len(x), *tensor.shape[1:]).flatten(0, 1)

    def bounded(result: Tensor) -> tuple[Tensor, Tensor]:
        # So few runs may find too little, so an element gets no less than its row does, or than its own rounding is.
        expected, disturbed = result[: len(x)], result[len(x) :].unflatten(0, (DISTURBED_RUNS, -1))
        spread = (disturbed - expected).square().mean(0)
        deviation = torch.maximum(spread, spread.mean(-1, keepdim=True)).sqrt()
        return expected, oracle.SIGMAS * torch.maximum(deviation, oracle.UNIT_ROUNDOFF[x.dtype] * expected.abs())

    run, remaining = Run(x.dtype, copies), (Past(*map(repeated, past)) for past in pasts)
    results = [[repeated(x.double())]]
    for step in steps:
        results.append(run.results(step, results[-1][0], next(remaining) if isinstance(step, Attention) else None))
    if head:
        results.append([run.logits(results[-1][0], head, softcap)])
    return [list(map(bounded, own)) for own in results[1:]]
