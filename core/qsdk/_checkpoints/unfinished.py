"""A download may take the file's full size at once, and fill it in later. Until then its end is zeros."""

import itertools
import operator
from collections.abc import Iterable
from pathlib import Path

from qsdk._checkpoints.stored import Stored
from qsdk._errors import CheckpointError

_LEAST_ZEROS = 4096  # bytes
_CHUNK = 2**20
_LEAST_ROW = 128  # bytes; a shorter last dimension is a block, and not a row
_SLACK = 8  # bytes of a row's last values that may be zero by chance


def check_finished(file: Path, tensors: Iterable[Stored]) -> None:
    """A model's own zeros, such as unused rows, begin with a row and stay in one matrix."""
    start = zeros_begin(file)
    if (count := file.stat().st_size - start) < _LEAST_ZEROS:
        return
    ends = ((tensor, tensor.offset + tensor.nbytes - start) for tensor in tensors if tensor.offset is not None)
    touched = [(tensor, zeros) for tensor, zeros in ends if zeros > 0]
    cut = [tensor for tensor, zeros in touched if zeros < tensor.nbytes and zeros % _row_bytes(tensor) > _SLACK]
    weights = [tensor for tensor, zeros in touched if zeros > _SLACK and not tensor.name.endswith("bias")]
    spread = len(weights) > 1 and any(len(tensor.shape) > 1 for tensor in weights)
    if cut or (spread and file.stem != "adapter_model"):  # some adapters are all zeros until they are trained
        first = min(cut or weights, key=lambda tensor: tensor.offset or 0)
        raise CheckpointError(
            f"{file} ends in {count} zero bytes, from tensor {first.name} on, as an unfinished download does; "
            "download it again"
        )


def zeros_begin(file: Path) -> int:
    """The offset from which it has nothing else."""
    end, size = file.stat().st_size, _LEAST_ZEROS
    with file.open("rb", buffering=0) as stream:
        while end:
            start = stream.seek(max(0, end - size))
            if data := stream.read(end - start).rstrip(b"\0"):
                return start + len(data)
            end, size = start, _CHUNK
    return 0


def _row_bytes(tensor: Stored) -> int:
    sizes = itertools.accumulate(reversed(tensor.shape), operator.mul, initial=tensor.dtype.itemsize)
    return next((size for size in sizes if size >= _LEAST_ROW), tensor.nbytes)
