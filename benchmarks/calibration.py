"""KL divergence at 4.5 bits a weight on SmolLM2, for qsdk and its peers, with every linear layer but the head packed.

It needs bitsandbytes and auto-round, and llama.cpp's commands on the PATH. It takes about 25 minutes on two
cores. Each checkpoint stays in the folder, so a run that was stopped goes on where it was.
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import calibration_peers as peers
import torch

import qsdk
from qsdk._files import staged
from qsdk._integrations.transformers import samples as writing

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Entry(NamedTuple):
    series: str
    label: str
    file: str
    write: Callable[[Path], None]
    bits: Callable[[Path], float] | None = None  # where `qsdk eval` would count others


def ours(path: Path, **options: Any) -> None:
    qsdk.load_pretrained(MODEL, **options).save_pretrained(path)


def entries(folder: Path) -> list[Entry]:
    if not (file := folder / "samples.pt").exists():
        draft = qsdk.QuantizationConfig(layers={"lm_head": "int8"})
        with mock.patch.object(writing, "LENGTH", 64):  # the peers' data
            torch.save(writing.written_by(qsdk.load_pretrained(MODEL, quantize=draft, activations="int8"), 0), file)
    samples, bound = torch.load(file, weights_only=True), functools.partial
    return [
        Entry("bitsandbytes", "NF4", "bitsandbytes", bound(peers.bitsandbytes_nf4, MODEL), lambda _: 4.5),
        Entry("AutoRound", "4 bits", "auto-round-4", bound(peers.auto_round, MODEL, samples, 4), lambda _: 4.5),
        Entry(
            "llama.cpp",
            "IQ4_NL",
            "IQ4_NL.gguf",
            bound(peers.llama_cpp, MODEL, samples, "IQ4_NL", folder),
            peers.gguf_bits,
        ),
        Entry("qsdk, not calibrated", "nf4", "nf4", bound(ours, quantize="nf4")),
        Entry("qsdk, calibrated", "nf4", "nf4-self", bound(ours, calibration="self")),
    ]


def measure(folder: Path, chosen: list[Entry], text: Path | None) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "qsdk", "eval", *(folder / entry.file for entry in chosen), "--against", MODEL]
    command += ["--tokenizer", MODEL, "--json", *(["--text", text] if text else [])]
    _, *rows = json.loads(subprocess.check_output([*map(str, command)]))["models"]
    for entry, row in zip(chosen, rows, strict=True):
        row.update(entry=entry, bits=entry.bits(folder / entry.file) if entry.bits else row["bits_per_weight"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints, which take 3 GB")
    parser.add_argument("--text", type=Path, help="to measure on, in place of qsdk eval's own")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for entry in (chosen := entries(arguments.folder)):
        if not (path := arguments.folder / entry.file).exists():
            start = time.perf_counter()
            with staged(path) as draft:
                entry.write(draft)
            print(f"{entry.file} took {time.perf_counter() - start:.0f} s", flush=True)
    for row in measure(arguments.folder, chosen, arguments.text):
        figures = "{bits:.2f} bits, KL {kl[mean]:.4f} +- {kl[error]:.4f}, same top token {top1[mean]:.1%}".format(**row)
        print(f"{row['entry'].series} {row['entry'].label}: {figures}")


if __name__ == "__main__":
    main()
