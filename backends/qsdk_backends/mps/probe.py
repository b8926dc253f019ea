"""Whether the kernels run on this machine."""

import sys

import torch

from qsdk.backend import Backend, GroupedFormat, QuantizedWeight, pack_bits, tile
from qsdk_backends.mps.backend import MpsBackend


def probe() -> str | None:
    if sys.platform != "darwin":
        return "it needs macOS on Apple silicon"
    if not torch.backends.mps.is_built():
        return "this torch was built without MPS; install the macOS arm64 build"
    if not torch.backends.mps.is_available():
        return "torch finds no Metal device; it needs Apple silicon and macOS 14 or later"
    if not torch.backends.mps.is_macos_or_newer(14, 0):
        return "it needs macOS 14 or later, for bfloat16 in Metal"
    try:
        torch.empty(1, device="mps")
    except RuntimeError as error:
        return f"the GPU allocates no memory, as happens in virtual machines: {error}"
    return self_test(MpsBackend(torch.mps.compile_shader), "mps")


def self_test(backend: Backend, device: str) -> str | None:
    """Runs each kernel once, so that a driver that rejects or miscompiles them is never handed a model."""
    for kernel, rows, bits, table, dtype in (
        ("dequantize", 0, 8, False, torch.float32),
        ("gemv", 1, 4, False, torch.bfloat16),
        ("matmul", 17, 4, True, torch.float16),
    ):
        weight, dense = _exact_weight(bits, table)
        x, bias = _pattern(rows, dense.shape[1], 7) - 3, _pattern(1, len(dense), 5)[0]
        try:
            weight = weight.to(device)
            if rows:
                got = getattr(backend, kernel)(x.to(device, dtype), weight, bias.to(device, dtype)).cpu()
            else:
                got = backend.dequantize(weight, dtype).cpu()
        except (RuntimeError, SyntaxError, ValueError) as error:  # torch reports Metal's errors as SyntaxError
            return f"its {kernel} kernel does not run here: {error}"
        if not torch.equal(got, (x @ dense.T + bias if rows else dense).to(dtype)):
            return f"its {kernel} kernel gives a wrong result here"
    return None


def _exact_weight(bits: int, table: bool) -> tuple[QuantizedWeight, torch.Tensor]:
    """A weight of small integers and its values. Every sum of them is exact in float32."""
    n, k, group = 70, 288, 32
    format = GroupedFormat(
        shape=(n, k), scheme="probe", bits=bits, group_size=group, scale_type="bfloat16", table=table, zeros=True
    )
    codes, zeros, scales = _pattern(n, k, 2**bits), _pattern(n, k // group, 13), _pattern(n, k // group, 3) + 1
    levels = _pattern(1, 2**bits, 17)[0]
    tensors = {
        "codes": tile(pack_bits(codes, bits)),
        "zeros": tile(zeros.to(torch.uint8)),
        "scales": tile(scales.to(torch.bfloat16)),
        "table": levels.float(),
    }
    values = (levels[codes] if table else codes).view(n, -1, group)
    return QuantizedWeight(format, tensors, torch.float32), ((values - zeros[..., None]) * scales[..., None]).view(n, k)


def _pattern(rows: int, columns: int, top: int) -> torch.Tensor:
    return torch.randint(top, (rows, columns), generator=torch.Generator().manual_seed(top), device="cpu")
