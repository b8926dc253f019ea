"""vLLM publishes no build for CPUs. These functions let its CUDA wheel run on one. None sees a packed weight."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import LayerNameType


def write_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
    """A cache is [blocks, heads, block size, head size]."""
    used = (slots >= 0).nonzero().flatten()
    blocks, places = slots[used] // keys.shape[2], slots[used] % keys.shape[2]
    keys[blocks, :, places], values[blocks, :, places] = key[used], value[used]


def attend(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, output: Tensor, query_start_loc: Tensor, seq_lens: Tensor,
    scale: float, causal: bool, alibi_slopes: Tensor | None, sliding_window: int, block_table: Tensor, softcap: float,
    s_aux: Tensor | None, **_: Any,
) -> None:  # fmt: skip
    assert causal and alibi_slopes is None
    starts, sharing = query_start_loc.tolist(), query.shape[1] // key_cache.shape[1]
    for start, stop, length, blocks in zip(starts, starts[1:], seq_lens.tolist(), block_table.long(), strict=False):
        own = blocks[: math.ceil(length / key_cache.shape[2])]
        keys, values = (cache[own].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (key_cache, value_cache))
        keys, values = (tensor.float().repeat_interleave(sharing, 0) for tensor in (keys, values))
        scores = query[start:stop].transpose(0, 1).float() @ keys.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        distances = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        seen = (distances >= 0) & (distances < (sliding_window if sliding_window > 0 else length))
        scores = scores.masked_fill(~seen, -math.inf)
        if s_aux is not None:  # a sink takes a share of the weights, and adds nothing
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, stop - start, 1)], -1)
        values = values.masked_fill(~seen.any(0)[:, None], 0)  # a block that left the window may hold anything
        output[start:stop] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def attend_latent(out: Tensor, query: Tensor, cache: Tensor, scale: float, table: Tensor, lengths: Tensor) -> None:
    """One query for each sequence. The values are the start of the keys."""
    for row, (blocks, length) in enumerate(zip(table.long(), lengths.tolist(), strict=True)):
        keys = cache[blocks].reshape(-1, cache.shape[-1])[:length].float()
        out[row] = (query[row].float() @ keys.T * scale).softmax(-1) @ keys[:, : out.shape[-1]]


def delta_rule(layer: Any, metadata: Any, mixed: Tensor, b: Tensor, a: Tensor, out: Tensor) -> None:
    """Qwen3.5's convolution and recurrence, a token at a time."""
    taps, starts = layer.conv1d.weight[:, 0].float(), metadata.non_spec_query_start_loc.tolist()
    for number, slot in enumerate(metadata.non_spec_state_indices_tensor.tolist()[: len(starts) - 1]):
        history, state = layer.kv_cache[0][slot].view(len(taps), -1), layer.kv_cache[1][slot]
        if metadata.has_initial_state is not None and not metadata.has_initial_state[number]:
            history.zero_()
            state.zero_()
        for token in range(starts[number], starts[number + 1]):
            window = torch.cat([history, mixed[token, :, None]], 1)
            history.copy_(window[:, 1:])
            query, key, value = (part[0, 0] for part in layer.rearrange_mixed_qkv(F.silu((window * taps).sum(1))[None]))
            query, key = (_unit(part).repeat_interleave(len(value) // len(part), 0) for part in (query, key))
            state *= (-layer.A_log.float().exp() * F.softplus(a[token].float() + layer.dt_bias)).exp()[:, None, None]
            error = (value - (state @ key[..., None])[..., 0]) * b[token].sigmoid()[:, None]
            state += error[..., None] * key[:, None]
            out[token] = (state @ query[..., None])[..., 0] / math.sqrt(key.shape[-1])


def _unit(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def recur(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    context = get_forward_context()
    layer = context.no_compile_layers[getattr(layer_name, "value", layer_name)]
    if context.attn_metadata is not None:
        delta_rule(layer, context.attn_metadata[layer.prefix], mixed_qkv, b, a, core_attn_out)


def dense_experts(
    out: Tensor, x: Tensor, w13: Tensor, w2: Tensor, w13_bias: Tensor | None, w2_bias: Tensor | None, weights: Tensor,
    chosen: Tensor, are_applied: bool, activation: str, isa: str,
) -> None:  # fmt: skip
    def project(rows: Tensor, stack: Tensor, bias: Tensor | None) -> Tensor:
        product = (stack[chosen.long()] @ rows[..., None])[..., 0]
        return product if bias is None else product + bias[chosen.long()]

    assert not are_applied
    hidden = project(x[:, None], w13, w13_bias)
    if activation == "swigluoai":
        gate, up = hidden[..., ::2].clamp(max=7), hidden[..., 1::2].clamp(-7, 7)
        hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    else:
        gate, up = hidden.chunk(2, -1)
        hidden = {"silu": F.silu(gate), "gelu_tanh": F.gelu(gate, approximate="tanh")}[activation] * up
    out.copy_((project(hidden, w2, w2_bias) * weights[..., None]).sum(1))


@functools.cache
def register() -> None:
    from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gdn_attention.cpu_gdn_attention_core = recur
    MLACommonBackend.supports_head_size = lambda size: True  # as `attend_latent` does
    _cpu_ops.mla_decode_kvcache_cpu = attend_latent
    _cpu_ops.cpu_attn_reshape_and_cache = write_cache
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    native: Any = torch.ops._C
    native.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    native.cpu_fused_moe = dense_experts
    native.init_cpu_memory_env = lambda nodes: None  # it binds memory to a NUMA node
