"""A plugin written against commit 3761c33: that release's template and guide, then the rest of plugin API 1."""

import dataclasses

import torch

from qsdk.backend import Backend, BackendInfo, QuantizedWeight, hookimpl, tile, untile


class Template(Backend):
    # qsdk offers this backend only the weights that it declares.
    bits = (4, 8)
    features = ("table", "zeros")

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> torch.Tensor:
        """W[n, k] = scale[n, g] * (table[code[n, k]] - zero[n, g]), where g = k // group_size."""
        format = weight.format
        n, k = format.shape
        words = untile(weight.part("codes"), n)  # [N, words]
        shifts = torch.arange(0, 32, format.bits, dtype=torch.int32, device=weight.device)  # low bits first
        codes = (words[:, :, None] >> shifts) & (2**format.bits - 1)
        codes = codes.flatten(1)[:, :k]
        group = torch.arange(k, device=weight.device) // format.group_size

        levels = weight.part("table")[codes] if format.table else codes.float()
        zeros = untile(weight.part("zeros"), n).float()[:, group] if format.zeros else format.zero_point
        scales = untile(weight.part("scales"), n).float()[:, group]
        return (scales * (levels - zeros)).to(dtype)  # in float32, rounded once

    gemv_rows = 4

    def supports(self, call):
        if call.kernel == "gemv" and call.format.bits != 4:
            return "the fused kernel takes 4-bit codes"
        return True

    def gemv(self, x, weight, bias):
        format = weight.format
        n, k = format.shape
        codes = weight.part("codes")  # [tiles, words, 64]: give each lane of a vector or warp one output
        total = x.new_zeros(len(x), len(codes), 64, dtype=torch.float32)
        for group, start in enumerate(range(0, k, format.group_size)):
            columns = torch.arange(start, min(start + format.group_size, k), device=x.device)
            fields = codes[:, columns // 8] >> (4 * (columns % 8))[:, None] & 15
            levels = weight.part("table")[fields] if format.table else fields.float()
            inputs = x[:, columns].float()
            sums = torch.einsum("mk,tkl->mtl", inputs, levels)  # in float32, whatever x is

            # The zero point and the scale cost one multiply each for the whole group.
            zero = weight.part("zeros")[:, group] if format.zeros else format.zero_point
            sums -= zero * inputs.sum(1)[:, None, None]
            total += sums * weight.part("scales")[:, group].float()
        out = total.flatten(1)[:, :n]  # the last tile may be part padding
        return (out if bias is None else out + bias).to(x.dtype)  # the only rounding


class Promised(Template):
    """With a layout of its own, and every optional kernel."""

    slab_elements = 2**16
    strided_input = True

    def describe(self):
        return "plugin API 1"

    def prepare(self, weight):
        n = weight.format.shape[0]
        return {name: weight.part(name) if name == "table" else untile(weight.part(name), n) for name in weight.tensors}

    def unprepare(self, weight):
        return {name: weight.part(name) if name == "table" else tile(weight.part(name)) for name in weight.format.parts}

    def _plain(self, weight):
        assert weight.format.activations in ("float", "int8")
        if weight.format.layout is None:
            return weight
        assert weight.format.layout.backend == "promised"
        return QuantizedWeight(dataclasses.replace(weight.format, layout=None), self.unprepare(weight), weight.dtype)

    def dequantize(self, weight, dtype):
        return super().dequantize(self._plain(weight), dtype)

    def gemv(self, x, weight, bias):
        return super().gemv(x, self._plain(weight), bias)

    def matmul(self, x, weight, bias):
        slabs = self._plain(weight).slabs()
        out = torch.cat([x.float() @ self.dequantize(slab, torch.float32).T for _, slab in slabs], 1)
        return (out if bias is None else out + bias).to(x.dtype)

    def matmul_backward(self, grad, weight):
        return (grad.float() @ self.dequantize(weight, torch.float32)).to(grad.dtype)

    def matmul_experts(self, x, weight, experts, bias):
        dense = torch.stack([self.dequantize(weight.expert(i), torch.float32) for i in range(weight.format.experts)])
        rows = x.float() if x.dim() == 3 else x.float()[:, None]
        out = (dense[experts] @ rows[..., None])[..., 0]
        return (out if bias is None else out + bias[experts]).to(x.dtype)

    def bind(self, x, weight, bias):
        return None


@hookimpl
def qsdk_backends():
    return [BackendInfo(name="promised", device_type="cpu", api_version=1, probe=lambda: None, load=Promised, priority=1)]
