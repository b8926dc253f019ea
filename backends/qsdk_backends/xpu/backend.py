"""Prepared int4 weights go to oneDNN. The Triton kernels read its layout too, and serve whatever it cannot."""

import threading
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from qsdk.backend import Call, GroupedFormat, QuantizedWeight, tile, untile
from qsdk_backends._triton import launch
from qsdk_backends._triton.arguments import constants
from qsdk_backends._triton.backend import TritonBackend
from qsdk_backends._triton.gpu import Gpu

_flag_lock = threading.Lock()
_onednn: Any = torch.backends.mkldnn


class XpuBackend(TritonBackend):
    runtime = torch.xpu
    tile_file = Path(__file__).with_name("tiles.json")

    def inspect(self, index: int) -> Gpu:
        facts = self.runtime.get_device_properties(index)
        # Without matrix units, Intel's Triton has been seen to widen bfloat16 by way of float16, which overflows.
        return Gpu(facts.name, "xe", facts.gpu_subslice_count, bfloat16=facts.has_subgroup_matrix_multiply_accumulate)

    def supports(self, call: Call) -> Literal[True] | str:
        format = call.format
        if call.kernel == "prepare":
            if not isinstance(format, GroupedFormat) or format.bits != 4 or format.features - {"zeros", "permutation"}:
                return "oneDNN takes 4-bit integers"
            if format.group_size % 32 or format.shape[1] % format.group_size or format.shape[0] % 16:
                return "oneDNN takes whole groups in multiples of 32, and N in multiples of 16"
            if call.dtype == torch.float32 or format.parts["scales"].dtype != call.dtype:
                return "oneDNN would round both the scale and the weight to the input's dtype"
        return super().supports(call)

    def prepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        format, tensors = weight.format, {name: weight.part(name) for name in weight.tensors}
        assert isinstance(format, GroupedFormat)
        if format.zeros and tensors["zeros"].max() > 127:  # oneDNN reads them as signed
            return tensors
        n, scales = format.shape[0], tensors["scales"]
        zeros = tensors["zeros"] if format.zeros else torch.full_like(scales, format.zero_point, dtype=torch.uint8)
        by_group = {"scales": untile(scales, n).T, "zeros": untile(zeros, n).T}
        return {**tensors, "codes": untile(tensors["codes"], n), **by_group}

    def unprepare(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        tensors = {name: weight.part(name) for name in weight.tensors}
        if constants(weight.format).tiled:
            return tensors
        return {
            **tensors,
            "codes": tile(tensors["codes"]),
            **{name: tile(tensors[name].T) for name in ("scales", "zeros")},
        }

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        format, fixed = weight.format, constants(weight.format)
        # The op takes no bias, and adding one to its result would round twice.
        if fixed.tiled or bias is not None or x.dtype != getattr(torch, fixed.reals):
            return super().matmul(x, weight, bias)
        assert isinstance(format, GroupedFormat)
        parts = weight.tensors
        if format.permuted:
            x = x.index_select(1, parts["permutation"])
        with self._on(weight.device):
            out = _int4_product(x, parts["codes"], format.group_size, weight.part("scales"), parts["zeros"])
            if x.dtype == torch.float16:
                sums, out = out[None], torch.empty_like(out)
                launch.finish(sums, x, weight, None, out, self.gpu(weight.device)).run()
        return out

    gemv = matmul


def _int4_product(x: Tensor, codes: Tensor, group_size: int, scales: Tensor, zeros: Tensor) -> Tensor:
    with _flag_lock:  # unless it is told not to, oneDNN may add partial sums in any order
        before, _onednn.deterministic = _onednn.deterministic, True
        try:
            return torch._weight_int4pack_mm_with_scales_and_zeros(x, codes, group_size, scales, zeros.view(torch.int8))
        finally:
            _onednn.deterministic = before
