"""Loads a model, its tokenizer and its draft, for `LLM` and the commands."""

import gc
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from qsdk._checkpoints.reading import open_model
from qsdk._dispatch.choice import FallbackWarning
from qsdk._dispatch.selection import best_accelerator, default_device, use_backend
from qsdk._engine.sizing import Options
from qsdk._errors import (
    BackendError,
    CheckpointError,
    InvalidTypeError,
    InvalidValueError,
    concerning,
    describe,
    warn,
)
from qsdk._integrations.transformers.tokenizer import quick_tokenizer, tokenizer_source
from qsdk._llm.direct import Direct
from qsdk._llm.loaded import Loaded
from qsdk._llm.service import Service
from qsdk._loading.pretrained import load_checkpoint
from qsdk._models.config import QuantizationConfig
from qsdk._models.packed import packed_layers
from qsdk._models.prepare import prepare

AUTO = "auto"
INT8_BITS = 6  # with no more than this, a weight's own error is far above that of int8 activations
_DRAFT_SCHEME = "int4"  # for a dense one, head and all. A draft's errors cost only time.
_SHARED_VOCABULARY = 0.95  # the least share of a draft's tokens that are the model's too


def activations_for(format: Any, asked: str) -> str:
    if asked != AUTO:
        return asked
    return "int8" if getattr(format, "bits", 9) <= INT8_BITS else "float"


def load_model(direct: Direct | None, build: Callable[..., Any], activations: str, options: Options) -> Loaded:
    """Onto the default device, or beside it. Unless it goes `direct`, `build` gives transformers' model."""
    if direct:
        return direct.load(lambda format: activations_for(format, activations), options)

    def built(**where: Any) -> Loaded:
        model = build(**where)
        for _, layer in packed_layers(model):
            layer._allow(activations_for(layer._format, activations))
        return Loaded.of(prepare(model))

    if (device := default_device()).type == "cpu":
        return built()
    if not (options.cpu_experts or options.cpu_blocks):
        try:
            return built()
        except torch.OutOfMemoryError:
            if (options.cpu_experts, options.cpu_blocks) != (None, None):
                raise
    gc.collect()  # what the device had been given so far
    if isinstance((loaded := built(device_map="cpu")).decoder, str):
        raise BackendError(f"the model cannot be parted between {device} and the CPU, because {loaded.decoder}")
    return loaded.beside(device, options)


def meanwhile(work: Callable[[], Any], apart: bool) -> "Future[Any]":
    """On another thread if `apart`. Or else it is done, or has raised, when this returns."""
    if not apart:
        (done := Future[Any]()).set_result(work())
        return done
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work)
    finally:
        pool.shutdown(wait=False)


class DraftModel:
    """Its files are checked at once, and read later."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InvalidTypeError(f'speculative is "auto", None or the path of a draft model, not {path!r:.40}')
        with concerning("the draft model"):
            self._checkpoint = open_model(path)

    def load(self, tokenizer: Any, vocabulary: int) -> Loaded:
        """For a model with these."""
        checkpoint = self._checkpoint
        self._check_tokens(tokenizer_source(checkpoint), tokenizer, vocabulary)
        dense: Any = {"quantize": QuantizationConfig(_DRAFT_SCHEME, embeddings=True)} if not checkpoint.layers else {}
        direct = None if dense else Direct.of(checkpoint, None)
        with concerning("the draft model"):
            return load_model(
                direct, lambda **where: load_checkpoint(checkpoint, **dense, **where)[0], "int8", Options()
            )

    def _check_tokens(self, source: str | Path, tokenizer: Any, vocabulary: int) -> None:
        """With other tokens it would never be right, and nothing would say so."""
        try:
            own = quick_tokenizer(source, checkpoint=self._checkpoint).get_vocab() if tokenizer else {}
        except CheckpointError:
            own = {}
        if own:
            shared = len(own.items() & tokenizer.get_vocab().items()) / len(own)
        else:
            size = (self._checkpoint.config or {}).get("vocab_size", vocabulary)
            shared = min(size, vocabulary) / max(size, vocabulary)
        if shared < _SHARED_VOCABULARY:
            raise InvalidValueError(f"the draft {self._checkpoint.name} has another vocabulary than the model")


def open_service(
    load: Callable[[], Loaded], tokenizer: "Future[Any]", options: Options, draft: DraftModel | None, placed: bool
) -> Service:
    """`load` puts the model on the default device. Unless it is `placed`, that is the best that passes its check."""

    def start() -> Service:
        loaded, words = load(), tokenizer.result()
        return Service(loaded, words, options, draft.load(words, loaded.vocabulary) if draft else None)

    if not placed and (name := best_accelerator()):
        try:
            with use_backend(name):
                return start()
        except (BackendError, torch.OutOfMemoryError) as error:
            warn(f"the CPU is used in place of {name}, because {describe(error)}", FallbackWarning)
        gc.collect()  # the first copy of the model
    return start()
