import numpy as np
import pytest
import torch

from qsdk._integrations.transformers.sampling import Sampler, generate_options

transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("size", [40, 5000])
@pytest.mark.parametrize(("top_k", "top_p", "min_p"), [(50, 1.0, 0.0), (50, 0.9, 0.0), (7, 0.6, 0.2), (1, 0.1, 0.0)])
def test_the_distribution_is_that_of_transformers(size, top_k, top_p, min_p):
    scores = 3 * torch.randn(1, size)
    scores[0, :9] = -torch.inf
    steps = transformers.LogitsProcessorList([
        transformers.TemperatureLogitsWarper(0.7), transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p), transformers.MinPLogitsWarper(min_p),
    ])  # fmt: skip
    tokens, weights = Sampler(0.7, top_k, top_p, min_p).distribution(scores[0].numpy())
    ours = np.bincount(tokens, weights / weights.sum(), size)
    assert ours == pytest.approx(steps(None, scores).softmax(-1)[0].numpy(), abs=1e-6)


def test_tokens_are_drawn_as_often_as_their_chances():
    chances = torch.tensor([0.1, 0.6, 0.3])
    drawn = Sampler(1.0, 3, 1.0, 0.0)(None, chances.log().repeat(4000, 1)).argmax(1)
    assert (drawn.bincount() / 4000).tolist() == pytest.approx(chances.tolist(), abs=0.03)


def test_a_filter_that_it_lacks_is_left_to_transformers():
    assert not generate_options(transformers.GenerationConfig(), 0.5)["do_sample"]
    assert generate_options(transformers.GenerationConfig(do_sample=True, typical_p=0.5), 0.5)["do_sample"]
