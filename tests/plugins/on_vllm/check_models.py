"""Every kind of checkpoint gives qsdk's log-probabilities in vLLM, on one rank and on two."""

import itertools

import pytest

import families
import qsdk
from on_vllm import LAYOUTS, difference, engine, model_of, reference, some
from samples import INDEX, sample
from support import ROOT

TOLERANCE = 2e-4  # of a log-probability. Both sides are float32, and add in their own orders.
GGUF = ROOT / "tests/data/gguf"
FAMILIES = sorted({*families.FAMILIES, *families.TOWERS} - {"gemma4", "gemma4_unified"})  # ours lack their towers
AS_PUBLISHED = {"gpt_oss": {"swiglu_limit": 7.0}, "glm4_moe_lite": {"rope_interleave": True, "attention_bias": False}}
WITHOUT_EXPERTS = [layout for layout in LAYOUTS if layout != "experts"]


def has_experts(path):
    return any(".experts." in name for name in qsdk.CheckpointReader(path).tensors)


def packed_bytes(model):
    weights = (module.qweight for module in model.modules() if hasattr(module, "qweight"))
    return sum({weight.tensors[next(iter(weight.tensors))].data_ptr(): weight.nbytes for weight in weights}.values())


def assert_same(path, layout, **options):
    if layout == "experts" and not has_experts(path):
        pytest.skip("it has no experts")
    with engine(path, layout, **options) as llm:
        assert difference(llm, reference(path)) < TOLERANCE
        return model_of(llm)


def assert_packed(model):
    for name, layer in model.named_modules():
        if name.endswith(("o_proj", "qkv_proj", "gate_up_proj", "down_proj", "routed_experts")):
            assert packed_bytes(layer) and not any(p.dim() == 3 and p.is_floating_point() for p in layer.parameters())


@pytest.mark.parametrize(("name", "layout"), some(itertools.product(INDEX, LAYOUTS), 6))
def test_each_sample_of_another_library(name, layout):
    model = assert_same(sample(name)[0], layout)
    if name != "autoround":  # one of its layers is dense
        assert_packed(model)


@pytest.mark.parametrize(
    ("name", "layout"), some(itertools.product(sorted(f.stem for f in GGUF.glob("*.gguf")), LAYOUTS), 3)
)
def test_each_gguf_architecture(name, layout):
    assert_same(GGUF / f"{name}.gguf", layout, model_loader_extra_config={"quantize": None})


@pytest.mark.parametrize(("family", "layout"), some(itertools.product(FAMILIES, LAYOUTS), 3))
def test_each_family_in_qsdks_own_format(family, layout, tmp_path):
    qsdk.quantize_model(
        families.build(family, **AS_PUBLISHED.get(family, {})), "int4", embeddings=True, quiet=True
    ).save_pretrained(tmp_path)
    assert_packed(assert_same(tmp_path, layout))
