"""The steps of a decoder, on an x of [tokens, width]. `_ops/composed_decoder.py` has their meaning."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from qsdk._spec.weight import QuantizedWeight

Part = TypeVar("Part")


def parts_of(whole: Any, kind: type[Part]) -> Iterator[Part]:
    """Those within a step, a decoder or a tuple of them, at any depth."""
    if isinstance(whole, kind):
        yield whole
    elif isinstance(whole, tuple):
        for each in whole:
            yield from parts_of(each, kind)
    elif dataclasses.is_dataclass(whole) and not isinstance(whole, QuantizedWeight):
        for field in dataclasses.fields(whole):
            yield from parts_of(getattr(whole, field.name), kind)


def replaced(whole: Any, kind: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """With `change` applied to each of its `parts_of` that kind. What holds no changed part stays the same object."""
    if isinstance(whole, kind):
        return change(whole)
    if not (isinstance(whole, tuple) or dataclasses.is_dataclass(whole)):
        return whole
    old = whole if isinstance(whole, tuple) else [getattr(whole, field.name) for field in dataclasses.fields(whole)]
    new = [replaced(each, kind, change) for each in old]
    if all(map(operator.is_, old, new)):
        return whole
    kind_of_whole: Any = type(whole)
    return tuple(new) if isinstance(whole, tuple) else kind_of_whole(*new)


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x ** 2) + epsilon) * (weight + offset)`, along the last dimension."""

    weight: Tensor
    epsilon: float
    offset: float = 0.0

    @property
    def device(self) -> torch.device:
        return self.weight.device


@dataclass(frozen=True)
class Scale:
    """`x * factor`"""

    factor: Tensor  # [1]

    @property
    def device(self) -> torch.device:
        return self.factor.device


@dataclass(frozen=True)
class Projection:
    """`norm(scale * (x @ weight.T + bias))`"""

    weight: QuantizedWeight | Tensor  # [N, K], or a stack [E, N, K]
    bias: Tensor | None = None
    scale: float = 1.0
    norm: Norm | None = None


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
class Latent:
    """Attention in which a token keeps one vector for all heads: R columns that turn, and then a latent of L.

    That vector is both the key and the value of the only key head. The step's second input gives it, latent first.
    A query has P plain columns and then R that turn. `keys` takes its plain columns to the latent's space, and
    `values` takes each head's result back from there.
    """

    norm: Norm  # [L]
    keys: Projection  # a stack [heads, L, P], with only a weight, as is the next
    values: Projection  # [heads, V, L]
    queries: Projection | None = None  # it follows the step's first input
    interleaved: bool = False  # as the inputs give them, the columns that turn together are neighbours


@dataclass(frozen=True)
class Attention:
    norm: Norm | None
    # Of the queries, keys and values. Or one of all three side by side. Or two, of which the second serves as both.
    inputs: tuple[Projection, ...]
    output: Projection
    heads: int
    key_heads: int
    scale: float
    rope: Rope
    window: int = 0  # how many keys a token sees, with its own; 0 for all
    softcap: float = 0.0  # a score becomes `softcap * tanh(score / softcap)`
    sinks: Tensor | None = None  # [heads]: the score of one more key, whose value is zero
    query_norm: Norm | None = None  # of each head, as are the next two
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    post_norm: Norm | None = None
    gated: bool = False  # each head of the queries is followed by a gate, whose sigmoid multiplies that head's result
    query_gain: float = 0.0  # a query is multiplied by `1 + query_gain * log(1 + position // query_period)`
    query_period: int = 1
    # It has only queries, and attends with the cache of this number, whose step has the same sizes and settings.
    shares: int | None = None
    latent: Latent | None = None

    @property
    def head_size(self) -> int:
        """In the cache."""
        return self.inputs[1].weight.shape[0] if self.latent else self.output.weight.shape[-1] // self.heads

    @property
    def device(self) -> torch.device:
        return self.output.weight.device


@dataclass(frozen=True)
class DeltaRule:
    """Linear attention by the gated delta rule. `_spec/recurrent.py` has its state."""

    norm: Norm
    # Of the queries, keys and values side by side; of each head's strength; of its time step; and of the result's gate.
    inputs: tuple[Projection, Projection, Projection, Projection]
    output: Projection
    key_heads: int  # each serves `heads / key_heads` neighbouring heads, as does its query
    convolution: Tensor  # [channels, taps], of the first input over the tokens. The last tap is the token's own.
    log_rates: Tensor  # [heads]: a state decays by `exp(-exp(log_rate) * softplus(time_step + time_bias))`
    time_biases: Tensor
    head_norm: Norm  # of each head's result, which is then multiplied by the SiLU of its gate
    post_norm: Norm | None = None

    @property
    def heads(self) -> int:
        return len(self.log_rates)

    @property
    def value_size(self) -> int:
        return len(self.head_norm.weight)

    @property
    def key_size(self) -> int:
        return (len(self.convolution) - self.heads * self.value_size) // (2 * self.key_heads)

    @property
    def device(self) -> torch.device:
        return self.output.weight.device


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
    """Each expert has a share: the softmax of the router's scores, or the sigmoid of its own.

    A token goes to the `top` experts with the highest `share + bias`, and their results are weighted by their shares.
    """

    router: Projection  # if it is dense it may be float32, and then so are its scores
    top: int
    normalized: bool  # the chosen shares are divided by their sum
    shared: Network | None = None  # every token goes to this too
    shared_gate: Projection | None = None  # [1, K]: the shared network is weighted by its sigmoid
    sigmoid: bool = False
    bias: Tensor | None = None  # [E], in any float dtype
    # The experts are in equal groups, and only the best of those can be chosen. A group counts for the sum of its
    # two best experts with a sigmoid, and else for its best.
    groups: int = 1
    top_groups: int = 1
    gains: Tensor | None = None  # [E]: each multiplies its expert's weight
    router_norm: Norm | None = None  # of x, in place of the step's, as is the next
    shared_norm: Norm | None = None
    post_norm: Norm | None = None  # of the experts' sum, before the shared network is added


@dataclass(frozen=True)
class FeedForward:
    norm: Norm | None
    network: Network  # of stacks, if there is routing
    routing: Routing | None = None
    post_norm: Norm | None = None
    layer_input: int | None = None  # the network's one input gives g, and up is the decoder's input of this number

    @property
    def device(self) -> torch.device:
        return self.network.output.weight.device


Step = Attention | DeltaRule | FeedForward | Norm | Scale  # the last two replace x, and the others add to it
