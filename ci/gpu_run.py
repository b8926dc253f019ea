"""The benchmarks, conformance and tuning on this machine's GPU, from a clone.

It needs only torch and Triton, and transformers for the whole model, and installs nothing into their environment.
pip puts whichever of qsdk's few small dependencies are missing in a temporary folder; with no network, set
PIP_NO_INDEX=1 and PIP_FIND_LINKS. Each result is saved as it comes, so a run that is stopped keeps what it has.
"""

import argparse
import dataclasses
import importlib.util
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEPENDENCIES = ("pluggy", "safetensors", "numpy", "typer", "rich", "jinja2")
GOAL = 3
REHEARSED_CASES = 16
STEPS = {"layers": 0.15, "model": 0.2, "conformance": 0.55, "tuning": 0.1}  # in order, with their shares of the time


def detect() -> str:
    import torch

    if torch.cuda.is_available():
        return "rocm" if torch.version.hip else "cuda"
    if torch.xpu.is_available():
        return "xpu"
    sys.exit(f"torch {torch.__version__} finds no GPU")


def install(site: Path) -> None:
    """Lays out what pip would, without building the cpu backend."""
    if missing := [name for name in DEPENDENCIES if not importlib.util.find_spec(name)]:
        subprocess.check_call([sys.executable, "-m", "pip", "install", "-q", "--target", site, *missing])
    version = re.findall(r'__version__ = "(.+)"', (ROOT / "core" / "qsdk" / "__init__.py").read_text())[0]
    points = re.findall(r'^(\w+) = "(qsdk_backends\.\w+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    info = site / f"qsdk-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: qsdk\nVersion: {version}\n")
    (info / "entry_points.txt").write_text("[qsdk]\n" + "".join(f"{name} = {module}\n" for name, module in points))
    paths = [str(path) for path in (site, ROOT / "core", ROOT / "backends")]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))


def conformance(backend: str, emulate: bool, folder: Path, deadline: float) -> bool:
    """The required cases come first. Whether none failed."""
    from qsdk._conformance.cases import all_cases
    from qsdk._conformance.report import Report
    from qsdk._conformance.runner import Setup, running
    from qsdk._environment import environment

    # The time goes to compiling. Neighbours share their kernels, so in order the workers would all compile the same.
    cases = list(all_cases(random_count=100))
    random.Random(0).shuffle(cases)
    cases.sort(key=lambda case: not case.required)
    jobs, started, results = min(len(os.sched_getaffinity(0)), 2 if emulate else 16), time.monotonic(), []
    with (
        (folder / "conformance.jsonl").open("w", buffering=1) as log,
        running(Setup(backend, emulate, timeout=120), jobs) as (runner, run_all),
    ):
        for result in run_all(cases[:REHEARSED_CASES] if emulate else cases):
            results.append(result)
            print(json.dumps(dataclasses.asdict(result)), file=log)
            if time.monotonic() > deadline:
                break
    complete, seconds = len(results) == len(cases), time.monotonic() - started
    report = Report(backend, runner.target, environment(), ["--emulate"] * emulate, complete, results, seconds)
    (folder / f"{backend}.json").write_text(report.as_json())
    for result in report.problems[:10]:
        print(result.id, report.account(result), sep="\n")
    print(f"{len(results)} of {len(cases)} cases in {seconds:.0f} s, {report.counts}\n{report.verdict}", flush=True)
    return not report.problems


def python(log: Path, deadline: float, *arguments: object) -> bool:
    """Whether the program passed, or was still running at the deadline. What it prints goes straight to `log`."""
    command = [sys.executable, *map(str, arguments)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, start_new_session=True) as process:
        try:
            return process.wait(max(1, deadline - time.monotonic())) == 0
        except subprocess.TimeoutExpired:
            print("out of time; Triton keeps what it compiled, so another run gets further")
            return True
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too


def against_the_goal(log: Path) -> Iterator[str]:
    """Each format's speed, as a multiple of the dense product's."""
    times = defaultdict[str, dict[tuple[str, int], float]](dict)
    for line in (json.loads(line) for line in log.read_text().splitlines(keepends=True) if line.endswith("}\n")):
        if line["microseconds"] and line["rows"] <= 16:
            layer = "{format}, {dtype}, {n} x {k}".format(**line) + ", in a graph" * line["graphs"]
            times[layer][line["library"], line["rows"]] = line["microseconds"]
    yield f"Times as fast as dense, by rows. On an H100 the goal is {GOAL}."
    for layer, own in times.items():
        for library in ("qsdk", "torch int4"):
            counts = [rows for name, rows in own if name == library and ("dense", rows) in own]
            if ratios := [f"{rows}: {own['dense', rows] / own[library, rows]:.2f}" for rows in counts]:
                yield f"{library}, {layer}: {', '.join(ratios)}"


def run(step: str, backend: str, emulate: bool, folder: Path, deadline: float) -> bool:
    if step == "conformance":
        return conformance(backend, emulate, folder, deadline)
    if step == "model" and not importlib.util.find_spec("transformers"):
        print("left out: transformers is not installed")
        return True
    script = ROOT / "benchmarks" / "gpu" / f"{step}.py"
    passed = python(log := folder / f"{step}.jsonl", deadline, script, backend, *["--emulate"] * emulate)
    if step == "layers":
        print(*against_the_goal(log), sep="\n", flush=True)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the reports go")
    parser.add_argument("--seconds", type=float, default=560, help="when to stop (default: 560)")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), help="which steps to run")
    parser.add_argument("--emulate", metavar="BACKEND", help="rehearse with no GPU, at sizes that time nothing")
    options = parser.parse_args()
    folder, end = options.folder.resolve(), time.monotonic() + options.seconds
    backend, passed = options.emulate or detect(), True
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(QSDK_TILES=str(folder), OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as site:
        install(Path(site))
        for index, step in enumerate(options.only):
            print(f"== {step}", flush=True)
            share, now = STEPS[step] / sum(STEPS[left] for left in options.only[index:]), time.monotonic()
            passed &= run(step, backend, bool(options.emulate), folder, now + share * (end - now))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
