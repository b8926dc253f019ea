"""qsdk, and the peers that run inside torch."""

import copy
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from qsdk._bench.contender import Contender, Run, Unavailable
from qsdk._bench.operators import bandwidth
from qsdk._compat.torch import int4_product
from qsdk._dispatch.residence import keeper
from qsdk._models.prepare import prepare
from qsdk._ops import dequantize
from qsdk._ops.quantizer import quantize
from qsdk._spec.packing import unpack_bits, untile
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn import QuantizedLinear

PEER_GROUP = 32  # with a 16-bit scale, 4.5 bits a weight, like qsdk's default


def qsdk_layer(qweight: QuantizedWeight, activations: str) -> Contender:
    layer = QuantizedLinear.from_qweight(qweight)

    def new_copy() -> Run:
        return prepare(copy.deepcopy(layer), activations=activations)

    return Contender(dequantize(qweight, torch.float32), qweight.nbytes, new_copy, sets_up=True)


def memory_read(qweight: QuantizedWeight) -> Contender:
    """Reads as many bytes as qsdk's weight has, and does nothing else."""
    if keeper(qweight.device):
        if not (limit := bandwidth(qweight.device)):
            raise Unavailable("the device has its own memory, and its backend has no bandwidth method")
        return Contender(None, qweight.nbytes, lambda: torch.clone, seconds=qweight.nbytes / limit)

    def new_copy() -> Run:
        words = torch.ones(qweight.nbytes // 8, dtype=torch.int64, device=qweight.device)
        return lambda x: words.sum()

    return Contender(None, qweight.nbytes, new_copy)


def dense(weight: Tensor) -> Contender:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return Contender(weight, weight.nbytes, lambda: copy.deepcopy(layer))


def bitsandbytes(weight: Tensor) -> Contender:
    new_copy, dequantized, nbytes = bitsandbytes_maker(weight)
    return Contender(dequantized(), nbytes, new_copy)


def bitsandbytes_maker(weight: Tensor) -> tuple[Callable[[], Run], Callable[[], Tensor], int]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import bitsandbytes as bnb

    n, k = weight.shape
    packed, state = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")

    def new_copy() -> Run:
        layer = bnb.nn.Linear4bit(k, n, False, weight.dtype, False, "nf4", device="meta")
        layer.weight = bnb.nn.Params4bit.from_prequantized(
            packed.clone(), copy.deepcopy(state.as_dict(packed=True)), device=weight.device, module=layer
        )
        return layer.eval()

    return new_copy, lambda: bnb.functional.dequantize_4bit(packed, state), packed.nbytes + state.absmax.nbytes


def symmetric_int4(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes [N, K], scales [N, K / 32] and the values (code - 8) * scale, for peers with no quantizer."""
    if weight.shape[1] % PEER_GROUP or weight.shape[0] % 16:
        raise Unavailable(f"it needs N in multiples of 16 and K in multiples of {PEER_GROUP}")
    qweight = quantize(weight, "int4", group_size=PEER_GROUP)
    n, k = weight.shape
    codes, scales = unpack_bits(untile(qweight.part("codes"), n), 4, k), untile(qweight.part("scales"), n)
    return codes.contiguous(), scales.contiguous(), dequantize(qweight, torch.float32)


def torch_int4(weight: Tensor) -> Contender:
    codes, scales, values = symmetric_int4(weight)
    factors = torch.stack([scales.T, torch.zeros_like(scales.T)], dim=-1).to(weight.dtype).contiguous()
    packed, product = int4_product(codes)

    def new_copy() -> Run:
        own_codes, own_factors = packed.clone(), factors.clone()
        return lambda x: product(x, own_codes, PEER_GROUP, own_factors)

    return Contender(values, packed.nbytes + factors.nbytes, new_copy)
