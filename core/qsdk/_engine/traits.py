"""What a family's entry can say. families.py has the entries, and building.py makes a decoder of one."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from qsdk._spec.steps import Gate

Config = Mapping[str, Any]  # transformers', for the text


class Unsupported(Exception):
    """The reason why a model, or one call of it, takes the model's own code."""


class Norms(NamedTuple):
    """The names of a block's norms, before and after each of its two steps."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_network: str | None = "post_attention_layernorm"
    after_network: str | None = None


@dataclass(frozen=True)
class Mixture:
    """`steps.Routing` has the meaning of those that it shares a name with."""

    count: int
    top: int
    size: int  # within an expert
    normalized: bool = True
    plain_blocks: Container[int] = ()  # that have one network, and no experts
    router: str = "gate"
    float32_router: bool = False
    sigmoid: bool = False  # and a bias for the choice
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # of the experts' sum
    shared: str | None = None  # the name of a network that every token goes to
    shared_size: int = 0
    shared_gate: bool = False
    biased: bool = False  # the router and the experts
    gate: Gate | None = None  # if it is not that of the model's activation
    beside_network: bool = False  # the block keeps its plain network, and each of the two has norms of its own


@dataclass(frozen=True)
class Traits:
    """How a model differs from a Llama with no biases. A block is named by its number."""

    activation: str
    norms: Norms = field(default_factory=Norms)
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of what each step adds
    logit_scale: float = 1.0
    logit_cap: float | None = None
    block_scales: bool = False  # x is multiplied by a learned number after each block
    layer_input_size: int = 0
    block_settings: Mapping[int, Config] = field(default_factory=dict)  # that differ from the config's

    # Attention
    biases: str = ""  # the letters of the projections that have one
    windows: Sequence[int | None] = ()  # for each block
    score_scale: float | None = None  # if the root of a head's size does not divide the scores
    score_cap: float | None = None
    sinks: bool = False
    head_norms: Literal["each", "together"] | None = None  # of the queries and the keys
    value_norm: bool = False  # it has no weight
    gated: bool = False
    partial_rope: bool = False  # it obeys partial_rotary_factor
    unturned_blocks: Container[int] = ()
    query_gain: float = 0.0
    query_period: int = 1
    keys_as_values: Container[int] = ()
    sharing_blocks: int = 0  # the last ones, which attend with the cache of the last other block of their type
    latent: Literal["halves", "interleaved"] | None = None  # how the columns that turn are stored
    recurrent_blocks: Container[int] = ()  # that have the delta rule in place of attention

    # The network
    network_bias: bool = False
    mixture: Mixture | None = None
