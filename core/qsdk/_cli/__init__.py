"""The `qsdk` command."""

import importlib
import os
import signal
import sys
import warnings
from collections.abc import Container, Iterator

import typer

from qsdk._errors import QsdkError, describe, plain
from qsdk._integrations.transformers.logs import plain_logs

# Each is a function in the module of its name, which is imported only if the command is named.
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


def build_app(arguments: Container[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name, summary in COMMANDS.items():
        own = name.replace("-", "_")
        command = getattr(importlib.import_module(f"qsdk._cli.{own}"), own) if name in arguments else lambda: None
        app.command(name, short_help=summary)(command)
    return app


def _show_version(asked: bool) -> None:
    if asked:
        print(f"qsdk {sys.modules['qsdk'].__version__}")
        raise typer.Exit


def _root(version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True)) -> None:
    """Low-bit model weights, correct and fast on any hardware."""


def _with_values(arguments: list[str]) -> Iterator[str]:
    """typer has no option whose value may be left out."""
    for argument, after in zip(arguments, [*arguments[1:], "--"], strict=False):
        yield "--quantize=auto" if argument == "--quantize" and after.startswith("--") else argument


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, so that partial files are removed
    warnings.formatwarning = lambda message, *_: plain(f"warning: {message}\n")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with plain_logs():
            build_app(sys.argv[1:])(list(_with_values(sys.argv[1:])), prog_name="qsdk")
    except Exception as error:
        if os.environ.get("QSDK_TRACEBACK"):
            raise
        words = str(error) if isinstance(error, OSError) else describe(error)
        hint = "" if isinstance(error, QsdkError | OSError) else " (QSDK_TRACEBACK=1 shows where)"
        sys.exit(plain(f"error: {words.strip()}{hint}"))
