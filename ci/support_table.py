"""Writes the support table in docs/backends.md from the conformance summaries in docs/reports.

qsdk conformance --backend cpu --report cpu-avx2.json
python ci/support_table.py cpu-avx2.json    keeps its summary, as this commit's, and rewrites the table
python ci/support_table.py --under=wine cpu-avx2-windows.json    for a run that had an emulator around it
python ci/support_table.py --check          fails if the table is not what the summaries give
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parent.parent / "docs"
PAGE, REPORTS = DOCS / "backends.md", DOCS / "reports"
WEIGHTS = {
    "NF4": ("nf4", "bnb"),
    "int4, int8": ("int4", "int8", "int4-asym", "int8-asym"),
    "2, 3 bits": ("int2", "int3"),
    "MXFP4": ("mxfp4",),
    "FP8, NVFP4": ("fp8", "fp8-block", "nvfp4"),
    "act-order": ("gptq", "gptq8"),
    "K-quants": ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k"),
    "IQ1 to IQ3": ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
    "VPTQ": ("vptq", "vptq-65536", "vptq-everything"),
}


def row(name: str, report: dict[str, Any]) -> list[str]:
    def served(weights: tuple[str, ...], columns: tuple[str, ...] = ("gemv", "matmul")) -> str:
        """A sample may have only some of them."""
        found = {report["support"].get(weight, {}).get(column) for weight in weights for column in columns}
        return " / ".join(sorted(filter(None, found))) or "not run"

    counts = ", ".join(f"{count} {status}" for status, count in report["counts"].items() if count)
    system = report["environment"]["system"].replace("AMD64", "x86_64")
    return [
        name,
        system,
        report["verification"],
        report["commit"],
        counts,
        *map(served, WEIGHTS.values()),
        served(("nf4",), ("experts",)),
    ]


def table() -> str:
    header = ["Backend", "System", "Verified", "Commit", "Cases", *WEIGHTS, "Experts"]
    files = sorted(REPORTS.glob("*.json"), key=lambda file: file.stem)
    rows = [row(" ".join(file.stem.split("-")[:2]), json.loads(file.read_text())) for file in files]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (header, ["---"] * len(header), *rows))


def main(*arguments: str) -> None:
    emulator = next((word.removeprefix("--under=") for word in arguments if word.startswith("--under=")), None)
    for file in (Path(argument) for argument in arguments if not argument.startswith("--")):
        summary = {key: value for key, value in json.loads(file.read_text()).items() if key != "cases"}
        summary["commit"] = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
        if emulator:
            summary["verification"] = f"under {emulator}"
        REPORTS.mkdir(exist_ok=True)
        (REPORTS / file.name).write_text(json.dumps(summary, indent=1) + "\n")
    old = PAGE.read_text()
    new = re.sub(r"(?<=<!-- support table -->\n).*?(?=<!-- end)", lambda _: table(), old, flags=re.DOTALL)
    if "--check" not in arguments:
        PAGE.write_text(new)
    elif new != old:
        sys.exit("the support table is out of date; run python ci/support_table.py")


if __name__ == "__main__":
    main(*sys.argv[1:])
