"""`npu_weight_quant_batchmatmul` on an Atlas A2, written from torch-npu's and CANN's documentation and source.

It refuses what they refuse or would misread, and rounds as they round. It shares no code with the backend, so that each
can catch the other out.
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
    # CANN retypes the tensor as int4, and then counts its offset in nibbles.
    _require(weight.dtype == torch.int8 or not weight.storage_offset(), "an int32 weight must start its storage")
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

    if factors := _digit_factors(len(x), weight, k, n, group):
        # Integer products, scaled in float32. Within groups, the offset meets the sum of the unrounded inputs.
        inputs, scales = x.cpu().double(), by_row(scale).double()
        rounded = _in_digits(inputs, group or k, factors)
        out = rounded @ (codes * scales)
        if offset is not None:
            out += (inputs if group else rounded) @ (by_row(offset) * scales).expand(k, n)
        out = out.float()
    else:  # both steps round to x's dtype, and may overflow it, as the matrix unit's operands do
        values = codes.to(x.dtype)
        if offset is not None:
            values = values + by_row(offset)
        out = x.cpu().float() @ (values * by_row(scale)).float()
    return (out if bias is None else out + bias.cpu()).to(x.device, x.dtype)


def _digit_factors(rows: int, weight: Tensor, k: int, n: int, group: int) -> tuple[float, ...]:
    """For a call that CANN's few-row ("MSD") kernels take, what x is multiplied by before each digit is cut off."""
    nibbles, transposed = weight.dtype == torch.int32, not weight.is_contiguous()
    if group:  # with bytes, only some listed shapes really go this way
        taken = group in (64, 128 if nibbles else 64) and rows <= group // 8 and not (k % group or n % 64 or transposed)
    else:
        taken = rows <= 64 and not (k % 32 or n % 32) and (transposed or not nibbles)
    return ((7.49, 14.98, 14.98) if nibbles else (127, 254)) if taken else ()


def _in_digits(x: Tensor, run: int, factors: tuple[float, ...]) -> Tensor:
    runs = x.unflatten(1, (-1, run))
    unit = runs.abs().amax(2, keepdim=True)
    rest, total = runs / unit.masked_fill(unit == 0, 1), torch.zeros_like(runs)
    for factor in factors:
        rest, unit = rest * factor, unit / factor
        digit = rest.round()
        rest, total = rest - digit, total + digit * unit
    return total.flatten(1)


def _unpack(weight: Tensor) -> Tensor:
    """Eight signed nibbles a word, the low one first, along whichever dimension is innermost in memory."""
    transposed = not weight.is_contiguous()
    words = (weight.t() if transposed else weight).cpu()
    codes = (words[:, :, None] << torch.arange(28, -1, -4, dtype=torch.int32, device="cpu") >> 28).flatten(1)
    return codes.t() if transposed else codes


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise RuntimeError(f"npu_weight_quant_batchmatmul: {rule}")
