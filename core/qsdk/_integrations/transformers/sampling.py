"""Draws from the distribution that transformers' sampler has, over only the tokens that top-k leaves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from qsdk._errors import InvalidValueError

_RUN = 64  # tokens
_FILTERS = {"top_k": 50, "top_p": 1.0, "min_p": 0.0}  # with transformers' defaults
# With any of these, transformers' own sampler runs.
_OTHER_FILTERS = {
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "top_h": None,
    "watermarking_config": None,
}


def generate_options(settings: Any, temperature: float | None, **given: float | None) -> dict[str, Any]:
    """For `generate`. The model's generation config stands in for None, here and in top_k, top_p and min_p."""
    if temperature is None and settings.do_sample is not False:  # a GGUF file has only the temperature
        temperature = float(bool(settings.do_sample)) if settings.temperature is None else settings.temperature
    if not temperature or temperature < 1e-5:  # dividing by less could overflow
        return {"do_sample": False}
    filters: dict[str, Any] = {
        name: next(value for value in (given.get(name), getattr(settings, name), usual) if value is not None)
        for name, usual in _FILTERS.items()
    }
    others = any(getattr(settings, name, None) not in (None, off) for name, off in _OTHER_FILTERS.items())
    if others or not filters["top_k"]:
        return {"do_sample": True, "temperature": float(temperature), **filters}
    return {"do_sample": False, "logits_processor": [Sampler(temperature, **filters)]}


class FiniteLogits:
    """A logits processor that changes nothing. Decoding would take NaN for the likeliest token."""

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        check_logits(scores)
        return scores


def check_logits(logits: Tensor) -> None:
    if not logits.amax(-1).isfinite().all():
        way_out = "float16 may overflow, so try bfloat16 or float32; qsdk inspect finds damaged weights"
        raise InvalidValueError(f"the model's logits are NaN or infinite ({way_out})")


class Penalties:
    """OpenAI's: a logit falls by `presence` if the answer has its token, and by `frequency` for each time."""

    def __init__(self, prompt_length: int, presence: float, frequency: float) -> None:
        self._start, self._presence, self._frequency = prompt_length, presence, frequency

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        tokens, counts = ids[0, self._start :].unique(return_counts=True)
        scores[0, tokens] -= self._presence + self._frequency * counts
        return scores


class Sampler:
    """A logits processor for greedy decoding. It leaves only the token that it drew."""

    def __init__(self, temperature: float, top_k: int, top_p: float, min_p: float) -> None:
        self._temperature, self._top_k, self._top_p, self._min_p = temperature, top_k, top_p, min_p
        self._draws = np.random.default_rng(int(torch.randint(2**62, (), device="cpu")))

    def distribution(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may be drawn, the likeliest first, and weights in proportion to their chances."""
        # The best of each of some sets of tokens are k good ones, so nothing below the least of those is needed.
        sets = scores[: len(scores) // _RUN * _RUN].reshape(_RUN, -1).max(0)
        floor = np.partition(sets, -self._top_k)[-self._top_k] if len(sets) >= self._top_k else -np.inf
        tokens = np.flatnonzero(~(scores < floor))
        tokens = tokens[np.argsort(-scores[tokens], kind="stable")]
        best = scores[tokens].astype(np.float64)
        weights = np.exp((best[best >= best[: self._top_k][-1]] - best[0]) / self._temperature)  # ties all stay
        before = np.cumsum(weights) - weights
        count = max(1, np.count_nonzero((before < self._top_p * weights.sum()) & (weights >= self._min_p)))
        return tokens[:count], weights[:count]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        for row, values in enumerate(scores.cpu().numpy()):
            tokens, weights = self.distribution(values)
            totals = np.cumsum(weights)
            drawn = np.searchsorted(totals[:-1], self._draws.random() * totals[-1], "right")
            scores[row] = -torch.inf
            scores[row, int(tokens[drawn])] = 0
        return scores
