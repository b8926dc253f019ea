import sys
from pathlib import Path
from typing import Annotated

import typer

from qsdk._cli.prompt_files import Prompts, answer_file, check_files
from qsdk._cli.running import Loading, Printer, note, with_loading
from qsdk._errors import InvalidValueError
from qsdk._files import check_text, read_text_from

_PROMPT = "What to ask, or for a base model, the text to continue. [default: standard input]"
_INPUT = 'A JSONL file, or - for standard input. Each line has "prompt" or "messages".'


@with_loading
def generate(
    loading: Loading,
    prompt: Annotated[str | None, typer.Option(help=_PROMPT)] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    source: Annotated[Path | None, typer.Option("--input", help=_INPUT)] = None,
    output: Annotated[Path | None, typer.Option(help="For its answers. [default: standard output]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file that --output names.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Do not put the prompt in the model's chat template.")] = False,
) -> None:
    """Run a language model, quantizing it first if it is dense. The answer goes to standard output."""
    check_text("--system", system or "")
    if system and raw:
        raise InvalidValueError("--system needs the chat template; leave out --raw")
    if system:
        loading.check_chats()
    if source:
        if prompt is not None:
            raise InvalidValueError("give --prompt or --input, and not both")
        check_files(source, output, overwrite)
        note((service := loading.service()).description)
        settings = {"temperature": temperature, "max_tokens": max_new_tokens}
        return answer_file(service, Prompts(service, system, raw), source, output, settings)
    if output:
        raise InvalidValueError("--output is for the answers to --input; for one prompt, redirect standard output")
    text = _given(prompt)
    if not text and (raw or not loading.words.chat_template) and not loading.words("").input_ids:
        raise InvalidValueError("the prompt is empty")
    service = loading.service()
    tokens, expected = Prompts(service, system, raw).of_text(text)
    printer = Printer(service, tokens, service.params(temperature, max_tokens=max_new_tokens), expected)
    printer.run()
    return note(f"{service.description} | {printer.speed}")


def _given(prompt: str | None) -> str:
    if prompt not in (None, "-"):
        check_text("--prompt", prompt or "")
        return prompt or ""
    if prompt is None and sys.stdin.isatty():
        raise InvalidValueError("there is no prompt; give --prompt or --input, or pipe a text in")
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)  # type: ignore[union-attr]
    if not (text := read_text_from(sys.stdin, "standard input").removesuffix("\n")):
        raise InvalidValueError("there is no prompt: standard input is empty, and --prompt was not given")
    return text
