"""For `worker.py`: a model that runs in qsdk's engine, or through transformers' `generate`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qsdk._bench import random_models
from qsdk._bench.contender import Unavailable
from qsdk._bench.layers import QSDK, QSDK_FLOAT, QSDK_GENERATE
from qsdk._bench.operators import profile
from qsdk._dispatch.selection import set_backend
from qsdk._engine.params import SamplingParams
from qsdk._llm import LLM
from qsdk._loading.pretrained import load_pretrained


def start(name: str, job: dict[str, Any], patience: float) -> Any:
    """It stops decoding after `patience` seconds."""
    torch.set_num_threads(job["threads"])
    set_backend(job["backend"])
    in_engine, activations = name.startswith(QSDK) and name != QSDK_GENERATE, "float" if name == QSDK_FLOAT else "auto"
    from_file = name.startswith(QSDK) and job["scheme"] in (None, *random_models.MIXES)
    if not (in_engine and from_file):
        import transformers.models.llama.modeling_llama  # noqa: F401  so that no figure includes importing it

    started, dtype, folder = time.perf_counter(), getattr(torch, job["dtype"] or "bfloat16"), Path(job["folder"])
    engine: Any
    if in_engine and from_file:
        engine = InEngine(job["file"], activations=activations, dtype=job["dtype"])
    elif in_engine:
        engine = InEngine(random_models.packed(folder, dtype, job["scheme"]), activations=activations)
    elif from_file:
        engine = InTransformers(load_pretrained(job["file"], job["dtype"]))
    elif name == QSDK_GENERATE:
        engine = InTransformers(random_models.packed(folder, dtype, job["scheme"]))
    else:
        engine = InTransformers((random_models.dense if name == "dense" else random_models.bitsandbytes)(folder, dtype))
    engine.started, engine.patience = started, patience
    return engine


class InEngine:
    patience: float

    def __init__(self, model: Any, **options: Any) -> None:
        # Random weights repeat themselves, so guesses would nearly all be right, as in no real answer.
        self._llm = LLM(model, speculative=None, quiet=True, **options)
        self.vocabulary = self._llm._service.vocabulary

    def operators(self) -> dict[str, Any] | None:
        service = self._llm._service
        return profile(service.decoder, service.cache_dtype) if service.decoder else None

    def generate(self, prompt: Sequence[int], count: int, kept: int = 0) -> list[float]:
        if not kept:
            self._llm.reset_prefix_cache()
        times = []
        for _ in self._llm.stream(prompt, SamplingParams(max_tokens=count, temperature=0, ignore_eos=True)):
            times.append(time.perf_counter())
            if times[-1] - times[0] > self.patience:
                break
        return times

    def answer(self, requests: Sequence[tuple[Sequence[int], int]], sampling: dict[str, Any]) -> bool:
        self._llm.reset_prefix_cache()
        sampling = {**sampling, "ignore_eos": True}
        params = [SamplingParams(max_tokens=length, seed=n, **sampling) for n, (_, length) in enumerate(requests)]
        results = self._llm.generate([prompt for prompt, _ in requests], params, use_tqdm=False)
        for error in filter(None, (result.error for result in results)):
            raise error
        return True


class InTransformers:
    patience: float
    _cache: Any

    def __init__(self, model: Any) -> None:
        self._model, self.vocabulary = model, model.get_input_embeddings().num_embeddings

    def answer(self, requests: Sequence[tuple[Sequence[int], int]], sampling: dict[str, Any]) -> bool:
        return False

    def generate(self, prompt: Sequence[int], count: int, kept: int = 0) -> list[float]:
        from transformers import DynamicCache

        cache: Any = self._cache if kept else DynamicCache(config=self._model.config)
        if kept:
            cache.crop(kept - cache.get_seq_length())
        else:
            cache.activate_past_recording()  # so that a sliding window can be cropped
        ids, self._cache, self._times = torch.tensor([prompt], device=self._model.device), cache, list[float]()
        options = {"do_sample": False, "eos_token_id": None}
        self._model.generate(ids, cache=cache, max_new_tokens=count, streamer=self, stopping_criteria=[self], **options)
        if not cache.layers[-1].keys[..., -1, :].isfinite().all():
            raise Unavailable("its activations are not finite")
        return self._times[1:]

    def __call__(self, ids: torch.Tensor, scores: object) -> torch.Tensor:
        """Whether to stop."""
        return ids.new_full((1,), len(self._times) > 2 and self._times[-1] - self._times[1] > self.patience).bool()

    def put(self, tokens: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass
