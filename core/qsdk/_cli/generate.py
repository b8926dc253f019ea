from typing import Annotated

import typer

from qsdk._cli.running import Loading, Printer, describe_model, note, with_loading
from qsdk._errors import InvalidValueError
from qsdk._files import check_text
from qsdk._integrations.transformers.sampling import generate_options
from qsdk._integrations.transformers.speaker import chat_prompt


@with_loading
def generate(
    loading: Loading,
    prompt: Annotated[str, typer.Option(help="What to ask, or for a base model, the text to continue.")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Do not put the prompt in the model's chat template.")] = False,
) -> None:
    """Run a language model, quantizing it first if it is dense. The answer goes to standard output."""
    check_text("--prompt", prompt)
    words, chat = loading.words, [{"role": "user", "content": prompt}]
    tokens = chat_prompt(words, chat) if words.chat_template and not raw else words(prompt).input_ids
    if not tokens:
        raise InvalidValueError("the prompt is empty")
    speaker = loading.speaker()
    sampling, printer = generate_options(speaker.model.generation_config, temperature), Printer(words)
    speaker.answer(tokens, max_new_tokens, printer.listener, **sampling)
    note(f"{describe_model(speaker.model)} | {printer.finish(len(tokens))}")
