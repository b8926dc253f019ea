"""Checks what a user passes as `calibration`, and reads it, since calibration goes over it several times."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from qsdk._errors import InvalidTypeError, InvalidValueError
from qsdk._files import read_text

SELF, TEXTS, ROWS, BATCHES = "self", "texts", "token rows", "batches"
MAX_BATCHES = 256  # each one waits on a thread of its own
MAX_ITEMS = 2**20  # texts or rows
MAX_ROW_TOKENS = 2**22  # rows after these are not read


def kind_of(data: Any) -> str | None:
    """Of what `read_calibration` gave."""
    if isinstance(data, str | None):
        return data
    return _kind_of_item(data[0]) if isinstance(data, list) else BATCHES


def ids_of(row: Any) -> Any:
    return row.get("input_ids") if isinstance(row, Mapping) else row


def _kind_of_item(item: Any) -> str:
    if isinstance(item, str):
        return TEXTS
    ids = ids_of(item)
    if isinstance(ids, Tensor | np.ndarray):
        ids = ids[:1].tolist() if ids.ndim == 1 else None
    return ROWS if isinstance(ids, list) and all(isinstance(each, Integral) for each in ids[:1]) else BATCHES


def read_calibration(given: Any) -> str | Tensor | list[Any] | None:
    kinds = 'it takes "self", texts, the Path of a file, rows of token ids, or batches of inputs'
    if isinstance(given, str) and given != SELF:
        raise InvalidValueError(f"calibration={given[:40]!r} is a plain string; {kinds}")
    if given is None or isinstance(given, str | Tensor):
        return given
    if isinstance(given, os.PathLike):
        file = Path(given).expanduser()
        given = _lines(file) if file.suffix.lower() == ".jsonl" else [read_text(file)]
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidTypeError(f"calibration is a {type(given).__name__}; {kinds}")
    if isinstance(given, Mapping):  # a tokenizer's result holds one batch, or many rows
        given = _rows_of(given) if _is_table(given) else [given]
    rest = map(_text_or_item, given)
    if not (items := list(itertools.islice(rest, 1))):
        raise InvalidValueError("calibration is empty")
    kind, tokens = _kind_of_item(items[0]), 0
    limit = MAX_BATCHES if kind == BATCHES else MAX_ITEMS
    for item in rest:
        if (other := _kind_of_item(item)) != kind:
            raise InvalidTypeError(f"calibration mixes {TEXTS if other == TEXTS else kind} with other things")
        items.append(item)
        tokens += len(ids_of(item)) if kind == ROWS else 0
        if tokens >= MAX_ROW_TOKENS:
            break
        if len(items) > limit:
            raise InvalidValueError(f"calibration has more than {limit} {kind}, the limit")
    return items


def _text_or_item(item: Any) -> Any:
    """A data set that is not tokenized has rows with a text."""
    is_text = isinstance(item, Mapping) and "input_ids" not in item and isinstance(item.get("text"), str)
    return item["text"] if is_text else item


def _is_table(given: Mapping[str, Any]) -> bool:
    ids = given.get("input_ids")
    return isinstance(ids, list) and bool(ids) and isinstance(ids[0], list)


def _rows_of(table: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    names = [name for name in ("input_ids", "attention_mask") if name in table]
    return ({name: table[name][index] for name in names} for index in range(len(table["input_ids"])))


def _lines(file: Path) -> Iterator[Any]:
    """A line with neither token ids nor a text counts as a text itself."""
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = _text_or_item(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(f"line {number} of {file} is not JSON: {error}") from None
        has_ids = isinstance(row, Mapping) and "input_ids" in row
        if has_ids and _kind_of_item(row) != ROWS:
            raise InvalidValueError(f'line {number} of {file} needs a list of whole numbers as its "input_ids"')
        yield line if _kind_of_item(row) == BATCHES else row
