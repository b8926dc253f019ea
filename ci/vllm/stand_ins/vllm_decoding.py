"""Stand-ins for the GPU kernels of vLLM's own compressed-tensors method.

vLLM still reads the config, picks each layer's scheme, and fills its parameters. What it ends up with is then decoded,
by its own helpers and those of compressed-tensors, and multiplied as a dense weight. No code of qsdk's takes part.
"""

import importlib
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import unpack_from_int32
from torch import Tensor
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes
from vllm_stand_ins import dense_experts

_ALL = "vllm.model_executor.layers.quantization"
_SCHEMES = f"{_ALL}.compressed_tensors.schemes.compressed_tensors"
_MIXTURES = f"{_ALL}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_LINEAR_CHOOSERS = {
    f"{_SCHEMES}_wNa16": "choose_mp_linear_kernel",
    f"{_SCHEMES}_w8a16_fp8": "init_wfp8_a16_linear_kernel",
    f"{_SCHEMES}_w4a4_nvfp4": "init_nvfp4_linear_kernel",
    f"{_SCHEMES}_w4a4_mxfp4": "init_mxfp4_linear_kernel",
}
_MIXTURE_CHOOSERS = {
    f"{_MIXTURES}_wna16": ("select_wna16_moe_backend", "CompressedTensorsWNA16MoEMethod"),
    f"{_MIXTURES}_w8a8_fp8": ("select_fp8_moe_backend", "CompressedTensorsW8A8Fp8MoEMethod"),
    f"{_MIXTURES}_w4a4_nvfp4": ("select_nvfp4_moe_backend", "CompressedTensorsW4A4Nvfp4MoEMethod"),
    f"{_ALL}.mxfp4": ("select_mxfp4_moe_backend", "PackedMxfp4MoEMethod"),
}


def decoded(codes: Tensor, scales: Tensor, shape: tuple[int, int], bits: int, zeros: Tensor | None = None) -> Tensor:
    if codes.dtype == torch.int32:
        levels = unpack_from_int32(codes, bits, torch.Size(shape)).float()
    else:
        levels = break_fp4_bytes(codes, torch.float32) if codes.dtype == torch.uint8 else codes.float()
    if zeros is not None:
        levels -= _spread(unpack_from_int32(zeros, bits, scales.shape, packed_dim=0), shape)
    return levels * _spread(2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float(), shape)


def _spread(entries: Tensor, shape: tuple[int, int]) -> Tensor:
    """From one for each group or block, to one for each weight."""
    return entries.repeat_interleave(shape[0] // len(entries), 0).repeat_interleave(shape[1] // entries.shape[1], 1)


def _decode_linear(method: Any, layer: Any) -> None:
    layer.scheme.process_weights_after_loading(layer)  # here the layers of NVFP4 that are joined get one scale
    shape = layer.output_size_per_partition, layer.input_size_per_partition
    codes = layer.weight_packed if hasattr(layer, "weight_packed") else layer.weight
    codes = codes.T if getattr(layer, "processed_weight_dims", None) == (0, 1) else codes
    bits, zeros = getattr(layer.scheme, "num_bits", 0), getattr(layer, "weight_zero_point", None)
    layer.decoded = decoded(codes, layer.weight_scale, shape, bits, zeros) * getattr(layer, "weight_global_scale", 1)


def _decode_experts(method: Any, layer: Any) -> None:
    hidden, inner = layer.hidden_size, layer.intermediate_size_per_partition
    for name, shape in (("w13", (2 * inner, hidden)), ("w2", (hidden, inner))):
        codes = getattr(layer, f"{name}_weight_packed", None)
        pairs = zip(
            getattr(layer, f"{name}_weight") if codes is None else codes,
            getattr(layer, f"{name}_weight_scale"),
            strict=True,
        )
        stack = torch.stack([decoded(*pair, shape, getattr(method, "num_bits", 0)) for pair in pairs])
        wide = getattr(layer, f"{name}_weight_global_scale", torch.ones(len(stack)))
        setattr(layer, f"{name}_decoded", stack / wide.view(len(stack), -1)[:, :1, None])  # vLLM takes the gate's


def _apply_experts(method: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
    out, stacks = torch.empty_like(x), (layer.w13_decoded, layer.w2_decoded)
    dense_experts(out, x, *stacks, None, None, topk_weights, topk_ids, False, layer.activation.value, "")
    return out


def install() -> None:
    kernel = mock.MagicMock(__name__="StandIn", is_monolithic=lambda: False)
    for name, chooser in _LINEAR_CHOOSERS.items():
        mock.patch(f"{name}.{chooser}", return_value=kernel).start()
    linear = importlib.import_module(f"{_ALL}.compressed_tensors.compressed_tensors").CompressedTensorsLinearMethod
    linear.process_weights_after_loading = _decode_linear
    linear.apply = lambda method, layer, x, bias=None: F.linear(x, layer.decoded, bias)
    for name, (chooser, kind) in _MIXTURE_CHOOSERS.items():
        mock.patch(f"{name}.{chooser}", return_value=(None, kernel)).start()
        method = getattr(importlib.import_module(name), kind)
        method.process_weights_after_loading, method.apply = _decode_experts, _apply_experts
        method.get_fused_moe_quant_config = lambda method, layer: None
