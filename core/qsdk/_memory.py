import ctypes
import sys


def release_freed_memory() -> None:
    """glibc keeps freed scratch that lies between lasting tensors: a tenth of a model, by the end of a load."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
