import contextlib
import ctypes
import mmap
import sys
from pathlib import Path

import torch

from qsdk._errors import require

_HUGE_PAGE = 2**21


def free_memory(device: torch.device) -> int:
    """On the host, pages of files count as free, since the system gives them back."""
    if ask := getattr(getattr(torch, device.type, None), "mem_get_info", None):
        return ask(device)[0]
    psutil, group = require("psutil", "sizing the cache"), Path("/sys/fs/cgroup")
    free, process = psutil.virtual_memory().available, psutil.Process()
    with contextlib.suppress(OSError, ValueError):  # a container may have less
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(stat["anon"]))
    if sys.platform == "linux":  # and so may a process, by ulimit
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free = min(free, limit - taken)
    return free


def release_freed_memory() -> None:
    """glibc keeps freed scratch that lies between lasting tensors: a tenth of a model, by the end of a load."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def use_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be filled. Where the system leaves it to us, this saves most of the page faults."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
