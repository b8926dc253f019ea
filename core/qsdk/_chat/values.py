"""The values of a call's arguments, as models write them: in JSON, in Python, or with quotes of their own."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from qsdk._chat.markers import Cursor, Mismatch

_SPACE, _KEY = re.compile(r"\s*"), re.compile(r"[\w.$@-]+")
_SCALAR = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?|[Tt]rue|[Ff]alse|null|None")
_QUOTED = re.compile(r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'""", re.DOTALL)
_KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_NOTES = {"type", "description", "title", "default", "examples"}  # keywords that leave a string free
MAX_DEPTH = 100


def read_value(cursor: Cursor, quote: str = "", depth: int = 0) -> Any:
    """`quote` is a tag, between two of which a string has no escapes."""
    cursor.match(_SPACE)
    if depth > MAX_DEPTH:
        raise Mismatch("a value that is less deep")
    if quote and cursor.takes(quote):
        return cursor.until(quote)
    if quoted := cursor.match(_QUOTED):
        return _unquoted(quoted[0])
    if cursor.takes("["):
        items = list[Any]()
        while _goes_on(cursor, "]", bool(items)):
            items.append(read_value(cursor, quote, depth + 1))
        return items
    if cursor.takes("{"):
        members = dict[str, Any]()
        while _goes_on(cursor, "}", bool(members)):
            key = bare[0] if (bare := cursor.match(_KEY)) else str(read_value(cursor, quote, depth + 1))
            cursor.expect(":")
            members[key] = read_value(cursor, quote, depth + 1)
        return members
    text = cursor.read(_SCALAR).lower().replace("none", "null")
    if len(text) > 1000 or re.match(r"-?0\d", text) or (value := json.loads(text)) in (math.inf, -math.inf):
        raise Mismatch("a number of JSON's")
    return value


def _goes_on(cursor: Cursor, end: str, needs_comma: bool) -> bool:
    if cursor.takes(end):
        return False
    cursor.expect("," * needs_comma)
    cursor.match(_SPACE)
    return not cursor.takes(end)


def _unquoted(text: str) -> str:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of an escape that Python does not know
            value = json.loads(text, strict=False) if text[0] == '"' else ast.literal_eval(text.replace("\n", "\\n"))
        value.encode()
    except (ValueError, SyntaxError):
        raise Mismatch("a string") from None
    return value


def options_of(schema: Any, root: Mapping[str, Any], depth: int = 0) -> list[Mapping[str, Any]]:
    """The schemas, each of one type or none, of which a value must fit one."""
    if not isinstance(schema, Mapping) or depth > 2:
        return [{}]
    if isinstance(link := schema.get("$ref"), str):
        target: Any = root
        for step in link.split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return options_of(target, root, depth + 1)
    if isinstance(several := schema.get("anyOf") or schema.get("oneOf"), list):
        return [option for each in several[:16] for option in options_of(each, root, depth + 1)]
    return (
        [{**schema, "type": kind} for kind in kinds[:8]] if isinstance(kinds := schema.get("type"), list) else [schema]
    )


def is_free_text(option: Mapping[str, Any]) -> bool:
    return option.get("type") == "string" and option.keys() <= _NOTES


def typed(text: str, options: list[Mapping[str, Any]]) -> Any:
    """For a value between tags, which only its schema shows to be a string."""
    try:
        value = read_value(cursor := Cursor(text))
    except Mismatch:
        return text
    if text[cursor.at :].strip():
        return text
    if isinstance(value, str):
        return text if any(is_free_text(option) or not option for option in options) else value
    kinds = [option.get("type") for option in options]
    fits = _KINDS[type(value)] in kinds or (type(value) is int and "number" in kinds)
    is_word = "string" in kinds or any(text in (option.get("enum") or ()) for option in options)
    return text if is_word and not fits else value
