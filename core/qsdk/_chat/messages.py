"""Messages in one form, whichever client wrote them. A field that is not named here goes to the template as it is."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qsdk._errors import FieldError

THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ in its name


def checked(messages: Sequence[Any]) -> list[dict[str, Any]]:
    """Each has a text as its content, dicts as its arguments, and any thought in `reasoning_content`."""
    listed, names = [_message(number, message) for number, message in enumerate(messages)], dict[str, str]()
    for message in listed:  # some templates want a result to name its tool
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        if message["role"] == "tool" and (name := names.get(message.get("tool_call_id", ""))):
            message.setdefault("name", name)
    return listed


def _message(number: int, given: Any) -> dict[str, Any]:
    """A template may skip a role that it does not know, and would print a missing content as None."""
    place, role = f"messages[{number}]", given.get("role") if isinstance(given, Mapping) else None
    if not (isinstance(role, str) and re.fullmatch("[a-z_]+", role)):
        words = f'message {number} needs a "role" in lower case, such as "user", not {role!r:.40}'
        raise FieldError(words, f"{place}.role")
    message = {name: value for name, value in given.items() if value not in (None, [])}
    message["role"] = "system" if role == "developer" else role
    thoughts = [message.pop(name) for name in THOUGHT_FIELDS if isinstance(message.get(name), str)]
    if any(thoughts):
        message["reasoning_content"] = next(filter(None, thoughts))
    if not isinstance(calls := message.get("tool_calls", []), list | tuple):
        raise FieldError(f'the "tool_calls" of message {number} must be a list', f"{place}.tool_calls")
    if calls:
        message["tool_calls"] = [_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)]
    content = message.get("content", message.get("refusal", "" if calls or any(thoughts) else None))
    if isinstance(content, list | tuple):
        content = "\n".join(_text(part, f"{place}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise FieldError(f'message {number} needs a text as its "content"', f"{place}.content")
    for name in ("name", "tool_call_id"):
        if not isinstance(message.get(name, ""), str):
            raise FieldError(f"{place}.{name} must be a string", f"{place}.{name}")
    return message | {"content": content}


def _text(part: Any, place: str) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "refusal") or not isinstance(text := part.get(kind), str):
        raise FieldError(f'{place} must be a text, as {{"type": "text", "text": "Hi"}}; qsdk takes no other', place)
    return text


def _call(call: Any, place: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise FieldError(f'{place} needs a "function" with a "name"', f"{place}.function")
    if not isinstance(call_id := call.get("id") or "", str):
        raise FieldError(f"{place}.id must be a string", f"{place}.id")
    arguments = parsed_arguments(function.get("arguments"), f"{place}.function.arguments")
    return {**call, "id": call_id, "type": "function", "function": {**function, "arguments": arguments}}


def parsed_arguments(given: Any, field: str) -> Mapping[str, Any]:
    try:
        arguments = json.loads(given.strip() or "{}") if isinstance(given, str) else given or {}
        json.dumps(arguments, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise FieldError(f"{field} has half of a surrogate pair, which is no character", field) from None
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise FieldError(f"{field} must be a JSON object", field)
    return arguments
