"""Writes a model for another runtime, or in qsdk's own format, a tensor at a time."""

import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.files import ADAPTER_CONFIG, WEIGHT_SUFFIXES
from qsdk._checkpoints.folder import named, outdated
from qsdk._checkpoints.reading import open_model
from qsdk._checkpoints.source import Checkpoint
from qsdk._checkpoints.stored import Stored
from qsdk._compat.transformers import saves_in_its_own_way
from qsdk._errors import InvalidValueError, public, require, unknown, warn
from qsdk._export import compressed_tensors, folders, gguf
from qsdk._export.companions import Companions, check_apart, companions_of, home_of
from qsdk._export.contents import Contents, quantized, spare_tensors
from qsdk._export.in_memory import from_model
from qsdk._export.job import DENSE, GGUF, OWN, TARGETS, Job, check_schemes, for_gguf, quantizing
from qsdk._export.sources import as_it_is, lazily
from qsdk._files import check_not_open, is_draft, journal_folder, staged, staged_folder
from qsdk._integrations.transformers.logs import plain_logs
from qsdk._loading.pretrained import load_checkpoint, named_dtype, quantizing_options
from qsdk._models.config import QuantizationConfig


@public
def export(
    model_or_path: Any,
    destination: str | os.PathLike[str],
    to: str = GGUF,
    *,
    quantize: str | QuantizationConfig | None = None,
    calibration: Any = None,
    calibration_tokens: int | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    dtype: torch.dtype | str | None = None,
    tokenizer: Any = None,
    overwrite: bool = False,
    allow_differences: bool = False,
) -> Path:
    """Writes a transformers model, or any checkpoint that qsdk reads, for another runtime. Codes carry over exactly.

    to: "gguf" for a file, or "compressed-tensors" or "dense" for a folder.
    quantize: a scheme, a mix such as "q4_k_m", or a QuantizationConfig.
        Only with this is anything quantized, or quantized again.
    calibration, calibration_tokens: as for `quantize_model`. Alone they imply the target's best scheme.
    bits, size: in place of a scheme, the most bits a weight, or the most that the files may take, such as "4GB".
    dtype: of the tensors that are dense; by default the model's.
    tokenizer: an object, a path or a hub id, or "none". By default it is found where the model came from.
    allow_differences: write a GGUF file even if llama.cpp is known to run or tokenize it differently.
    """
    if not isinstance(to, str) or to not in TARGETS:
        raise unknown("target", to, TARGETS)
    given = {"calibration": calibration, "calibration_tokens": calibration_tokens, "bits": bits}
    job = Job(to, named_dtype(dtype), tokenizer, overwrite, allow_differences)
    job = quantizing(job, quantizing_options(quantize), {k: v for k, v in given.items() if v is not None}, size)
    destination = Path(destination).expanduser()
    check_destination(destination, job)
    is_path = isinstance(model_or_path, str | os.PathLike)
    write(open_model(model_or_path) if is_path else model_or_path, destination, job)
    return destination


def check_destination(destination: Path, job: Job) -> None:
    if job.to != GGUF and destination.suffix.lower() in WEIGHT_SUFFIXES:
        way_out = "pass --to gguf" if destination.suffix.lower() == ".gguf" else "leave out the suffix"
        raise InvalidValueError(f"{destination} names a file, but convert writes a folder; {way_out}")
    if not os.path.lexists(destination):
        return
    taken = f"{destination} already exists; name a new {'file' if job.to == GGUF else 'or empty folder'}"
    if not (destination.is_file() if job.to == GGUF else destination.is_dir()):
        raise InvalidValueError(taken)
    if not job.overwrite and (job.to == GGUF or not all(map(is_draft, destination.iterdir()))):
        raise InvalidValueError(f"{taken}, or pass --overwrite")
    for file in [destination] if job.to == GGUF else destination.glob("*.safetensors"):
        check_not_open(file)


@plain_logs()
def write(source: Any, destination: Path, job: Job) -> None:
    """`source` is a Checkpoint or a model."""
    require("transformers", "converting a model")
    check_schemes(job)
    if home := home_of(source, job.tokenizer is not None):
        check_apart(home, destination)
    companions = companions_of(home, job.tokenizer, destination, into_folder=job.to != GGUF)
    job = dataclasses.replace(job, journal_folder=(journal := journal_folder(destination)))
    if job.to == GGUF:
        _write_gguf(source, companions, destination, for_gguf(job))
    else:
        _write_folder(source, companions, destination, job)
    shutil.rmtree(journal, ignore_errors=True)


def _write_gguf(source: Any, companions: Companions, destination: Path, job: Job) -> None:
    if companions.tokenizer is None and job.tokenizer is None:
        warn("the model has no tokenizer beside it, so none is written; see --tokenizer")
    with staged(destination.resolve()) as draft:  # now, in case nothing can be written there
        contents, from_gguf = as_it_is(source, job.dtype), getattr(source, "is_gguf", False)
        keys = gguf.describe(contents, companions.tokenizer, job.allow_differences, from_gguf)
        if job.file_bytes is not None:
            job = dataclasses.replace(job, fixed_bytes=gguf.header_bytes(keys, draft))
        gguf.write(_as_asked(source, contents, companions, job, draft.parent), keys, draft)
        check_destination(destination, job)


def _write_folder(source: Any, companions: Companions, destination: Path, job: Job) -> None:
    spare = spare_tensors(source) if isinstance(source, Checkpoint) else {}
    job = dataclasses.replace(job, fixed_bytes=folders.bytes_for(spare))
    folder = destination.resolve()
    with staged_folder(folder, functools.partial(outdated, folder, whole=True)) as draft:
        if job.to == OWN:
            _write_own(source, spare, companions, job, draft)
        else:
            contents = _as_asked(source, as_it_is(source, job.dtype), companions, job, draft.parent)
            writer = folders.write_dense if job.to == DENSE else compressed_tensors.write
            writer(dataclasses.replace(contents, spare=spare), draft)
        companions.save(draft)
        check_destination(destination, job)


def _as_asked(source: Any, contents: Contents, companions: Companions, job: Job, scratch: Path) -> Contents:
    if not job.quantize:
        if (count := contents.unpacked_by_adapter) and job.to != DENSE:
            way_out = "--quantize int8, or quantize= in Python, would pack them again with little loss"
            warn(f"the adapter is merged into {count} packed layers, which are therefore written dense; {way_out}")
        return contents
    if not job.quantize.calibrates_on:
        return quantized(contents, job.quantize, job.head_scheme, job.fit_plan)
    if isinstance(source, Checkpoint) and not (source.layers or source.adapter):
        return from_model(_quantized_on_load(source, job), job.dtype)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:  # calibration reads each dense weight several times
        folders.write_dense(contents, Path(folder))
        companions.save_tokenizer(Path(folder))
        return from_model(_quantized_on_load(open_model(folder), job), job.dtype)


def _quantized_on_load(checkpoint: Checkpoint, job: Job) -> Any:
    options: dict[str, Any] = {"head_scheme": job.head_scheme, "file_bytes": job.file_bytes, "fit_plan": job.fit_plan}
    options["journal_folder"] = job.journal_folder
    return load_checkpoint(checkpoint, job.dtype, job.device_map, job.quantize, **options)[0]


def _write_own(
    checkpoint: Checkpoint, spare: Mapping[str, Stored], companions: Companions, job: Job, folder: Path
) -> None:
    """An adapter stays one. Its base is now in the folder, so it needs no record of that."""
    base = dataclasses.replace(checkpoint, adapter=None, base_record=None if job.quantize else checkpoint.base_record)
    calibrates = job.quantize and job.quantize.calibrates_on
    if (base.layers and job.quantize) or (not calibrates and lazily(base, job.dtype)):
        contents = _as_asked(base, as_it_is(base, job.dtype), companions, job, folder.parent)
        folders.write_own(dataclasses.replace(contents, spare=spare), folder)
    elif saves_in_its_own_way(model := _quantized_on_load(base, job)):
        folders.save_by_itself(model, folder)
    else:
        folders.write_own(dataclasses.replace(from_model(model, job.dtype), spare=spare), folder)
    if checkpoint.adapter:
        Companions(named(checkpoint.adapter, (ADAPTER_CONFIG, "adapter_model.*")), None).save(folder)
