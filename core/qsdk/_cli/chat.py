import bisect
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from qsdk._chat.dialect import Message
from qsdk._chat.template import Prompt
from qsdk._cli.running import Loading, Printer, note, with_loading
from qsdk._errors import InvalidValueError, require
from qsdk._files import check_text
from qsdk._llm.service import Service

_HINT = "/help lists the keys and commands, and Ctrl-D leaves."
_HELP = """Enter      sends the message. A pasted text of several lines is one message.
Alt-Enter  starts a new line in it
Ctrl-C     stops an answer
/clear     starts a new conversation
/exit      leaves, as Ctrl-D does"""
_TEMPERATURE = "0 always takes the likeliest token. [default: the model's]"


@with_loading
def chat(
    loading: Loading,
    system: Annotated[str | None, typer.Option(help="A system message, which is never dropped.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Of one answer.")] = 2048,
    temperature: Annotated[float | None, typer.Option(min=0, help=_TEMPERATURE)] = None,
) -> None:
    """Talk to a language model, quantizing it first if it is dense. Each line of a pipe is a message."""
    check_text("--system", system or "")
    loading.check_chats()
    service, turns = loading.service(), list[Message]()
    opening = [{"role": "system", "content": system}] if system else []
    params = service.params(temperature, max_tokens=max_new_tokens)
    note(f"{service.description}\n{_HINT}")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    for line in filter(str.strip, _typed() if sys.stdin.isatty() else (each.rstrip("\r\n") for each in sys.stdin)):
        if (command := line.strip()) == "/exit":
            return
        if command == "/clear":
            turns = []
            continue
        if re.fullmatch(r"/([a-z]+|\?)", command):
            note(_HELP if command in ("/help", "/?") else f"There is no command {command}. {_HINT}")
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
        printer = Printer(service, prompt.tokens, params, prompt.expected)
        with contextlib.suppress(KeyboardInterrupt):
            printer.run()
        note(f"[{printer.speed}{'' if printer.finish_reason == 'stop' else '; cut short'}]")
        if printer.text or printer.finish_reason != "abort":
            turns = [*kept, {"role": "assistant", "content": printer.text}]


def _typed() -> Iterator[str]:
    toolkit = require("prompt_toolkit", "chat")
    keys, screen = toolkit.key_binding.KeyBindings(), toolkit.output.create_output(sys.stderr)
    screen.enable_cpr = False  # or it would wait for a terminal that does not say where its cursor is

    @keys.add("enter")
    def send(event: Any) -> None:
        """Not every terminal marks a paste. But in one, more keys are waiting already."""
        if event.app.key_processor.input_queue:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = toolkit.PromptSession("> ", key_bindings=keys, output=screen)
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            note(_HINT)


def _fitted(service: Service, opening: list, turns: list[Message], reserve: int) -> tuple[list[Message], Prompt]:
    """The turns that stay, and their prompt. What stays is read again, so a full context drops to a half at once."""

    def prompt_from(start: int) -> Prompt:
        return service.template.prompt([*opening, *turns[start:]])

    if len((prompt := prompt_from(0)).tokens) > service.context - reserve:
        earlier = range(0, len(turns) - 1, 2)
        start = 2 * bisect.bisect(
            earlier, False, key=lambda start: len(prompt_from(start).tokens) <= service.context // 2
        )
        turns, prompt = turns[start:], prompt_from(start)
    service.room_after(prompt.tokens)
    return turns, prompt
