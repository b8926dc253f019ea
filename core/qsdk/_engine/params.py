"""What a request may ask for. The names are vLLM's."""

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from qsdk._errors import InvalidTypeError, InvalidValueError, unknown

MAX_ANSWERS = 1024
MAX_STRUCTURE = 2**18  # characters of a schema or a grammar
_INTEGERS = {
    "n": (1, MAX_ANSWERS), "top_k": (-1, 2**31), "seed": (-(2**63), 2**64), "max_tokens": (1, math.inf),
    "min_tokens": (0, math.inf), "logprobs": (-1, 2**31), "prompt_logprobs": (-1, 2**31),
}  # fmt: skip
_REALS = {
    "temperature": (0, 1e6), "top_p": (0, 1), "min_p": (0, 1), "repetition_penalty": (1e-6, 1e6),
    "presence_penalty": (-2, 2), "frequency_penalty": (-2, 2),
}  # fmt: skip
_OPTIONAL = ("seed", "max_tokens", "logprobs", "prompt_logprobs")


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that an answer must have. Give one of these."""

    json: Any = None  # a JSON schema, as a dict or a text, or a pydantic model
    json_object: bool | None = None  # any JSON object
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in Lark or GBNF

    def __post_init__(self) -> None:
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if len(given) != 1:
            raise InvalidValueError(f"structured_outputs needs exactly one of {', '.join(vars(self))}")
        if self.json is not None:
            self.json = _read_schema(self.json)
        elif self.choice is not None:
            self.choice = _listed("choice", self.choice)
            if not (self.choice and all(isinstance(choice, str) and choice for choice in self.choice)):
                raise InvalidValueError("choice must be a list of strings, and none may be empty")
        elif not (self.json_object is True or (isinstance(text := self.regex or self.grammar, str) and text)):
            raise InvalidTypeError("a regex or a grammar must be a string that is not empty, and json_object True")
        if len(json.dumps(vars(self), ensure_ascii=False)) > MAX_STRUCTURE:
            raise InvalidValueError(f"a schema or a grammar may have {MAX_STRUCTURE:,} characters")


def _read_schema(given: Any) -> dict[str, Any]:
    schema = given.model_json_schema() if hasattr(given, "model_json_schema") else given
    try:
        schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidValueError(f"the schema is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InvalidTypeError('a JSON schema is an object, such as {"type": "integer"}')
    return schema


def structure_of(given: Any) -> StructuredOutputsParams:
    if isinstance(given, StructuredOutputsParams):
        return given
    if not isinstance(given, Mapping):
        raise InvalidTypeError('structured_outputs must be a StructuredOutputsParams, or a dict as {"regex": "a+"}')
    for name in given.keys() - (known := [each.name for each in fields(StructuredOutputsParams)]):
        raise unknown("key of structured_outputs", str(name)[:64], known)
    return StructuredOutputsParams(**given)


@dataclass(kw_only=True)
class SamplingParams:
    """How to answer one prompt. docs/engine.md describes each field."""

    n: int = 1
    max_tokens: int | None = 16  # None: until the context is full
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens, beside the chosen one; -1 for all
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for ranges, kind in ((_INTEGERS, int), (_REALS, float)):
            for name, (low, high) in ranges.items():
                if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                    setattr(self, name, _number(name, value, kind, low, high))
        if self.min_tokens > (self.max_tokens or math.inf):
            raise InvalidValueError(f"min_tokens is {self.min_tokens}, which is more than max_tokens")
        if self.structured_outputs is not None:
            self.structured_outputs = structure_of(self.structured_outputs)
            if self.min_tokens or self.ignore_eos:
                raise InvalidValueError("the structure says when an answer ends; leave out min_tokens and ignore_eos")
        self.stop = [self.stop] if isinstance(self.stop, str) else _listed("stop", self.stop)
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise InvalidValueError("stop must be a string, or a list of them, and none may be empty")
        tokens = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = [_number("a token in stop_token_ids", token, int, 0, 2**31) for token in tokens]
        if not isinstance(biases := self.logit_bias or {}, Mapping):
            raise InvalidTypeError("logit_bias must be a dict from token ids to numbers")
        self.logit_bias = {
            _number("a token in logit_bias", token, int, 0, 2**31): _number("a bias", bias, float, -math.inf, 1e9)
            for token, bias in biases.items()
        }

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1  # dividing by less could overflow


def _listed(name: str, values: object) -> list:
    if values is not None and not isinstance(values, list | tuple | set):
        raise InvalidTypeError(f"{name} must be a list, not {type(values).__name__}")
    return list(values or ())


def _number(name: str, value: object, kind: type, low: float, high: float) -> Any:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        raise InvalidTypeError(f"{name} must be {'an integer' if kind is int else 'a number'}, not {value!r}")
    if not low <= kind(value) <= high:
        raise InvalidValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
    return kind(value)
