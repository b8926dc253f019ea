"""`qsdk.CheckpointReader`, for runtimes that build the model themselves."""

import json

import pytest
import torch
from safetensors.torch import load_file

import families
import qsdk
import writers
from qsdk._checkpoints import stored
from support import ROOT

GGUF = ROOT / "tests/data/gguf"
pytestmark = pytest.mark.filterwarnings("ignore:.*must stay dense")


def middle(shape):
    return [range(side // 3, side - side // 4) for side in shape]


def assert_is_the_dense_export(path, folder):
    dense = load_file(qsdk.export(path, folder, "dense", dtype=torch.float32, tokenizer="none") / "model.safetensors")
    reader = qsdk.CheckpointReader(path, torch.float32)
    assert reader.tensors.keys() == dense.keys()
    for name, tensor in reader.tensors.items():
        assert torch.equal(tensor.read(dtype=torch.float32), dense[name]), name
        part = dense[name][tuple(slice(span.start, span.stop) for span in middle(tensor.shape))]
        assert torch.equal(tensor.read(*middle(tensor.shape), dtype=torch.float32), part), name
    return reader


@pytest.mark.parametrize("name", ["phi3", "gpt-oss", "qwen35moe", "mixtral", "gemma4-experts", "deepseek2-v3"])
def test_a_gguf_file_shows_as_its_dense_export(name, tmp_path):
    reader = assert_is_the_dense_export(GGUF / f"{name}.gguf", tmp_path)
    assert reader.method == "gguf" and all(t.packed for name, t in reader.tensors.items() if "down_proj." in name)


@pytest.mark.parametrize("writer", writers.WRITERS)
def test_experts_of_any_format_stay_packed_under_their_own_names(writer, tmp_path):
    writers.save_experts_apart(tmp_path / "packed", families.build("mixtral", intermediate_size=64), writer)
    reader = assert_is_the_dense_export(tmp_path / "packed", tmp_path / "dense")
    assert reader.tensors["model.layers.1.block_sparse_moe.experts.3.w2.weight"].packed


def test_stacks_that_are_published_transposed_are_so_in_the_reader_and_in_an_export(tmp_path):
    model = families.packed("qwen3_vl_moe", moe_intermediate_size=96)
    model.save_pretrained(tmp_path / "packed")
    reader = assert_is_the_dense_export(tmp_path / "packed", tmp_path / "dense")
    tensor = reader.tensors[name := "model.language_model.layers.1.mlp.experts.down_proj"]
    assert (tensor.shape, tensor.transposed) == ((4, 96, 64), True)
    for load in (qsdk.load_pretrained, families.transformers.AutoModelForImageTextToText.from_pretrained):
        logits = load(tmp_path / "dense")(families.IDS).logits
        torch.testing.assert_close(logits, model(families.IDS).logits, rtol=1e-4, atol=1e-4)
    assert qsdk.CheckpointReader(tmp_path / "dense", quantize="int4").tensors[name].packed


@pytest.mark.parametrize("rows", [range(70, 91), [5, 90, 6, 40]])
def test_a_packed_slice_has_the_values_of_the_whole(rows, tmp_path):
    (model := families.packed(scheme="nf4")).save_pretrained(tmp_path)
    (weight,) = qsdk.CheckpointReader(tmp_path).tensors["model.layers.0.mlp.up_proj.weight"].packed
    whole = qsdk.dequantize(model.model.layers[0].mlp.up_proj.qweight)
    assert torch.equal(qsdk.dequantize(weight.read(rows, range(8, 40))), whole[list(rows), 8:40])


def test_what_cannot_be_cut_exactly_says_so(tmp_path):
    writers.save_experts_apart(tmp_path, families.build("qwen3_moe"), writers.vptq)
    tensor = qsdk.CheckpointReader(tmp_path).tensors["model.layers.0.mlp.experts.0.down_proj.weight"]
    (weight,) = tensor.packed
    assert not weight.splits_columns and weight.rows_around(range(13, 20)) == range(12, 24)
    assert torch.equal(qsdk.dequantize(weight.read(range(12, 24))), tensor.read()[12:24])
    for cut, words in (({"rows": range(13, 20)}, "rows_around"), ({"columns": range(16)}, "splits_columns")):
        with pytest.raises(ValueError, match=words):
            weight.read(**cut)
    for outside in (lambda: weight.read([64]), lambda: weight.read(expert=0), lambda: tensor.read(range(65))):
        with pytest.raises(IndexError):
            outside()


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_only_the_slice_is_read_and_it_is_rounded_as_the_whole_would_be(quantize, tmp_path, monkeypatch):
    (model := families.build(hidden_size=256, intermediate_size=512)).save_pretrained(tmp_path)
    counts, read = [], stored.read_bytes
    monkeypatch.setattr(stored, "read_bytes", lambda *place: counts.append(len(data := read(*place))) or data)
    tensor = qsdk.CheckpointReader(tmp_path, quantize=quantize).tensors["model.layers.1.mlp.down_proj.weight"]
    whole = model.model.layers[1].mlp.down_proj.weight.detach()
    whole = qsdk.dequantize(qsdk.quantize(whole, quantize)) if quantize else whole
    assert torch.equal(tensor.read(range(64, 128), range(256, 512)), whole[64:128, 256:])
    assert sum(counts) == 64 * 256 * 4


def test_a_slice_that_is_too_large_for_its_dtype_is_refused(tmp_path):
    model = families.build()
    model.lm_head.weight.data[5, 5] = 1e6
    model.save_pretrained(tmp_path)
    with pytest.raises(qsdk.QsdkError, match=r"lm_head\.weight holds 1e\+06"):
        qsdk.CheckpointReader(tmp_path).tensors["lm_head.weight"].read(range(8), dtype=torch.float16)


def test_the_config_spells_out_what_vllm_would_take_otherwise(tmp_path):
    for name in ("deepseek2", "deepseek2-v3"):
        qsdk.CheckpointReader(GGUF / f"{name}.gguf").save_without_weights(tmp_path / name)
    second, third = (
        json.loads(file.read_text()) for file in sorted(tmp_path.glob("*/config.json"), key=lambda f: f.parent.name)
    )
    assert "attention_factor" not in second["rope_parameters"] and "quantization_config" not in second
    assert (third["topk_method"], third["scoring_func"]) == ("noaux_tc", "sigmoid")
    with pytest.raises(qsdk.QsdkError, match="already exists"):
        qsdk.CheckpointReader(GGUF / "phi3.gguf").save_without_weights(tmp_path)


def test_weights_stack_into_a_layer_of_experts():
    weights = [qsdk.quantize(torch.randn(40, 64), "int4", symmetric=each) for each in (True, False)]
    stack, x = qsdk.stack(weights), torch.randn(3, 64)
    assert torch.equal(qsdk.dequantize(stack), torch.stack([qsdk.dequantize(weight) for weight in weights]))
    out = qsdk.nn.QuantizedStack.from_qweight(stack)(x, torch.ones(3, 1, dtype=torch.long))
    torch.testing.assert_close(out[:, 0], qsdk.linear(x, weights[1]), rtol=1e-4, atol=1e-4)
    for wrong in ([], [stack], [weights[0], qsdk.quantize(torch.randn(40, 64), "nf4")]):
        with pytest.raises(qsdk.QsdkError):
            qsdk.stack(wrong)


@pytest.mark.native
@pytest.mark.parametrize("scheme", ["q4_0", "q4_k", "iq3_s"])
def test_a_slice_in_one_of_ggmls_types_has_the_values_of_the_whole(scheme, tmp_path):
    (model := families.build(hidden_size=256, intermediate_size=512)).save_pretrained(tmp_path)
    reader = qsdk.CheckpointReader(tmp_path, quantize=qsdk.QuantizationConfig(layers={"down_proj": scheme}))
    (weight,) = reader.tensors["model.layers.1.mlp.down_proj.weight"].packed
    whole = qsdk.dequantize(qsdk.quantize(model.model.layers[1].mlp.down_proj.weight.detach(), scheme))
    assert torch.equal(qsdk.dequantize(weight.read(range(64, 192), range(256, 512))), whole[64:192, 256:])
