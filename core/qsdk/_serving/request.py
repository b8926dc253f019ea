"""What a request for a chat completion may hold. Anything that the answer would not honour is refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from qsdk._errors import InvalidValueError

MAX_MESSAGES = 4096
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Token = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class _Part(BaseModel):
    """Clients send back whole replies, so a key that is not named here is dropped. A null is as good as no key."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, values: Any) -> Any:
        return {key: v for key, v in values.items() if v is not None} if isinstance(values, dict) else values


class _Text(_Part):
    type: Literal["text"]
    text: str


class _Called(_Part):
    name: str
    arguments: str


class _Call(_Part):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called


class _Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def has_content(self) -> "_Message":
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content")
        self.role = "system" if self.role == "developer" else self.role
        return self


class _Tool(_Part):
    type: Literal["function"]
    function: dict[str, Any]


class _StreamOptions(_Part):
    include_usage: bool = False


class _TemplateOptions(_Part, extra="forbid"):
    """Any other name could be an argument of `apply_chat_template`, such as the template itself."""

    enable_thinking: bool | None = None


class ChatRequest(_Part, extra="forbid"):
    model: str | None = None
    messages: Annotated[list[_Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16, fail_fast=True)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    top_k: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    min_p: Share | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[dict[Token, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)] = {}
    tools: Annotated[list[_Tool], Field(max_length=128, fail_fast=True)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high"] | None = None
    chat_template_kwargs: _TemplateOptions = _TemplateOptions()
    # These are served only as their defaults.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    response_format: dict[Literal["type"], Literal["text"]] = {}
    # These change nothing in an answer.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    parallel_tool_calls: Any = None

    def template_options(self) -> dict[str, Any]:
        tools = [tool.model_dump() for tool in self.tools if self.tool_choice == "auto"]
        options = {"tools": tools or None, "reasoning_effort": self.reasoning_effort, **dict(self.chat_template_kwargs)}
        return {name: value for name, value in options.items() if value is not None}


def read_request(body: dict[str, Any]) -> ChatRequest:
    try:  # as JSON again, since that parser also refuses deep nesting and halves of a surrogate pair
        return ChatRequest.model_validate_json(json.dumps(body))
    except RecursionError:
        raise InvalidValueError("the request is nested too deeply") from None
    except ValidationError as error:
        deepest = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
        place = ".".join(str(step)[:64] for step in deepest["loc"] if "[" not in str(step)) or "the request"
        words = "this server does not take it" if deepest["type"] == "extra_forbidden" else deepest["msg"]
        raise InvalidValueError(f"{place}: {words}") from None
