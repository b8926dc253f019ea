"""A decoder on a GPU, where the norms, the rotation and the gate are one launch each. Triton and Metal share this."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qsdk.backend import ComposedDecoder, Decoder, Limits
from qsdk.backend import steps as spec

GATED_COLUMNS = 1024  # for one program
# Takes a kernel's name, its grid, its tensors, and then its integers and its floats by name.
Launcher = Callable[[str, tuple[int, int], Sequence[Tensor | None], dict[str, int], dict[str, float]], None]


class KernelDecoder(ComposedDecoder):
    def __init__(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits, launch: Launcher) -> None:
        super().__init__(decoder, cache_dtype, limits)
        self._launch = launch

    def add_and_norm(
        self, x: Tensor, update: Tensor | None, post_norm: spec.Norm | None, norm: spec.Norm | None
    ) -> tuple[Tensor, Tensor]:
        if update is None and norm is None:
            return x, x
        summed, normed, width = None if update is None else torch.empty_like(x), torch.empty_like(x), x.shape[-1]
        tensors = x, update, _weight(post_norm), _weight(norm), summed, normed
        reals = _reals("post", post_norm) | _reals("norm", norm)
        self._launch("add_and_norm", (x.numel() // width, 1), tensors, {"width": width}, reals)
        return x if summed is None else summed, normed

    def rotate(self, step: spec.Attention, queries: Tensor, keys: Tensor | None, angles: Tensor) -> tuple[Tensor, ...]:
        key_heads = 0 if keys is None else step.key_heads
        keys = queries[:, :1] if keys is None else keys  # which is then never read
        turned = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
        tensors = memory_of(queries), memory_of(keys), _weight(step.query_norm), _weight(step.key_norm), angles, *turned
        sizes = {"heads": step.heads, "key_heads": key_heads, "size": step.head_size, "pairs": angles.shape[2]}
        sizes |= {"query_stride": queries.stride(0), "key_stride": keys.stride(0)}
        reals = _reals("query", step.query_norm) | _reals("key", step.key_norm)
        self._launch("rotate_heads", (len(queries), step.heads + key_heads), tensors, sizes, reals)
        return turned if key_heads else turned[:1]

    def gate(self, gate: spec.Gate, g: Tensor, up: Tensor) -> Tensor:
        out, width, rows = g.new_empty(g.shape), g.shape[-1], g.view(-1, g.shape[-1])
        sizes = {"width": width, "row_stride": rows.stride(0), "column_stride": rows.stride(1)}
        reals = {"slope": gate.slope, "cubic": gate.cubic, "limit": gate.limit, "offset": gate.offset}
        grid = len(rows), -(-width // GATED_COLUMNS)
        self._launch("gate", grid, (memory_of(g), memory_of(up), out), sizes, reals)
        return out


def other_dtypes(decoder: Decoder) -> str | None:
    """A reason to decline, since the kernels read every dense tensor in one dtype."""
    alike = all(norm.weight.dtype == decoder.dtype for norm in spec.parts_of(decoder, spec.Norm))
    return None if alike else "one of its norms is of another dtype"


def memory_of(view: Tensor) -> Tensor:
    """From its first element to its last, as one contiguous run."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.as_strided((last + 1,), (1,))


def _weight(norm: spec.Norm | None) -> Tensor | None:
    return norm.weight.contiguous() if norm else None


def _reals(name: str, norm: spec.Norm | None) -> dict[str, float]:
    return {f"{name}_epsilon": norm.epsilon if norm else 0.0, f"{name}_offset": norm.offset if norm else 0.0}
