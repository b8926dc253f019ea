import copy
import json
import pickle

import pytest
import torch

import qsdk
from qsdk._spec.weight import in_spec_layout
from qsdk_backends.reference import ReferenceBackend
from support import ROOT, register, relative_error, run_python, tiny_llama
from writers import WRITERS, gptq, save_model

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM
IDS = torch.arange(10).view(2, 5)
SAVED = ROOT / "tests" / "data" / "format_version_1"


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("writer", WRITERS)
def test_each_format_loads_as_an_ordinary_model(writer, tmp_path):
    dense = save_model(tmp_path, writer)
    model = qsdk.load_pretrained(tmp_path)
    assert type(model) is type(dense) and not model.training
    assert relative_error(model(IDS).logits, dense(IDS).logits) < 1e-5
    assert torch.equal(model.generate(IDS, max_new_tokens=3), dense.generate(IDS, max_new_tokens=3))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert same_state(twin, model)
    assert model.half()(IDS).logits.dtype == torch.float16


OPTIONS = [{}, {"skip": []}, {"embeddings": True}, {"embeddings": True, "skip": ["lm_head"]}]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_way_to_quantize_agrees_and_reloads_bit_for_bit(options, tied, tmp_path):
    model = tiny_llama(tied, torch.bfloat16)
    model.save_pretrained(tmp_path / "dense")
    config = qsdk.QuantizationConfig("int4", symmetric=False, **options)
    qsdk.quantize_model(model, "int4", symmetric=False, **options)
    ways = [
        model,
        qsdk.load_pretrained(tmp_path / "dense", quantize=config),
        Auto.from_pretrained(tmp_path / "dense", quantization_config=config),
    ]
    for index, way in enumerate(ways):
        way.save_pretrained(folder := tmp_path / str(index), max_shard_size="20KB" if index else "1GB")
        for loaded in (way, qsdk.load_pretrained(folder), Auto.from_pretrained(folder)):
            assert same_state(loaded, model)
            assert len(list(loaded.parameters())) == len(list(model.parameters()))
            assert torch.equal(loaded(IDS).logits, model(IDS).logits)


class Mirrored(ReferenceBackend):
    def prepare(self, weight):
        return {name: tensor.flip(-1) for name, tensor in weight.tensors.items()}

    unprepare = prepare

    def dequantize(self, weight, dtype):
        return super().dequantize(in_spec_layout(weight), dtype)


def test_the_file_is_the_same_from_a_backend_with_a_layout_of_its_own(tmp_path):
    register("mirrored", Mirrored())
    dense, names = tiny_llama(), ("reference", "mirrored")
    for name in names:
        with qsdk.use_backend(name):
            model = qsdk.prepare(qsdk.quantize_model(copy.deepcopy(dense)))
            assert bool(model.model.layers[0].mlp.up_proj.qweight.format.layout) == (name == "mirrored")
            model(IDS)
            model.save_pretrained(tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in names}) == 1


@pytest.mark.parametrize("setting", [{"max_window_layers": 94}, {"time_step_limit": [0.0, float("inf")]}])
def test_a_config_is_read_as_transformers_reads_it(setting, tmp_path):
    tiny_llama(**setting).save_pretrained(tmp_path)
    assert setting.items() <= qsdk.load_pretrained(tmp_path).config.to_dict().items()


def test_a_later_format_version_is_refused(tmp_path):
    qsdk.quantize_model(tiny_llama()).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"]["format_version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(config))
    for load in (qsdk.load_pretrained, Auto.from_pretrained):
        with pytest.raises(ValueError, match=r"format_version is '2'.*upgrade qsdk"):
            load(tmp_path)


@pytest.mark.parametrize(
    ("imports", "works"),
    [("import qsdk", True), ("import transformers.modeling_utils, qsdk", True), ("pass", False)],
)
@pytest.mark.slow
def test_from_pretrained_needs_qsdk_imported_in_either_order(imports, works):
    program = f"{imports}; import transformers\n"
    program += f"print(transformers.AutoModelForCausalLM.from_pretrained({str(SAVED)!r}).lm_head)"
    done = run_python("-c", program, check=False)
    assert (done.returncode == 0, "QuantizedLinear" in done.stdout) == (works, works), done.stderr
    assert works or "ignore_mismatched_sizes" in done.stderr  # the marker stopped it, and nothing else


def test_a_saved_model_opens_as_another_class(tmp_path):
    model = qsdk.quantize_model(tiny_llama())
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(IDS).last_hidden_state, model.model(IDS).last_hidden_state)
    assert hasattr(
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path).model.layers[0].mlp.up_proj, "qweight"
    )


def test_gpt2_saved_without_its_prefix_quantizes_on_load(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)).eval()
    model.transformer.save_pretrained(tmp_path / "dense")
    model.config.architectures = ["GPT2LMHeadModel"]
    model.config.save_pretrained(tmp_path / "dense")
    loaded = qsdk.load_pretrained(tmp_path / "dense", quantize="int8")
    assert same_state(loaded, qsdk.quantize_model(model, "int8"))
    loaded.save_pretrained(tmp_path / "packed")
    assert torch.equal(qsdk.load_pretrained(tmp_path / "packed")(IDS).logits, model(IDS).logits)


def test_a_dense_model_loads_dense_and_options_reach_transformers(tmp_path):
    (dense := tiny_llama()).save_pretrained(tmp_path)
    model = qsdk.load_pretrained(tmp_path, "float32", "auto", attn_implementation="eager", use_cache=False)
    assert same_state(model, dense) and not hasattr(model.config, "quantization_config")
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)


def test_a_bitsandbytes_config_is_understood(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    assert (
        qsdk.load_pretrained(tmp_path, quantization_config=config).model.layers[0].mlp.up_proj.qweight.format.scheme
        == "nf4"
    )


def test_an_error_while_quantizing_on_load_names_its_layer(tmp_path):
    model = tiny_llama()
    model.model.layers[1].mlp.up_proj.weight.data[0, 1] = torch.nan
    model.save_pretrained(tmp_path / "nan")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj: weight\[0, 1\] is nan"):
        qsdk.load_pretrained(tmp_path / "nan", quantize="nf4")
    save_model(tmp_path / "gptq", gptq)
    with pytest.raises(ValueError, match="already quantized"):
        qsdk.load_pretrained(tmp_path / "gptq", quantize="nf4")


@pytest.mark.parametrize("source", ["dense", "packed"])
def test_max_memory_counts_packed_bytes_and_offloads_the_rest(source, tmp_path):
    model = tiny_llama(tied=True, num_hidden_layers=8, hidden_size=128, intermediate_size=256)
    model.save_pretrained(tmp_path / "dense")
    qsdk.quantize_model(model).save_pretrained(tmp_path / "packed")
    size, options = model.get_memory_footprint(), {"quantize": "nf4"} if source == "dense" else {}
    for share, offloads in ((1.3, False), (0.6, True)):
        loaded = qsdk.load_pretrained(
            tmp_path / source, device_map="auto", max_memory={"cpu": int(share * size)}, **options
        )
        assert any(parameter.is_meta for parameter in loaded.parameters()) == offloads
        assert sum(parameter.nbytes for parameter in loaded.parameters() if not parameter.is_meta) <= share * size
        for _ in range(2):
            assert torch.equal(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_load_builds_the_model_once_and_prepares_each_layer_once(quantize, tmp_path, monkeypatch):
    (tiny_llama() if quantize else qsdk.quantize_model(tiny_llama())).save_pretrained(tmp_path)
    built, prepared, build = [], [], transformers.LlamaForCausalLM.post_init
    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", lambda self: built.append(self) or build(self))
    monkeypatch.setattr("qsdk._models.prepare.prepare_weight", lambda weight: prepared.append(weight) or weight)
    model = qsdk.load_pretrained(tmp_path, quantize=quantize)
    assert built == [model] and len(prepared) == 14
    assert type(model) is transformers.LlamaForCausalLM and not hasattr(model, "loading_plan")


def test_an_option_reaches_the_models_constructor_and_an_unknown_one_is_named(tmp_path):
    config = transformers.BertConfig(vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(tmp_path)
    assert qsdk.load_pretrained(tmp_path, quantize="nf4", add_pooling_layer=False).pooler is None
    with pytest.raises(TypeError, match="add_polling_layer") as caught:
        qsdk.load_pretrained(tmp_path, add_polling_layer=False)
    assert isinstance(caught.value, qsdk.QsdkError)


def test_an_error_while_transformers_quantizes_is_raised_as_it_is(tmp_path):
    model = tiny_llama()
    model.model.layers[1].mlp.up_proj.weight.data[0, 1] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(qsdk.QsdkError, match=r"layers\.1\.mlp\.up_proj: weight\[0, 1\] is nan"):
        Auto.from_pretrained(tmp_path, quantization_config=qsdk.QuantizationConfig())


def test_trusting_remote_code_is_harmless_and_still_runs_none(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    assert qsdk.load_pretrained(tmp_path, trust_remote_code=True)
    values = json.loads((tmp_path / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(values))
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.warns(UserWarning, match="never runs code"):
        assert type(qsdk.load_pretrained(tmp_path, trust_remote_code=True)).__name__ == "LlamaForCausalLM"


@pytest.mark.parametrize(
    ("options", "honoured"),
    [
        ({"attn_implementation": "eager"}, lambda model: model.config._attn_implementation == "eager"),
        ({"torch_dtype": "bfloat16"}, lambda model: model.model.layers[0].mlp.up_proj.qweight.dtype == torch.bfloat16),
        ({"use_cache": False}, lambda model: not model.config.use_cache),
        ({"output_loading_info": True}, lambda pair: not pair[1]["missing_keys"]),
        ({"vocab_size": 64, "ignore_mismatched_sizes": True}, lambda model: model(IDS).logits.shape[-1] == 64),
        ({"architectures": ["LlamaModel"]}, lambda model: type(model).__name__ == "LlamaModel"),
        ({"generation_config": transformers.GenerationConfig(top_k=9)}, lambda m: m.generation_config.top_k == 9),
        ({"state_dict": {}}, None), ({"tp_size": 2}, None), ({"proxies": {}}, None), ({"nonsense": 1}, None),
        ({"adapter_kwargs": {"nonsense": 1}}, None), ({"subfolder": "nonsense"}, None), ({"variant": "nonsense"}, None),
    ],
)  # fmt: skip
def test_each_option_of_from_pretrained_is_honoured_or_refused(options, honoured, tmp_path):
    save_model(tmp_path, gptq)
    if honoured:
        assert honoured(qsdk.load_pretrained(tmp_path, **options))
    else:
        with pytest.raises(qsdk.QsdkError, match=f"{next(iter(options))}|nonsense"):
            qsdk.load_pretrained(tmp_path, **options)


def test_a_skip_list_written_for_bitsandbytes_means_what_it_does_there(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    skip = ["lm_head", "vision_tower", r"model\.layers\.\d+\.mlp"]
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=skip)
    packed = qsdk.load_pretrained(tmp_path, quantization_config=bits).quantization_report.quantized
    assert len(packed) == 8 and all("self_attn" in name for name in packed)
