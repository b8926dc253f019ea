"""Writes a model for another runtime, or in qsdk's own format, a tensor at a time."""

import dataclasses
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.files import WEIGHT_SUFFIXES
from qsdk._checkpoints.reading import open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._errors import InvalidValueError, public, require, unknown, warn
from qsdk._export import compressed_tensors, folders, gguf
from qsdk._export.adapters import with_lora
from qsdk._export.contents import Contents, from_checkpoint, quantized
from qsdk._export.in_memory import from_model
from qsdk._export.plain import refusing
from qsdk._files import staged, staged_folder
from qsdk._integrations.patching import having
from qsdk._integrations.transformers.loading import load_checkpoint, named_dtype, quantizing_options
from qsdk._integrations.transformers.logs import plain_logs
from qsdk._integrations.transformers.tokenizer import TOKENIZER_FILES, tokenizer_source
from qsdk._models.config import QuantizationConfig
from qsdk._spec.schemes import scheme_format

OWN, DENSE, GGUF = "qsdk", "dense", "gguf"
TARGETS = {GGUF: gguf, "compressed-tensors": compressed_tensors, DENSE: None}  # with those that hold only some schemes
NO_TOKENIZER = "none"
_EARLIER = re.compile(r"(model|pytorch_model|adapter_\w+?)(-\d{5}-of-\d{5})?\.(safetensors|bin|json)(\.index\.json)?")


@dataclasses.dataclass(frozen=True)
class Job:
    """The last four are as for `load_checkpoint`."""

    to: str
    dtype: torch.dtype | None = None
    tokenizer: Any = None
    overwrite: bool = False
    quantize: QuantizationConfig | None = None
    head_scheme: Any = None
    file_bytes: int | None = None
    device_map: Any = "cpu"


def default_scheme(to: str) -> str:
    return getattr(TARGETS.get(to), "DEFAULT_SCHEME", "nf4")


@public
def export(
    model_or_path: Any,
    destination: str | os.PathLike[str],
    to: str = GGUF,
    *,
    quantize: str | QuantizationConfig | None = None,
    calibration: Any = None,
    dtype: torch.dtype | str | None = None,
    tokenizer: Any = None,
    overwrite: bool = False,
) -> Path:
    """Writes a transformers model, or any checkpoint that qsdk reads, for another runtime. Codes carry over exactly.

    to: "gguf" for a file, or "compressed-tensors" or "dense" for a folder.
    quantize: a scheme or a QuantizationConfig. Only with this is anything quantized, or quantized again.
    calibration: as for `quantize_model`. Alone it implies the target's best scheme.
    dtype: of the tensors that are dense; by default the model's.
    tokenizer: an object, a path or a hub id, or "none". By default it is found where the model came from.
    """
    if not isinstance(to, str) or to not in TARGETS:
        raise unknown("target", to, TARGETS)
    config = quantizing_options(default_scheme(to) if quantize is None and calibration is not None else quantize)
    if config and calibration is not None:
        config = dataclasses.replace(config, calibration=calibration)
    job, destination = Job(to, named_dtype(dtype), tokenizer, overwrite, config), Path(destination).expanduser()
    check_destination(destination, job)
    is_path = isinstance(model_or_path, str | os.PathLike)
    write(open_model(model_or_path) if is_path else model_or_path, destination, job)
    return destination


def check_destination(destination: Path, job: Job, own: Path | None = None) -> None:
    """`own` is this job's draft."""
    if job.to != GGUF and destination.suffix.lower() in WEIGHT_SUFFIXES:
        way_out = "pass --to gguf" if destination.suffix.lower() == ".gguf" else "leave out the suffix"
        raise InvalidValueError(f"{destination} names a file, but convert writes a folder; {way_out}")
    if not os.path.lexists(destination):
        return
    taken = f"{destination} already exists; name a new {'file' if job.to == GGUF else 'or empty folder'}"
    if not (destination.is_file() if job.to == GGUF else destination.is_dir()):
        raise InvalidValueError(taken)
    if not job.overwrite and (job.to == GGUF or any(file != own for file in destination.resolve().iterdir())):
        raise InvalidValueError(f"{taken}, or pass --overwrite")


@plain_logs()
def write(source: Any, destination: Path, job: Job) -> None:
    """`source` is a Checkpoint or a model."""
    require("transformers", "converting a model")
    _check_schemes(job)
    tokenizer = _tokenizer(source, job)
    if job.to == GGUF:
        with staged(destination.resolve(), guarded=True) as draft:  # now, in case nothing can be written there
            contents = _as_it_is(source, job)
            keys = gguf.describe(contents, tokenizer)
            gguf.write(_as_asked(source, contents, tokenizer, job, draft.parent), keys, draft)
            check_destination(destination, job)
        return
    with staged_folder(destination.resolve(), guarded=True) as draft:
        if job.to == OWN:
            _write_own(source, tokenizer, job, draft)
        else:
            contents = _as_asked(source, _as_it_is(source, job), tokenizer, job, draft.parent)
            (folders.write_dense if job.to == DENSE else compressed_tensors.write)(contents, draft)
        if tokenizer is not None:
            folders.save_tokenizer(tokenizer, draft)
        check_destination(destination, job, draft.parent)
        written = {file.name for file in draft.iterdir()}
    for file in destination.iterdir():  # an earlier model's weights would be loaded with the new ones
        if _EARLIER.fullmatch(file.name) and file.name not in written:
            file.unlink()


def _check_schemes(job: Job) -> None:
    if not (job.quantize and (target := TARGETS.get(job.to))):
        return
    if job.quantize.bits is not None or job.file_bytes is not None:
        raise InvalidValueError(f"a budget chooses formats that {target.NAME} does not hold; mix schemes with --layer")
    head = quantizing_options(job.head_scheme)
    for config in filter(None, (job.quantize, head, *(job.quantize.layers or {}).values())):
        format = scheme_format((1, 4096), config.scheme, config.group_size, config.symmetric)
        with refusing("the scheme", format, target.NAME, target.DEFAULT_SCHEME):
            target.check_format(format)


def _tokenizer(source: Any, job: Job) -> Any:
    """An object, a file or folder, a hub id, or None."""
    given = job.tokenizer
    if given is None and isinstance(source, Checkpoint):
        given = tokenizer_source(source)
    elif given is None:
        given = getattr(source, "name_or_path", "") or None
    if isinstance(given, str | os.PathLike) and given != NO_TOKENIZER and (path := Path(given).expanduser()).exists():
        folder = path if path.is_dir() else path.parent
        has_files = any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)
        given = path if has_files or path.suffix.lower() == ".gguf" else next(path.glob("*.gguf"), None) or path
        if job.to == GGUF and job.tokenizer is None and not has_files and given.suffix.lower() != ".gguf":
            given = None
    if given is None:
        warn("the model has no tokenizer beside it, so none is written; see --tokenizer")
    return None if isinstance(given, str) and given == NO_TOKENIZER else given


def _as_it_is(source: Any, job: Job) -> Contents:
    if isinstance(source, Checkpoint):
        contents = from_checkpoint(source, job.dtype)
        if contents and (contents := with_lora(contents, source.adapter) if source.adapter else contents):
            return contents
        source = load_checkpoint(source, job.dtype, "cpu")[0]
    return from_model(source, job.dtype)


def _as_asked(source: Any, contents: Contents, tokenizer: Any, job: Job, scratch: Path) -> Contents:
    if not job.quantize:
        if (count := contents.unpacked_by_adapter) and job.to != DENSE:
            way_out = "--quantize, or quantize= in Python, would pack them again"
            warn(f"the adapter is merged into {count} packed layers, which are therefore written dense; {way_out}")
        return contents
    if not job.quantize.calibrates_on:
        return quantized(contents, job.quantize, job.head_scheme)
    if isinstance(source, Checkpoint) and not (source.layers or source.adapter):
        return from_model(_quantized_on_load(source, job), job.dtype)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:  # calibration reads each dense weight several times
        folders.write_dense(contents, Path(folder))
        if tokenizer is not None:
            folders.save_tokenizer(tokenizer, Path(folder))
        return from_model(_quantized_on_load(open_model(folder), job), job.dtype)


def _quantized_on_load(checkpoint: Checkpoint, job: Job) -> Any:
    options: dict[str, Any] = {"head_scheme": job.head_scheme, "file_bytes": job.file_bytes}
    return load_checkpoint(checkpoint, job.dtype, job.device_map, job.quantize, **options)[0]


def _write_own(checkpoint: Checkpoint, tokenizer: Any, job: Job, folder: Path) -> None:
    """An adapter stays one. A model that must be loaded whole saves itself, as its class may have a way of its own."""
    base = dataclasses.replace(checkpoint, adapter=None)
    calibrates = job.quantize and job.quantize.calibrates_on
    if (base.layers and job.quantize) or (not calibrates and from_checkpoint(base, job.dtype)):
        folders.write_own(_as_asked(base, _as_it_is(base, job), tokenizer, job, folder.parent), folder)
    elif not (model := _quantized_on_load(base, job)).can_generate():
        model.save_pretrained(folder)
    else:  # transformers loads settings that it refuses to save, such as a temperature without sampling
        with having(model.generation_config, save_pretrained=lambda *_, **__: None):
            model.save_pretrained(folder)
        model.generation_config.to_json_file(folder / "generation_config.json")
    if checkpoint.adapter:
        folders.copy_files(checkpoint.adapter, ("adapter_config.json", "adapter_model.*"), folder)
