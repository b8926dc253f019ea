"""The `qsdk` command."""

import os
import signal
import sys
import warnings

import typer

from qsdk._cli.bench import bench
from qsdk._cli.conformance import conformance
from qsdk._cli.convert import convert
from qsdk._cli.doctor import doctor
from qsdk._cli.generate import generate
from qsdk._cli.inspect import inspect
from qsdk._cli.new_backend import new_backend
from qsdk._errors import QsdkError, describe, plain
from qsdk._integrations.transformers.logs import plain_logs

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, inspect, convert, doctor, conformance, bench, new_backend):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"qsdk {sys.modules['qsdk'].__version__}")
        raise typer.Exit


@app.callback()
def _root(version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True)) -> None:
    """Low-bit model weights, correct and fast on any hardware."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # unwinds, so that partial files are removed
    warnings.formatwarning = lambda message, *_: plain(f"warning: {message}\n")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with plain_logs():
            app(prog_name="qsdk")
    except Exception as error:
        if os.environ.get("QSDK_TRACEBACK"):
            raise
        words = str(error) if isinstance(error, OSError) else describe(error)
        hint = "" if isinstance(error, QsdkError | OSError) else " (QSDK_TRACEBACK=1 shows where)"
        sys.exit(plain(f"error: {words.strip()}{hint}"))
