"""The prompts of `qsdk generate`, and a JSONL file of them."""

import contextlib
import json
import queue
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import typer

from qsdk._chat.dialect import Message
from qsdk._chat.reply import Expected
from qsdk._cli.running import note
from qsdk._errors import InvalidValueError, QsdkError, describe
from qsdk._files import MAX_TEXT_LENGTH, check_text, check_writable, writing_to
from qsdk._llm import next_of
from qsdk._llm.outputs import Answer, CompletionOutput, Reply
from qsdk._llm.service import Service
from qsdk._progress import QUIET_SECONDS

_OWN_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop")  # that a line may have
_AHEAD = 1024  # lines that are read beyond the oldest that is unanswered


@dataclass(frozen=True)
class Prompts:
    service: Service
    system: str | None
    raw: bool

    def of_text(self, text: str) -> tuple[list[int], Expected | None]:
        if self.raw or not self.service.tokenizer.chat_template:
            return self.service.encode(text), None
        return self.of_messages([{"role": "user", "content": text}])

    def of_messages(self, messages: Sequence[Message]) -> tuple[list[int], Expected | None]:
        opens = self.system and messages[0].get("role") != "system"
        opening = [{"role": "system", "content": self.system}] if opens else []
        prompt = self.service.template.prompt([*opening, *messages], most=self.service.context)
        return prompt.tokens, prompt.expected


def check_files(source: Path, output: Path | None, overwrite: bool) -> None:
    if str(source) != "-" and (not source.exists() or source.is_dir()):
        raise InvalidValueError(f"cannot read {source}: it is no file")
    if output and output.is_file() and source.exists() and output.samefile(source):
        raise InvalidValueError(f"{output} is also the input; name another file for the answers")
    if output and output.is_file() and output.stat().st_size and not overwrite:
        raise InvalidValueError(f"{output} already exists; name a new file, or pass --overwrite")
    if output:
        check_writable(output)


@dataclass
class _Line:
    number: int
    fields: dict[str, Any]
    answer: Answer | None = None
    error: Exception | None = None

    @property
    def done(self) -> bool:
        return not self.answer or bool(self.answer.output.finish_reason)

    def result(self) -> dict[str, Any]:
        """With the line's own fields, so that an id or an expected answer stays beside it."""
        if self.answer and self.done and self.answer.output.finish_reason in ("stop", "length"):
            output = self.answer.output
            thought = {"reasoning": output.thought} if isinstance(output, Reply) and output.thought else {}
            return {**self.fields, **thought, "text": output.text, "finish_reason": output.finish_reason}
        error = self.error or (self.answer and self.answer.error)
        return {**self.fields, "error": f"line {self.number}: {describe(error) if error else 'it was interrupted'}"}


def answer_file(
    service: Service, prompts: Prompts, source: Path, output: Path | None, settings: dict[str, Any]
) -> None:
    """Each result is written as soon as those before it are."""
    told, waiting, counts = queue.SimpleQueue[CompletionOutput](), deque[_Line](), {"answered": 0, "failed": 0}
    noted = time.monotonic()

    def write_oldest(file: TextIO) -> None:
        nonlocal noted
        result = waiting[0].result()
        with writing_to(output or "standard output"):
            print(json.dumps(result), file=file, flush=True)
        failed = not (line := waiting.popleft()).answer or line.answer.output.finish_reason not in ("stop", "length")
        counts["failed" if failed else "answered"] += 1
        if failed:
            note(f"{source}, {result['error']}")
        elif time.monotonic() > noted + QUIET_SECONDS:
            noted = time.monotonic()
            note(f"{counts['answered']} answered")

    def write_down_to(file: TextIO, count: int) -> None:
        while waiting and (waiting[0].done or len(waiting) > count):
            write_oldest(file) if waiting[0].done else next_of(told)

    with output.open("w", encoding="utf-8") if output else contextlib.nullcontext(sys.stdout) as file:
        try:
            for number, text in _lines(source):
                waiting.append(line := _Line(number, {}))
                try:
                    line.fields = _fields(text)
                    line.answer = _answer(service, prompts, line.fields, settings, told)
                    service.engine.submit([line.answer.request])
                except QsdkError as error:
                    line.error = error
                write_down_to(file, _AHEAD)
            write_down_to(file, 0)
        finally:  # after Ctrl-C, answers that have overtaken an unfinished one are written too
            service.engine.cancel([line.answer.request for line in waiting if line.answer])
            while any(line.answer and line.answer.output.finish_reason in ("stop", "length") for line in waiting):
                write_oldest(file)
    note(f"{counts['answered']} answered" + f", and {counts['failed']} failed" * bool(counts["failed"]))
    if counts["failed"]:
        raise typer.Exit(1)


def _lines(source: Path) -> Iterator[tuple[int, str]]:
    reading: dict[str, Any] = {"encoding": "utf-8-sig", "errors": "surrogateescape", "newline": None}
    if str(source) == "-":
        sys.stdin.reconfigure(**reading)  # type: ignore[union-attr]
    with contextlib.nullcontext(sys.stdin) if str(source) == "-" else source.open(**reading) as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_TEXT_LENGTH + 1), ""), 1):
            if "\0" in text and number == 1:
                raise InvalidValueError(f"{source} is not UTF-8 text (it has zero bytes, as UTF-16 does)")
            while len(text) > MAX_TEXT_LENGTH and not text.endswith("\n") and file.readline(2**20)[-1:] not in "\n":
                pass  # the rest of a line that is too long
            if text.strip():
                yield number, text


def _fields(text: str) -> dict[str, Any]:
    if len(text) > MAX_TEXT_LENGTH:
        raise InvalidValueError(f"it has more than {MAX_TEXT_LENGTH:,} characters")
    check_text("it", text)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        place = f" ({error.msg}, at character {error.pos + 1})" if isinstance(error, json.JSONDecodeError) else ""
        raise InvalidValueError(f"it is not JSON{place}; a line must hold one whole object") from None
    if not isinstance(fields, dict):
        raise InvalidValueError('it must be an object, such as {"prompt": "Hi"}')
    return fields


def _answer(service: Service, prompts: Prompts, fields: dict[str, Any], settings: dict[str, Any], told: Any) -> Answer:
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if (prompt is None) == (messages is None):
        raise InvalidValueError('it needs either "prompt" or "messages"')
    if isinstance(prompt, str):
        tokens, expected = prompts.of_text(prompt)
    elif isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages):
        tokens, expected = prompts.of_messages(messages)
    else:
        raise InvalidValueError('"prompt" must be a string, or "messages" a list of objects with "role" and "content"')
    own = {name: fields[name] for name in _OWN_SETTINGS if fields.get(name) is not None}
    params = service.params(**settings | own)
    return Answer(service, tokens, params, told.put, continues=not expected, expected=expected)
