"""Draws from the distribution that transformers' sampler has, over only the tokens that top-k leaves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_RUN = 64  # tokens
# With any of these, transformers' own sampler runs.
_OTHER_FILTERS = {
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "top_h": None,
    "watermarking_config": None,
}


def generate_options(settings: Any, temperature: float) -> dict[str, Any]:
    """For `generate`, given the model's generation config."""
    top_k = 50 if settings.top_k is None else settings.top_k  # transformers' default
    if not temperature:
        return {"do_sample": False}
    if not top_k or any(getattr(settings, name, None) not in (None, off) for name, off in _OTHER_FILTERS.items()):
        return {"do_sample": True, "temperature": temperature}
    sampler = Sampler(temperature, top_k, 1.0 if settings.top_p is None else settings.top_p, settings.min_p or 0.0)
    return {"do_sample": False, "logits_processor": [sampler]}


class Sampler:
    """A logits processor for greedy decoding. It makes the token that it drew the likeliest."""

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
            scores[row, int(tokens[drawn])] = torch.inf
        return scores
