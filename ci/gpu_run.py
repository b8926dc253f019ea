"""Conformance, tuning and the benchmark on this machine's GPU, from a clone, within ten minutes.

    python ci/gpu_run.py FOLDER

It needs only torch and Triton, and installs nothing into their environment. pip puts whichever of qsdk's few
small dependencies are missing in a temporary folder; with no network, set PIP_NO_INDEX=1 and PIP_FIND_LINKS.
"""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEPENDENCIES = ("pluggy", "safetensors", "numpy", "typer", "rich")
SECONDS = 580
SHAPES = ("--shape", "4096x4096", "--shape", "8192x8192", "--shape", "28672x8192")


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
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (site, ROOT / "core", ROOT / "backends")))


def qsdk(seconds: float, output: Path | None, *arguments: object) -> bool:
    """Whether the command passed in time. What it prints goes to `output`, if it finishes."""
    command = list(map(str, arguments))
    print(f"== qsdk {' '.join(command)}", flush=True)
    stdout = subprocess.PIPE if output else None
    with subprocess.Popen([sys.executable, "-m", "qsdk", *command], stdout=stdout, start_new_session=True) as process:
        try:
            printed, _ = process.communicate(timeout=max(1, seconds))
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)  # its workers too
            if isinstance(stop, KeyboardInterrupt):
                raise
            print(f"stopped after {seconds:.0f} s; Triton keeps what it compiled, so another run gets further")
            return False
    if output and process.returncode == 0:
        output.write_bytes(printed)
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the reports go")
    folder, deadline = parser.parse_args().folder.resolve(), time.monotonic() + SECONDS
    backend, jobs = detect(), min(len(os.sched_getaffinity(0)), 12)
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(QSDK_TILES=str(folder), OMP_NUM_THREADS="1")

    def left(reserved: float = 0) -> float:
        return deadline - time.monotonic() - reserved

    with tempfile.TemporaryDirectory() as site:
        install(Path(site))
        # The suite's time is mostly compiling: over a thousand kernels, of which the required set needs a fifth.
        cases = ["--required"] * (jobs < 8)
        bench = ("bench", "--backend", backend, *SHAPES, "--rows", "1,4,16,64,256,1024,4096", "--rounds", 3, "--json")
        suite = ("conformance", "--backend", backend, "-j", jobs, "--timeout", 120, *cases)
        graphs = ["--graphs"] * (backend != "xpu")
        passed = [
            qsdk(left(270), None, *suite, "--report", folder / f"{backend}.json"),
            qsdk(left(120), None, "bench", "--backend", backend, *SHAPES[:4], "--tune", "--rows", 1, "--peers", "none"),
            qsdk(left(), folder / "bench-bf16.json", *bench, *graphs),  # torch's int4 kernel takes only bfloat16
            qsdk(left(), folder / "bench-fp16.json", *bench, *graphs, "--dtype", "fp16"),
            qsdk(left(), folder / "bench-bf16-eager.json", *bench),
        ]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
