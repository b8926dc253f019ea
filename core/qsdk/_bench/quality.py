"""How well a language model predicts a text, and how far its predictions are from another's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsdk._engine.sampler import check_logits
from qsdk._errors import InvalidValueError, MismatchError
from qsdk._integrations.transformers.tokenizer import check_known, opening_tokens
from qsdk._progress import track

RUNS = 32  # of neighbouring tokens, which are too alike to count as independent
_ROWS = 128  # of logits that are in float32 at once


@dataclass(frozen=True)
class Estimate:
    mean: float
    error: float  # one standard error


def default_text() -> str:
    """Python's language reference, which comes with Python."""
    from pydoc_data.topics import topics

    return "\n".join(dict.fromkeys(topics.values()))


def windows(text: str, tokenizer: Any, tokens: int, context: int) -> list[Tensor]:
    """Runs of ids that begin at even steps through the text, and do not overlap. A short text is taken whole."""
    opening = opening_tokens(tokenizer)
    room = context - len(opening)
    # No token is thought to stand for more characters than this, so a long text is never tokenized whole.
    reach, count = 16 * room, math.ceil(tokens / context)
    if len(text) >= count * reach:
        starts = (len(text) * index // count for index in range(count))
        pieces = (text[start : start + reach] for start in starts)
        found = [tokenizer(piece, add_special_tokens=False, verbose=False).input_ids[:room] for piece in pieces]
    else:
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        found = [ids[start : start + room] for start in range(0, len(ids), max(room, len(ids) // count))][:count]
    kept = [torch.tensor(opening + ids, device="cpu") for ids in found if len(opening + ids) > 1]
    if sum(len(ids) - 1 for ids in kept) < RUNS:
        raise InvalidValueError(f"the text is too short; it must give at least {RUNS} tokens to predict")
    return kept


def predictions(model: Any, samples: list[Tensor], progress: str | None = None) -> Iterator[Tensor]:
    """For each sample, the logits for each of its tokens but the first."""
    check_known(model, max(int(ids.max()) for ids in samples))
    device = "cpu" if model.device.type == "meta" else model.device  # it reads its weights as it runs
    for ids in track(samples, progress):
        with torch.no_grad():
            logits = model(input_ids=ids[None, :-1].to(device), use_cache=False).logits[0].cpu()
        check_logits(logits)
        yield logits


def score(samples: list[Tensor], logits: Iterable[Tensor], dense: Iterable[Tensor] | None) -> dict[str, Estimate]:
    """Perplexity and, beside a dense model's logits, KL divergence from it and agreement on the likeliest token."""
    losses, divergences, agreements, others = [], [], [], iter(dense or ())
    for ids, own in zip(samples, logits, strict=True):
        other = next(others, None)
        if other is not None and other.shape != own.shape:
            raise MismatchError(f"it has {own.shape[1]} tokens in its vocabulary, and the dense model {other.shape[1]}")
        for rows in (slice(start, start + _ROWS) for start in range(0, len(own), _ROWS)):
            ours = own[rows].log_softmax(-1, torch.float32)
            losses.append(-ours.gather(1, ids[1:][rows, None])[:, 0])
            if other is not None:
                theirs = other[rows].log_softmax(-1, torch.float32)
                chances = theirs.exp()
                divergences.append((chances * (theirs - ours)).where(chances > 0, 0).sum(-1))
                agreements.append(ours.argmax(-1) == theirs.argmax(-1))
    loss = estimate(losses)
    perplexity = math.exp(min(loss.mean, 700))  # past that it is no float
    scores = {"perplexity": Estimate(perplexity, perplexity * loss.error)}
    return scores | ({"kl": estimate(divergences), "top1": estimate(agreements)} if divergences else {})


def estimate(parts: list[Tensor]) -> Estimate:
    values = torch.cat(parts).double()
    means = torch.stack([run.mean() for run in values.tensor_split(RUNS)])
    return Estimate(values.mean().item(), means.std().item() / math.sqrt(RUNS))
