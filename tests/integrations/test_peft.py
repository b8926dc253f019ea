import contextlib
import copy
import dataclasses

import pytest
import torch
from torch import nn

import qsdk
from qsdk._models.packed import packed_layers
from support import dequantized_twin, relative_error, tiny_llama, tiny_moe
from writers import awq, bitsandbytes, gptq, save_model, vptq

peft = pytest.importorskip("peft")
IDS = torch.arange(32).view(2, 16)


def adapt(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"lora_alpha": 32, "target_modules": "all-linear", **options}))


def loss_of(model):
    return model(IDS, labels=IDS).loss.item()


def train(model, steps=12, rate=1e-2):
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate), []
    for _ in range(steps):
        loss = model.train()(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.eval()
    return losses


@pytest.mark.parametrize("writer", [gptq, bitsandbytes, vptq])
def test_training_with_checkpointing_follows_the_dense_model(writer, tmp_path):
    dense = save_model(tmp_path, writer)
    curves = []
    for model in (dense, qsdk.load_pretrained(tmp_path)):
        model.activation_checkpointing_enable()
        torch.manual_seed(1)
        curves.append(train(adapt(model)))
    assert curves[1][-1] < curves[1][0] - 0.3
    assert curves[1] == pytest.approx(curves[0], rel=1e-3)


@pytest.mark.parametrize("writer", [gptq, awq, bitsandbytes, vptq])
def test_a_short_run_keeps_what_it_learned_through_a_merge_and_a_save(writer, tmp_path):
    save_model(tmp_path / "base", writer)
    start, *_ = train(model := adapt(qsdk.load_pretrained(tmp_path / "base")), steps=5, rate=2e-4)
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(qsdk.load_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(again(IDS).logits, model(IDS).logits)
    with pytest.warns(UserWarning, match="now dense.*quantize_model"):
        again.merge_and_unload().save_pretrained(tmp_path / "merged")
    kept = (start - loss_of(qsdk.load_pretrained(tmp_path / "merged"))) / (start - loss_of(model))
    assert kept == pytest.approx(1, abs=0.01)


def test_a_merge_leaves_the_other_layers_packed(tmp_path):
    train(model := adapt(qsdk.quantize_model(tiny_llama()), target_modules=["q_proj"]), steps=2)
    expected = model(IDS).logits
    model.merge_and_unload().save_pretrained(tmp_path)
    attention = (loaded := qsdk.load_pretrained(tmp_path)).model.layers[0].self_attn
    assert (type(attention.q_proj), type(attention.k_proj)) == (nn.Linear, qsdk.nn.QuantizedLinear)
    assert relative_error(loaded(IDS).logits, expected) < 1e-5


def twins(make=tiny_llama, **options):
    packed = qsdk.quantize_model(copy.deepcopy(dense := make()), quiet=True, **options)
    return dequantized_twin(dense, packed), packed


def behaviour(model, config):
    """Logits at the start, after training, and after a merge."""
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    results = [model(IDS).logits]
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.05)
    for _ in range(2):
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    results.append(model(IDS).logits)
    with contextlib.suppress(NotImplementedError, AttributeError):  # some methods cannot merge
        results.append(model.merge_and_unload()(IDS).logits)
    return results


def assert_alike(got, expected):
    assert len(got) == len(expected) and relative_error(expected[1][:, -16:], expected[0][:, -16:]) > 0
    assert max(map(relative_error, got, expected)) < 1e-4


NEEDED = {"ADALORA": {"total_step": 9}, "C3A": {"block_size": 16}, "VBLORA": {"vector_length": 16}}
NEEDED |= {"ADAPTION_PROMPT": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None}}
NEEDED |= {"TRAINABLE_TOKENS": {"token_indices": [1, 2], "target_modules": ["embed_tokens"]}}
# These need other inputs than token ids and labels, or other adapters to start from, on a dense model too.
NOT_COMPARED = {"MULTITASK_PROMPT_TUNING", "POLY", "SHADOW", "XLORA"}


@pytest.mark.parametrize("method", sorted({m.value for m in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - NOT_COMPARED))
def test_each_of_pefts_methods_does_as_on_the_dense_model(method):
    kind, (dense, packed) = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method], twins(lambda: tiny_llama(attention_bias=True))
    usual = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 4}
    options = {name: value for name, value in usual.items() if name in kind.__dataclass_fields__}
    expected = behaviour(dense, config := kind(**options | NEEDED.get(method, {})))
    assert_alike(behaviour(packed, config), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True}, {"use_rslora": True}, {"lora_bias": True}, {"init_lora_weights": "orthogonal"},
        {"init_lora_weights": "pissa"}, {"init_lora_weights": "pissa_niter_4"}, {"init_lora_weights": "olora"},
        {"target_modules": ["embed_tokens", "lm_head"]}, {"modules_to_save": ["lm_head", "o_proj"]},
        {"trainable_token_indices": [1, 2]},
        {"target_modules": [], "target_parameters": ["up_proj.weight"]},
    ],
    ids=str,
)  # fmt: skip
def test_each_kind_of_lora_does_as_on_the_dense_model(options):
    dense, packed = twins(lambda: tiny_llama(attention_bias=True), embeddings=True, skip=[])
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"], **options})
    assert_alike(behaviour(packed, config), behaviour(dense, config))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_expert_stacks_does_as_on_the_dense_model(family, tmp_path):
    dense, packed = twins(lambda: tiny_moe(family))
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    adapted = peft.get_peft_model(copy.deepcopy(dense), dataclasses.replace(config, init_lora_weights=False))
    adapted.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(packed), tmp_path)
    assert (
        relative_error(loaded(IDS).logits, adapted(IDS).logits)
        < 1e-4
        < relative_error(dense(IDS).logits, adapted(IDS).logits)
    )
    assert len(packed_layers(loaded)) == len(packed_layers(packed))
    assert_alike(behaviour(packed, config), behaviour(dense, config))


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_start_that_takes_from_the_weight_leaves_it_packed_and_reloads(start, tmp_path):
    expected = (base := qsdk.quantize_model(tiny_llama()))(IDS).logits
    model = adapt(copy.deepcopy(base), init_lora_weights=start)
    assert relative_error(model(IDS).logits, expected) < 1e-4 and len(packed_layers(model)) == 14
    train(model, steps=2)
    model.save_pretrained(tmp_path)
    assert relative_error(peft.PeftModel.from_pretrained(base, tmp_path)(IDS).logits, model(IDS).logits) < 1e-4


@pytest.mark.parametrize("way", ["on wrapping", "afterwards", "on quantizing"])
def test_loftq_starts_closer_to_the_dense_model(way, tmp_path):
    pytest.importorskip("scipy")  # peft asks for it
    (dense := tiny_llama()).save_pretrained(tmp_path)
    model = qsdk.load_pretrained(tmp_path, quantize="nf4")
    plain = relative_error(model(IDS).logits, dense(IDS).logits)
    if way == "on wrapping":
        model = adapt(model, r=16, init_lora_weights="loftq", loftq_config=peft.LoftQConfig())
    elif way == "afterwards":
        peft.replace_lora_weights_loftq(model := adapt(model, r=16), callback=lambda *_: False)
        assert relative_error(model(IDS).logits, dense(IDS).logits) == pytest.approx(plain)
        peft.replace_lora_weights_loftq(model, str(tmp_path))
    else:  # on a dense model, peft's own start needs bitsandbytes
        (model := adapt(copy.deepcopy(dense), r=16)).peft_config["default"].init_lora_weights = "loftq"
        qsdk.quantize_model(model)
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 0.8 * plain and len(packed_layers(model)) == 14


def test_loftq_with_no_dense_weights_is_refused_before_any_adapter_is_made(tmp_path):
    pytest.importorskip("scipy")
    save_model(tmp_path, gptq)
    with pytest.raises(qsdk.QsdkError, match=r"needs the dense weights.*replace_lora_weights_loftq"):
        adapt(model := qsdk.load_pretrained(tmp_path), init_lora_weights="loftq", loftq_config=peft.LoftQConfig())
    assert not any("lora" in name for name in model.state_dict())


def test_quantizing_after_wrapping_keeps_the_adapter():
    train(model := adapt(tiny_llama()), steps=3)
    expected = model(IDS).logits
    assert relative_error(qsdk.quantize_model(model, "int8")(IDS).logits, expected) < 0.03
    assert len(packed_layers(model)) == 14


@pytest.mark.parametrize("dora", [False, True])
def test_merging_matches_and_unmerging_is_exact(dora):
    train(model := adapt(qsdk.quantize_model(tiny_llama(), "int8"), use_dora=dora))
    expected = model(IDS).logits
    model.merge_adapter()
    assert relative_error(model(IDS).logits, expected) < 1e-5
    model.unmerge_adapter()
    assert torch.equal(model(IDS).logits, expected) and len(packed_layers(model)) == 14


@pytest.mark.parametrize("beside", [True, False])
def test_a_folder_with_an_adapter_gives_the_base_and_the_adapter(beside, tmp_path):
    save_model(tmp_path / "base", gptq)
    train(model := adapt(qsdk.load_pretrained(tmp_path / "base")), steps=2)
    model.save_pretrained(folder := tmp_path / ("base" if beside else "adapter"))
    assert relative_error(qsdk.load_pretrained(folder)(IDS).logits, model(IDS).logits) < 1e-6
    with pytest.warns(UserWarning, match="without the adapter"):
        qsdk.read_checkpoint(folder)


def test_an_adapter_that_fits_no_base_is_named(tmp_path):
    save_model(tmp_path / "base", gptq)
    adapt(tiny_llama()).save_pretrained(tmp_path / "base")
    with pytest.raises(qsdk.QsdkError, match="adapter"):
        qsdk.load_pretrained(tmp_path / "base")
    adapt(tiny_llama()).save_pretrained(tmp_path / "alone")
    with pytest.raises(qsdk.QsdkError, match="only an adapter"):
        qsdk.load_pretrained(tmp_path / "alone")
