"""Layers that add to a residual stream take back what earlier layers' errors did to it."""

import copy

import pytest
import torch
from torch import nn

import qsdk
from qsdk import _calibration
from qsdk._calibration import drift
from qsdk._calibration.batches import Batch
from qsdk._calibration.residuals import residual_readers
from qsdk._models.plan import Step
from qsdk._spec.schemes import scheme_format
from support import relative_error, tiny_llama


def readers_of(model, *arguments):
    names = {module: name for name, module in model.named_modules()}
    linear = [module for module in names if type(module).__name__ in ("Linear", "Conv1D")]
    layers = {Step((names[m],), scheme_format((64, 64), "nf4"), torch.float32): [m] for m in linear}
    found = residual_readers(model, Batch(arguments, {}), layers)
    return {step.layers[0].partition("0.")[2]: names[reader].partition("0.")[2] for step, reader in found.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_llamas_two_sums_are_found(dtype):
    assert readers_of(tiny_llama(dtype=dtype, num_hidden_layers=1), torch.randint(200, (2, 8))) == {
        "self_attn.o_proj": "input_layernorm",
        "mlp.down_proj": "post_attention_layernorm",
    }


@pytest.mark.parametrize(
    ("family", "expected"),
    [("gpt2", {"attn.c_proj": "ln_1", "mlp.c_proj": "ln_2"}), ("gemma2", {})],
    ids=["through dropout", "not through a norm"],
)
def test_only_an_output_that_is_added_as_it_is_counts(family, expected):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, vocab_size=200, **sizes))
    assert readers_of(model.eval(), torch.randint(200, (2, 8))) == expected


def test_a_module_that_has_had_another_input_since_is_not_taken_for_the_stream():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.act, self.out = nn.Tanh(), nn.Linear(64, 64)

        def forward(self, x):
            return self.act(x + self.out(self.act(self.act(x))))

    assert readers_of(nn.Sequential(Shared()), torch.randn(8, 64)) == {}


def moved(drift_of, rows=2000):
    dense, x, stream = torch.randn(32, 64), torch.randn(rows, 64), torch.randn(rows, 32)
    twins = [(x, stream + drift_of(x))]
    return drift.corrected(dense, [(x, stream)], twins, torch.ones(rows), x.T @ x) - dense


def test_a_drift_that_the_input_predicts_moves_the_weight_and_noise_does_not():
    cause = torch.randn(32, 64)
    move = moved(lambda x: x @ cause.T)
    assert torch.cosine_similarity(move.flatten(), cause.flatten(), 0) > 0.95 and move.norm() > 0.2 * cause.norm()
    assert moved(lambda x: 8 * torch.randn(len(x), 32)).norm() < 0.03 * move.norm()
    assert not moved(lambda x: 0).any()


def test_a_token_that_drifts_without_bound_moves_nothing():
    def drift_of(x):
        noise = torch.randn(len(x), 32)
        noise[::100], noise[5] = 1e6, torch.nan
        return noise

    assert moved(drift_of).abs().max() < 0.01


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


@torch.no_grad()
def test_a_deep_model_ends_closer_to_its_source(monkeypatch):
    model, mixing = nn.Sequential(*(Block() for _ in range(8)), nn.LayerNorm(64)), torch.randn(8, 64)
    batches, unseen = [torch.randn(1000, 8) @ mixing for _ in range(2)], torch.randn(1000, 8) @ mixing

    def error():
        result = qsdk.quantize_model(copy.deepcopy(model), "int3", calibration=batches, quiet=True)
        return relative_error(result(unseen), model(unseen))

    corrected = error()
    monkeypatch.setattr(_calibration, "residual_readers", lambda *_: {})
    assert corrected < 0.9 * error()
