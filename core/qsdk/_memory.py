import contextlib
import ctypes
import mmap
import sys
import threading
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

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


def use_huge_pages(tensor: Tensor) -> Tensor:
    """For memory that is about to be filled. Where the system leaves it to us, this saves most of the page faults, and
    then some hundredths of the time that it takes to stream through it."""
    if sys.platform == "linux" and type(tensor) is Tensor and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        end = (tensor.data_ptr() + tensor.nbytes) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(0, end - start)), mmap.MADV_HUGEPAGE)
    return tensor


class Shelf:
    """One run of huge pages for tensors that are each too small to fill them. Any thread may use it."""

    LARGEST = 16 * _HUGE_PAGE  # bytes of a weight that gains by it

    def __init__(self, sizes: Iterable[int]) -> None:
        """Of all the tensors that it will be given."""
        self._left = use_huge_pages(torch.empty(sum(map(_whole_lines, sizes)), dtype=torch.uint8, device="cpu"))
        self._lock = threading.Lock()

    def copy_of(self, tensor: Tensor) -> Tensor:
        with self._lock:
            own, self._left = self._left.tensor_split([_whole_lines(tensor.nbytes)])
        return own[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _whole_lines(size: int) -> int:
    return size + -size % 64
