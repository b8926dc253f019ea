"""Every kind of checkpoint gives qsdk's log-probabilities in vLLM, on one rank and on two."""

import functools
import re
from unittest import mock

import pytest
import torch
import transformers

import families
import qsdk
import writers
from on_vllm import AS_PUBLISHED, FAMILIES, LAYOUTS, RANKS, TOLERANCE, difference, engine, model_of, reference, some
from qsdk._checkpoints import stored
from samples import INDEX, sample
from support import ROOT

GGUF = ROOT / "tests/data/gguf"
LAYOUT = next(iter(LAYOUTS))
# vLLM cannot share three heads or three of gpt-oss's experts between two ranks, nor in this Gemma one key head.
UNEVEN = [("gguf_phi3", "tensor"), ("gpt-oss", "experts"), ("gemma4_unified_text", "tensor")]
DENSE = {"model_loader_extra_config": {"quantize": None}}
pytestmark = pytest.mark.filterwarnings("ignore:.*must stay dense")


def each(names, count):
    """With each layout that suits it."""
    is_mixture = re.compile("moe|oss|mixtral|deepseek|experts").search
    pairs = [(name, layout) for name in names for layout in LAYOUTS if layout != "experts" or is_mixture(name)]
    pairs = [pair for pair in pairs if pair not in UNEVEN]
    return pytest.mark.parametrize(("name", "layout"), some(pairs, count))


def packed_bytes(model):
    weights = (module.qweight for module in model.modules() if hasattr(module, "qweight"))
    return sum({next(iter(weight.tensors.values())).data_ptr(): weight.nbytes for weight in weights}.values())


def assert_same(path, layout=LAYOUT, expected=None, **options):
    with engine(path, layout, **options) as llm:
        assert difference(llm, expected or reference(path)) < TOLERANCE
        return model_of(llm)


def assert_packed(model, *others):
    ends = ("o_proj", "qkv_proj", "gate_up_proj", "down_proj", "routed_experts", *others)
    layers = [layer for name, layer in model.named_modules() if name.endswith(ends) and "visual" not in name]
    assert layers and all(map(packed_bytes, layers))


def written(model, folder):
    """By each rank for itself. transformers would write only on the first."""
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        model.save_pretrained(folder)
    return folder


def saved(model, folder, *arguments, **options):
    return written(qsdk.quantize_model(model, *arguments, quiet=True, **options), folder)


@each(INDEX, 6)
def test_each_sample_of_another_library(name, layout):
    model = assert_same(sample(name)[0], layout)
    if name != "autoround":  # one of its layers is dense
        assert_packed(model)


# vLLM's own CPU kernel for dense experts takes neither such small halves nor a share of the experts.
@each(sorted(file.stem for file in GGUF.glob("*.gguf") if RANKS == 1 or "-dense" not in file.stem), 2)
def test_each_gguf_architecture(name, layout):
    assert_same(GGUF / f"{name}.gguf", layout, **DENSE)


@each(FAMILIES, 2)
def test_each_family_in_qsdks_own_format(name, layout, tmp_path):
    model = families.build(name, **AS_PUBLISHED.get(name, {}))
    assert_packed(assert_same(saved(model, tmp_path, "int4", embeddings=True), layout), "embed_tokens")


@pytest.mark.parametrize("model_impl", some(["vllm", "transformers"], 1))
def test_joined_projections_may_differ_in_their_scheme_or_be_dense(model_impl, tmp_path):
    layers = {"q_proj": "int8", "k_proj": None, "up_proj": "mxfp4", "lm_head": "int6"}
    model = assert_same(saved(families.build("qwen3", vocab_size=70), tmp_path, layers=layers), model_impl=model_impl)
    block = model.model.layers[0]
    assert [len(layer.projection.parts) for layer in (block.self_attn.qkv_proj, block.mlp.gate_up_proj)] == [3, 2]
    assert packed_bytes(model.lm_head)


def test_like_projections_are_one_product_and_a_tied_head_is_no_copy(tmp_path):
    folder = saved(families.build("qwen3", tie_word_embeddings=True, num_key_value_heads=1), tmp_path, embeddings=True)
    model = assert_same(folder)
    assert len(model.model.layers[0].self_attn.qkv_proj.projection.parts) == 1
    assert (
        0 < packed_bytes(model.lm_head) == packed_bytes(torch.nn.ModuleList([model.lm_head, model.model.embed_tokens]))
    )


@pytest.mark.parametrize("family", some(["gpt2", "falcon", "gpt_neox", "opt"], 1))
def test_weights_that_the_model_transposes_or_reorders_stay_packed(family, tmp_path):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 96}
    config = transformers.AutoConfig.for_model(family, **sizes, bos_token_id=1, eos_token_id=2, word_embed_proj_dim=64)
    config.multi_query = False  # so Falcon's q, k and v take turns
    config.activation_function = "relu"  # vLLM's CPU class for GPT-2's own needs its C++
    model = assert_same(saved(transformers.AutoModelForCausalLM.from_config(config), tmp_path))
    assert_packed(model, "c_attn", "c_proj", "query_key_value")


@pytest.mark.parametrize(("kind", "layout"), some([(k, each) for k in ("act-order", "vptq") for each in LAYOUTS], 1))
def test_experts_whose_columns_cannot_be_cut(kind, layout, tmp_path):
    writer = functools.partial(writers.gptq, scattered=True) if kind == "act-order" else writers.vptq
    writers.save_experts_apart(tmp_path, families.build("qwen3_moe", moe_intermediate_size=64), writer)
    model = assert_same(tmp_path, layout)
    assert all(packed_bytes(layer.mlp.experts) for layer in model.model.layers)


@pytest.mark.parametrize("layout", some(LAYOUTS, 1))
def test_gpt_oss_as_it_is_published(layout, tmp_path):
    writers.save_mxfp4(tmp_path, families.build("gpt_oss", **AS_PUBLISHED["gpt_oss"], intermediate_size=64))
    assert packed_bytes(assert_same(tmp_path, layout))


def test_one_block_may_have_dense_experts(tmp_path):
    model = assert_same(saved(families.build("qwen3_moe", moe_intermediate_size=64), tmp_path, skip=["layers.0.mlp"]))
    assert [bool(packed_bytes(layer.mlp.experts)) for layer in model.model.layers] == [False, True]


@pytest.mark.parametrize("family", some(["llama", "mixtral", "qwen3_5_moe_text", "gpt_oss"], 1))
def test_a_dense_checkpoint_is_quantized_as_it_loads(family, tmp_path):
    written(families.build(family, **AS_PUBLISHED.get(family, {})), tmp_path)
    assert_packed(assert_same(tmp_path, expected=reference(tmp_path, quantize="nf4")))


@pytest.mark.parametrize("kind", some(["qsdk", "gguf", "compressed-tensors", "dense"], 1))
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rank_reads_and_holds_only_its_own_slices(kind, layout, tmp_path, monkeypatch):
    sizes = {"hidden_size": 512, "head_dim": 128, "moe_intermediate_size": 512, "vocab_size": 1024}
    path = written(families.build("qwen3_moe", **sizes, initializer_range=0.03), tmp_path / "dense")
    if kind == "qsdk":
        path = saved(reference(path), tmp_path / kind, "int4", embeddings=True)
    elif kind != "dense":
        path = qsdk.export(path, tmp_path / ("model.gguf" if kind == "gguf" else kind), kind, quantize="int4")
    counts, read = [], stored.read_bytes
    monkeypatch.setattr(stored, "read_bytes", lambda *place: counts.append(len(data := read(*place))) or data)
    with engine(path, layout) as llm:
        held, got = packed_bytes(model_of(llm)), sum(counts)
    whole = reference(path, **{"quantize": "nf4"} if kind == "dense" else {})
    size = sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))
    assert 0.95 < got * RANKS / size < 1.1 and 0.95 < held * RANKS / packed_bytes(whole) < 1.1
