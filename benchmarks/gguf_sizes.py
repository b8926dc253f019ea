"""KL divergence against file size on SmolLM2-1.7B: qsdk's GGUF files, at the sizes of llama-quantize's.

Both calibrate on the same tokens, which the model wrote. It needs the bench extra, and llama.cpp's commands on the
PATH. It takes about an hour and a half on two cores. Each result stays in the folder, so a stopped run goes on.
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import calibration_peers as peers
import llama_cpp
import torch
from matplotlib.figure import Figure
from torch import Tensor

import qsdk
from qsdk._bench.quality import default_text
from qsdk._files import staged, write_text
from qsdk._integrations import calibrating

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXES = ("IQ2_M", "Q3_K_M", "Q4_K_M")
TEXTS = {"English": [], "code": ["--text", argparse.__file__]}
SERIES = {"llama-quantize, with an importance matrix": "{}.gguf", "qsdk convert --size": "qsdk-{}.gguf"}
Row = dict[str, Any]  # of `qsdk eval --json`


def own_text() -> Tensor:
    """The tokens that qsdk calibrates on by default. Its calibration is stopped as soon as they are written."""
    with mock.patch.object(calibrating, "calibrate", side_effect=KeyboardInterrupt) as stopped:
        with contextlib.suppress(KeyboardInterrupt):
            qsdk.load_pretrained(MODEL, quantize=qsdk.QuantizationConfig(embeddings=True, calibration="self"))
        return torch.cat([batch.options["input_ids"] for batch in stopped.call_args.args[3].whole])


def write_files(folder: Path) -> None:
    if not (kept := folder / "samples.pt").exists():
        torch.save(own_text(), kept)
    for mix in MIXES:
        theirs, ours = (folder / pattern.format(mix) for pattern in SERIES.values())
        if not theirs.exists():
            with staged(theirs) as path:
                peers.llama_cpp(MODEL, torch.load(kept, weights_only=True), mix, folder, path, dense_embedding=False)
        if not ours.exists():
            qsdk.export(MODEL, ours, size=theirs.stat().st_size)


def measure(folder: Path, text: str) -> dict[str, Row]:
    """By the file's name."""
    if not (kept := folder / f"{text}.json").exists():
        files = [str(folder / pattern.format(mix)) for pattern in SERIES.values() for mix in MIXES]
        command = [sys.executable, "-m", "qsdk", "eval", *files, "--against", MODEL, "--json", *TEXTS[text]]
        write_text(kept, subprocess.check_output(command, text=True))
    return {Path(row["model"]).name: row for row in json.loads(kept.read_text())["models"]}


@torch.no_grad()
def beside_llama_cpp(file: Path) -> float:
    """The KL divergence between qsdk's and llama.cpp's predictions from one file. llama.cpp has 8-bit activations."""
    with contextlib.closing(llama_cpp.Llama(str(file), n_ctx=256, logits_all=True, verbose=False)) as theirs:
        ids = theirs.tokenize(default_text()[:4000].encode())[:256]
        theirs.eval(ids)
    ours = qsdk.load_pretrained(file, torch.float32)(torch.tensor([ids])).logits[0].log_softmax(-1)
    other = torch.from_numpy(theirs.scores[: len(ids)]).log_softmax(-1)
    return (ours.exp() * (ours - other)).sum(-1).mean().item()


def plot(results: dict[str, dict[str, Row]], path: Path) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    for panel, (text, rows) in zip(figure.subplots(1, len(results), sharey=True), results.items(), strict=True):
        for series, pattern in SERIES.items():
            own = [rows[pattern.format(mix)] for mix in MIXES]
            sizes, means = [row["file_bytes"] / 1e6 for row in own], [row["kl"]["mean"] for row in own]
            panel.errorbar(sizes, means, [row["kl"]["error"] for row in own], fmt="o-", label=series)
        panel.set(title=f"{MODEL.partition('/')[2]}, on {text}", yscale="log", ylabel="KL divergence")
        panel.set_xticks(sizes, [f"{size:,.0f} MB\n{mix}" for size, mix in zip(sizes, MIXES, strict=True)])
        panel.grid(alpha=0.3, which="both")
        panel.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the files, which take 9 GB")
    parser.add_argument("--plot", type=Path, help="a PNG file to write")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    write_files(arguments.folder)
    results = {text: measure(arguments.folder, text) for text in TEXTS}
    for text, rows in results.items():
        for mix in MIXES:
            theirs, ours = (rows[pattern.format(mix)] for pattern in SERIES.values())
            both = (
                "{file_bytes:,} bytes, KL {kl[mean]:.4f} +- {kl[error]:.4f}".format(**row) for row in (theirs, ours)
            )
            print(f"{mix}, {text}:", " against ".join(both), f"= {ours['kl']['mean'] / theirs['kl']['mean']:.2f}")
    if arguments.plot:
        plot(results, arguments.plot)
    for name in (*(f"qsdk-{mix}.gguf" for mix in MIXES), "Q4_K_M.gguf"):
        print(f"{name} in llama.cpp: KL {beside_llama_cpp(arguments.folder / name):.4f} from qsdk's predictions")


if __name__ == "__main__":
    main()
