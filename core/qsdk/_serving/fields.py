"""What the routes' bodies have in common. A field that an answer would not honour is refused, by its name."""

import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from qsdk._engine.params import SamplingParams, StructuredOutputsParams, structure_of
from qsdk._llm.service import Service
from qsdk._serving.errors import ApiError, blaming, unsupported

MAX_COMMAS, MAX_BRACKETS = 2**19, 2**16  # in a body. Each may become an object, which costs far more than its byte.
MAX_ANSWERS = 256  # of one request
MAX_LOGPROBS = 20
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Likeliest = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Token = Annotated[int, Field(ge=0, lt=2**31)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
AnyBody = TypeVar("AnyBody", bound=BaseModel)


class Part(BaseModel):
    """A null is as good as no key."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    ignored: ClassVar[tuple[str, ...]] = ()  # fields that change nothing in an answer

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        known = {field.alias or name for name, field in cls.model_fields.items()}
        given = {name: value for name, value in values.items() if value is not None and name not in cls.ignored}
        for name in (name for name in given if name not in known and not cls.model_config.get("extra")):
            raise pydantic_core.PydanticCustomError("unknown_field", "{name}", {"name": name[:64]})
        return given


class Body(Part):
    model: str | None = None


class StreamOptions(Part):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Sampling(Body):
    """Beside OpenAI's fields it has some of vLLM's."""

    ignored: ClassVar[tuple[str, ...]] = ("user", "metadata", "service_tier", "prompt_cache_key", "safety_identifier")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    cache_salt: Annotated[str, Field(max_length=1024)] = ""

    def params(self, service: Service, **given: Any) -> SamplingParams:
        own = {name: getattr(self, name) for name in ("seed", "top_p", "top_k", "min_p", "repetition_penalty")}
        return service.params(self.temperature, **own, **given)


class Completing(Sampling):
    """Of completions, with a chat or without."""

    n: Annotated[int, Field(ge=1, le=128)] = 1
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16, fail_fast=True)
    ] = []
    stop_token_ids: Annotated[list[Token], Field(max_length=256, fail_fast=True)] = []
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    min_tokens: Annotated[int, Field(ge=0)] = 0
    ignore_eos: bool = False
    response_format: dict[str, Any] = {"type": "text"}
    structured_outputs: dict[str, Any] | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _few(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > 1024:
            raise ApiError("logit_bias may have 1,024 tokens", "logit_bias")
        return biases

    def params(self, service: Service, **given: Any) -> SamplingParams:
        biases = {int(token): bias for token, bias in self.logit_bias.items()}
        for name, tokens in (("logit_bias", list(biases)), ("stop_token_ids", self.stop_token_ids)):
            with blaming(name):
                service.check_known(name, tokens)
        names = "stop", "stop_token_ids", "presence_penalty", "frequency_penalty", "min_tokens", "ignore_eos"
        with blaming("min_tokens" if self.min_tokens else "ignore_eos"):
            return super().params(service, logit_bias=biases, **{name: getattr(self, name) for name in names}, **given)

    @property
    def structure_field(self) -> str:
        return "response_format" if self.structured_outputs is None else "structured_outputs"

    def structure(self) -> StructuredOutputsParams | None:
        given = self.response_format
        asked = format_of(given.get("type"), given.get("json_schema"), "response_format")
        if self.structured_outputs is None:
            return asked
        if asked:
            raise ApiError("give response_format or structured_outputs, and not both", "structured_outputs")
        if self.structured_outputs.get("grammar") is not None:  # one can be made to hold up everybody's answers
            raise unsupported("structured_outputs.grammar", "use json, regex or choice")
        with blaming("structured_outputs"):
            return structure_of(self.structured_outputs)


def format_of(kind: Any, holder: Any, param: str) -> StructuredOutputsParams | None:
    """`holder` has the schema, if the kind needs one."""
    if kind not in ("text", "json_object", "json_schema"):
        raise ApiError(f"the type of {param} must be text, json_object or json_schema", param)
    if kind != "json_schema":
        return None if kind == "text" else StructuredOutputsParams(json_object=True)
    if not (isinstance(holder, dict) and isinstance(holder.get("schema"), dict)):
        raise ApiError(f'{param} of the type json_schema needs a "schema"', param, "missing_required_parameter")
    with blaming(param):
        return StructuredOutputsParams(json=holder["schema"])


def texts_or_tokens(given: Any, param: str, most: int) -> list[str | list[int]]:
    """One text or one list of token ids, or up to `most` of either."""
    is_one = not (isinstance(given, list) and given and isinstance(given[0], str | list))
    if len(listed := [given] if is_one else given) > most:
        raise ApiError(f"{param} has {len(listed)} entries, and may have {most}", param)
    for each in (each for each in listed if not isinstance(each, str)):
        if not (isinstance(each, list) and each and all(type(token) is int and token >= 0 for token in each)):
            raise ApiError(f"{param} must be a text or a list of token ids, or a list of either", param, "invalid_type")
    return listed


def read_body(kind: type[AnyBody], data: bytes) -> AnyBody:
    if data.count(b",") > MAX_COMMAS or data.count(b"[") + data.count(b"{") > MAX_BRACKETS:
        words = f"the body may have {MAX_COMMAS:,} commas and {MAX_BRACKETS:,} opening brackets"
        raise ApiError(words, None, "too_many_values")
    try:  # this parser also refuses deep nesting, and halves of a surrogate pair
        values = pydantic_core.from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(f"the body is not a JSON object in UTF-8: {error}", None, "invalid_json") from None
    if not isinstance(values, dict):
        raise ApiError("the body is not a JSON object", None, "invalid_json")
    return validated(kind, values)


def validated(kind: type[AnyBody], values: Any, place: str = "") -> AnyBody:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    steps = [*fault["loc"], *[fault["msg"]] * (fault["type"] == "unknown_field")]
    named = (f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in steps if step != "[key]")
    param = (place + "".join(named)).lstrip(".")
    if fault["type"] == "unknown_field":
        raise unsupported(param)
    if fault["type"] == "missing":
        raise ApiError(f"{param} is required", param, "missing_required_parameter")
    rule = re.sub(r"^\w+ should| valid| after validation| or instance of \w+", "", fault["msg"]).strip()
    rule = rule.replace("a integer", "an integer").replace("a dictionary", "an object")
    raise ApiError(
        f"{param} must {rule}", param, "invalid_type" if fault["type"].endswith("_type") else "invalid_value"
    )
