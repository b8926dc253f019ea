import argparse
import dataclasses
import gc
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from qsdk import _export
from qsdk._bench.quality import default_text
from qsdk._checkpoints.reading import DENSE, open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._cli import eval as evaluating
from qsdk._cli import quantizing
from qsdk._cli.options import DtypeOption, GgufOption, ModelArgument, parse_dtype, select
from qsdk._errors import InvalidValueError, describe, plain, unknown
from qsdk._export.job import OWN, TARGETS, Job, calibrates, default_scheme

BEST = "auto"
_KL_TOKENS = 2048
_ALLOW_DIFFERENCES = "Write a GGUF file even if llama.cpp is known to run or tokenize it differently."
_QUANTIZE = f"As --scheme, but a model that is quantized is quantized again. Alone or as {BEST}: the target's best."


class Command(TyperCommand):
    """typer has no option whose value may be left out, so argparse reads that one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--quantize", nargs="?", const=BEST, default=argparse.SUPPRESS)
        given, others = parser.parse_known_args(args)
        ctx.default_map = vars(given)
        return super().parse_args(ctx, others)


def convert(
    source: ModelArgument,
    destination: Annotated[Path, typer.Argument(help="A folder that is new or empty, or for gguf a new file.")],
    to: Annotated[str, typer.Option(help=f"{', '.join(TARGETS)} or {OWN}.")] = OWN,
    quantize: Annotated[str | None, typer.Option(help=_QUANTIZE, metavar="SCHEME")] = None,
    scheme: quantizing.Scheme = None,
    group_size: quantizing.GroupSize = None,
    embeddings: quantizing.Embeddings = False,
    gguf_file: GgufOption = None,
    head: quantizing.Head = None,
    layer: quantizing.Layers = None,
    calibration: quantizing.Calibration = None,
    calibration_tokens: quantizing.Tokens = None,
    bits: quantizing.Bits = None,
    size: quantizing.Size = None,
    seed: quantizing.Seed = None,
    dtype: DtypeOption = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="Where the tokenizer is, if not with the model; or none.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that is there.")] = False,
    allow_differences: Annotated[bool, typer.Option("--allow-differences", help=_ALLOW_DIFFERENCES)] = False,
    backend: Annotated[str | None, typer.Option(help="Work on this backend's device. [default: the CPU]")] = None,
) -> None:
    """Write a checkpoint in qsdk's format or another. Quantized weights carry over exactly.

    A dense model is quantized for qsdk's format, and for the others only if an option asks.
    """
    if to not in (*TARGETS, OWN):
        raise unknown("target", to, (*TARGETS, OWN))
    if quantize and scheme:
        raise InvalidValueError("--quantize names the scheme too; leave out --scheme")
    if quantize not in (None, BEST) and (bits is not None or size):
        raise InvalidValueError(f"a budget chooses each layer's scheme; leave out either that or {quantize}")
    destination = destination.expanduser()
    job = Job(to, overwrite=overwrite, allow_differences=allow_differences)
    _export.check_destination(destination, job)
    select(backend)
    checkpoint = open_model(source, gguf_file=gguf_file)
    asked = (
        scheme if quantize in (None, BEST) else quantize,
        group_size,
        embeddings,
        head,
        layer,
        calibration,
        bits,
        size,
        seed,
        calibration_tokens,
    )
    chosen = {}
    if quantize or to == OWN or any(value not in (None, False) for value in asked):
        # compressed-tensors' readers do not pack an embedding, to which a head may be tied.
        usual = default_scheme(to), None if to == "compressed-tensors" else "int8"
        chosen = quantizing.loading_options(checkpoint, *asked, usual=usual, again=quantize is not None)
    given: dict[str, Any] = {
        "dtype": dtype and parse_dtype(dtype),
        "tokenizer": tokenizer,
        "device_map": None if backend else "cpu",
    }
    job = dataclasses.replace(job, **given, **chosen)
    _export.write(checkpoint, destination, job)

    written = sum(
        file.stat().st_size for file in ([destination] if destination.is_file() else destination.glob("*.safetensors"))
    )
    origin = "a dense model" if checkpoint.method == DENSE else checkpoint.method
    how = f"{'quantized ' * bool(chosen)}from {origin}{', with its adapter' * bool(checkpoint.adapter)}"
    print(plain(f"Wrote {destination}: {written / 1e6:.1f} MB of weights, {how}."), flush=True)
    if calibrates(job):
        _print_divergence(checkpoint, destination, tokenizer)


def _print_divergence(source: Checkpoint, destination: Path, tokenizer: str | None) -> None:
    """Of the file as it was written. That is whole by now, so a model that cannot be measured is no failure."""
    gc.collect()
    setting = evaluating.Setting(streams_dense=True)
    try:
        models = [(source.name, source), (str(destination), open_model(destination))]
        words = None if tokenizer == "none" else tokenizer
        amount, (_, own) = evaluating.of_predictions(models, True, default_text(), _KL_TOKENS, 512, words, setting)
    except Exception as error:
        print(plain(f"Its KL divergence was not measured: {describe(error)}"))
        return
    figure = f"{own['kl'].mean:.4f} +- {own['kl'].error:.4f}"
    print(
        f"Its KL divergence from the source is {figure}, on {amount['tokens']:,} tokens of {evaluating.DEFAULT_TEXT}."
    )
