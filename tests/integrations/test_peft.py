import pytest
import torch

import qsdk
from support import relative_error, tiny_llama
from writers import awq, bitsandbytes, gptq, save_model, vptq

peft = pytest.importorskip("peft")
IDS = torch.arange(32).view(2, 16)


def adapt(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", **options))


def train(model, steps=12):
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2), []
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


@pytest.mark.parametrize(
    ("writer", "options"), [(gptq, {"scattered": True}), (awq, {"version": "gemv_fast"}), (bitsandbytes, {})]
)
def test_an_adapter_saves_loads_and_merges_in_the_layers_own_format(writer, options, tmp_path):
    save_model(tmp_path / "base", writer, **options)
    train(model := adapt(qsdk.load_pretrained(tmp_path / "base")))
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(qsdk.load_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(again(IDS).logits, model(IDS).logits)

    layer = again.base_model.model.model.layers[0].mlp.up_proj
    before, delta = layer.base_layer.qweight, layer.get_delta_weight("default")
    merged = again.merge_and_unload()
    after, wanted = merged.model.layers[0].mlp.up_proj.qweight, qsdk.dequantize(before) + delta
    assert after.format == before.format
    assert relative_error(qsdk.dequantize(after), wanted) < 0.14 < relative_error(qsdk.dequantize(before), wanted)
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(qsdk.load_pretrained(tmp_path / "merged")(IDS).logits, merged(IDS).logits)


@pytest.mark.parametrize("dora", [False, True])
def test_merging_matches_and_unmerging_is_exact(dora):
    train(model := adapt(qsdk.quantize_model(tiny_llama(), "int8"), use_dora=dora))
    expected = model(IDS).logits
    model.merge_adapter()
    assert 0 < relative_error(model(IDS).logits, expected) < 0.03
    model.unmerge_adapter()
    assert torch.equal(model(IDS).logits, expected)


def test_a_codebook_weight_refuses_a_merge_and_loses_nothing(tmp_path):
    save_model(tmp_path, vptq)
    train(model := adapt(qsdk.load_pretrained(tmp_path)), steps=2)
    expected = model(IDS).logits
    with pytest.raises(qsdk.QsdkError, match="codebook"):
        model.merge_and_unload()
    assert torch.equal(model(IDS).logits, expected)
