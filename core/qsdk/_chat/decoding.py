"""Text from tokens, as they come."""

import functools
from collections.abc import Container, Sequence
from typing import Any

from qsdk._chat.markers import begun

_BEHIND = 4  # tokens before the new ones, which decide on a space
_MOST_HELD = 8  # tokens that may wait for the rest of a character


class Detokenizer:
    def __init__(self, tokenizer: Any, hidden: Container[int] = (), before: Sequence[int] = ()) -> None:
        """The text goes on from that of `before`, and leaves out the `hidden` tokens."""
        slow = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        decode = tokenizer.backend_tokenizer.decode if hasattr(tokenizer, "backend_tokenizer") else slow
        self._decode, self._hidden = functools.partial(decode, skip_special_tokens=False), hidden
        self._behind, self._held = [token for token in before[-_BEHIND:] if token not in hidden], list[int]()
        while self._decode(self._behind).count("\ufffd"):  # it was cut inside a character
            del self._behind[0]

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._held.append(token)
        text = self._new_text()
        return "" if text.endswith("\ufffd") and len(self._held) < _MOST_HELD else self._take(text)

    def finish(self) -> str:
        return self._take(self._new_text()) if self._held else ""

    def _new_text(self) -> str:
        return self._decode(self._behind + self._held)[len(self._decode(self._behind)) :]

    def _take(self, text: str) -> str:
        self._behind, self._held = self._held if text else self._behind or self._held, []
        return text


class StopStrings:
    """Passes text on up to the first stop string, and holds back what may turn out to begin one."""

    found: str | None = None

    def __init__(self, stops: Sequence[str], include: bool = False) -> None:
        self._stops, self._include, self._held = stops, include, ""

    def add(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if ends := [(text.index(stop) + len(stop), -len(stop), stop) for stop in self._stops if stop in text]:
            end, _, self.found = min(ends)
            return text[: end if self._include else end - len(self.found)]
        end = len(text) - begun(text, self._stops)
        self._held = text[end:]
        return text[:end]

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held
