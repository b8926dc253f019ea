"""The options that say how a command quantizes a dense model."""

from pathlib import Path
from typing import Annotated, Any

import typer

from qsdk._checkpoints.source import Checkpoint
from qsdk._errors import InvalidValueError
from qsdk._files import size_in_bytes
from qsdk._models.calibration_option import SELF
from qsdk._models.config import ANY_BITS, BUDGETED, QuantizationConfig
from qsdk._models.mixing import mix_named
from qsdk._spec.schemes import SCHEMES


def _option(words: str, *names: str, **rest: Any) -> Any:
    return typer.Option(*names, help=f"For a dense model: {words}", **rest)


Scheme = Annotated[str | None, _option(f"{', '.join(SCHEMES)}, or a GGUF name such as q4_k_m. [default: nf4]")]
GroupSize = Annotated[int | None, _option("columns that share a scale.")]
Embeddings = Annotated[bool, _option("quantize the embedding, and a head tied to it.", "--embeddings")]
Head = Annotated[str | None, _option("the head's scheme, or dense. [default: int8, or as the budget or mix]")]
Layers = Annotated[
    list[str] | None, _option("a scheme, or dense, for some layers. Repeat it for more.", metavar="PATTERN=SCHEME")
]
_CALIBRATION = "calibrate on text that it writes, or on a file of text, or a .jsonl of texts or input_ids."
Calibration = Annotated[str | None, _option(_CALIBRATION, metavar="self|FILE")]
Tokens = Annotated[int | None, _option("how many tokens to calibrate on. It calibrates. [default: 12288]")]
Bits = Annotated[float | None, _option("the most bits a weight, shared out by sensitivity. It calibrates.")]
Size = Annotated[str | None, _option("as --bits, but the most that its weights may take, such as 4GB.")]
Seed = Annotated[int | None, _option("the seed of calibration. [default: 0]")]
USUAL = "nf4", "int8"  # the layers' scheme, and the head's


def loading_options(
    checkpoint: Checkpoint,
    scheme: str | None = None,
    group_size: int | None = None,
    embeddings: bool = False,
    head: str | None = None,
    layer: list[str] | None = None,
    calibration: str | None = None,
    bits: float | None = None,
    size: str | None = None,
    seed: int | None = None,
    calibration_tokens: int | None = None,
    usual: tuple[str, str | None] = USUAL,
    again: bool = False,
) -> dict[str, Any]:
    """For `load_checkpoint`. `usual` is the scheme and the head's, and `again` allows a model that is quantized."""
    values = {"scheme": scheme, "group-size": group_size, "bits": bits, "size": size, "embeddings": embeddings or None}
    values |= {"head": head, "layer": ",".join(layer or ()) or None, "calibration": calibration, "seed": seed}
    values["calibration-tokens"] = calibration_tokens
    given = [f"--{name}" for name, value in values.items() if value is not None]
    if checkpoint.layers and not again:
        if given:
            raise InvalidValueError(f"{checkpoint.where} is already quantized; leave out {' and '.join(given)}")
        return {}
    if checkpoint.base_record and not (given or again):  # the adapter's base is quantized as it was in training
        return {}
    budgets = [flag for flag in given if flag in ("--bits", "--size")]
    if budgets and (rivals := [flag for flag in given if flag in ("--scheme", "--group-size", *budgets[1:])]):
        raise InvalidValueError(f"{budgets[0]} chooses each layer's scheme and group size; leave out {rivals[0]}")
    config = QuantizationConfig(
        scheme or ("nf4" if budgets else usual[0]),
        group_size=group_size,
        embeddings=embeddings,
        layers=dict(map(_pattern_and_scheme, layer or ())),
        calibration=Path(calibration) if calibration not in (None, SELF) else SELF if budgets else calibration,
        calibration_tokens=calibration_tokens,
        bits=bits if size is None else ANY_BITS,
        seed=seed or 0,
    )
    # A small model's head is most of what a token reads, and 8 bits cost it no measurable quality.
    usual_head: Any = None if embeddings else usual[1]
    if usual[1] and (budgets or mix_named(config.scheme)):
        usual_head = BUDGETED
    head_scheme = None if head == "dense" else head or usual_head
    return {
        "quantize": config,
        "head_scheme": head_scheme,
        "file_bytes": None if size is None else size_in_bytes("--size", size),
    }


def _pattern_and_scheme(text: str) -> tuple[str, str | None]:
    pattern, _, scheme = text.rpartition("=")
    if not pattern:
        raise InvalidValueError(f"--layer {text} must be PATTERN=SCHEME, such as down_proj=int6")
    return pattern, None if scheme == "dense" else scheme
