"""Describes fused steps to the native library. The structures that it fills are in native/abi.h."""

import struct
from collections.abc import Callable, Iterator, Sequence
from struct import pack

import torch
from torch import Tensor

from qsdk.backend import QuantizedWeight, steps
from qsdk_backends.cpu import calls

MAX_HEAD_SIZE = 512
_NO_ATTENTION = bytes(8 * 13)
_pack_past = struct.Struct("=QQ3qQQ2q").pack


def refusal(step: steps.Step, dtype: torch.dtype) -> str | None:
    if any(isinstance(projection.weight, Tensor) for projection in step.projections()):
        return "one of its layers is dense"
    if isinstance(step, steps.Attention) and (step.head_size % 16 or step.head_size > MAX_HEAD_SIZE):
        return f"its heads are not a multiple of 16 wide, up to {MAX_HEAD_SIZE}"
    if not all(isinstance(scorer.weight, Tensor) for scorer in _scorers(step)):
        return "its router is packed"
    if not all(tensor.is_contiguous() and not tensor.is_neg() and tensor.dtype == dtype for tensor in _floats(step)):
        return "one of its dense tensors is strided, or of another dtype"
    return None


def _scorers(step: steps.Step) -> list[steps.Projection]:
    routing = step.routing if isinstance(step, steps.FeedForward) else None
    return [scorer for scorer in (routing.router, routing.shared_gate) if scorer] if routing else []


def _floats(step: steps.Step) -> Iterator[Tensor]:
    names = ("norm", "post_norm", "query_norm", "key_norm")
    norms = [step] if isinstance(step, steps.Norm) else [getattr(step, name, None) for name in names]
    of_layers = (part for layer in (*step.projections(), *_scorers(step)) for part in (layer.weight, layer.bias))
    parts = (*(norm.weight for norm in norms if norm), *of_layers, getattr(step, "sinks", None))
    return (part for part in parts if isinstance(part, Tensor))


class Describer:
    def __init__(self, isa: int, dtype: torch.dtype) -> None:
        self._isa, self._dtype = isa, dtype

    def step(self, step: steps.Step) -> bytes:
        if isinstance(step, steps.Norm):
            return _norm(step) + _norm(None) + self._network(None) + _NO_ATTENTION + self._routing(None)
        norms = _norm(step.norm) + _norm(step.post_norm)
        if isinstance(step, steps.Attention):
            main = self._network(steps.Network(step.inputs, step.output))
            sizes = (step.heads, step.key_heads, step.head_size, step.window, step.scale, step.softcap)
            own = pack("=4q2dQ", *sizes, calls.address(step.sinks)) + _norm(step.query_norm) + _norm(step.key_norm)
            return norms + main + own + self._routing(None)
        return norms + self._network(step.network) + _NO_ATTENTION + self._routing(step.routing)

    def _routing(self, routing: steps.Routing | None) -> bytes:
        if not routing:
            return bytes(16) + 2 * _scorer(None) + self._network(None)
        scorers = _scorer(routing.router) + _scorer(routing.shared_gate)
        return pack("=2q", routing.top, routing.normalized) + scorers + self._network(routing.shared)

    def _network(self, network: steps.Network | None) -> bytes:
        layers = [*network.inputs, *[None] * (3 - len(network.inputs)), network.output] if network else [None] * 4
        gate = network.gate if network else steps.Gate()
        numbers = pack("=4dq", gate.slope, gate.cubic, gate.limit, gate.offset, gate.interleaved)
        return b"".join(map(self._projection, layers)) + numbers

    def _projection(self, projection: steps.Projection | None) -> bytes:
        if not projection:
            return bytes(calls.CALL_BYTES + calls.STACK_BYTES)
        weight = projection.weight
        assert isinstance(weight, QuantizedWeight)
        call = calls.describe(self._isa, calls.PRODUCT, weight, 0, projection.bias, self._dtype)
        return call + calls.pack_buffers(0, 0, 0) + calls.stack_packer(weight.format)(0, 0)


def _norm(norm: steps.Norm | None) -> bytes:
    return pack("=Q2d", norm.weight.data_ptr(), norm.epsilon, norm.offset) if norm else bytes(24)


def _scorer(scorer: steps.Projection | None) -> bytes:
    if not scorer or not isinstance(scorer.weight, Tensor):
        return bytes(24)
    return pack("=QQq", scorer.weight.data_ptr(), calls.address(scorer.bias), len(scorer.weight))


def bind(run: Callable[[bytes], object], isa: int, listed: Sequence[steps.Step], dtype: torch.dtype) -> steps.Steps:
    described = bytearray(b"".join(map(Describer(isa, dtype).step, listed)))
    table, count, kind = torch.frombuffer(described, dtype=torch.uint8).clone(), len(listed), calls.TYPES[dtype]

    def run_steps(x: Tensor, pasts: Sequence[steps.Past], visible: Tensor | None) -> Tensor:
        (batch, tokens, width), out = x.shape, torch.empty_like(x)
        call = calls.pack_pass(isa, width, calls.STEPS, kind, batch * tokens)
        call += calls.pack_buffers(calls.threads(), x.data_ptr(), out.data_ptr())
        shown = (0, 0) if visible is None else (visible.data_ptr(), visible.shape[1])
        run(call + pack("=3qQQq", batch, tokens, count, table.data_ptr(), *shown) + b"".join(map(_past, pasts)))
        return out

    return run_steps


def _past(past: steps.Past) -> bytes:
    keys, values, cos, sin, _ = past
    sequences, tokens, rotated = cos.shape
    places = (keys.data_ptr(), values.data_ptr(), keys.shape[2], *keys.stride()[:2])
    return _pack_past(*places, cos.data_ptr(), sin.data_ptr(), rotated, tokens * rotated * (sequences > 1))
