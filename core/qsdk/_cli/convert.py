import argparse
import dataclasses
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from qsdk import _export
from qsdk._checkpoints.reading import DENSE, open_model
from qsdk._cli import quantizing
from qsdk._cli.options import DtypeOption, GgufOption, ModelArgument, parse_dtype, select
from qsdk._errors import InvalidValueError, plain, unknown

BEST = "auto"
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
    to: Annotated[str, typer.Option(help=f"{', '.join(_export.TARGETS)} or {_export.OWN}.")] = _export.OWN,
    quantize: Annotated[str | None, typer.Option(help=_QUANTIZE, metavar="SCHEME")] = None,
    scheme: quantizing.Scheme = None,
    group_size: quantizing.GroupSize = None,
    embeddings: quantizing.Embeddings = False,
    gguf_file: GgufOption = None,
    head: quantizing.Head = None,
    layer: quantizing.Layers = None,
    calibration: quantizing.Calibration = None,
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
    if to not in (*_export.TARGETS, _export.OWN):
        raise unknown("target", to, (*_export.TARGETS, _export.OWN))
    if quantize and scheme:
        raise InvalidValueError("--quantize names the scheme too; leave out --scheme")
    destination = destination.expanduser()
    job = _export.Job(to, overwrite=overwrite, allow_differences=allow_differences)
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
    )
    chosen = {}
    if quantize or to == _export.OWN or any(value not in (None, False) for value in asked):
        # compressed-tensors' readers do not pack an embedding, to which a head may be tied.
        usual = _export.default_scheme(to), None if to == "compressed-tensors" else "int8"
        chosen = quantizing.loading_options(checkpoint, *asked, usual=usual, again=quantize is not None)
    given: dict[str, Any] = {
        "dtype": dtype and parse_dtype(dtype),
        "tokenizer": tokenizer,
        "device_map": None if backend else "cpu",
    }
    _export.write(checkpoint, destination, dataclasses.replace(job, **given, **chosen))

    written = sum(
        file.stat().st_size for file in ([destination] if destination.is_file() else destination.glob("*.safetensors"))
    )
    origin = "a dense model" if checkpoint.method == DENSE else checkpoint.method
    how = f"{'quantized ' * bool(chosen)}from {origin}{', with its adapter' * bool(checkpoint.adapter)}"
    print(plain(f"Wrote {destination}: {written / 1e6:.1f} MB of weights, {how}."))
