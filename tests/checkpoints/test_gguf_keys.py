import math

import pytest
import torch

import qsdk
from support import relative_error, tiny_llama
from writers import save_gguf

pytest.importorskip("gguf")
IDS = torch.arange(40).view(1, 40)
FREQUENCIES = 1e4 ** -(torch.arange(8) / 8)


def load(folder, dense, keys=(), **options):
    keys = {
        key if key.startswith(("tokenizer", "prism")) else f"llama.{key}": value for key, value in dict(keys).items()
    }
    return qsdk.load_pretrained(save_gguf(folder / "m.gguf", dense, keys=keys, **options))


def test_llama_3s_rotary_rule_is_recovered_from_its_divisors(tmp_path):
    rule = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    dense = tiny_llama(rope_parameters=rule | {"original_max_position_embeddings": 8192}, max_position_embeddings=2**17)
    divisors = 5e5 ** -(torch.arange(8) / 8) / dense.model.rotary_emb.inv_freq
    model = load(tmp_path, dense, extra={"rope_freqs.weight": divisors})
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, dense.model.rotary_emb.inv_freq, rtol=1e-5, atol=0)
    assert model.config.rope_parameters["rope_type"] == "llama3"


@pytest.mark.parametrize(
    ("keys", "divisors", "slower", "gain"),
    [
        ({"rope.scaling.attn_factor": 1.5}, None, 1, 1.5),
        ({"rope.scaling.attn_factor": 1.5, "rope.scaling.factor": 2.0}, None, 2, 1.5),
        ({"rope.scaling.factor": 2.0}, torch.arange(8.0, 0, -1), 2 * torch.arange(8.0, 0, -1), 1),
    ],
)
def test_divisors_a_linear_factor_and_a_gain_all_apply(keys, divisors, slower, gain, tmp_path):
    dense = tiny_llama(initializer_range=0.2)
    model = load(tmp_path, dense, keys, extra={} if divisors is None else {"rope_freqs.weight": divisors})
    dense.model.rotary_emb.inv_freq, dense.model.rotary_emb.attention_scaling = FREQUENCIES / slower, gain
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 1e-4


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0}, {"beta_fast": 4, "beta_slow": 2}),
        ({"yarn_attn_factor": 1.5}, {"attention_factor": 1.5}),
        ({"attn_factor": 1.5}, {"attention_factor": 1.5 * (1 + 0.1 * math.log(4))}),
    ],
)
def test_yarns_settings_carry_over(keys, rule, tmp_path):
    rule = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512, **rule}
    dense, keys = tiny_llama(rope_parameters=rule, initializer_range=0.2), {"type": "yarn", "factor": 4.0, **keys}
    model = load(tmp_path, dense, {f"rope.scaling.{k}": v for k, v in {**keys, "original_context_length": 512}.items()})
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 1e-4


def test_every_token_that_ends_a_turn_stops_generation(tmp_path):
    keys = {f"tokenizer.ggml.{role}_token_id": token for role, token in (("eos", 2), ("eot", 9), ("eom", 7))}
    model = load(tmp_path, tiny_llama(), keys | {"tokenizer.ggml.tokens": ["a", "<|im_end|>", "b"]})
    assert model.generation_config.eos_token_id == [2, 9, 7, 1]
    assert model.generate(IDS, max_new_tokens=5, sequence_bias=[[[9], 99.0]]).shape[1] == 41


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("attention.causal", False), ("attention.value_length", 8), ("attention.sliding_window", 16),
        ("logit_scale", 2.0), ("something_new", 1), ("prism.hadamard.version", 1),
    ],
)  # fmt: skip
def test_a_key_that_may_change_the_result_is_refused(key, value, tmp_path):
    with pytest.raises(qsdk.QsdkError, match=f"{key} is"):
        load(tmp_path, tiny_llama(), {key: value})


def test_keys_that_change_nothing_pass(tmp_path):
    keys = {"attention.causal": True, "attention.value_length": 16, "attention.sliding_window": 4096, "vocab_size": 200}
    model = load(tmp_path, dense := tiny_llama(), keys | {"rope.scaling.finetuned": True, "expert_used_count": 0})
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 1e-5
