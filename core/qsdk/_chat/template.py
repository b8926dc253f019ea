"""A model's chat template: from a conversation, as OpenAI writes one, to a prompt and what its reply may hold."""

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qsdk._chat.calls import PLAIN_JSON, Call
from qsdk._chat.dialect import (
    ASKED,
    CALL_ID,
    FIRST,
    ONE_CALL,
    QUESTION,
    TEXT,
    THOUGHT,
    TOOLS,
    Dialect,
    Message,
    learn,
    turn,
)
from qsdk._chat.encoding import Encoder
from qsdk._chat.messages import THOUGHT_FIELDS, checked
from qsdk._chat.rendering import render
from qsdk._chat.reply import Expected
from qsdk._errors import FieldError, describe

Tool = Mapping[str, Any]
# Those that qsdk sets, and options of transformers that would be taken for variables and do nothing.
_RESERVED = {"messages", "tools", "add_generation_prompt", "chat_template", "continue_final_message", "tokenize"}
_BARE_TOOL = {"type": "function", "function": {"name": FIRST}}
_CALL_ONE = 'Answer with a call of one of these functions, as JSON with its "name" and its "arguments":'


@dataclass(frozen=True)
class Habits:
    """How a template wants its messages. Each is found by trying."""

    parts: bool = False  # a content is a list of parts
    no_tools: tuple[()] | None = None  # what stands for none
    whole_tools: bool = False  # each has a description and parameters
    text_arguments: bool = False  # a call's arguments are JSON, and not a dict
    no_content: str | None = ""  # beside calls
    short_ids: bool = False  # of nine letters or digits
    one_text: bool = False  # beside calls, it takes a thought or a text, and not both


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    expected: Expected


class Template:
    def __init__(self, tokenizer: Any, stops: Collection[int] = ()) -> None:
        """`stops` are the tokens that end a reply."""
        self._tokenizer, self._encoder = tokenizer, Encoder(tokenizer)
        self._ends = {name for name, number in self._encoder.special.items() if number in stops}
        self._ends |= {tokenizer.eos_token} - {None}
        self._habits = Habits()
        self._habits = self._find_habits()

    @functools.cached_property
    def dialect(self) -> Dialect:
        templates = self._tokenizer.chat_template
        source = "".join(templates.values()) if isinstance(templates, Mapping) else templates
        return learn(self._try, source, self._ends)

    @functools.cached_property
    def hidden(self) -> frozenset[int]:
        """The special tokens that are no part of a marker."""
        written = self.dialect.written
        return frozenset(number for name, number in self._encoder.special.items() if name not in written)

    @functools.cached_property
    def _shown(self) -> dict[str, bool]:
        """What has a place in it."""
        result = {"role": "tool", "content": TEXT, "tool_call_id": CALL_ID, "name": FIRST}
        asked = [self._try([ASKED], add_generation_prompt=True, **self._switch(on)) for on in (True, False)]
        return {
            "tools": FIRST in self._try([ASKED], tools=TOOLS),
            "system": TEXT in (self._try([{"role": "system", "content": TEXT}, ASKED]) or TEXT),
            "tool": TEXT in (self._try([ASKED, turn(calls=ONE_CALL), result], tools=TOOLS) or TEXT),
            "no effort": bool(self._try([ASKED], reasoning_effort="none")),
            "switch": asked[0] != asked[1],
        }

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        thinks: bool | None = None,
        must_call: bool = False,
        most: float = math.inf,
    ) -> Prompt:
        """`variables` are the template's own. A prompt of far more than `most` tokens is refused early."""
        for name in _RESERVED.intersection(variables or ()):
            raise FieldError(f"{name} is no variable that a request may set", f"chat_template_kwargs.{name}")
        given = ({} if thinks is None else self._switch(thinks)) | dict(variables or {})
        if given.get("reasoning_effort") == "none" and not self._shown["no effort"]:
            del given["reasoning_effort"]
        messages, tools, given = self._encoder.as_text([checked(messages), tools, given])
        has_place = self._shown["tools"]
        if tools and not has_place:
            self._check_forced(must_call)
            listed = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
            messages[-1]["content"] = "\n".join((messages[-1]["content"], "", _CALL_ONE, *listed))
        try:
            shown = list(self._with_places(messages))
            text = self._render(shown, tools=tools if has_place else None, add_generation_prompt=True, **given)
        except FieldError:
            raise
        except Exception as error:  # a template refuses by raising whatever it likes
            raise FieldError(f"the chat template does not take these messages: {describe(error)}", "messages") from None
        expected = self._expected(text)
        if thinks is False and self.dialect.thought and not (expected.after_thought or self._shown["switch"]):
            text += "".join(self.dialect.thought[expected.in_thought :])  # an empty thought
            expected = self._expected(text)
        if tools:
            expected = dataclasses.replace(expected, formats=(has_place and self.dialect.calls) or (PLAIN_JSON,))
        return Prompt(self._encoder.encode(text, most), expected)

    def _check_forced(self, must_call: bool) -> None:
        """A call that is forced is only a structure, which any model can be made to write."""
        if not must_call:
            way_out = "force a call with tool_choice, or use a model that was trained for tools"
            raise FieldError(f"this model's chat template has no place for tools; {way_out}", "tools")

    def _expected(self, prompt: str) -> Expected:
        start, close = (marker.strip() for marker in self.dialect.thought or ("", ""))
        end = prompt[-256:].rstrip()
        # In gpt-oss the user's turn ends as a thought does.
        closed = bool(close) and end.endswith(start + close if self.dialect.header.endswith(close) else close)
        return Expected(self.dialect, bool(start) and end.endswith(start) and not closed, closed)

    def _switch(self, on: bool) -> dict[str, Any]:
        return {"enable_thinking": on, "thinking": on}

    def _with_places(self, messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Raises for what the template would drop in silence."""
        for number, message in enumerate(messages):
            if message["role"] in ("system", "tool") and not self._shown[message["role"]]:
                words = f"this model's chat template has no place for a {message['role']} message"
                raise FieldError(words, f"messages[{number}].role")
            if message.get("tool_calls") and not self.dialect.shows_calls:
                calls = [
                    Call(each["function"]["name"], each["function"]["arguments"]) for each in message.pop("tool_calls")
                ]
                written = (*self.dialect.calls, PLAIN_JSON)[0].write(calls)
                message["content"] = "\n".join(filter(None, (message["content"], written)))
            yield message

    def _render(self, messages: Sequence[Message], **options: Any) -> str:
        adapted = [_adapted(message, self._habits) for message in messages]
        tools = options.get("tools") or ()
        options["tools"] = [
            _whole(tool) if self._habits.whole_tools else tool for tool in tools
        ] or self._habits.no_tools
        return render(self._tokenizer, adapted, **options)

    def _try(self, messages: Sequence[Message], **options: Any) -> str:
        try:
            return self._render(messages, **options)
        except Exception:
            return ""

    def _find_habits(self) -> Habits:
        def calling(thought: str = "", text: str = "", call_id: str = CALL_ID) -> bool:
            said = turn(text, thought, ONE_CALL)
            said["tool_calls"][0]["id"] = call_id
            rendered = self._try([ASKED, said], tools=TOOLS).rpartition(QUESTION)[2]
            return FIRST in rendered and not re.search(r"\{'qza'|\\\"qza", rendered)

        def first_that(works: Any, *changes: dict[str, Any]) -> None:
            usual = self._habits
            for change in ({}, *changes):
                self._habits = dataclasses.replace(usual, **change)
                if works():
                    return
            self._habits = usual

        first_that(lambda: QUESTION in self._try([ASKED]), {"parts": True}, {"no_tools": ()})
        first_that(lambda: FIRST in self._try([ASKED], tools=[_BARE_TOOL]), {"whole_tools": True})
        as_text, as_none = {"text_arguments": True}, {"no_content": None}
        first_that(calling, as_text, as_none, as_text | as_none)
        first_that(lambda: calling(call_id="call_with_a_long_id"), {"short_ids": True})
        first_that(lambda: calling(THOUGHT, TEXT), {"one_text": True})
        return self._habits


def _whole(tool: Tool) -> Tool:
    usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": usual | tool["function"]} if "function" in tool else tool


def _adapted(given: Message, habits: Habits) -> dict[str, Any]:
    def own_id(text: str) -> str:
        return hashlib.sha256(ascii(text).encode()).hexdigest()[:9] if habits.short_ids and len(text) != 9 else text

    def own_call(call: Mapping[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        if habits.text_arguments:
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return {**call, "id": own_id(call.get("id", "")), "function": function}

    message = dict(given)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = list(map(own_call, calls))
        if habits.one_text and message.get("reasoning_content") and message["content"]:
            message["content"] = f"{message.pop('reasoning_content')}\n\n{message['content']}"
        message["content"] = message["content"] or habits.no_content
    if "tool_call_id" in message:
        message["tool_call_id"] = own_id(message["tool_call_id"])
    if thought := message.get("reasoning_content"):
        message |= dict.fromkeys(THOUGHT_FIELDS, thought)
    if habits.parts and message["content"] is not None:
        message["content"] = [{"type": "text", "text": message["content"]}]
    return message
