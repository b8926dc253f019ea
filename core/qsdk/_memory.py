import ctypes
import mmap
import sys

_HUGE_PAGE = 2**21


def release_freed_memory() -> None:
    """glibc keeps freed scratch that lies between lasting tensors: a tenth of a model, by the end of a load."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def use_huge_pages(address: int, size: int) -> None:
    """For memory that is about to be filled. Where the system leaves it to us, this saves most of the page faults."""
    start, end = -(-address // _HUGE_PAGE) * _HUGE_PAGE, (address + size) // _HUGE_PAGE * _HUGE_PAGE
    if sys.platform == "linux" and start < end:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)
