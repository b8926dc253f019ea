"""The mixes that GGUF files are named for, such as Q4_K_M: which of ggml's types each layer of a model takes.

They follow llama-quantize with an importance matrix, so that a name means the size that people know. Its further
rules for Falcon, Mixtral and 70B models are left out.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

EMBEDDING = "embedding"  # unless it is the head too
QUERY, KEY, VALUE, OUTPUT, GATE, UP, DOWN = "query", "key", "value", "output", "gate", "up", "down"


class Place(NamedTuple):
    """Of a layer in its model."""

    role: str
    block: int
    blocks: int
    sharing: int  # query heads for each key head


def _always(place: Place) -> bool:
    return True


def _few_keys(place: Place) -> bool:
    """Then the layer is small, and more bits cost little."""
    return place.sharing >= 4


def _first(count: int) -> Callable[[Place], bool]:
    return lambda place: place.block < count


def _first_eighth(place: Place) -> bool:
    return place.block < place.blocks // 8


def _first_sixteenth(place: Place) -> bool:
    return place.block < place.blocks // 16


def _middle(place: Place) -> bool:
    return place.blocks // 8 <= place.block < 7 * place.blocks // 8


def _ends_and_every_third(place: Place) -> bool:
    return not _middle(place) or (place.block - place.blocks // 8) % 3 == 2


Rules = Mapping[str, Callable[[Place], bool]]  # the first type whose condition holds


@dataclass(frozen=True)
class Mix:
    main: str
    rules: Mapping[str, Rules] = field(default_factory=dict)  # by role
    head: str = "q6_k"
    calibrates: bool = False  # plain rounding would leave the model of little use

    def type_at(self, place: Place) -> str:
        rules = self.rules.get(place.role, {})
        return next((name for name, holds in rules.items() if holds(place)), self.main)


def _two_bits(main: str, wider: str) -> Mix:
    rules: dict[str, Rules] = {
        EMBEDDING: {wider: _always},
        VALUE: {"q4_k": _few_keys, wider: _always},
        DOWN: {wider: _first_eighth},
    }
    if wider == "iq3_s":
        rules[OUTPUT] = {wider: _always}
    return Mix(main, rules, head="q5_k", calibrates=True)


_MEDIUM: dict[str, Rules] = {role: {"q6_k": _ends_and_every_third} for role in (VALUE, DOWN)}
MIXES = {
    "q8_0": Mix("q8_0", head="q8_0"),
    "q6_k": Mix("q6_k"),
    "q5_k_m": Mix("q5_k", _MEDIUM),
    "q5_k_s": Mix("q5_k"),
    "q5_1": Mix("q5_1"),
    "q5_0": Mix("q5_0"),
    "q4_k_m": Mix("q4_k", _MEDIUM),
    "q4_k_s": Mix("q4_k", {VALUE: {"q5_k": _first(4)}, DOWN: {"q5_k": _first_eighth}}),
    "q4_1": Mix("q4_1"),
    "q4_0": Mix("q4_0"),
    "iq4_xs": Mix("iq4_xs", {VALUE: {"q5_k": _few_keys}}),
    "q3_k_l": Mix("q3_k", {role: {"q5_k": _always} for role in (VALUE, OUTPUT, DOWN)}),
    "q3_k_m": Mix(
        "q3_k",
        {
            VALUE: {"q5_k": _first(2), "q4_k": _always},
            OUTPUT: {"q4_k": _always},
            DOWN: {"q5_k": _first_sixteenth, "q4_k": _always},
        },
    ),
    "q3_k_s": Mix("q3_k"),
    "iq3_m": Mix("iq3_s", {VALUE: {"q4_k": _always}, OUTPUT: {"q4_k": _always}, DOWN: {"q4_k": _first_eighth}}),
    "iq3_s": Mix("iq3_s", {VALUE: {"q4_k": _few_keys}}),
    "iq3_xs": Mix(
        "iq3_s",
        {
            QUERY: {"iq3_xxs": _always},
            KEY: {"iq3_xxs": _always},
            VALUE: {"q4_k": _few_keys},
            GATE: {"iq3_xxs": _middle},
            UP: {"iq3_xxs": _middle},
        },
    ),
    "iq3_xxs": Mix(
        "iq3_xxs",
        {
            EMBEDDING: {"iq3_s": _always},
            QUERY: {"iq2_s": _always},
            KEY: {"iq2_s": _always},
            VALUE: {"q4_k": _few_keys},
            OUTPUT: {"iq3_s": _always},
        },
        head="q5_k",
        calibrates=True,
    ),
    "q2_k": Mix(
        "q2_k",
        {VALUE: {"q4_k": _few_keys, "q3_k": _always}, OUTPUT: {"q3_k": _always}, DOWN: {"q3_k": _always}},
        calibrates=True,
    ),
    "q2_k_s": Mix("q2_k", {VALUE: {"q4_k": _few_keys}, DOWN: {"q4_k": _first_eighth}}, calibrates=True),
    "iq2_m": _two_bits("iq2_s", "iq3_s"),
    "iq2_s": _two_bits("iq2_xs", "iq3_s"),
    "iq2_xs": _two_bits("iq2_xs", "q2_k"),
    "iq2_xxs": _two_bits("iq2_xxs", "q2_k"),
}
ALIASES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}  # for a whole model
