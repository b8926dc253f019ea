"""The grammar, in llguidance's Lark, of a reply that may think first, and then has a structure or calls of tools."""

import json
import re
from collections.abc import Mapping
from typing import Any

from qsdk._chat.calls import CallFormat, Pairs, properties_of
from qsdk._chat.encoding import any_of
from qsdk._chat.reply import Expected
from qsdk._chat.values import is_free_text, options_of
from qsdk._engine.guide import json_grammar
from qsdk._engine.params import MAX_STRUCTURE
from qsdk._errors import InvalidValueError

_ANYTHING = "/(?s:.*)/"
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_NOTES = {"description", "title", "$schema"}


class ReplyGrammar:
    def __init__(self, named: Mapping[str, int]) -> None:
        """`named` has the tokens that a grammar names by their numbers."""
        self._named, self._rules, self._size = named, list[str](), 0
        self._names = re.compile(f"({any_of(named)})")

    def of(self, expected: Expected, text: str | None, strict: Mapping[str, bool], forced: bool) -> str:
        """`text` is a rule for the text, if that has one. `strict` has a flag for each tool that may be called."""
        dialect, ways = expected.dialect, []
        if not forced:
            ways.append(
                f"{self._literal(dialect.text_open)} {self._rule(text) if text else self._prose(expected, strict)}"
            )
        for style in expected.formats[: 1 if forced else None] if strict else ():
            call = self._call(style, expected, strict)
            more = f"({self._literal(style.separator)} {call})*" if style.separator and not expected.one_call else ""
            speaks = style.cue and not (forced or text or dialect.text_open)
            start = self._until(style.open.lstrip(), style.cue) if speaks else self._literal(style.open)
            ways.append(f"{start} {call} {more} {self._literal(style.close)}")
        return "\n".join([f"start: {self._thought(expected)} ({' | '.join(ways)})", *self._rules])

    def _rule(self, body: str, options: str = "") -> str:
        self._size += len(body)
        if self._size > MAX_STRUCTURE:
            raise InvalidValueError(f"the grammar for these schemas has more than {MAX_STRUCTURE:,} characters")
        self._rules.append(f"rule{len(self._rules)}{options}: {body}")
        return f"rule{len(self._rules) - 1}"

    def _terminal(self, body: str) -> str:
        self._rules.append(f"TEXT{len(self._rules)}: {body}")
        return f"TEXT{len(self._rules) - 1}"

    def _literal(self, text: str) -> str:
        pieces = filter(None, self._names.split(text))
        return " ".join(f"<[{self._named[piece]}]>" if piece in self._named else _string(piece) for piece in pieces)

    def _without(self, *ends: str) -> str:
        barred = "".join(f" & ~({_ANYTHING} {_string(end)} {_ANYTHING})" for end in ends)
        return self._terminal(_ANYTHING + barred)

    def _until(self, marker: str, cue: str = "") -> str:
        """Any text, and then the marker, of which `cue` is the start."""
        marker = marker.lstrip()
        first = next(filter(None, self._names.split(cue or marker.strip())))
        if first in self._named:  # spelt out in ordinary tokens, it would be read as the marker too
            return f"{self._without(cue or marker.strip())} {self._literal(marker)}"
        return f"{self._rule(f'{_ANYTHING} {_string(first)}', '[lazy]')} {self._literal(marker[len(first) :])}"

    def _thought(self, expected: Expected) -> str:
        if not expected.dialect.thought or expected.after_thought:
            return ""
        start, close = expected.dialect.thought
        rest = self._until(close) + " /\\n{0,2}/" * (not expected.dialect.text_open)
        return rest if expected.in_thought else f"({self._literal(start)} {rest})?"

    def _prose(self, expected: Expected, tools: Mapping[str, bool]) -> str:
        """Any text that would not be read as a call."""
        formats = expected.formats if tools else ()
        prose = self._without(*(style.cue for style in formats if style.cue))
        bare = "".join(re.escape(style.open.lstrip()[0]) for style in formats if not style.cue)
        return self._terminal(rf"{prose} & ~/\s*[{bare}](?s:.*)/") if bare else prose

    def _call(self, style: CallFormat, expected: Expected, strict: Mapping[str, bool]) -> str:
        ways = []
        for name, exact in strict.items():
            schema = {"type": "object", **expected.tools[name]}
            if not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "patternProperties"}:
                schema.setdefault("additionalProperties", False)
            arguments = (
                self._pairs(style.pairs, schema, exact) if style.pairs else self._rule(json_grammar(schema, not exact))
            )
            ways.append(f"{self._literal(name + style.name_close)} {arguments}")
        return self._rule(" | ".join(ways))

    def _pairs(self, pairs: Pairs, schema: Mapping[str, Any], exact: bool) -> str:
        if exact and (others := schema.keys() - _OF_AN_OBJECT - _NOTES):
            raise InvalidValueError(f"this model writes arguments one by one, so {min(others)} cannot be enforced")
        required = listed if isinstance(listed := schema.get("required"), list) else []
        first, rest = '""', '""'  # from this argument on: with no separator before it, and with one
        for key, own in reversed(list(properties_of(schema).items())):
            pair = self._rule(f"{self._literal(pairs.key_open + key)} ({self._values(pairs, own, schema, exact)})")
            first = self._rule(f"{pair} {rest}" + ("" if key in required else f" | {first}"))
            rest = self._rule(f"({self._literal(pairs.separator)} {pair}){'' if key in required else '?'} {rest}")
        return first

    def _values(self, pairs: Pairs, schema: Any, root: Mapping[str, Any], exact: bool) -> str:
        (string_open, string_close), (other_open, other_close) = pairs.string, pairs.other
        is_raw, ways = pairs.quote or other_close, []  # its strings have no escapes
        for option in options_of(schema, root) if is_raw else [schema if isinstance(schema, Mapping) else {}]:
            words = option.get("enum") or ([option["const"]] if "const" in option else None)
            if is_raw and is_free_text(option):
                ways.append(f"{self._literal(string_open)} {self._until(string_close)}")
            elif is_raw and isinstance(words, list) and all(isinstance(word, str) for word in words):
                ways += [
                    f"{self._literal(string_open)} {_string(word)} {self._literal(string_close)}" for word in words
                ]
            else:
                shared = {
                    name: root[name] for name in ("$defs", "definitions") if name in root and "$ref" in str(option)
                }
                value = self._rule(json_grammar({**option, **shared}, not exact))
                ways.append(f"{self._literal(other_open)} {value} {self._literal(other_close)}")
        return " | ".join(ways)


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
