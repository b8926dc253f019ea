"""The steps of a decoder, on an x of [tokens, width]. `_ops/composed_decoder.py` has their meaning."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from qsdk._spec.weight import QuantizedWeight


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x ** 2) + epsilon) * (weight + offset)`, along the last dimension."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0

    def projections(self) -> Iterator["Projection"]:
        return iter(())


@dataclass(frozen=True)
class Projection:
    weight: QuantizedWeight | Tensor  # [N, K], or for experts a quantized [E, N, K]
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Rope:
    """In the first R columns of a head, column i turns with column i + R / 2, and both are then multiplied by `scale`.

    The angle is the float32 product of the token's position and the frequency.
    """

    frequencies: Tensor  # float32 [R / 2]
    scale: float = 1.0
    long_frequencies: Tensor | None = None  # for every token of a sequence that is past the decoder's `short_length`

    def for_length(self, long: bool) -> Tensor:
        return self.long_frequencies if long and self.long_frequencies is not None else self.frequencies


@dataclass(frozen=True)
class Attention:
    norm: Norm
    inputs: tuple[Projection, ...]  # of the queries, keys and values, or one of all three side by side
    output: Projection
    heads: int
    key_heads: int
    scale: float
    rope: Rope
    window: int = 0  # how many keys a token sees, with its own; 0 for all
    softcap: float = 0.0  # a score becomes `softcap * tanh(score / softcap)`
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    post_norm: Norm | None = None

    @property
    def head_size(self) -> int:
        return self.output.weight.shape[-1] // self.heads

    def projections(self) -> Iterator[Projection]:
        yield from (*self.inputs, self.output)


@dataclass(frozen=True)
class Gate:
    """`g * sigmoid(slope * g + cubic * g ** 3) * (up + offset)`, with `g <= limit` and `|up| <= limit`.

    The default is SiLU's gate. GELU's tanh form and gpt-oss's gate are of this shape too.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0
    interleaved: bool = False  # one projection gives g and up in turn, and not one after the other


@dataclass(frozen=True)
class Network:
    inputs: tuple[Projection, ...]  # of g and of up, or one of both
    output: Projection
    gate: Gate = Gate()


@dataclass(frozen=True)
class Routing:
    """A token goes to the `top` experts with the highest scores, weighted by the softmax of the scores."""

    router: Projection
    top: int
    normalized: bool  # the softmax is over the chosen experts alone
    shared: Network | None = None  # every token goes to this too
    shared_gate: Projection | None = None  # [1, K]: the shared network is weighted by its sigmoid


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    network: Network  # of stacks, if there is routing
    routing: Routing | None = None
    post_norm: Norm | None = None

    def projections(self) -> Iterator[Projection]:
        routing = self.routing
        for network in filter(None, (self.network, routing.shared if routing else None)):
            yield from (*network.inputs, network.output)
        yield from filter(None, (routing.router, routing.shared_gate)) if routing else ()


Step = Attention | FeedForward | Norm  # the first two add to x, and the last replaces it
