"""How far an embedding model's vectors are from another's."""

import textwrap

import torch
import torch.nn.functional as F
from torch import Tensor

from qsdk._bench.quality import RUNS, Estimate, estimate
from qsdk._errors import InvalidValueError, MismatchError
from qsdk._llm.embedding import Embedder

NEIGHBOURS = 5
_CHARACTERS = 4  # in a token, roughly
_PASSAGE = 32  # tokens, roughly


def passages(text: str, tokens: int, context: int) -> list[str]:
    """From all over the text, and short enough for any tokenizer to fit them in the context."""
    width = min(_PASSAGE * _CHARACTERS, context - 2)
    count = min(max(RUNS, tokens * _CHARACTERS // width), len(text) // width)
    starts = (len(text) * index // count for index in range(count))
    pieces = (textwrap.shorten(text[start : start + width], width, placeholder="") for start in starts)
    if len(found := [piece for piece in dict.fromkeys(pieces) if piece]) < RUNS:
        raise InvalidValueError(f"the text is too short; it must give {RUNS} different passages of {width} characters")
    return found


def vectors(embedder: Embedder, texts: list[str]) -> Tensor:
    """A row of length 1 for each text."""
    tokens, found = [embedder.tokens_of(text) for text in texts], dict[int, Tensor]()
    for places in embedder.batches(tokens):
        found.update(zip(places, embedder.embed([tokens[place] for place in places]), strict=True))
    return F.normalize(torch.stack([found[place] for place in range(len(texts))]).double(), dim=1)


def score(own: Tensor, dense: Tensor) -> dict[str, Estimate]:
    """Each vector's cosine with the dense model's, and the share of its nearest passages that are still so."""
    if own.shape != dense.shape:
        raise MismatchError(f"its vectors have {own.shape[1]} values, and the dense model's {dense.shape[1]}")
    ours, theirs = _nearest(own), _nearest(dense)
    kept = (ours[:, :, None] == theirs[:, None]).any(2).double().mean(1)
    return {"cosine": estimate([(own * dense).sum(1)]), "neighbours": estimate([kept])}


def _nearest(rows: Tensor) -> Tensor:
    """The nearest of all is the passage itself."""
    return torch.cat([(some @ rows.T).topk(1 + NEIGHBOURS).indices[:, 1:] for some in rows.split(256)])
