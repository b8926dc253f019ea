"""The `qsdk` command. It stands outside the package, so that `qsdk --help` does not wait for torch."""

import contextlib
import importlib
import sys
from collections.abc import Container
from importlib import metadata

import typer

# Each is a function in the module of its name in qsdk._cli, which is imported only if the command is named.
COMMANDS = {
    "generate": "Run a language model, quantizing it first if it is dense.",
    "chat": "Talk to a language model in the terminal.",
    "serve": "Serve a language model through OpenAI's API.",
    "inspect": "Show a checkpoint's format, size and kernels, and what is wrong with it.",
    "convert": "Write a checkpoint in qsdk's format, as GGUF, as compressed-tensors, or dense.",
    "eval": "Measure models' perplexity, and how far each is from the dense model.",
    "doctor": "Show which backends can run here, and why the others cannot.",
    "conformance": "Check a backend against the spec.",
    "bench": "Time a layer, or a whole model, in qsdk and its peers.",
    "new-backend": "Write an installable plugin, which conforms as it stands.",
}


def build_app(arguments: Container[str]) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name, summary in COMMANDS.items():
        if name not in arguments:
            app.command(name, short_help=summary)(lambda: None)
            continue
        function = name.replace("-", "_")
        module = importlib.import_module(f"qsdk._cli.{function}")
        app.command(name, short_help=summary, cls=getattr(module, "Command", None))(getattr(module, function))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"qsdk {metadata.version('qsdk')}")
        raise typer.Exit


def _root(version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True)) -> None:
    """Low-bit model weights, correct and fast on any hardware."""


def main() -> None:
    arguments = sys.argv[1:]
    with _reporting(arguments):
        build_app(arguments)(arguments, prog_name="qsdk")


def _reporting(arguments: list[str]) -> contextlib.AbstractContextManager[None]:
    if COMMANDS.keys().isdisjoint(arguments):
        return contextlib.nullcontext()
    from qsdk._cli import as_command

    return as_command()
