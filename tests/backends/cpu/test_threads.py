"""The cpu backend borrows torch's threads: through torch_parallel_for, or before torch 2.10 through GOMP_parallel."""

import json
import sys

import pytest

from qsdk_backends.cpu.calls import cpu_quota
from support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.native]
PROGRAM = """
import pathlib, time, torch, qsdk

def busy():  # each thread's user time, in ticks
    files = pathlib.Path("/proc/self/task").glob("*/stat")
    return {file: int(file.read_text().rpartition(")")[2].split()[11]) for file in files}

def workers(threads):
    torch.set_num_threads(threads)
    time.sleep(0.25)  # a caller whose helper came late works alone for up to 0.2 s
    before = busy()
    with qsdk.use_backend("cpu", strict=True):
        qsdk.linear(x, weight)
    spent = [total - before.get(task, 0) for task, total in busy().items()]
    return sum(share > 0.1 * sum(spent) for share in spent)

# One long product: on a busy machine, short ones are rightly left to the caller.
weight, x = qsdk.quantize(torch.randn(4096, 4096)), torch.randn(512, 4096)
print([max(workers(threads) for _ in range(5)) for threads in (1, 2)])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_product_runs_on_as_many_threads_as_torch_has():
    # An idle thread must sleep, or its spinning would pass for work.
    assert json.loads(run_python("-c", PROGRAM, OMP_WAIT_POLICY="passive", KMP_BLOCKTIME=0).stdout) == [1, 2]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 2**31),
    ],
)
def test_a_containers_quota_limits_the_threads(files, cores, tmp_path):
    for name, text in {**files, "own": "0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path, tmp_path / "own") == cores
