"""How a model writes its calls of tools, and the reading of them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qsdk._chat import markers
from qsdk._chat.markers import Cursor, Mismatch
from qsdk._chat.values import options_of, read_value, typed

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments, by its name
_NAME, _KEY = re.compile(r"\s*[\w./-]+"), re.compile(r"\s*[\w.$@-]+( [\w.$@-]+)*")
_BEFORE_JSON = re.compile(r"[^{]{0,128}(?=\{)")  # an id, a channel or a type may stand there


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Pairs:
    """Arguments that stand one by one: `key_open KEY open VALUE close`, with `separator` between them."""

    key_open: str
    separator: str
    string: tuple[str, str]  # a string's open and close
    other: tuple[str, str]  # of any other value. If it has no close, then `string` has quotes.

    @property
    def quote(self) -> str:
        return self.string[1] if markers.is_tag(self.string[1]) and not self.other[1] else ""

    def read(self, cursor: Cursor, schema: Mapping[str, Any]) -> dict[str, Any]:
        arguments = dict[str, Any]()
        while True:
            ahead = Cursor(cursor.text, cursor.at)
            if not (ahead.takes(self.separator * bool(arguments) + self.key_open) and (key := ahead.match(_KEY))):
                return arguments
            name, cursor.at = key[0].strip(), ahead.at
            arguments[name] = self._value(cursor, options_of(properties_of(schema).get(name), schema))

    def _value(self, cursor: Cursor, options: list[Mapping[str, Any]]) -> Any:
        if not self.other[1]:
            cursor.expect(self.other[0])
            return read_value(cursor, self.quote)
        is_string = cursor.takes(self.string[0])
        start, end = self.string if is_string else self.other
        cursor.expect("" if is_string else start)
        # The template's own line ends go, and those of the value stay.
        text = cursor.until(end.strip()).removeprefix(start[len(start.rstrip()) :])
        text = text.removesuffix(end[: len(end) - len(end.lstrip())])
        if markers.atoms(self.string[0]) == markers.atoms(self.other[0]):
            return typed(text, options)
        return text if is_string else typed(text, [{}])


def properties_of(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), Mapping) else {}


@dataclass(frozen=True)
class CallFormat:
    """`open NAME name_close ARGUMENTS`, then `separator NAME` and so on for each further call, and `close`."""

    open: str
    name_close: str
    separator: str | None  # None if the template shows only one call
    close: str
    pairs: Pairs | None = None  # None if the arguments are a JSON object

    @property
    def _object(self) -> re.Match[str] | None:
        """Where a call is itself a JSON object. Its members may then come in any order."""
        starts = None if self.pairs else re.search(r'\{[^{]*"(\w+)":\s*"$', self.open)
        return starts if starts and re.search(r'"\w+":\s*$', self.name_close) else None

    @property
    def cue(self) -> str:
        """What shows that calls begin. With none, a reply that starts as `open` does may be a call."""
        return markers.cue(self.open[: self._object.start()] if self._object else self.open)

    def write(self, calls: Sequence[Call]) -> str:
        """For JSON arguments only."""
        bodies = (call.name + self.name_close + json.dumps(call.arguments, ensure_ascii=False) for call in calls)
        return self.open + (self.separator or self.close + self.open).join(bodies) + self.close

    def read(self, text: str, schemas: Schemas) -> tuple[list[Call], str]:
        """The whole calls that the text begins with, and what follows them."""
        start, between, close = self.open, self.separator or self.close + self.open, self.close
        if whole := self._object:
            start, close = start[: whole.start()], close[close.find("}") + 1 :]
            between = between[between.find("}") + 1 : between.rfind("{")]
        ending = markers.shared(close, between)
        calls, cursor, end = list[Call](), Cursor(text), 0
        try:
            cursor.expect(start)
            while True:
                call = self._read_one(cursor, schemas)
                if self.pairs or not (cursor.at >= len(text.rstrip())):  # JSON shows its own end
                    cursor.expect(ending)
                calls.append(call)
                end = cursor.at
                if not cursor.takes(markers.after(between, ending)):
                    break
        except Mismatch:
            pass
        cursor.at = end
        for atom in markers.atoms(markers.after(close, ending)) if calls else ():
            cursor.takes(atom)
        return calls, text[cursor.at :]

    def _read_one(self, cursor: Cursor, schemas: Schemas) -> Call:
        if whole := self._object:
            members = _members(read_value(cursor))
            keys = re.findall(r'"(\w+)":', self.name_close)[-1], "arguments", "parameters"
            name = members.get(whole[1])
            arguments: Any = next((members[key] for key in keys if key in members), {})
            if not (isinstance(name, str) and name in schemas):
                raise Mismatch("a tool's name")
            return Call(name, _members(read_value(Cursor(arguments)) if isinstance(arguments, str) else arguments))
        if (name := cursor.read(_NAME)) not in schemas:
            raise Mismatch("a tool's name")
        if self.pairs:
            cursor.expect(self.name_close)
            return Call(name, self.pairs.read(cursor, schemas[name]))
        cursor.read(_BEFORE_JSON)
        return Call(name, _members(read_value(cursor)))


def _members(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Mismatch("an object")
    return value


PLAIN_JSON = CallFormat('{"name": "', '", "arguments": ', '}\n{"name": "', "}")
