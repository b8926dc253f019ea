"""A model that runs through transformers' `generate`, for `worker.py`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache  # noqa: F401  so that no figure includes importing it

from qsdk._bench import random_models
from qsdk._bench.contender import Unavailable
from qsdk._bench.layers import QSDK, QSDK_INT8
from qsdk._dispatch.selection import set_backend
from qsdk._integrations.transformers.loading import load_pretrained
from qsdk._models.prepare import prepare


class InTransformers:
    _cache: Any

    def __init__(self, name: str, job: dict[str, Any], patience: float) -> None:
        self._patience = patience  # seconds, after which it stops decoding
        import transformers.models.llama.modeling_llama  # noqa: F401  likewise

        torch.set_num_threads(job["threads"])
        set_backend(job["backend"])
        self.started, dtype, folder = (
            time.perf_counter(),
            getattr(torch, job["dtype"] or "bfloat16"),
            Path(job["folder"]),
        )
        if not name.startswith(QSDK):
            self._model = (random_models.dense if name == "dense" else random_models.bitsandbytes)(folder, dtype)
        elif job["scheme"] in (None, *random_models.MIXES):
            self._model = load_pretrained(job["file"], job["dtype"])
        else:
            self._model = random_models.packed(folder, dtype, job["scheme"])
        prepare(self._model, activations="int8" if name == QSDK_INT8 else "float")
        self.vocabulary = self._model.config.vocab_size

    def generate(self, prompt: Sequence[int], count: int, kept: int = 0) -> list[float]:
        cache: Any = self._cache if kept else DynamicCache(config=self._model.config)
        if kept:
            cache.crop(kept - cache.get_seq_length())
        else:
            cache.activate_past_recording()  # so that a sliding window can be cropped
        ids, self._cache, self._times = torch.tensor([prompt], device=self._model.device), cache, list[float]()
        options = {"do_sample": False, "eos_token_id": None}
        self._model.generate(ids, cache=cache, max_new_tokens=count, streamer=self, stopping_criteria=[self], **options)
        return self._times[1:]

    def __call__(self, ids: torch.Tensor, scores: object) -> torch.Tensor:
        """Whether to stop."""
        return ids.new_full((1,), len(self._times) > 2 and self._times[-1] - self._times[1] > self._patience).bool()

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        if not self._cache.layers[-1].keys[..., -1, :].isfinite().all():
            raise Unavailable("its activations are not finite")
