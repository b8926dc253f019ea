"""Keeps what a backward pass will need in a file, so that memory does not grow with a model's depth."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._files import writing_to
from qsdk._memory import release_freed_memory

_WORTH_SPILLING, _BETWEEN_RELEASES = 2**16, 2**27  # bytes


@contextlib.contextmanager
def activations_spilled(model: nn.Module) -> Iterator[Callable[[], object]]:
    """For tensors on the CPU. What it yields is to be called between passes, and lets the next reuse the file."""
    lasting = {t.untyped_storage().data_ptr() for t in (*model.parameters(), *model.buffers()) if _is_plain(t)}
    end = 0

    def write(tensor: Tensor) -> Callable[[], Tensor]:
        nonlocal end
        storage = tensor.untyped_storage() if _is_plain(tensor) else None
        if storage is None or storage.nbytes() < _WORTH_SPILLING or storage.data_ptr() in lasting:
            return tensor.detach().detach  # the first call parts it from its graph, which would never be freed
        file.seek(start := end)
        end += file.write(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy().data)
        _release_now_and_then(start, end)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return functools.partial(read, start, end - start, tensor.dtype, *layout)

    def read(start: int, size: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], at: Any) -> Tensor:
        data = torch.empty(size, dtype=torch.uint8, device="cpu")
        _release_now_and_then(start, start + size)
        file.seek(start)
        file.readinto(data.numpy().data)
        return data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), at, shape, strides)

    def rewind() -> None:
        nonlocal end
        end = 0

    hooks = torch.autograd.graph.saved_tensors_hooks(write, lambda load: load())
    with writing_to(tempfile.gettempdir()), tempfile.TemporaryFile() as file, hooks:
        yield rewind


def _release_now_and_then(start: int, end: int) -> None:
    """Not always, since what is released must be faulted in again."""
    if start // _BETWEEN_RELEASES != end // _BETWEEN_RELEASES:
        release_freed_memory()


def _is_plain(tensor: Tensor) -> bool:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    return ordinary and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested)
