import copy

import pytest
import torch
from torch import nn

import qsdk
from qsdk.nn import QuantizedEmbedding, QuantizedLinear
from support import relative_error, tiny_llama

IDS = torch.arange(10).view(2, 5)


def quantized_names(model):
    return {name for name, module in model.named_modules(remove_duplicate=False) if hasattr(module, "qweight")}


def test_the_user_is_told_what_was_left_and_why(capsys):
    model = tiny_llama(tied=True)
    assert qsdk.quantize_model(model) is model
    assert len(quantized_names(model)) == 14
    assert model.lm_head.weight is model.model.embed_tokens.weight
    told = capsys.readouterr().err
    assert "Quantized 14 layers" in told and "skipped lm_head: the output head" in told
    assert set(model.quantization_report.skipped) == {"lm_head", "model.embed_tokens"}


def test_a_tied_head_leaves_the_embedding_alone():
    model = tiny_llama(tied=True)
    table, expected = model.model.embed_tokens.weight.clone(), model(IDS).logits
    qsdk.quantize_model(model, "int8", skip=[])
    model.tie_weights()
    assert isinstance(model.lm_head, QuantizedLinear) and torch.equal(model.model.embed_tokens.weight, table)
    assert relative_error(model(IDS).logits, expected) < 0.02


def test_a_tied_head_and_embedding_share_one_packed_copy():
    model = tiny_llama(tied=True)
    expected = model(IDS).logits
    qsdk.quantize_model(model, "int8", embeddings=True)
    model.tie_weights()
    for same in (model, copy.deepcopy(model).half().float()):
        assert isinstance(same.model.embed_tokens, QuantizedEmbedding)
        assert same.lm_head.codes is same.model.embed_tokens.codes
        assert relative_error(same(IDS).logits, expected) < 0.02


def test_conv1d_is_transposed():
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=99)).eval()
    expected = model(IDS).logits
    qsdk.quantize_model(model, "int8")
    assert len(quantized_names(model)) == 8
    assert relative_error(model(IDS).logits, expected) < 0.01


def test_routers_and_stacked_experts_are_reported():
    model = nn.Module()
    model.moe = nn.Module()
    model.moe.gate, model.moe.experts, model.moe.gate_proj = nn.Linear(8, 2), nn.Module(), nn.Linear(8, 8)
    model.moe.experts.stack = nn.Parameter(torch.ones(2, 8, 8))
    skipped = qsdk.quantize_model(model).quantization_report.skipped
    assert quantized_names(model) == {"moe.gate_proj"}
    assert "router" in skipped["moe.gate"] and "3-D" in skipped["moe.experts.stack"]


def test_t5_casts_to_the_weights_dtype_and_initializers_pass_by():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(d_model=32, d_ff=64, d_kv=8, num_layers=1, num_heads=4, vocab_size=50)
    model = transformers.T5ForConditionalGeneration(config).eval()
    expected = model(IDS, decoder_input_ids=IDS).logits
    qsdk.quantize_model(model, "int8")
    assert relative_error(model(IDS, decoder_input_ids=IDS).logits, expected) < 0.02
    layer = model.encoder.block[0].layer[1].DenseReluDense.wo
    codes = layer.codes.clone()
    model.apply(model._init_weights)
    assert torch.equal(layer.codes, codes)


def test_shared_modules_and_weights_stay_shared():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = first.weight
    model = qsdk.quantize_model(nn.Sequential(first, first, second))
    assert model[0] is model[1] and model[0] is not model[2]
    assert model[0].codes is model[2].codes and model[2].bias is second.bias


def test_hooks_and_mode_carry_over():
    model, calls = nn.Sequential(nn.Linear(8, 8)).eval(), []
    handle = model[0].register_forward_hook(lambda *_: calls.append(1))
    qsdk.quantize_model(model)(torch.ones(8))
    handle.remove()
    model(torch.ones(8))
    assert calls == [1] and not model[0].training


def test_layers_that_do_more_than_multiply_are_left():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Scaled(8, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), nn.Linear(8, 8))
    assert quantized_names(qsdk.quantize_model(model)) == {"2"}
    assert qsdk.quantize_model(model).quantization_report.skipped["2"] == "already quantized"


def test_code_that_reads_weights_directly_still_works():
    model, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        expected = model(x)
        assert relative_error(qsdk.quantize_model(model, "int8")(x), expected) < 0.01


@pytest.mark.parametrize(
    ("skip", "left"), [(["mlp"], 6), (["layers.1"], 7), (["*_proj"], 14), (["q_proj", "lm_head"], 3), ("lm_head", 1)]
)
def test_skip_takes_names_and_patterns(skip, left):
    assert len(quantized_names(qsdk.quantize_model(tiny_llama(), skip=skip))) == 15 - left


def test_a_skip_that_names_nothing_is_refused():
    with pytest.raises(qsdk.QsdkError, match="skip names 'lm_haed'"):
        qsdk.quantize_model(model := nn.Sequential(nn.Linear(8, 8)), skip=["lm_haed"])
    assert type(model[0]) is nn.Linear


def test_a_failure_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[2, 3] = torch.inf
    layers = list(model)
    with pytest.raises(ValueError, match=r"cannot quantize 1: weight\[2, 3\] is inf"):
        qsdk.quantize_model(model)
    with pytest.raises(ValueError, match="unknown scheme"):
        qsdk.quantize_model(model, "int9")
    assert list(model) == layers and not hasattr(model, "quantization_report")


def test_a_lone_layer_is_refused():
    with pytest.raises(TypeError, match="from_linear"):
        qsdk.quantize_model(nn.Linear(8, 8))


def test_a_model_on_meta_becomes_a_skeleton_to_load_into():
    source = qsdk.quantize_model(nn.Sequential(nn.Linear(64, 8)))
    skeleton = qsdk.quantize_model(nn.Sequential(nn.Linear(64, 8, device="meta")))
    skeleton.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(skeleton(torch.ones(64)), source(torch.ones(64)))


def test_a_whole_model_compiles_without_a_break():
    model = qsdk.quantize_model(tiny_llama(tied=True), embeddings=True)
    with torch.no_grad():
        got = torch.compile(model, fullgraph=True, backend="aot_eager")(IDS, use_cache=False).logits
        torch.testing.assert_close(got, model(IDS).logits)


def test_a_layer_that_is_also_kept_in_a_plain_container_is_replaced_there():
    model = torch.nn.Sequential(torch.nn.Sequential(layer := torch.nn.Linear(64, 64)))
    model.listed, model.named, model[0].paired = [layer], {"a": layer}, (1, layer)
    qsdk.quantize_model(model)
    assert model.listed[0] is model.named["a"] is model[0].paired[1] is model[0][0] is not layer


def test_layers_sets_a_scheme_for_some_and_tied_ones_follow():
    own = {"lm_head": "int8", "layers.0.*.down_proj": qsdk.QuantizationConfig("int3", group_size=16), "down_proj": None}
    model = qsdk.quantize_model(tiny_llama(tied=True), layers=own)
    first, second = (layer.mlp for layer in model.model.layers)
    assert [m.qweight.format.scheme for m in (model.lm_head, first.down_proj, first.up_proj)] == ["int8", "int3", "nf4"]
    assert model.model.embed_tokens.codes is model.lm_head.codes and type(second.down_proj) is torch.nn.Linear
    with pytest.raises(qsdk.QsdkError, match="no such module"):
        qsdk.quantize_model(tiny_llama(), layers={"nothing": "int8"})
