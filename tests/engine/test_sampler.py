import pytest
import torch

from qsdk import SamplingParams
from qsdk._engine import sampler
from qsdk._engine.request import Request

transformers = pytest.importorskip("transformers")


def drawn(logits, count=2000, prompt=(0,), **options):
    """With draws that are spread evenly, so that each token's share is within 1 / count of its chance."""
    requests = [Request(prompt, SamplingParams(**options), 9) for _ in range(count)]
    for number, request in enumerate(requests):
        request.draw = (number + 0.5) / count
    assert not sampler.advance(requests, logits.repeat(count, 1))
    return torch.tensor([request.tokens[-1] for request in requests]).bincount(minlength=len(logits)) / count


def chances(logits, top_k=0, top_p=1.0, min_p=0.0):
    steps = transformers.LogitsProcessorList([
        transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p),
    ])  # fmt: skip
    return steps(None, logits[None]).softmax(-1)[0]


@pytest.mark.parametrize("size", [40, 17_000])
@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 50},
        {"top_k": 50, "top_p": 0.9},
        {"top_k": 7, "top_p": 0.6, "min_p": 0.2},
        {"top_k": 1},
        {"min_p": 0.01},
        {"top_p": 0.5},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(size, filters):
    logits = 3 * torch.randn(size)
    logits[:9], logits[-1] = -torch.inf, logits.max() - 0.3
    got, expected = drawn(logits, 500, temperature=0.7, **filters), chances(logits, **filters)
    assert (got - expected).abs().max() < 1.01 / 500 and not got[expected == 0].any()


@pytest.mark.parametrize("min_p", [0.0, 0.3])
def test_a_nucleus_of_many_tokens_has_that_distribution_too(min_p):
    logits = torch.linspace(0, 1.5, 300)[torch.randperm(300)]
    got, expected = drawn(logits, temperature=0.7, top_p=0.8, min_p=min_p), chances(logits, top_p=0.8, min_p=min_p)
    thirds = logits.argsort().view(3, -1)
    assert (got[expected > 0] > 0).float().mean() > 0.98 and not got[expected == 0].any()
    assert got[thirds].sum(1) == pytest.approx(expected[thirds].sum(1), abs=0.04)


def test_a_tie_goes_to_the_first_token_as_in_argmax():
    assert drawn(torch.tensor([0.0, 2, 2, 1]), 1, temperature=0).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"logit_bias": {3: 2.5}}, [4, -1, 3, 4.5]),
        ({"repetition_penalty": 2}, [2, -2, 1.5, 2]),
        ({"presence_penalty": 0.5, "frequency_penalty": 0.25}, [4, -1.75, 2, 2]),
        ({"min_tokens": 4}, [4, -1, 3, -torch.inf]),
    ],
)
def test_penalties_count_the_right_tokens_and_log_probabilities_are_the_models_own(options, expected):
    request, logits = Request([0], SamplingParams(logprobs=1, **options), 9, stops={3}), torch.tensor([[4.0, -1, 3, 2]])
    for token in (2, 1, 2):
        request.append(token)
    raw = logits.log_softmax(-1)[0].tolist()
    sampler.advance([request], logits)
    assert logits[0].tolist() == expected
    (place,) = request.logprobs
    assert next(iter(place)) == request.tokens[-1] and 0 in place
    assert all((own.logprob, own.rank) == (raw[token], [1, 4, 2, 3][token]) for token, own in place.items())


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.5}], ids=str)
def test_a_row_that_is_no_numbers_gets_no_token_and_the_others_do(value, options):
    requests, logits = [Request([0], SamplingParams(**options), 9) for _ in range(3)], torch.randn(3, 20_000)
    logits[1, 777] = value
    assert sampler.advance(requests, logits) == [requests[1]] and [r.written for r in requests] == [1, 0, 1]
