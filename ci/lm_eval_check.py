"""lm-eval through `qsdk serve`, beside its own hf model on the dequantized weights: python ci/lm_eval_check.py MODEL

MODEL is already quantized. It needs pip install "lm-eval[api]". The tasks are made of this project's licence.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import torch

import qsdk

EXACT = "--activations float --dtype fp32 --kv-cache-dtype float32"
TOLERANCE = 1e-3  # of a log-likelihood, as a share of it
name, words = sys.argv[1], Path(__file__).parents[1].joinpath("LICENSE").read_text(encoding="utf-8").split()


def tasks(folder: Path) -> list[dict[str, Any]]:
    def span(start: int, length: int) -> str:
        return " ".join(words[start : start + length])

    rows = [
        {"text": span(at, 20), "next": span(at + 20, 1), "choices": [span(at + skip, 3) for skip in (20, 29, 41)]}
        for at in range(0, 1500, 25)
    ]
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(file)}, "cache_dir": str(folder)}}
    until = {"until": ["\n", "."], "max_gen_toks": 8, "do_sample": False}
    kinds: dict[str, dict[str, Any]] = {
        "multiple_choice": {"doc_to_text": "text", "doc_to_target": 0, "doc_to_choice": "choices"},
        "loglikelihood": {"doc_to_text": "text", "doc_to_target": " {{next}}"},
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "text"},
        "generate_until": {"doc_to_text": "text", "doc_to_target": "next", "generation_kwargs": until},
    }
    first_word = [{"function": "regex", "regex_pattern": r"(\S+)"}, {"function": "take_first"}]
    kinds["generate_until"]["filter_list"] = [{"name": "none", "filter": first_word}]
    return [{"task": kind, "output_type": kind, "test_split": "test", **data, **own} for kind, own in kinds.items()]


def run(folder: Path, model: str, /, **arguments: Any) -> tuple[list[float], list[str], dict[str, float]]:
    """Every log-likelihood, every text, and the scores."""
    found = lm_eval.simple_evaluate(model, arguments, tasks(folder), batch_size=8, bootstrap_iters=0)
    answers = [each[0] for task in sorted(found["samples"]) for row in found["samples"][task] for each in row["resps"]]
    numbers = [each[0] if isinstance(each, tuple) else each for each in answers if not isinstance(each, str)]
    results = ((f"{task} {key}", value) for task, own in found["results"].items() for key, value in own.items())
    scores = {key.removesuffix(",none"): round(float(value), 4) for key, value in results if isinstance(value, float)}
    return numbers, [each for each in answers if isinstance(each, str)], scores


def served(folder: Path, options: str) -> tuple[list[float], list[str], dict[str, float]]:
    command = [sys.executable, "-m", "qsdk", "serve", name, "--port", "0", *options.split()]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr or () if line.startswith("Serving")).split()[-1]
            return run(
                folder, "local-completions", base_url=f"{url}/completions", model=name, tokenizer=str(folder / "dense")
            )
        finally:
            server.terminate()


with tempfile.TemporaryDirectory() as scratch:
    dense = qsdk.export(name, Path(scratch, "dense"), "dense", dtype=torch.float32)
    theirs = run(Path(scratch), "hf", pretrained=str(dense), dtype="float32", device="cpu")
    print("hf:", theirs[2])
    for options in ("", EXACT):
        numbers, texts, scores = served(Path(scratch), options)
        worst = max(abs(own / other - 1) for own, other in zip(numbers, theirs[0], strict=True))
        alike = sum(own == other for own, other in zip(texts, theirs[1], strict=True))
        print(
            f"qsdk serve {options}: {scores}; log-likelihoods within {worst:.1e}; {alike} of {len(texts)} texts alike"
        )
sys.exit(worst > TOLERANCE or texts != theirs[1])
