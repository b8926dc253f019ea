"""What qsdk exports gives its log-probabilities in vLLM's own loader, with no plugin."""

import itertools

import pytest
import torch
import vllm_decoding

import families
import qsdk
import writers
from on_vllm import AS_PUBLISHED, FAMILIES, TOLERANCE, difference, engine, model_of, reference, some
from samples import INDEX, sample
from support import ROOT

vllm_decoding.install()
SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
Config = qsdk.QuantizationConfig
SCHEMES = {
    **{name: Config(name) for name in ("int2", "int3", "int4", "int5", "int6", "int8", "fp8", "mxfp4", "nvfp4")},
    "int4 by rows": Config("int4", group_size=-1),
    "int4 with zeros": Config("int4", symmetric=False),
    "int8 with zeros": Config("int8", symmetric=False),
    "a packed head": Config("int4", layers={"lm_head": "int4"}),
    "a head of its own scheme": Config("int4", layers={"lm_head": "int8"}),
    "unlike layers": Config("int4", layers={"down_proj": "int8", "o_proj": None}),
}
FOR_EXPERTS = ["int4", "int8", "fp8", "mxfp4", "nvfp4"]
# Their own files hold all experts in one tensor, which compressed-tensors cannot pack.
STACKED = {"gpt_oss", "qwen3_vl_moe"}


def assert_loads(source, folder, to="compressed-tensors", model_impl="auto", **options):
    qsdk.export(source, folder, to, dtype=torch.float32, **options)
    with engine(folder, quantization=None, model_impl=model_impl) as llm:
        assert llm.model_config.quantization == (None if to == "dense" else to)
        assert difference(llm, reference(folder)) < TOLERANCE
        return [name for name, layer in model_of(llm).named_modules() if {"decoded", "w2_decoded"} & vars(layer).keys()]


@pytest.mark.parametrize(("scheme", "model_impl"), some(itertools.product(SCHEMES, ("vllm", "transformers")), 3))
def test_each_scheme(scheme, model_impl, tmp_path):
    packed = assert_loads(families.build("qwen3", **SIZES), tmp_path, model_impl=model_impl, quantize=SCHEMES[scheme])
    assert ("lm_head" in packed) == ("head" in scheme) and len(packed) >= 6


@pytest.mark.parametrize(("family", "scheme"), some(itertools.product(("mixtral", "qwen2_moe"), FOR_EXPERTS), 1))
def test_each_scheme_of_experts(family, scheme, tmp_path):
    model = families.build(family, moe_intermediate_size=256, **SIZES)
    assert any("experts" in name for name in assert_loads(model, tmp_path, quantize=scheme))


@pytest.mark.parametrize("family", some(("qwen3", "mixtral", "qwen2_moe"), 0))
def test_a_budget(family, tmp_path):
    model = families.build(family, moe_intermediate_size=256, **SIZES)
    assert assert_loads(model, tmp_path, bits=5.5, calibration=torch.randint(50, (8, 16)))


@pytest.mark.parametrize(("family", "to"), some(itertools.product(FAMILIES, ("dense", "compressed-tensors")), 2))
def test_each_family(family, to, tmp_path):
    sizes = {"moe_intermediate_size": 96} if family in STACKED else {}  # a square stack has no way up
    model = families.build(family, **AS_PUBLISHED.get(family, {}), **sizes)
    if to == "dense":
        assert not assert_loads(qsdk.quantize_model(model, quiet=True), tmp_path, to)
    elif family in STACKED:
        with pytest.raises(qsdk.QsdkError, match="is no linear layer"):
            qsdk.export(model, tmp_path, to, quantize="int4")
    else:
        assert assert_loads(model, tmp_path, quantize="int4")


@pytest.mark.parametrize("name", some(sorted(file.name for file in (ROOT / "tests/data/gguf").glob("*.gguf")), 1))
def test_each_gguf_architecture_as_a_dense_folder(name, tmp_path):
    assert_loads(ROOT / "tests/data/gguf" / name, tmp_path, "dense")


def test_fp8_in_blocks(tmp_path):
    model = families.build("qwen3_moe", hidden_size=128, head_dim=128, moe_intermediate_size=128)
    writers.save_experts_apart(tmp_path / "source", model, writers.fp8)
    assert assert_loads(tmp_path / "source", tmp_path / "model")


# vLLM takes FP8 blocks only if k and v each fill whole ones, and in the samples they do not.
@pytest.mark.parametrize("name", some([name for name in INDEX if not name.endswith("fp8_block")], 2))
def test_each_sample_that_has_an_exact_form(name, tmp_path):
    try:
        qsdk.export(sample(name)[0], tmp_path / "trial", "compressed-tensors")
    except qsdk.QsdkError:
        assert not assert_loads(sample(name)[0], tmp_path / "model", "dense")
    else:
        assert assert_loads(sample(name)[0], tmp_path / "model")
