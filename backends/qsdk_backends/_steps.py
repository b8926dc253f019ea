"""The fused steps on a GPU, where all that lies between two products is one launch. Triton and Metal share this."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qsdk.backend import ComposedSteps
from qsdk.backend import steps as spec

GATED_COLUMNS = 1024  # for one program
# Takes a kernel's name, its grid, its tensors, and then its integers and its floats by name.
Launcher = Callable[[str, tuple[int, int], Sequence[Tensor | None], dict[str, int], dict[str, float]], None]


class KernelSteps(ComposedSteps):
    def __init__(self, steps: Sequence[spec.Step], launch: Launcher) -> None:
        super().__init__(steps)
        self._launch = launch

    def add_and_norm(
        self, x: Tensor, update: Tensor | None, post_norm: spec.Norm | None, norm: spec.Norm
    ) -> tuple[Tensor, Tensor]:
        summed, normed, width = None if update is None else torch.empty_like(x), torch.empty_like(x), x.shape[-1]
        tensors = x, update, _weight(post_norm), _weight(norm), summed, normed
        reals = _reals("post", post_norm) | _reals("norm", norm)
        self._launch("add_and_norm", (x.numel() // width, 1), tensors, {"width": width}, reals)
        return x if summed is None else summed, normed

    def rotate(self, step: spec.Attention, queries: Tensor, keys: Tensor, values: Tensor, past: spec.Past) -> Tensor:
        batch, heads, tokens, size = queries.shape
        out = queries.new_empty(batch, tokens, heads, size)
        tensors = (
            *map(memory_of, (queries, keys, values)), _weight(step.query_norm), _weight(step.key_norm),
            past.cos, past.sin, past.places, out, memory_of(past.keys), memory_of(past.values),
        )  # fmt: skip
        joined = size * (heads + 2 * step.key_heads) * (len(step.inputs) == 1)
        sizes = {
            **cache_sizes(queries, past), "turned": past.cos.shape[-1], "angle_rows": len(past.cos) * tokens,
            "query_stride": joined or heads * size, "key_stride": joined or step.key_heads * size,
        }  # fmt: skip
        reals = _reals("query", step.query_norm) | _reals("key", step.key_norm)
        self._launch("rotate_heads", (batch * tokens, heads + step.key_heads), tensors, sizes, reals)
        return out.transpose(1, 2)

    def gate(self, gate: spec.Gate, g: Tensor, up: Tensor) -> Tensor:
        out, width, rows = g.new_empty(g.shape), g.shape[-1], g.view(-1, g.shape[-1])
        sizes = {"width": width, "row_stride": rows.stride(0), "column_stride": rows.stride(1)}
        reals = {"slope": gate.slope, "cubic": gate.cubic, "limit": gate.limit, "offset": gate.offset}
        grid = len(rows), -(-width // GATED_COLUMNS)
        self._launch("gate", grid, (memory_of(g), memory_of(up), out), sizes, reals)
        return out


def cache_sizes(queries: Tensor, past: spec.Past) -> dict[str, int]:
    (_, heads, tokens, size), (batch_stride, head_stride, _, _) = queries.shape, past.keys.stride()
    sizes = {"tokens": tokens, "heads": heads, "size": size, "length": past.keys.shape[2]}
    return sizes | {"batch_stride": batch_stride, "head_stride": head_stride}


def memory_of(view: Tensor) -> Tensor:
    """From its first element to its last, as one contiguous run."""
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.as_strided((last + 1,), (1,))


def _weight(norm: spec.Norm | None) -> Tensor | None:
    return norm.weight.contiguous() if norm else None


def _reals(name: str, norm: spec.Norm | None) -> dict[str, float]:
    return {f"{name}_epsilon": norm.epsilon if norm else 0.0, f"{name}_offset": norm.offset if norm else 0.0}
