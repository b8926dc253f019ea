"""A GPU is rare, so what would run on one is rehearsed."""

import importlib.util
import json

import pytest

from support import ROOT, run_python


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="triton is not installed")
def test_every_step_of_a_run_on_a_gpu_saves_its_results_with_the_timings_first(tmp_path):
    pytest.importorskip("transformers")
    done = run_python(ROOT / "ci" / "gpu_run.py", tmp_path, "--emulate", "cuda", "--seconds", 3000)
    steps = [line[3:] for line in done.stdout.splitlines() if line.startswith("== ")]
    assert steps == ["layers", "model", "conformance", "tuning"]
    assert "out of time" not in done.stdout and "could not compile" not in done.stderr
    assert "qsdk, int4, torch.float16" in done.stdout and "torch int4, int4, torch.bfloat16" in done.stdout

    layers, models, cases, tuning = (
        [*map(json.loads, (tmp_path / f"{step}.jsonl").read_text().splitlines())] for step in steps
    )
    assert len({line["format"] for line in layers if line["library"] == "qsdk" and line["microseconds"]}) == 6
    assert len(models) == 4 and all(line["right"] and line["qsdk"]["prefill"] for line in models)
    assert json.loads((tmp_path / "cuda.json").read_text())["counts"]["passed"] == len(cases) > 0
    assert tuning[0].startswith("1 rows") and len([*tmp_path.glob("*int4.json")]) == 1
