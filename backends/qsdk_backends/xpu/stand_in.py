"""torch's int4 product for XPU, on the host, for emulation. It refuses what torch and oneDNN refuse."""

import functools

import torch
from torch import Tensor

from qsdk.backend import unpack_bits


def _product(x: Tensor, codes: Tensor, group_size: int, scales: Tensor, zeros: Tensor) -> Tensor:
    k, n = x.shape[-1], len(codes)
    rules = {
        "x is 2-D, in float16 or bfloat16": x.dim() == 2 and x.dtype in (torch.float16, torch.bfloat16),
        "the weight is int32 [N, K / 8]": codes.dtype == torch.int32 and codes.shape == (n, k // 8),
        "groups are whole, in multiples of 32": group_size % 32 == 0 and k % group_size == 0,
        "scales and zeros are [K / G, N]": scales.shape == zeros.shape == (k // group_size, n),
        "scales are floats, and zeros int8": scales.is_floating_point() and zeros.dtype == torch.int8,
        "every tensor is contiguous": all(tensor.is_contiguous() for tensor in (x, codes, scales, zeros)),
        "sums have a fixed order": torch.backends.mkldnn.deterministic,
    }
    if broken := [rule for rule, kept in rules.items() if not kept]:
        raise RuntimeError(f"_weight_int4pack_mm_with_scales_and_zeros expects that {broken[0]}")
    levels = unpack_bits(codes, 4, k).view(n, -1, group_size) - zeros.T[:, :, None]
    weights = levels.to(x.dtype) * scales.T[:, :, None].to(x.dtype)  # its math mode decodes in x's dtype
    return (x.float() @ weights.reshape(n, k).float().T).to(x.dtype)


@functools.cache
def install() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL", "CPU")
    library.impl("_weight_int4pack_mm_with_scales_and_zeros", _product)
    return library  # the cache keeps it, and with it the registration
