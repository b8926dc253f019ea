"""Structured output. llguidance says which tokens a grammar allows next, and the sampler takes one of those."""

import copy
import json
import math
import re
import threading
import time
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qsdk._engine.params import StructuredOutputsParams
from qsdk._errors import InvalidValueError, describe, require

# With free white space, a model that is kept from what it wants to say may write nothing else.
_COMPACT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# llguidance's compiler recurses along references, and its time grows with the square of some sizes.
MAX_PARTS = 8192  # of a grammar: its rules, its choices, and the keys of its schemas
MAX_PROPERTIES = 1024  # of one object
MAX_PATTERN = 2048  # characters of a regular expression
_STACK_BYTES = 2**28 - 2**20  # only what it touches takes memory
_FIRST_SECONDS, _SECONDS_A_TOKEN = 0.5, 0.02  # of finding the allowed tokens, for which the whole batch waits
_starting = threading.Lock()


def json_grammar(schema: Mapping[str, Any], lenient: bool = False) -> str:
    """In Lark. A keyword that cannot be enforced is an error, unless it is `lenient`."""
    text = json.dumps({**schema, "x-guidance": {**_COMPACT, "lenient": lenient}}, ensure_ascii=False)
    _check_sizes(schema)
    return f"%json {text}"


def _check_sizes(value: Any) -> None:
    for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
        if key == "pattern" and isinstance(item, str):
            _check_pattern(item)
        if key == "properties" and isinstance(item, Mapping) and len(item) > MAX_PROPERTIES:
            raise InvalidValueError(f"an object in a schema may have {MAX_PROPERTIES:,} properties")
        if isinstance(item, Mapping | list):
            for pattern in item if key == "patternProperties" else ():
                _check_pattern(str(pattern))
            _check_sizes(item)


def _check_pattern(pattern: str) -> None:
    if len(pattern) > MAX_PATTERN:
        raise InvalidValueError(f"a regular expression may have {MAX_PATTERN:,} characters")


def lark_of(wanted: StructuredOutputsParams) -> str:
    """As the body of a rule."""
    if wanted.grammar is not None:
        return f"%lark {{\n{_as_lark(wanted.grammar)}\n}}"
    if wanted.regex is not None:
        _check_pattern(wanted.regex)
        return f"/{require('llguidance', 'structured output').regex_to_lark(wanted.regex)}/"
    if wanted.choice is not None:
        return " | ".join(json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
    return json_grammar({"type": "object"} if wanted.json_object else wanted.json)


def _as_lark(grammar: str) -> str:
    convert = require("llguidance.gbnf_to_lark", "structured output").any_to_lark
    try:
        return convert(grammar)
    except Exception as error:  # its parser raises no narrower kind
        raise InvalidValueError(f"the grammar is neither Lark nor GBNF: {error!s:.200}") from None


class Guide:
    """One answer's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._seconds_left = matcher, _FIRST_SECONDS

    def restrict(self, logits: Tensor) -> None:
        started = time.thread_time()
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        self._seconds_left = min(self._seconds_left + _SECONDS_A_TOKEN, _FIRST_SECONDS) - (time.thread_time() - started)
        if self._seconds_left < 0:
            raise InvalidValueError("the structure is too complex: finding the tokens that it allows takes too long")
        barred = np.unpackbits(~bits, count=len(logits), bitorder="little").view(bool)
        if logits.is_cpu:  # torch would wake its threads for this
            np.putmask(logits.numpy(), barred, -math.inf)
        else:
            logits.masked_fill_(torch.from_numpy(barred).to(logits.device), -math.inf)

    def ends_with(self, token: int) -> bool:
        """Takes the answer's next token, and says whether nothing may follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InvalidValueError(f"the structure cannot be kept: {_cause(self._matcher)}")


class Vocabulary:
    """A tokenizer's tokens as bytes."""

    def __init__(self, tokenizer: Any, size: int, stops: Collection[int]) -> None:
        self._library = require("llguidance", "structured output")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InvalidValueError("structured output needs a tokenizer.json, which this model lacks")
        own = copy.copy(tokenizer.backend_tokenizer)
        own.no_padding()
        own.no_truncation()
        try:
            self._tokens = self._library.LLTokenizer(own.to_str(), max(size, len(tokenizer)), sorted(stops) or None)
        except ValueError as error:
            raise InvalidValueError(f"structured output cannot use this tokenizer: {describe(error)}") from None
        added = tokenizer.added_tokens_decoder.items()
        # A grammar names these by their numbers, and its texts never match them.
        self.named = {token.content: number for number, token in added if self._tokens.is_special_token(number)}
        self._last: tuple[StructuredOutputsParams, Any] | None = None

    def bytes_of(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def guide(self, wanted: StructuredOutputsParams) -> Guide:
        """Requests that come together mostly have one grammar, so the last is kept."""
        if not (last := self._last) or last[0] != wanted:
            self._last = last = copy.deepcopy(wanted), self._compile(wanted)
        return Guide(last[1].deep_copy())

    def _compile(self, wanted: StructuredOutputsParams) -> Any:
        lark = _as_lark(wanted.grammar) if wanted.grammar else f"start: {lark_of(wanted)}"
        if sum(map(lark.count, ("\n", " | ", '":'))) > MAX_PARTS:
            raise InvalidValueError(f"a structure may have {MAX_PARTS:,} keys, choices and rules")
        with ThreadPoolExecutor(1) as pool:
            with _starting:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiling = pool.submit(self._matcher, lark)
                finally:
                    threading.stack_size(usual)
            if (matcher := compiling.result()).is_error():
                raise InvalidValueError(f"the structure cannot be enforced: {_cause(matcher)}")
        return matcher

    def _matcher(self, lark: str) -> Any:
        grammar, limits = (
            self._library.LLMatcher.grammar_from_lark(lark),
            self._library.LLParserLimits(verbose_errors=False),
        )
        matcher = self._library.LLMatcher(self._tokens, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first takes longest, and shows a grammar that nothing fits
        return matcher


def _cause(matcher: Any) -> str:
    """Without the lines of the grammar that it quotes, which the user did not write."""
    lines = (line for line in matcher.get_error().splitlines() if " | " not in line[:8] and line.strip(" ^"))
    return re.sub(r"^at \d+\(\d+\): | ?<(non-verbose/|backtrace)>.*", "", " ".join(lines))[:400]
