import bisect
import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from qsdk._cli.running import Context, Loading, Printer, describe_model, note, with_loading
from qsdk._errors import InvalidValueError
from qsdk._files import check_text
from qsdk._integrations.transformers.sampling import generate_options
from qsdk._integrations.transformers.speaker import Listener, Message, Speaker, chat_prompt

_HELP = "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves."
_TEMPERATURE = "0 always takes the likeliest token. [default: the model's]"


@with_loading
def chat(
    loading: Loading,
    system: Annotated[str | None, typer.Option(help="A system message, which is never dropped.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Of one answer.")] = 2048,
    temperature: Annotated[float | None, typer.Option(min=0, help=_TEMPERATURE)] = None,
    context: Context = None,
) -> None:
    """Talk to a language model, quantizing it first if it is dense. Each line of standard input is a message."""
    check_text("--system", system or "")
    loading.check_chats()
    speaker, turns = loading.speaker(context), list[Message]()
    opening = [{"role": "system", "content": system}] if system else []
    note(f"{describe_model(speaker.model)}\n{_HELP}")
    for line in _lines():
        printer = Printer(speaker.tokenizer)
        with _stopped_by_ctrl_c(printer.listener):
            if line.strip() == "/clear":
                turns = []
                continue
            try:
                check_text("it", line)
                asked = [*turns, {"role": "user", "content": line}]
                kept, prompt = _fitted(speaker, opening, asked, min(max_new_tokens, speaker.context // 4))
            except InvalidValueError as error:
                note(f"That message was left out: {error}")
                continue
            if len(kept) < len(asked):
                note(f"The context is full, so the {len(asked) - len(kept)} oldest messages were dropped.")
            if (said := _answer(speaker, prompt, printer, max_new_tokens, temperature)) is not None:
                turns = [*kept, {"role": "assistant", "content": said}]


def _answer(speaker: Speaker, prompt: list[int], printer: Printer, most: int, temperature: float | None) -> str | None:
    """None if it was stopped before its first token."""
    sampling, tokens = generate_options(speaker.model.generation_config, temperature), printer.listener.tokens
    reused = speaker.answer(prompt, most, printer.listener, **sampling)
    ending = "" if speaker.has_ended(tokens) else "; cut short"
    note(f"[{printer.finish(len(prompt) - reused)}, with {reused} cached{ending}]")
    return speaker.tokenizer.decode(tokens, skip_special_tokens=True) if tokens else None


def _lines() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    if typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows has none
            import readline  # noqa: F401  # gives `input` its editing keys and its history
    while True:
        try:
            line = input("> " * typed)
        except EOFError:
            return
        except KeyboardInterrupt:
            note(f"\n{_HELP}")
            continue
        if line.strip() == "/exit":
            return
        if line.strip():
            yield line.removesuffix("\r")


def _fitted(speaker: Speaker, opening: list, turns: list[Message], reserve: int) -> tuple[list[Message], list[int]]:
    """The turns that stay, and their prompt. What stays is read again, so a full context drops to a half at once."""

    def prompt_from(start: int) -> list[int]:
        return chat_prompt(speaker.tokenizer, [*opening, *turns[start:]])

    if len(prompt := prompt_from(0)) > speaker.context - reserve:
        earlier = range(0, len(turns) - 1, 2)
        start = 2 * bisect.bisect(earlier, False, key=lambda start: len(prompt_from(start)) <= speaker.context // 2)
        turns, prompt = turns[start:], prompt_from(start)
    speaker.room_after(prompt)
    return turns, prompt


@contextlib.contextmanager
def _stopped_by_ctrl_c(listener: Listener) -> Iterator[None]:
    """Between two tokens. An exception in the middle of one would spoil the cache."""
    usual = signal.signal(signal.SIGINT, lambda *_: setattr(listener, "stopped", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
