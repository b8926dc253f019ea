"""The fused steps of a decoder, on an x of [batch, tokens, width]. `_ops/composed_steps.py` has their meaning."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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


@dataclass(frozen=True)
class Attention:
    norm: Norm
    inputs: tuple[Projection, ...]  # of the queries, keys and values, or one of all three side by side
    output: Projection
    heads: int
    key_heads: int
    scale: float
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
        """All but those that only route."""
        for network in filter(None, (self.network, self.routing.shared if self.routing else None)):
            yield from (*network.inputs, network.output)


class Past(NamedTuple):
    """What one attention step is given on each call, all in x's dtype."""

    # [batch, key_heads, length, head_size], with the same strides, and contiguous in the last two dimensions.
    # The step writes the last `tokens` of them.
    keys: Tensor
    values: Tensor
    # Contiguous [batch or 1, tokens, R]. In the first R columns of a head, column i turns with column i + R / 2.
    cos: Tensor
    sin: Tensor
    # Only for `ComposedSteps`, with a cache of fixed length: int64 [tokens], the run of places to write. Later places
    # are not seen. It is on the device, so that a graph can replay the step.
    places: Tensor | None = None


Step = Attention | FeedForward | Norm  # the first two add to x, and the last replaces it
# Takes x, a Past for each attention step, and which keys are no padding: None, or contiguous bool [batch, any length]
# whose last column is that of the last key.
Steps = Callable[[Tensor, Sequence[Past], Tensor | None], Tensor]
