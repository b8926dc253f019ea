"""The cpu backend borrows torch's threads where torch lends them, and otherwise starts its own."""

import json
import os

import pytest

from qsdk_backends.cpu.calls import cpu_quota
from support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.native]
START = """
import concurrent.futures, os, sys, time, psutil, torch, qsdk
from qsdk_backends.cpu import library

if sys.argv[1] == "own":
    library._torchs_loops = lambda: [None, None]
qsdk.set_backend("cpu")
"""
WORKERS = """
def busy():
    return {thread.id: thread.user_time for thread in psutil.Process().threads()}

def workers(threads):
    torch.set_num_threads(threads)
    time.sleep(0.25)  # a caller whose helper came late works alone for up to 0.2 s
    before = busy()
    qsdk.linear(x, weight)
    spent = [total - before.get(thread, 0) for thread, total in busy().items()]
    return sum(share > 0.1 * sum(spent) for share in spent)

# One long product: on a busy machine, short ones are rightly left to the caller.
weight, x = qsdk.quantize(torch.randn(2048, 2048)), torch.randn(32, 2048)
while (start := time.process_time(), qsdk.linear(x, weight), time.process_time() < start + 0.15)[2]:
    x = torch.cat([x, x])
print([max(workers(threads) for _ in range(4)) for threads in (1, 2, 1)])
"""
CALLERS = """
weight, x = qsdk.quantize(torch.randn(1024, 256)), torch.randn(4, 256)
torch.set_num_threads(1)
expected = qsdk.linear(x, weight).tolist()

def is_right(threads):
    torch.set_num_threads(threads)
    return all(qsdk.linear(x, weight).tolist() == expected for _ in range(20))

with concurrent.futures.ThreadPoolExecutor(3) as pool:
    assert all(pool.map(is_right, (2, 4, 3) * 3))
"""
FORK = """
if not (child := os.fork()):
    os._exit(not (is_right(2) and psutil.Process().num_threads() > 1))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("pool", ["torch", "own"])
def test_a_product_runs_on_as_many_threads_as_torch_has(pool):
    pytest.importorskip("psutil")
    # An idle thread must sleep, or its spinning would pass for work.
    done = run_python("-c", START + WORKERS, pool, OMP_WAIT_POLICY="passive", KMP_BLOCKTIME=0)
    assert json.loads(done.stdout) == [1, 2, 1]


def test_its_own_threads_serve_several_callers():
    pytest.importorskip("psutil")
    run_python("-c", START + CALLERS, "own", OMP_NUM_THREADS=1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has none")
def test_a_forked_child_starts_threads_of_its_own():
    pytest.importorskip("psutil")
    run_python("-c", START + CALLERS + FORK, "own", OMP_NUM_THREADS=1)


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
