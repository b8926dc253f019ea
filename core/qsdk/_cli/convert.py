import shutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from qsdk._checkpoints.files import WEIGHT_SUFFIXES
from qsdk._checkpoints.reading import DENSE, open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._cli import quantizing
from qsdk._cli.options import GgufOption, ModelArgument, select
from qsdk._errors import InvalidValueError, QsdkError, plain
from qsdk._files import staged_folder
from qsdk._integrations.patching import having
from qsdk._integrations.transformers.loading import load_checkpoint
from qsdk._integrations.transformers.tokenizer import TOKENIZER_FILES, load_tokenizer, tokenizer_source

_COMPANIONS = (
    *TOKENIZER_FILES,
    "additional_chat_templates/*",
    "*processor_config.json",
    "spk_dict.pt",
    "LICENSE*",
    "NOTICE*",
)


def convert(
    source: ModelArgument,
    destination: Annotated[Path, typer.Argument(help="A folder that is new or empty.")],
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
    backend: Annotated[str | None, typer.Option(help="Work on this backend's device. [default: the CPU]")] = None,
) -> None:
    """Write a checkpoint in qsdk's format. Quantized weights carry over exactly; a dense model is quantized."""
    destination = destination.expanduser()
    if destination.suffix.lower() in WEIGHT_SUFFIXES:
        raise InvalidValueError(f"{destination} names a file, but convert writes a folder; leave out the suffix")
    _check_unused(destination)
    select(backend)
    with staged_folder(destination.resolve(), guarded=True) as draft:  # now, in case nothing can be written there
        checkpoint = open_model(source, gguf_file=gguf_file)
        adapter, checkpoint.adapter = checkpoint.adapter, None
        chosen = quantizing.loading_options(
            checkpoint, scheme, group_size, embeddings, head, layer, calibration, bits, size, seed
        )
        _save(load_checkpoint(checkpoint, device_map=None if backend else "cpu", **chosen)[0], draft)
        if adapter:
            checkpoint.adapter = adapter
            _copy(adapter, ("adapter_config.json", "adapter_model.*"), draft)
        _save_tokenizer(checkpoint, draft)
        _check_unused(destination, draft.parent)
    written = sum(file.stat().st_size for file in destination.glob("*.safetensors"))
    origin = "quantized from a dense model" if checkpoint.method == DENSE else f"from {checkpoint.method}"
    print(
        plain(
            f"Wrote {destination}: {written / 1e6:.1f} MB of weights, {origin}{', with its adapter' * bool(adapter)}."
        )
    )


def _check_unused(folder: Path, own: Path | None = None) -> None:
    if folder.exists() and (not folder.is_dir() or any(file != own for file in folder.resolve().iterdir())):
        raise InvalidValueError(f"{folder} already exists; name a new or empty folder")


def _save(model: Any, folder: Path) -> None:
    if not model.can_generate():
        return model.save_pretrained(folder)
    # transformers loads settings that it refuses to save, such as a temperature without sampling.
    with having(model.generation_config, save_pretrained=lambda *_, **__: None):
        model.save_pretrained(folder)
    return model.generation_config.to_json_file(folder / "generation_config.json")


def _save_tokenizer(checkpoint: Checkpoint, folder: Path) -> None:
    source = tokenizer_source(checkpoint)
    if isinstance(source, Path) and (source.is_dir() or not checkpoint.is_gguf):
        return _copy(source if source.is_dir() else source.parent, _COMPANIONS, folder)
    try:
        load_tokenizer(source).save_pretrained(folder)
    except QsdkError as error:
        print(plain(f"warning: no tokenizer was saved: {error}"), file=sys.stderr)
    return None


def _copy(origin: Path, patterns: tuple[str, ...], folder: Path) -> None:
    for file in (file for pattern in patterns for file in origin.glob(pattern) if not file.is_dir()):
        (place := folder / file.relative_to(origin)).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, place)
