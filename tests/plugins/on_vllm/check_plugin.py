"""How the plugin is asked for, what it refuses, and that it works compiled and across a pipeline."""

import json
import re

import pytest
import torch
import vllm
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.platforms import current_platform

import families
import qsdk
from on_vllm import PROMPTS, SHORT, SMALL, TOLERANCE, difference, engine, model_of, reference, some
from qsdk_backends.reference import ReferenceBackend
from samples import INDEX, sample
from support import register, run_python


def saved(folder, family="llama", scheme="int4", **changes):
    qsdk.quantize_model(families.build(family, **changes), scheme, embeddings=True, quiet=True).save_pretrained(folder)
    return folder


def test_a_model_that_does_not_ask_for_it_never_imports_qsdk(tmp_path):
    families.build().save_pretrained(tmp_path)
    program = f"""if True:
        import sys, vllm
        llm = vllm.LLM(sys.argv[1], **{SMALL})
        llm.generate([{{"prompt_token_ids": [3, 4]}}], vllm.SamplingParams(max_tokens=1, detokenize=False))
        print(llm.model_config.model, llm.llm_engine.vllm_config.load_config.load_format, llm.model_config.quantization)
        print(*sorted(name for name in sys.modules if name.startswith("qsdk")))"""
    *_, arguments, modules = run_python("-c", program, tmp_path, VLLM_LOGGING_LEVEL="ERROR").stdout.splitlines()
    assert arguments == f"{tmp_path} auto None" and modules == "qsdk_vllm qsdk_vllm.config qsdk_vllm.releases"


def test_a_folder_of_qsdks_own_needs_no_flag_and_keeps_its_name(tmp_path):
    with engine(saved(tmp_path), quantization=None) as llm:
        assert difference(llm, reference(tmp_path)) < TOLERANCE
        assert llm.model_config.served_model_name == str(tmp_path)


def test_a_vendors_backend_serves_every_product(tmp_path):
    class Vendor(ReferenceBackend):
        shapes = set()  # noqa: RUF012

        def matmul(self, x, weight, bias):
            self.shapes.add(weight.format.shape)
            return torch.nn.functional.linear(x, self.dequantize(weight, x.dtype), bias)

        gemv = matmul

    register("vendor", Vendor())
    expected = reference(saved(tmp_path, tie_word_embeddings=True))
    with engine(tmp_path) as llm:
        with qsdk.use_backend("vendor", strict=True):
            llm.generate([{"prompt_token_ids": PROMPTS[0]}], vllm.SamplingParams(max_tokens=2, detokenize=False))
        assert difference(llm, expected) < TOLERANCE
    assert Vendor.shapes == {(128, 64), (64, 64), (192, 64), (64, 96), (96, 64)}


def test_options_choose_the_scheme_and_the_activations(tmp_path):
    families.build().save_pretrained(tmp_path)
    options = {"quantize": {"scheme": "int5", "layers": {"o_proj": "int8"}}, "activations": "int8"}
    with engine(tmp_path, model_loader_extra_config=options, dtype="bfloat16") as llm:
        formats = {layer.qweight.format for layer in model_of(llm).modules() if hasattr(layer, "qweight")}
        assert {(format.scheme, format.activations) for format in formats} == {("int5", "int8"), ("int8", "int8")}
        expected = reference(tmp_path, quantize=qsdk.QuantizationConfig(**options["quantize"]))
        assert TOLERANCE < difference(llm, expected) < 0.5  # of logits that spread over 10


def test_an_adapter_is_merged_or_served_by_vllm(tmp_path):
    peft = pytest.importorskip("peft")
    from vllm.lora.request import LoRARequest

    base, config = saved(tmp_path / "base"), peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(reference(base), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with engine(tmp_path / "adapter") as llm:
        assert difference(llm, adapted) < TOLERANCE
    with engine(base, enable_lora=True) as llm:
        assert difference(llm, adapted, lora_request=LoRARequest("a", 1, str(tmp_path / "adapter"))) < TOLERANCE
        assert difference(llm, adapted) > 100 * TOLERANCE


def test_a_draft_model_is_left_to_vllm(tmp_path):
    families.build().save_pretrained(tmp_path / "draft")
    draft = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 2}
    params = vllm.SamplingParams(max_tokens=8, temperature=0, detokenize=False)
    with engine(folder := saved(tmp_path / "main"), speculative_config=draft, max_model_len=32) as llm:
        (result,) = llm.generate([{"prompt_token_ids": PROMPTS[0]}], params)
    expected = reference(folder).generate(torch.tensor(PROMPTS[:1]), max_new_tokens=8, do_sample=False)
    assert list(result.outputs[0].token_ids) == expected[0, -8:].tolist()


@pytest.mark.parametrize(("family", "is_piecewise"), some([("qwen3_moe", True), ("llama", True), ("qwen3", False)], 1))
def test_it_is_compiled_whole_and_a_cached_graph_never_meets_another_format(
    family, is_piecewise, tmp_path, monkeypatch
):
    def keep_the_mode_of_gpus(config, usual=current_platform.check_and_update_config):
        usual(config)
        config.compilation_config.mode, config.compilation_config.compile_sizes = CompilationMode.VLLM_COMPILE, []

    if is_piecewise:
        monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # it names vLLM's C++ operators
        monkeypatch.setattr(type(current_platform), "check_and_update_config", staticmethod(keep_the_mode_of_gpus))
    for scheme in ("int4", "int8")[: 1 if SHORT else 2]:
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        with engine(saved(tmp_path, family, scheme, num_hidden_layers=1), enforce_eager=False) as llm:
            assert difference(llm, reference(tmp_path)) < TOLERANCE
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before


def test_graphs_of_a_mixture_stop_where_its_tokens_would_be_sorted(tmp_path):
    folder = str(saved(tmp_path, "mixtral", num_local_experts=16))
    for given, wanted in ((None, 32), (64, 64)):
        arguments = vllm.EngineArgs(folder, quantization="qsdk", max_cudagraph_capture_size=given)
        arguments.create_model_config()
        assert arguments.max_cudagraph_capture_size == wanted


@pytest.mark.skipif(SHORT, reason="the server's check has a pipeline too")
@pytest.mark.parametrize("layout", ["pipeline_parallel_size", "tensor_parallel_size"])
@pytest.mark.parametrize(("family", "changes"), [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", {})])
def test_workers_that_vllm_starts_hold_a_share_each(family, changes, layout, tmp_path, capfd):
    with engine(saved(tmp_path, family, **changes), **{layout: 2}) as llm:
        assert difference(llm, reference(tmp_path)) < TOLERANCE
    counts = sorted(map(int, re.findall(r"qsdk holds (\d+) packed weights", capfd.readouterr().out)))
    whole = 9  # an embedding, and four products in each of two blocks
    assert counts == ([whole] * 2 if "tensor" in layout else [5, 5] if changes else [4, 5])


@pytest.mark.skipif(SHORT or "gguf_phi3" not in INDEX, reason="it is slow to start, and needs the samples")
def test_the_sample_whose_heads_two_ranks_cannot_share_runs_on_a_pipeline():
    path = sample("gguf_phi3")[0]
    with engine(path, pipeline_parallel_size=2) as llm:
        assert difference(llm, reference(path)) < TOLERANCE


def refusal(path, **options):
    with pytest.raises((ValueError, qsdk.QsdkError)) as raised:
        vllm.EngineArgs(str(path), quantization="qsdk", **options).create_engine_config()
    (line,) = str(raised.value).splitlines()
    return line


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"model_loader_extra_config": {"scheme": "int4"}}, "takes quantize and activations"),
        ({"model_loader_extra_config": {"quantize": "int4"}}, "already quantized"),
        ({"model_loader_extra_config": {"quantize": {"bit": 4}}}, "'bit'"),
        ({"model_loader_extra_config": {"activations": "int4"}}, "activations"),
    ],
)
def test_an_option_that_it_cannot_serve_is_named(options, words, tmp_path):
    assert words in refusal(saved(tmp_path), **options)


def test_a_format_or_a_setting_that_it_cannot_serve_is_named(tmp_path):
    assert "swiglu_limit=1.0" in refusal(saved(tmp_path, "gpt_oss"))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "hqq"}}))
    assert "hqq" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "absent.gguf")


def test_a_release_that_it_does_not_know_is_named_only_to_a_model_that_asks(tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.1")
    assert "does not know vLLM 0.99.1" in refusal(saved(tmp_path / "packed"))
    families.build().save_pretrained(tmp_path / "dense")
    assert vllm.EngineArgs(str(tmp_path / "dense")).create_model_config().quantization is None
    monkeypatch.setenv("QSDK_VLLM_ANY_RELEASE", "1")
    assert vllm.EngineArgs(str(tmp_path / "packed")).create_model_config().quantization == "qsdk"
