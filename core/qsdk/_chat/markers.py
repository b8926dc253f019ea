"""A marker is what a model writes around its thoughts and calls. It is compared atom by atom, whatever the spaces."""

import functools
import itertools
import re
from collections.abc import Iterable

_ATOM = re.compile(r"<[^<>\n]*>|\[[A-Z_/]+\]|\w+|\S")  # a tag, a word or a sign


def atoms(marker: str) -> list[str]:
    return _ATOM.findall(marker)


def is_tag(atom: str) -> bool:
    return len(atom) > 1 and atom[0] in "<["


def shared(first: str, *others: str) -> str:
    """The start of the first that all begin with."""
    rows = zip(_ATOM.finditer(first), *map(atoms, others), strict=False)
    alike = list(itertools.takewhile(lambda row: all(atom == row[0][0] for atom in row[1:]), rows))
    return first[: alike[-1][0].end()] if alike else ""


def after(marker: str, start: str) -> str:
    """Without as much of `start` as it begins with."""
    return marker[len(shared(marker, start)) :]


def before(marker: str, end: str) -> str:
    """Without `end`, if it ends with that."""
    found, last = list(_ATOM.finditer(marker)), atoms(end)
    ends = last and [atom[0] for atom in found[-len(last) :]] == last
    return marker[: found[-len(last)].start()] if ends else marker


def cue(marker: str) -> str:
    """What shows that it has begun: its start, up to a first tag."""
    tag = next((atom for atom in _ATOM.finditer(marker) if is_tag(atom[0])), None)
    has_word = tag and re.match(r"\w+ ", marker[tag.end() :])  # such a tag also opens other things
    return (marker[: tag.end()] if tag and not has_word else marker).strip()


@functools.lru_cache(maxsize=1024)
def _pattern(marker: str) -> re.Pattern[str]:
    """A number in a marker is a call's index or its id, so any will do."""
    return re.compile("".join(r"\s*" + (r"\w+" if atom.isdigit() else re.escape(atom)) for atom in atoms(marker)))


class Mismatch(ValueError):
    """The text is not what was expected there."""


class Cursor:
    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def takes(self, marker: str) -> bool:
        return bool(self.match(_pattern(marker)))

    def expect(self, marker: str) -> None:
        if not self.takes(marker):
            raise Mismatch(marker)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def read(self, pattern: re.Pattern[str]) -> str:
        if not (found := self.match(pattern)):
            raise Mismatch(pattern.pattern)
        return found[0].strip()

    def until(self, end: str) -> str:
        """The text before it. The cursor goes past both."""
        start, found = self.at, self.text.find(end, self.at)
        if found < 0:
            raise Mismatch(end)
        self.at = found + len(end)
        return self.text[start:found]


def begun(text: str, markers: Iterable[str]) -> int:
    """How much of the text's end could be the start of one."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest
