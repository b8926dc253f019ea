"""Stacks of experts: [E, N, K], where each tensor of an [N, K] weight gains a first dimension."""

import dataclasses
from collections.abc import Iterable, Sequence

import torch

from qsdk._errors import MismatchError
from qsdk._spec.format import Format, GroupedFormat
from qsdk._spec.weight import QuantizedWeight, empty_weight


def common_format(formats: Sequence[Format]) -> Format:
    """One that can hold them all. They may differ in having zero points or a permutation, and in nothing else."""
    changes: dict[str, object] = {}
    if all(isinstance(format, GroupedFormat) for format in formats):
        changes["permuted"] = any(format.permuted for format in formats)
        if len({(format.zeros, format.zero_point) for format in formats}) > 1:  # type: ignore[attr-defined]
            changes.update(zeros=True, zero_point=0)
    first, *others = (dataclasses.replace(format, **changes) for format in dict.fromkeys(formats))  # type: ignore[arg-type]
    for other in others:
        if other != first:
            raise MismatchError(f"{first} and {other} cannot share one format")
    return first


def widened(weight: QuantizedWeight, format: Format) -> QuantizedWeight:
    """The same values in a `common_format`."""
    tensors = dict(weight.tensors)
    if "zeros" in format.parts and "zeros" not in tensors:
        assert isinstance(weight.format, GroupedFormat)
        tensors["zeros"] = torch.full_like(weight.part("scales"), weight.format.zero_point, dtype=torch.uint8)
        tensors["zeros"][-1, :, (format.shape[0] - 1) % tensors["zeros"].shape[-1] + 1 :] = 0  # padding
    if format.permuted and "permutation" not in tensors:
        tensors["permutation"] = torch.arange(format.shape[1], dtype=torch.int32, device=weight.device)
    return QuantizedWeight(format, tensors, weight.dtype)


@torch.inference_mode(False)
def stack(experts: Iterable[QuantizedWeight], count: int, format: Format | None = None) -> QuantizedWeight:
    """Takes the experts one at a time, so that they are never all held twice. `format` is their common one."""
    result = None
    for index, expert in enumerate(experts):
        format = format or expert.format
        result = result or empty_weight(dataclasses.replace(format, experts=count), expert.dtype, expert.device)
        for name, tensor in widened(expert, format).tensors.items():
            result.tensors[name][index] = tensor
    assert result is not None
    return result
