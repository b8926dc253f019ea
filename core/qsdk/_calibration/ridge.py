"""How far a layer's correlations can be trusted, judged by how well those of one half of the data hold in the other.

Tokens repeat, and those of one sample share its subject, so their number says little. In a large language model most
of what a few thousand tokens show is chance, and rounding that leans on it does worse than plain rounding elsewhere.
"""

import math

import torch
from torch import Tensor

_COLUMNS = 256  # spread over the layer. Any of them ask for about the ridge that all do.
_RUNS = 8  # of rows, which the halves take in turn: a sample stays whole, and data that is sorted by kind is shared
_TRIED = tuple(2 ** (step / 2) for step in range(-20, 9))  # times the median column's energy
_ELSEWHERE = 4  # what a model meets differs more from the data than the data's halves do from each other


def some_columns(x: Tensor) -> Tensor:
    return x[:, :: math.ceil(x.shape[1] / _COLUMNS)]


def ridge_for(rows: Tensor, median: float) -> float:
    """What to add to the diagonal of a Hessian with that median. `rows` are `some_columns` of its weighted inputs.

    It is the same for every column. One in proportion to each would hide that the few huge ones follow each other.
    """
    runs = (rows.cpu().double() / math.sqrt(median)).tensor_split(_RUNS)
    first, second = (half.T @ half for half in (torch.cat(runs[0::2]), torch.cat(runs[1::2])))
    tried = torch.tensor(_TRIED, dtype=torch.float64, device="cpu")
    surprise = _surprise(first, second, tried) + _surprise(second, first, tried)
    return _ELSEWHERE * median * tried[surprise.argmin()].item()


def _surprise(seen: Tensor, unseen: Tensor, ridges: Tensor) -> Tensor:
    """For each ridge, the negative log-likelihood of the unseen half under a Gaussian of the best overall size."""
    energies, directions = torch.linalg.eigh(seen)
    expected = energies.clamp(min=0) + ridges[:, None]
    found = (directions * (unseen @ directions)).sum(0).clamp(min=1e-30)
    return (found / expected).mean(1).log() + expected.log().mean(1)
