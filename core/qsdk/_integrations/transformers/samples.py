"""Token ids to calibrate a language model on: written by the model itself, or drawn from a user's texts."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.transformers import context_length
from qsdk._engine.sampler import check_logits
from qsdk._errors import InvalidValueError
from qsdk._integrations.patching import having
from qsdk._integrations.transformers.tokenizer import opening_tokens
from qsdk._progress import track

TOKENS = 12_288
# For as many tokens, short samples cover more subjects, and that is worth more than a long context.
LENGTH = 64
_AT_ONCE = 64  # samples that are written together
_PIECE = 512  # characters of a text that are drawn together


def sample_length(model: Any) -> int:
    return min(LENGTH, context_length(model.config))


def written_by(model: Any, seed: int, progress: str | None) -> Tensor:
    """Each sample starts from a random token, and goes on by the model's own probabilities, past any stop token."""
    from transformers import GenerationConfig

    generator, samples = torch.Generator("cpu").manual_seed(seed), []

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        """Leaves `generate` one choice, so that the program's own random numbers are not touched."""
        check_logits(scores)
        totals = scores.softmax(-1).cumsum(-1)
        shares = torch.rand(len(scores), 1, generator=generator, device="cpu").to(scores.device)
        tokens = (totals < shares * totals[:, -1:]).sum(-1, keepdim=True)
        return torch.zeros_like(scores).scatter_(1, tokens, 1)

    shape, vocabulary = (TOKENS // LENGTH, 1), model.get_input_embeddings().num_embeddings
    starts = torch.randint(vocabulary, shape, generator=generator, device="cpu").to(model.device)
    with having(model, generation_config=GenerationConfig(max_length=sample_length(model), pad_token_id=0)):
        for first in track(starts.split(_AT_ONCE), progress, logged=True):
            samples.append(model.generate(first, attention_mask=torch.ones_like(first), logits_processor=[draw]))
    return torch.cat(samples)


def drawn_from(texts: Sequence[str], tokenizer: Any, length: int, seed: int) -> Tensor:
    """Pieces from all over the texts, end to end. Only as many as are needed are tokenized."""
    places = [(text, start) for text in texts for start in range(0, len(text), _PIECE)]
    random.Random(seed).shuffle(places)
    ids: list[int] = []
    for text, start in places:
        if len(ids) >= TOKENS:
            break
        ids += tokenizer(text[start : start + _PIECE], add_special_tokens=False, verbose=False).input_ids
    opening = opening_tokens(tokenizer)
    if not (count := min(len(ids), TOKENS) // (room := length - len(opening))):
        raise InvalidValueError(f"the calibration text has {len(ids)} tokens, and needs {room}; {TOKENS} are best")
    return torch.tensor([opening + ids[i * room : (i + 1) * room] for i in range(count)], device="cpu")
