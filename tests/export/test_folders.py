"""transformers opens these by itself, and compressed-tensors' own library decodes the packed ones."""

import json

import pytest
import torch

import qsdk
from samples import INDEX, error, sample
from support import ROOT, tiny_llama, tiny_moe
from writers import WRITERS, awq, bitsandbytes, compressed_bytes, compressed_fp4, fp8, gptq, mlx, save_model

transformers = pytest.importorskip("transformers")
IDS, PACKED = torch.arange(12).view(1, 12), "compressed-tensors"


def exported(source, folder, to, **options):
    return qsdk.export(source, folder / "out", to, tokenizer="none", **options)


def opened(folder, dtype=torch.float32):
    if (record := json.loads((folder / "config.json").read_text()).get("quantization_config")) is not None:
        assert record["quant_method"] == PACKED and pytest.importorskip("compressed_tensors")
    model, account = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(account.values()) and not qsdk.explain(model).packed
    return model


def assert_same_weights(folder, source):
    ours, theirs = qsdk.read_checkpoint(folder), qsdk.read_checkpoint(source)
    assert ours.keys() == theirs.keys() and ours
    assert all(torch.equal(*(qsdk.dequantize(each[name], torch.float32) for each in (ours, theirs))) for name in ours)


@pytest.mark.parametrize("writer", WRITERS)
def test_any_checkpoint_becomes_dense(writer, tmp_path):
    dense = save_model(tmp_path, writer)
    assert error(opened(exported(tmp_path, tmp_path, "dense"))(IDS).logits, dense(IDS).logits) < 1e-4


@pytest.mark.parametrize("name", ["gpt-oss", "mixtral", "qwen35moe", "gemma4-experts", "phi3"])
def test_a_gguf_file_becomes_dense(name, tmp_path):
    file = ROOT / "tests" / "data" / "gguf" / f"{name}.gguf"
    model = opened(exported(file, tmp_path, "dense", dtype="float32"))
    assert error(model(IDS).logits, qsdk.load_pretrained(file, torch.float32)(IDS).logits) < 1e-5


@pytest.mark.parametrize("to", ["dense", PACKED])
@pytest.mark.parametrize(
    ("scheme", "options"),
    [("int4", {}), ("int4", {"symmetric": False}), ("int3", {}), ("int8", {"embeddings": True}), ("fp8", {})],
)
def test_a_scheme_gives_the_same_logits_in_transformers(scheme, options, to, tmp_path):
    model = qsdk.quantize_model(tiny_llama(tied=True), scheme, **options)
    back = opened(exported(model, tmp_path, to))
    assert error(back(IDS).logits, model(IDS).logits) < 1e-5 and back.lm_head.weight is back.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("writer", "options"),
    [(gptq, {"bits": 8, "version": 2}), (awq, {}), (fp8, {}), (compressed_bytes, {}), (compressed_fp4, {}),
     (compressed_fp4, {"kind": "mxfp4"})],
)  # fmt: skip
def test_another_librarys_codes_are_repacked(writer, options, tmp_path):
    dense = save_model(tmp_path, writer, {"hidden_size": 256, "intermediate_size": 256}, **options)
    assert_same_weights(folder := exported(tmp_path, tmp_path, PACKED), tmp_path)
    dtype, bound = (torch.bfloat16, 3e-2) if writer is compressed_fp4 else (torch.float32, 1e-5)  # it decodes to that
    assert error(opened(folder, dtype)(IDS).logits, dense(IDS).logits) < bound


@pytest.mark.parametrize(
    ("writer", "options", "words"),
    [(gptq, {"scattered": True}, "act-order"), (bitsandbytes, {}, "tables"), (mlx, {}, "offsets")],
)
def test_what_has_no_exact_form_is_refused_with_the_way_out(writer, options, words, tmp_path):
    save_model(tmp_path / "in", writer, **options)
    with pytest.raises(qsdk.QsdkError, match=f"no exact form in {PACKED}: .*{words}.*--quantize int4"):
        exported(tmp_path / "in", tmp_path, PACKED)
    assert list(tmp_path.iterdir()) == [tmp_path / "in"]


def test_an_embedding_that_is_rounded_is_warned_of(tmp_path):
    with pytest.warns(UserWarning, match="rounded to bfloat16; --dtype fp32"):
        exported(qsdk.quantize_model(tiny_llama(dtype=torch.bfloat16), "int4", embeddings=True), tmp_path, PACKED)


def test_layers_may_differ_in_their_scheme(tmp_path):
    model = qsdk.quantize_model(tiny_llama(), "int4", layers={"*.down_proj": "int8", "*.o_proj": None})
    assert error(opened(exported(model, tmp_path, PACKED))(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize("to", ["dense", PACKED])
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("layers", [{}, {"*.self_attn.*": "int8"}])
def test_experts_give_the_same_logits_in_transformers(family, layers, to, tmp_path):
    model = qsdk.quantize_model(tiny_moe(family), "int4", layers=layers)
    folder = exported(model, tmp_path, to)
    assert error(qsdk.load_pretrained(folder)(IDS).logits, model(IDS).logits) < 1e-5
    assert error(opened(folder)(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_experts_share_a_group_though_one_projection_has_short_rows(scheme, tmp_path):
    model = qsdk.quantize_model(tiny_moe("qwen3_moe", hidden_size=128, moe_intermediate_size=32), scheme)
    assert error(opened(exported(model, tmp_path, PACKED))(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    "options", [{"symmetric": False}, {"layers": {"*.down_proj": "int8"}}, {"layers": {"*.0.mlp.experts.*": None}}]
)
def test_experts_that_transformers_would_read_wrongly_are_refused(options, tmp_path):
    with pytest.raises(qsdk.QsdkError, match="one symmetric scheme for all experts"):
        exported(qsdk.quantize_model(tiny_moe("mixtral"), "int4", **options), tmp_path, PACKED)


def test_gpt_2s_transposed_layers_become_dense(tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=50)
    model = qsdk.quantize_model(transformers.GPT2LMHeadModel(config).eval(), "int4")
    with pytest.raises(qsdk.QsdkError, match="use --to dense"):
        exported(model, tmp_path, PACKED)
    assert error(opened(exported(model, tmp_path, "dense"))(IDS).logits, model(IDS).logits) < 1e-5


def test_a_large_model_is_sharded(tmp_path, monkeypatch):
    monkeypatch.setattr("qsdk._export.folders.SHARD_BYTES", 100_000)
    folder = exported(model := tiny_llama(), tmp_path, "dense")
    assert len(list(folder.glob("*.safetensors"))) > 2 and torch.equal(opened(folder)(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("name", INDEX)
def test_each_sample_goes_to_each_target_or_is_told_why_not(name, tmp_path):
    path, expected = sample(name)
    for to in ("dense", "gguf", PACKED):
        try:
            written = qsdk.export(path, tmp_path / to, to, dtype=torch.float32, tokenizer="none")
        except qsdk.QsdkError as refusal:
            assert to != "dense" and ("--quantize" in str(refusal) or "--to dense" in str(refusal))
            continue
        logits = qsdk.load_pretrained(written, torch.float32)(expected["input_ids"]).logits
        assert error(logits, expected["logits"]) < INDEX[name]["logit_tol"]
