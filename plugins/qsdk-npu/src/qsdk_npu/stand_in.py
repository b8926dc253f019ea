"""`npu_weight_quant_batchmatmul` on an Atlas A2, written from torch-npu's and CANN's documentation.

It refuses what they refuse, and shares no code with the backend, so that each can catch the other out.
"""

import torch
from torch import Tensor

SCHEMA = (
    "npu_weight_quant_batchmatmul(Tensor x, Tensor weight, Tensor antiquant_scale, Tensor? antiquant_offset=None, "
    "Tensor? quant_scale=None, Tensor? quant_offset=None, Tensor? bias=None, int antiquant_group_size=0, "
    "int inner_precise=0, int? weight_dtype=None) -> Tensor"
)


def weight_quant_batchmatmul(
    x: Tensor,
    weight: Tensor,
    antiquant_scale: Tensor,
    antiquant_offset: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    bias: Tensor | None = None,
    antiquant_group_size: int = 0,
    inner_precise: int = 0,
    weight_dtype: int | None = None,
) -> Tensor:
    if quant_scale is not None or quant_offset is not None or inner_precise or weight_dtype is not None:
        raise NotImplementedError("the stand-in has no quantized output, low-precision mode or 8-bit floats")
    scale, offset, group = antiquant_scale, antiquant_offset, antiquant_group_size
    for tensor in (tensor for tensor in (x, weight, scale, offset, bias) if tensor is not None):
        _require(tensor.device == x.device, "all tensors must be on one device")
        _require(tensor.numel() > 0, "no tensor may be empty")
        _require(tensor.dim() in (1, 2), "tensors must have one or two dimensions")
        _require(tensor.is_contiguous() or tensor.t().is_contiguous(), "tensors must be contiguous or transposed")
    _require(x.dim() == 2 and weight.dim() == 2, "x and weight must have two dimensions")
    _require(x.dtype in (torch.float16, torch.bfloat16), "x must be float16 or bfloat16")
    _require(weight.dtype in (torch.int8, torch.int32), "weight must be int8, or int4 packed in int32")
    codes = weight.cpu() if weight.dtype == torch.int8 else _unpack(weight)
    k, n = codes.shape
    _require(x.shape[1] == k, "x and weight must have the same K")
    _require(k <= 65535 and n <= 65535, "K and N must be at most 65535")
    _require(len(x) <= (2**31 - 1 if x.is_contiguous() else 65535), "x has too many rows")
    _require(group == 0 or (32 <= group < k and group % 32 == 0), "the group must be 0, or a multiple of 32 below K")
    shapes = [(-(-k // group), n)] if group else [(1,), (1, 1), (n,), (1, n)]
    _require(scale.shape in shapes, f"the scale's shape must be one of {shapes}")
    _require(scale.dtype == x.dtype, "the scale must have x's dtype")
    if offset is not None:
        _require((offset.shape, offset.dtype) == (scale.shape, scale.dtype), "the offset must be like the scale")
    if bias is not None:
        _require(bias.shape in [(n,), (1, n)], "the bias must have N elements")
        wanted = torch.float16 if x.dtype == torch.float16 else torch.float32
        _require(bias.dtype == wanted, f"with {x.dtype} x, the bias must be {wanted}")

    def by_row(factor: Tensor) -> Tensor:
        return factor.cpu().repeat_interleave(group, dim=0)[:k] if group else factor.cpu()

    # Both steps round to x's dtype, and may overflow it, as the matrix unit's operands do.
    values = codes.to(x.dtype)
    if offset is not None:
        values = values + by_row(offset)
    values = values * by_row(scale)
    out = x.cpu().float() @ values.float()
    return (out if bias is None else out + bias.cpu()).to(x.device, x.dtype)


def _unpack(weight: Tensor) -> Tensor:
    """Eight signed nibbles a word, the low one first, along whichever dimension is innermost in memory."""
    transposed = not weight.is_contiguous()
    words = (weight.t() if transposed else weight).cpu()
    codes = (words[:, :, None] << torch.arange(28, -1, -4, dtype=torch.int32, device="cpu") >> 28).flatten(1)
    return codes.t() if transposed else codes


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise RuntimeError(f"npu_weight_quant_batchmatmul: {rule}")
