import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import qsdk
from qsdk._conformance import oracle
from qsdk._dispatch.registry import registry
from qsdk.backend import BackendInfo
from qsdk_backends.cpu.backend import CpuBackend, probe

ROOT = Path(__file__).parents[2]
SCHEMES = ["nf4", "iq4_nl", "fp4", "mxfp4", "nvfp4", "fp8", "int2", "int3", "int4", "int5", "int6", "int8"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ISAS = [] if probe() else CpuBackend()._library.isas  # of this processor, the best first
SEED = int(os.environ.get("QSDK_TEST_SEED", "0"))  # CI takes it from the commit, so that samples rotate

downloads = pytest.mark.skipif(not os.environ.get("QSDK_TEST_MODELS"), reason="QSDK_TEST_MODELS is not set")


def sample(one_in):
    """The options of `qsdk conformance` for this commit's share of the suite."""
    return "--sample", one_in, "--seed", SEED


def assert_product(got, x, weight, bias=None):
    """Within the numeric contract of the float64 oracle, in x's dtype and shape."""
    assert got.dtype == x.dtype
    assert got.shape == (*x.shape[:-1], weight.shape[0])
    rows = x.detach().cpu().double().reshape(-1, weight.shape[1]).numpy()
    added = None if bias is None else bias.detach().cpu().to(x.dtype).double().numpy()
    dense = oracle.decode(weight)
    error = abs(
        got.detach().cpu().double().reshape(len(rows), weight.shape[0]).numpy()
        - oracle.product(rows, dense.values, added)
    )
    assert (error <= oracle.product_bound(rows, dense, added, x.dtype, random_signs=True)).all()


def assert_layer(layer, x, run=None):
    assert_product((layer if run is None else run)(x), x, layer.qweight, layer.bias)


def make_layer(k=256, n=64, scheme="nf4", dtype=torch.float32, **options):
    return qsdk.nn.QuantizedLinear.from_linear(torch.nn.Linear(k, n, dtype=dtype), scheme, **options)


def relative_error(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()


def register(name, backend, device_type="cpu", **info):
    info = {"api_version": 1, "load": lambda: backend, **info}
    registry().add(BackendInfo(name=name, device_type=device_type, **info), f"qsdk-{name}")


def install_plugin(folder, name, source):
    """Lays a plugin out as pip would. A process with `folder` on its path discovers it."""
    (folder / f"qsdk_{name}.py").write_text(textwrap.dedent(source))
    info = folder / f"qsdk_{name}-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: qsdk-{name}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[qsdk]\n{name} = qsdk_{name}\n")


def run_python(*arguments, path=None, cwd=None, check=True, **environment):
    folders = os.pathsep.join(str(folder) for folder in (path, Path(__file__).parent) if folder)
    env = {**os.environ, "PYTHONPATH": folders, **{name: str(value) for name, value in environment.items()}}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout[-6000:] + done.stderr[-6000:]
    return done


def run_qsdk(*arguments, **options):
    return run_python("-m", "qsdk", *arguments, **options)


def passed_in_child(*arguments, start=run_python, **options):
    """Runs pytest in other processes. For each of them: the tests that passed, and those that were skipped."""
    with tempfile.TemporaryDirectory() as folder:
        report = f"--junitxml={folder}/rank-$RANK.xml"  # pytest fills in the variable, where torchrun has set it
        start("-m", "pytest", "-xq", "-p", "no:cacheprovider", report, *arguments, **options)
        reports = [list(ElementTree.parse(file).iter("testcase")) for file in Path(folder).iterdir()]
    return [
        tuple([case.get("name") for case in cases if (case.find("skipped") is None) == ran] for ran in (True, False))
        for cases in reports
    ]


def assert_child_passes(files, only="", may_skip=(), processes=1, **options):
    """Each process passes every test that the files define, or those whose names have a word of `only`."""
    defined = {name for file in files for name in re.findall(r"^def (test_\w+)", file.read_text(), re.MULTILINE)}
    wanted = {name for name in defined if re.search("|".join(only.split()), name)}
    results = passed_in_child(*files, "-k", " or ".join(only.split()), **options)
    assert wanted and len(results) == processes
    for passed, skipped in ([{name.partition("[")[0] for name in names} for names in result] for result in results):
        assert skipped <= set(may_skip) and passed | skipped == wanted


def composed_operators(report):
    composed = (case["id"] for case in report["cases"] if case["kernel"] == "composed")
    return {case_id.split("/")[1] for case_id in composed if "beside-dense" not in case_id}


def tiny_llama(tied=False, dtype=torch.float32, **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**{"vocab_size": 200, "tie_word_embeddings": tied, **sizes, **changes})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tiny_moe(family, **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 4, "head_dim": 16, "vocab_size": 200, "num_experts_per_tok": 2}
    sizes |= {"num_experts": 4, "moe_intermediate_size": 96} if family == "qwen3_moe" else {"num_local_experts": 4}
    config = transformers.AutoConfig.for_model(family, **{**sizes, "initializer_range": 0.1, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model


def dequantized_twin(dense, quantized):
    """`dense`, with the values that `quantized` holds."""
    for name in quantized.quantization_report.quantized:
        values = qsdk.dequantize(quantized.get_submodule(name).qweight)
        if values.dim() == 2:
            dense.get_submodule(name).weight.data = values
        else:
            transposed = dense.get_submodule(name.rpartition(".")[0]).is_transposed
            dense.get_parameter(name).data = values.mT.contiguous() if transposed else values
    return dense


def save_with_letters(model, folder, letters="abcdefghijklmnopqrstuvwxyz "):
    """With a tokenizer that has a token for each letter."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({c: i for i, c in enumerate(letters)}, letters[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
