"""Starts the tests in on_ranks under torchrun, on gloo over loopback."""

import functools
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import qsdk
import writers
from support import ROOT, SMOLLM, assert_child_passes, downloads, run_python, tiny_llama

pytestmark = pytest.mark.slow
qlora = pytest.importorskip("qlora", reason="peft is not installed")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": 1}


def torchrun(ranks, *arguments, **environment):
    where = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return run_python(
        "-m", "torch.distributed.run", *where, "--nproc-per-node", ranks, *arguments, **LOOPBACK, **environment
    )


def on_ranks(ranks, *names, **options):
    files = [Path(__file__).parent / "on_ranks" / name for name in names]
    assert_child_passes(files, processes=ranks, start=functools.partial(torchrun, ranks), **options)


def test_tensor_parallelism_works_on_four_ranks():
    on_ranks(4, "check_tensor_parallel.py", only="share part_of_a_mesh")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_two_ranks_train_as_one_process_does_and_it_resumes_from_them(tmp_path):
    for name in ("base", "other"):
        writers.save_model(tmp_path / name, writers.bitsandbytes)
    model = qlora.build(tmp_path / "base")
    losses = qlora.train(model, optimizer := qlora.optimizer_for(model), 4)
    qlora.save(model, optimizer, tmp_path / "saved by one")
    losses = torch.cat([losses, qlora.train(model, optimizer, 4)])
    assert losses[-1] < losses[0] - 0.3
    torch.save(losses, tmp_path / "losses.pt")

    on_ranks(2, "check_tensor_parallel.py", "check_fsdp.py", SHARED_FOLDER=tmp_path)

    model = qlora.build(tmp_path / "other")  # so the packed weights too must come from the checkpoint
    qlora.resume(model, optimizer := qlora.optimizer_for(model), tmp_path / "saved by ranks")
    assert qlora.train(model, optimizer, 4) == pytest.approx(losses[4:], rel=1e-4)


@downloads
def test_the_examples_run_on_a_small_model(tmp_path):
    import transformers

    model = tiny_llama(True, hidden_size=48, num_attention_heads=3, vocab_size=49152)
    for part in (model, transformers.AutoTokenizer.from_pretrained(SMOLLM)):
        part.save_pretrained(tmp_path / "model")
    for file in (ROOT / "examples").glob("*.py"):
        (tmp_path / file.name).write_text(file.read_text().replace(SMOLLM, str(tmp_path / "model")))
    assert "each of 3 ranks" in torchrun(3, tmp_path / "tensor_parallel.py").stdout
    losses = re.findall(r"loss (.+)", torchrun(1, tmp_path / "qlora_fsdp.py", tmp_path / "state").stdout)
    assert float(losses[2]) < float(losses[0]) and (tmp_path / "state" / ".metadata").exists()
    assert runpy.run_path(tmp_path / "mixture_of_experts.py")["model"].quantization_report.quantized


def test_a_plan_needs_ranks(tmp_path):
    writers.save_model(tmp_path, writers.gptq)
    with pytest.raises(qsdk.QsdkError, match="torchrun"):
        qsdk.load_pretrained(tmp_path, tp_plan="auto")
