"""Parts a reply, as it comes, into its thought, its text and its calls. Whatever does not parse stays text."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from qsdk._chat.calls import Call, CallFormat, Schemas
from qsdk._chat.dialect import Dialect
from qsdk._chat.encoding import any_of
from qsdk._chat.markers import atoms, begun, is_tag

_MOST_MISSES = 64  # cues that lead to no call. Each may read all that follows it.


@dataclass(frozen=True)
class Expected:
    """What a reply may hold."""

    dialect: Dialect
    in_thought: bool = False  # the prompt has opened one
    after_thought: bool = False  # the prompt has closed one
    tools: Schemas = field(default_factory=dict)
    formats: tuple[CallFormat, ...] = ()  # of its calls
    one_call: bool = False
    structured: bool = False  # its text has a grammar, so whatever looks like a marker inside it is none


@dataclass
class Parts:
    thought: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)

    @staticmethod
    def joined(pieces: Sequence[Any]) -> "Parts":
        calls = [call for piece in pieces for call in piece.calls]
        return Parts("".join(piece.thought for piece in pieces), "".join(piece.text for piece in pieces), calls)


@functools.lru_cache(maxsize=256)
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile(any_of(markers))


class ReplyReader:
    def __init__(self, expected: Expected) -> None:
        self._expected, dialect = expected, expected.dialect
        self._open, self._close = (marker.strip() for marker in dialect.thought or ("", ""))
        # After the start, ordinary words are the model's own.
        self._skipped = [each for each in (dialect.text_open, *dialect.skipped) if any(map(is_tag, atoms(each)))]
        self._cues = {each.cue for each in expected.formats if each.cue}
        self._bare = {each.open.lstrip()[0] for each in expected.formats if not each.cue}  # these begin a call
        self.thinking, self._at_start = expected.in_thought, True
        self._trims = expected.in_thought or expected.after_thought  # white space that follows a marker
        self._held, self._calling = "", list[str]()

    def add(self, text: str, last: bool = False) -> Parts:
        parts = Parts()
        if self._calling:  # whether that is a call shows only at its end
            self._calling.append(text)
        else:
            self._held += text
            while self._advance(parts, last):
                pass
        if last and self._calling:
            self._read_calls(parts)
        return parts

    def _markers(self) -> tuple[str, ...]:
        if self.thinking:
            return (self._close,)
        if self._at_start:
            opening = filter(None, (self._open, self._close, self._expected.dialect.text_open))
            return (*opening, *self._skipped, *self._cues)
        return () if self._expected.structured else (*self._skipped, *self._cues)

    def _advance(self, parts: Parts, last: bool) -> bool:
        """Up to the next marker. Whether there was one."""
        markers, held = self._markers(), self._held.lstrip() if self._trims else self._held
        if self._at_start and not self.thinking and held.lstrip().startswith(tuple(self._bare)):
            self._calling = [held]
            return False
        found = _finder(markers).search(held)
        if found and self._at_start and not self.thinking and held[: found.start()].strip():
            self._at_start = False  # so that marker may be none
            return True
        end = found.start() if found else len(held) - (0 if last else begun(held, markers))
        keeps_space = not found and (last or not (markers or (self._bare and self._at_start)))
        said = held[:end] if keeps_space else held[:end].rstrip()
        if self.thinking:
            parts.thought += said
        else:
            parts.text += said
            self._at_start &= not said
        self._held, self._trims = held[len(said) :], self._trims and not said
        if not found:
            return False
        if found[0] in self._cues:
            self._calling = [self._held]
            return False
        self.thinking, self._held = found[0] == self._open, held[found.end() :]
        self._trims = self._at_start
        return True

    def _read_calls(self, parts: Parts) -> None:
        expected, rest, text = self._expected, "".join(self._calling), list[str]()
        starts, skipped = re.compile(any_of(self._cues | self._bare)), re.compile(any_of(self._skipped))
        at, misses = 0, 0
        while misses < _MOST_MISSES and (start := starts.search(rest, at)):
            readings = (each.read(rest[start.start() :], expected.tools) for each in expected.formats)
            if reading := next((each for each in readings if each[0]), None):
                text.append(skipped.sub("", rest[: start.start()]).rstrip())
                parts.calls += reading[0]
                rest, at = reading[1].lstrip(" ,;" if self._bare else " "), 0
            else:  # with no cue, only the reply's start can be a call
                at, misses = start.end(), misses + 1 if self._cues else _MOST_MISSES
        if expected.one_call and parts.calls:
            del parts.calls[1:]
            said = text[0]
        else:
            said = "".join((*text, rest.rstrip() if parts.calls else rest))
        parts.text += said.lstrip() if self._at_start else said
