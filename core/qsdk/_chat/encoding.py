"""From a prompt's text to its tokens. Only a template writes special tokens: in a message, their names are text."""

import copy
import functools
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from qsdk._errors import ContextLengthError, InvalidValueError
from qsdk._files import check_text

OPENS_CHAT = (
    "chat_needs_bos"  # a tokenizer's setting: as in llama.cpp, the BOS comes whether or not the template has it
)
_SLICE = 2**15  # characters
_CUT = 16  # more tokens than a cut between two slices adds


def any_of(names: Iterable[str]) -> str:
    """A pattern, which prefers the longest."""
    return "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"


def check_length(tokenizer: Any, text: str, most: float) -> None:
    """Refuses a text with far more tokens than `most`, at the cost of reading only that many."""
    count = 0
    for start in range(0, len(text) if len(text) > max(_SLICE, most) else 0, _SLICE):
        count += len(tokenizer(text[start : start + _SLICE], add_special_tokens=False, verbose=False).input_ids) - _CUT
        if count > most:
            raise ContextLengthError(f"the prompt is far longer than the {most} tokens that the model holds")


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._seam = tokenizer, secrets.token_hex(16)
        added = tokenizer.added_tokens_decoder.items()
        self.special = {token.content: number for number, token in added if token.special and token.content[1:]}
        self._names = re.compile(any_of(self.special))
        self._numbers = set(self.special.values()) - {tokenizer.unk_token_id}

    def as_text(self, value: Any) -> Any:
        """With a seam in each special token's name, at any depth, which `encode` takes out again."""
        if isinstance(value, Mapping):
            return {self.as_text(key): self.as_text(item) for key, item in value.items()}
        if isinstance(value, str):
            return self._names.sub(lambda name: name[0][0] + self._seam + name[0][1:], value)
        return list(map(self.as_text, value)) if isinstance(value, list | tuple) else value

    def encode(self, rendered: str, most: float) -> list[int]:
        tokenizer = self._tokenizer
        if tokenizer.init_kwargs.get(OPENS_CHAT) and not rendered.startswith(tokenizer.bos_token):
            rendered = tokenizer.bos_token + rendered
        text = rendered.replace(self._seam, "")
        check_text("a message", text)
        check_length(tokenizer, text, most)
        tokens = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        meant = sum(self.special[name] in self._numbers for name in self._names.findall(rendered))
        # A normalizer can also make a special token, as of one with full-width brackets.
        if text == rendered and sum(token in self._numbers for token in tokens) <= meant:
            return tokens
        plain, originals = self._with_twins
        marked = self._names.sub(lambda name: self._twin(self.special[name[0]]), rendered).replace(self._seam, "")
        tokens = plain.encode_batch([marked], add_special_tokens=False)[0].ids
        if forged := self._numbers.intersection(tokens):
            raise InvalidValueError(f"a message has {tokenizer.decode([min(forged)])}, which cannot be written as text")
        return [originals.get(token, token) for token in tokens]

    def _twin(self, number: int) -> str:
        return f"{self._seam[::-1]}{number}x"

    @functools.cached_property
    def _with_twins(self) -> tuple[Any, dict[int, int]]:
        """A copy of the tokenizer that takes special names for text, and has a secret twin of each in its place."""
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise InvalidValueError("a message has the name of a special token, and that needs a tokenizer.json")
        plain, added = copy.copy(self._tokenizer.backend_tokenizer), self._tokenizer.added_tokens_decoder
        for number in self.special.values():
            own = added[number]
            twin = type(own)(self._twin(number), lstrip=own.lstrip, rstrip=own.rstrip, normalized=own.normalized)
            plain.add_tokens([twin])
        plain.encode_special_tokens = True
        return plain, {plain.token_to_id(self._twin(number)): number for number in self.special.values()}
