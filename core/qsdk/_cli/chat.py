import bisect
import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from qsdk._chat.template import Message, chat_prompt
from qsdk._cli.running import Loading, Printer, note, with_loading
from qsdk._errors import InvalidValueError
from qsdk._files import check_text
from qsdk._llm.service import Service

_HELP = "Ctrl-C stops an answer, /clear starts again, and Ctrl-D or /exit leaves."
_TEMPERATURE = "0 always takes the likeliest token. [default: the model's]"


@with_loading
def chat(
    loading: Loading,
    system: Annotated[str | None, typer.Option(help="A system message, which is never dropped.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Of one answer.")] = 2048,
    temperature: Annotated[float | None, typer.Option(min=0, help=_TEMPERATURE)] = None,
) -> None:
    """Talk to a language model, quantizing it first if it is dense. Each line of standard input is a message."""
    check_text("--system", system or "")
    loading.check_chats()
    service, turns = loading.service(), list[Message]()
    opening = [{"role": "system", "content": system}] if system else []
    params = service.params(temperature, max_tokens=max_new_tokens)
    note(f"{service.description}\n{_HELP}")
    for line in _lines():
        if line.strip() == "/clear":
            turns = []
            continue
        try:
            check_text("it", line)
            asked = [*turns, {"role": "user", "content": line}]
            kept, prompt = _fitted(service, opening, asked, min(max_new_tokens, service.context // 4))
        except InvalidValueError as error:
            note(f"That message was left out: {error}")
            continue
        if len(kept) < len(asked):
            note(f"The context is full, so the {len(asked) - len(kept)} oldest messages were dropped.")
        printer = Printer(service, prompt, params, continues=False)
        with contextlib.suppress(KeyboardInterrupt):
            printer.run()
        note(f"[{printer.speed}{'' if printer.finish_reason == 'stop' else '; cut short'}]")
        if printer.text or printer.finish_reason != "abort":
            turns = [*kept, {"role": "assistant", "content": printer.text}]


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


def _fitted(service: Service, opening: list, turns: list[Message], reserve: int) -> tuple[list[Message], list[int]]:
    """The turns that stay, and their prompt. What stays is read again, so a full context drops to a half at once."""

    def prompt_from(start: int) -> list[int]:
        return chat_prompt(service.tokenizer, [*opening, *turns[start:]])

    if len(prompt := prompt_from(0)) > service.context - reserve:
        earlier = range(0, len(turns) - 1, 2)
        start = 2 * bisect.bisect(earlier, False, key=lambda start: len(prompt_from(start)) <= service.context // 2)
        turns, prompt = turns[start:], prompt_from(start)
    service.room_after(prompt)
    return turns, prompt
