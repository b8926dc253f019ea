"""What was saved or written with a release works in every later one. Never write tests/data again."""

import copy
import json
import pkgutil
import re

import pytest
import torch
from safetensors.torch import load_file

import qsdk
from support import ROOT, install_plugin, relative_error, run_python, run_qsdk, sample

DATA = ROOT / "tests" / "data"


def each(pattern):
    return pytest.mark.parametrize("path", sorted(DATA.glob(pattern)), ids=lambda path: str(path.relative_to(DATA)))


def unpickled(path):
    return torch.load(path, weights_only=False)  # these are our own files, and whole objects are the point


def test_the_released_files_are_all_there():
    counts = [len(list(DATA.glob(pattern))) for pattern in ("**/expected.safetensors", "*/pickles/*", "*/plugin.py")]
    assert counts == [13, 16, 1]


@each("**/expected.safetensors")
def test_a_saved_model_opens_with_its_values(path):
    expected, auto = load_file(path), pytest.importorskip("transformers").AutoModelForCausalLM
    for model in (qsdk.load_pretrained(path.parent), auto.from_pretrained(path.parent)):
        assert relative_error(model(expected["input_ids"]).logits, expected["logits"]) < 1e-5
    weights = qsdk.read_checkpoint(path.parent)
    assert {f"sums.{name}" for name in weights} == {key for key in expected if key.startswith("sums.")}
    for name, weight in weights.items():
        torch.testing.assert_close(qsdk.dequantize(weight).double().sum(-2), expected[f"sums.{name}"])


@each("*/pickles/[!r]*.pt")
def test_a_pickle_opens_and_gives_its_result_again_and_again(path):
    pytest.importorskip("peft")
    layer, arguments, expected = unpickled(path)
    with torch.no_grad():
        for _ in range(2):
            result = layer(*copy.deepcopy(arguments))
            assert relative_error(getattr(result, "logits", result), expected) < 1e-5


@each("*/pickles")
def test_pickled_layers_keep_their_ties_their_settings_and_their_abilities(path):
    pytest.importorskip("peft")
    embedding, head = unpickled(path / "embedding_and_head.pt")[0]
    assert embedding.codes is head.codes
    assert unpickled(path / "linear_int8_activations.pt")[0].qweight.format.activations == "int8"
    layer, (x,), expected = unpickled(path / "linear.pt")
    (fresh := qsdk.nn.QuantizedLinear(32, 8)).load_state_dict(layer.half().float().state_dict())
    assert relative_error(fresh(x), expected) < 1e-3  # the bias has been through float16
    (adapted,), (x,), expected = unpickled(path / "lora.pt")
    adapted.merge()
    assert adapted.merged and relative_error(adapted(x), expected) < 0.15


@each("*/pickles/records.pt")
def test_what_a_pickled_model_holds_beside_its_layers_opens(path):
    pytest.importorskip("transformers")
    config, report, record, quantizer = unpickled(path)
    assert config == qsdk.QuantizationConfig("int4", group_size=16, skip=["lm_head"])
    assert str(report).startswith("Quantized 9 layers") and record.to_dict()["scheme"] == "int8"
    assert quantizer.is_serializable() and quantizer.quantization_config is record


@each("*/plugin.py")
@pytest.mark.slow
def test_a_plugin_still_conforms(path, tmp_path):
    install_plugin(tmp_path, "promised", path.read_text())
    # This plugin has a fault by the spec of its own release, which the suite finds. Listed cases must still fail.
    ids = (f"experts/matmul_experts/nf4/m{rows}-n70-k96/bf16-exact-negative-bias" for rows in ("1x1", "3x3", "40x3"))
    (known := tmp_path / "known.txt").write_text("".join(f"{each} it takes expert -1 for the last\n" for each in ids))
    options = "--backend", "promised", "--known-failures", known, *sample(8), "--json"
    done = run_qsdk("conformance", *options, path=tmp_path)
    report = json.loads(done.stdout)
    assert report["counts"]["failed"] == 0 and report["passed_by"]["own"] > 350
    own = {case["id"].split("/")[1] for case in report["cases"] if case["kernel"] == "own"}
    assert own >= {"dequantize", "gemv", "matmul_4bit", "backward", "matmul_experts"}


@each("*/tuned")
def test_an_adapter_opens_as_its_manual_said(path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(path)
    expected = load_file("logits.safetensors")
    logits = qsdk.load_pretrained("adapter", quantize="nf4")(expected["input_ids"]).logits
    assert relative_error(logits, expected["logits"]) < 1e-5


@pytest.mark.slow
def test_pickles_open_in_a_program_that_has_imported_nothing_but_torch():
    pytest.importorskip("peft")
    files = [DATA / "release_3761c33" / "pickles" / name for name in ("lora.pt", "records.pt")]
    script = "import sys, torch; print(*(len(torch.load(file, weights_only=False)) for file in sys.argv[1:]))"
    assert run_python("-c", script, *files).stdout == "3 4\n"


@each("*/documented.json")
def test_what_a_manual_showed_is_still_there(path, qsdk_command):
    shown = json.loads(path.read_text())
    assert all(pkgutil.resolve_name(name) for name in shown["names"])
    for command, options in shown["commands"].items():
        assert set(options) <= set(re.findall(r"--[a-z-]+", qsdk_command(command, "--help")[1])), command
