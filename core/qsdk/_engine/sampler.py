"""From logits to each request's next token. The work over the vocabulary stays on the logits' device.

A request draws one number for each token, from a generator of its own. Nothing here mixes rows, so what it draws
does not depend on the rest of the batch.
"""

import bisect
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from qsdk._engine.params import SamplingParams
from qsdk._engine.request import Logprob, Logprobs, Request
from qsdk._errors import InvalidValueError

_SETS = 64  # the vocabulary is searched in sets of this many tokens
_FIRST_NUCLEUS = 64  # candidates for top-p, which grow until they hold enough


def not_finite() -> InvalidValueError:
    causes = "a model or a cache in float16 may overflow, so try bfloat16; qsdk inspect finds damaged weights"
    return InvalidValueError(f"the model's logits are NaN or infinite ({causes})")


def check_logits(logits: Tensor) -> None:
    if not logits.amax(-1).isfinite().all():
        raise not_finite()


def advance(requests: Sequence[Request], logits: Tensor) -> list[Request]:
    """Gives each request its token, from its row of float32 logits, which are changed. Returns those with NaN."""
    scored = {
        row: logits[row : row + 1].log_softmax(-1) for row, r in enumerate(requests) if r.params.logprobs is not None
    }
    by_rule = defaultdict[int, list[int]](list)
    for row, request in enumerate(requests):
        try:
            _adjust(request, logits, row)
            by_rule[_candidates(request.params, logits.shape[1])].append(row)
        except InvalidValueError as error:  # its grammar has grown too complex
            request.end("error", error)
    tokens: dict[int, int | None] = {}
    for count, rows in by_rule.items():
        own = logits if len(rows) == len(requests) else logits[rows]
        tokens.update(zip(rows, _choose([requests[row] for row in rows], own, count), strict=True))
    for row, request in enumerate(requests):
        if (token := tokens.get(row)) is None:
            continue
        if (count_wanted := request.params.logprobs) is not None:
            request.logprobs += logprobs_of(scored[row], [token], count_wanted)
        request.append(token)
    return [requests[row] for row, token in tokens.items() if token is None]


def logprobs_of(scored: Tensor, tokens: Sequence[int], count: int) -> list[Logprobs]:
    """`scored` has a row of log-probabilities for each token."""
    own = scored.gather(1, torch.tensor(tokens, device=scored.device)[:, None])
    ranks = (scored > own).sum(1) + 1
    best, likeliest = scored.topk(scored.shape[1] if count < 0 else min(count, scored.shape[1]))
    places = []
    on_host = (part.tolist() for part in (own, ranks, best, likeliest))
    for token, (value,), rank, values, others in zip(tokens, *on_host, strict=True):
        ranked = {other: Logprob(values[index], index + 1) for index, other in enumerate(others)}
        places.append({token: Logprob(value, rank)} | ranked)
    return places


def _adjust(request: Request, logits: Tensor, row: int) -> None:
    params, device = request.params, logits.device
    if params.logit_bias:
        tokens = torch.tensor(list(params.logit_bias), device=device)
        logits[row, tokens] += logits.new_tensor(list(params.logit_bias.values()))
    if (penalty := params.repetition_penalty) != 1:
        tokens = torch.tensor(list(set(request.tokens)), device=device)
        seen = logits[row, tokens]
        logits[row, tokens] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if request.counts and (params.presence_penalty or params.frequency_penalty):
        tokens, counts = (
            torch.tensor(list(request.counts), device=device),
            logits.new_tensor([*request.counts.values()]),
        )
        logits[row, tokens] -= params.presence_penalty + params.frequency_penalty * counts
    if request.guide:
        request.guide.restrict(logits[row])
    elif request.written < params.min_tokens and request.stops:
        logits[row, torch.tensor(list(request.stops), device=device)] = -math.inf


def _candidates(params: SamplingParams, vocabulary: int) -> int:
    """How many of the likeliest tokens to look at first. 0 for a draw that needs no order."""
    if params.greedy:
        return 1
    if 0 < params.top_k < vocabulary:
        return params.top_k
    return min(_FIRST_NUCLEUS, vocabulary) if params.top_p < 1 else 0


def _choose(requests: Sequence[Request], logits: Tensor, count: int) -> list[int | None]:
    """None for a row that is not finite."""
    if count == 1:
        return _likeliest(logits)
    if count == 0:
        return _from_all(requests, logits)
    values, tokens = (part.tolist() for part in _best(logits, count))
    return [
        _from_best(request, logits[row : row + 1], values[row], tokens[row]) for row, request in enumerate(requests)
    ]


def _likeliest(logits: Tensor) -> list[int | None]:
    if logits.is_cpu:  # numpy's search is vectorized, and torch's is not
        rows = logits.numpy()
        tokens = rows.argmax(1).tolist()
        values = [rows[row, token] for row, token in enumerate(tokens)]
    else:
        values, tokens = (part.tolist() for part in logits.max(1))
    return [token if math.isfinite(value) else None for token, value in zip(tokens, values, strict=True)]


def _best(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `topk`. The best tokens lie in the sets with the best maxima, and those are quick to find."""
    rows, vocabulary = logits.shape
    if (sets := vocabulary // _SETS) < 4 * count:
        return logits.topk(count)
    chosen = logits[:, : sets * _SETS].view(rows, _SETS, sets).amax(1).topk(count).indices
    members = (chosen[:, :, None] + torch.arange(0, sets * _SETS, sets, device=logits.device)).flatten(1)
    if sets * _SETS < vocabulary:
        members = torch.cat((members, torch.arange(sets * _SETS, vocabulary, device=logits.device).expand(rows, -1)), 1)
    values, places = logits.gather(1, members).topk(count)
    return values, members.gather(1, places)


def _chances(params: Sequence[SamplingParams], logits: Tensor) -> Tensor:
    if any(own.temperature != 1 for own in params):
        logits = logits / logits.new_tensor([own.temperature for own in params])[:, None]
    return logits.softmax(-1)


def _from_all(requests: Sequence[Request], logits: Tensor) -> list[int | None]:
    chances = _chances([request.params for request in requests], logits)
    if any(request.params.min_p for request in requests):
        least = chances.amax(1, keepdim=True) * logits.new_tensor([[request.params.min_p] for request in requests])
        chances.masked_fill_(chances < least, 0)
    totals = chances.cumsum_(1)
    # No share is 0, so the first total that reaches one belongs to a token that has a chance.
    shares = logits.new_tensor([[request.draw] for request in requests]) * totals[:, -1:]
    tokens, ends = torch.searchsorted(totals, shares).flatten().tolist(), totals[:, -1].tolist()
    return [token if math.isfinite(end) else None for token, end in zip(tokens, ends, strict=True)]


def _from_best(request: Request, row: Tensor, values: list[float], tokens: list[int]) -> int | None:
    """The filters apply in the order top-k, top-p, min-p."""
    params, vocabulary = request.params, row.shape[1]
    if not math.isfinite(values[0]):
        return None
    weights = [math.exp((value - values[0]) / params.temperature) for value in values]
    whole = sum(weights) if 0 < params.top_k < vocabulary else 1 / _chances([params], row)[0, tokens[0]].item()
    totals = list(itertools.accumulate(weights))
    if totals[-1] < params.top_p * whole and weights[-1] >= params.min_p and not 0 < params.top_k < vocabulary:
        return _from_wide_nucleus(request, row)
    kept = min(1 + bisect.bisect_left(totals, params.top_p * whole), sum(weight >= params.min_p for weight in weights))
    return tokens[bisect.bisect_left(totals, request.draw * totals[kept - 1])]


def _from_wide_nucleus(request: Request, row: Tensor) -> int:
    """Draws from all tokens until one is in the nucleus, as it is if the likelier ones add up to less than top-p.

    That is quicker than sorting them. The draws are of a generator that the request's one number seeds.
    """
    params, draws = request.params, random.Random(request.draw)
    chances = _chances([params], row)[0]
    totals, least = chances.cumsum(0), chances.amax() * params.min_p
    while True:
        token = torch.searchsorted(totals, (1 - draws.random()) * totals[-1:])
        likelier = torch.where(chances > chances[token], chances, 0).cumsum(0)[-1]
        if likelier < params.top_p and chances[token] >= least:
            return int(token)
