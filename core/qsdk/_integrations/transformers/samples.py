"""Token ids to calibrate a language model on: written by the model itself, or drawn from a user's texts or rows."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.transformers import context_length
from qsdk._engine.sampler import check_logits
from qsdk._errors import InvalidValueError
from qsdk._integrations.patching import having
from qsdk._integrations.transformers.tokenizer import opening_tokens
from qsdk._models.calibration_option import ids_of

TOKENS = 12_288
# Short samples cover more subjects. But a text's first tokens lean on the early layers far more than later ones do, so
# samples of 64 made those layers seem three times as dear as they are.
LENGTH = 192
_SHORTEST = 64  # where there is little text
_AT_ONCE = 64  # samples that are written together
_PIECE = 512  # characters of a text that are drawn together


def sample_length(model: Any) -> int:
    return min(LENGTH, context_length(model.config))


def at_random(model: Any, seed: int) -> Tensor:
    generator, shape = torch.Generator("cpu").manual_seed(seed), (8, min(16, sample_length(model)))
    return torch.randint(model.get_input_embeddings().num_embeddings, shape, generator=generator, device="cpu")


def written_by(
    model: Any, seed: int, count: int = TOKENS, progress: Callable[[Sequence[int]], Iterable[int]] = iter
) -> Tensor:
    """Each sample starts from a random token, and goes on by the model's own probabilities, past any stop token."""
    from transformers import GenerationConfig

    generator, samples = torch.Generator("cpu").manual_seed(seed), []
    length = min(sample_length(model), count)

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        """Leaves `generate` one choice, so that the program's own random numbers are not touched."""
        next(steps, None)
        check_logits(scores)
        totals = scores.softmax(-1).cumsum(-1)
        shares = torch.rand(len(scores), 1, generator=generator, device="cpu").to(scores.device)
        tokens = (totals < shares * totals[:, -1:]).sum(-1, keepdim=True)
        return torch.zeros_like(scores).scatter_(1, tokens, 1)

    shape, vocabulary = (max(1, count // length), 1), model.get_input_embeddings().num_embeddings
    starts = torch.randint(vocabulary, shape, generator=generator, device="cpu").to(model.device)
    together = starts.split(_AT_ONCE)
    steps = iter(progress(range(len(together) * (length - 1))))
    with having(model, generation_config=GenerationConfig(max_length=length, pad_token_id=0)):
        for first in together:
            samples.append(model.generate(first, attention_mask=torch.ones_like(first), logits_processor=[draw]))
    next(steps, None)  # which ends the progress
    return torch.cat(samples)


def drawn_from_texts(texts: Sequence[str], tokenizer: Any, length: int, seed: int, count: int) -> Tensor:
    """Pieces from all over the texts, end to end. Only as many as are needed are tokenized."""
    places = [(text, start) for text in texts for start in range(0, len(text), _PIECE)]
    random.Random(seed).shuffle(places)
    pieces = (text[start : start + _PIECE] for text, start in places)
    ids = (tokenizer(piece, add_special_tokens=False, verbose=False).input_ids for piece in pieces)
    return _end_to_end(ids, opening_tokens(tokenizer), length, count)


def drawn_from_rows(rows: Sequence[Any], first_token: int | None, length: int, seed: int, count: int) -> Tensor:
    """Likewise, without their padding. If they all start with the model's `first_token`, so does each sample."""
    unpadded = [ids for number, row in enumerate(rows, 1) if len(ids := _unpadded(row, number))]
    opening = [first_token] if first_token is not None and all(ids[0] == first_token for ids in unpadded) else []
    room = length - len(opening)
    places = [(ids, start) for ids in unpadded for start in range(len(opening), len(ids), room)]
    random.Random(seed).shuffle(places)
    return _end_to_end((ids[start : start + room].tolist() for ids, start in places), opening, length, count)


def _unpadded(row: Any, number: int) -> Tensor:
    mask = row.get("attention_mask") if isinstance(row, Mapping) else None
    try:
        ids = torch.as_tensor(ids_of(row), device="cpu")
        if ids.dim() != 1 or (len(ids) and ids.is_floating_point()):
            raise ValueError("its ids are no list of whole numbers")
        return ids if mask is None else ids[torch.as_tensor(mask, device="cpu").bool()]
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise InvalidValueError(f"row {number} of the calibration data cannot be read: {error}") from None


def _end_to_end(pieces: Iterable[list[int]], opening: list[int], length: int, count: int) -> Tensor:
    ids: list[int] = []
    for piece in pieces:
        ids += piece
        if len(ids) >= count:
            break
    if len(ids) < (least := min(length, _SHORTEST) - len(opening)):
        raise InvalidValueError(f"the calibration text has {len(ids)} tokens, and needs {least}; {TOKENS} are best")
    room = min(length - len(opening), count, len(ids))
    samples = min(len(ids), count) // room
    return torch.tensor([opening + ids[i * room : (i + 1) * room] for i in range(samples)], device="cpu")
