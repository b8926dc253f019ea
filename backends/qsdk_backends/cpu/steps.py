"""Describes fused steps to the native library. The structures that it fills are in abi.py."""

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from qsdk.backend import QuantizedWeight, steps
from qsdk_backends.cpu import abi, calls

MAX_HEAD_SIZE = 512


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

    def step(self, step: steps.Step) -> abi.Step:
        if isinstance(step, steps.Norm):
            return abi.Step(_norm(step))
        described = abi.Step(_norm(step.norm), _norm(step.post_norm))
        if isinstance(step, steps.Attention):
            described.main = self._network(steps.Network(step.inputs, step.output))
            for name in ("heads", "key_heads", "head_size", "window", "scale", "softcap"):
                setattr(described, name, getattr(step, name))
            described.sinks = calls.address(step.sinks)
            described.query_norm, described.key_norm = _norm(step.query_norm), _norm(step.key_norm)
            return described
        described.main = self._network(step.network)
        if routing := step.routing:
            described.top, described.normalized = routing.top, routing.normalized
            described.router, described.shared_gate = _scorer(routing.router), _scorer(routing.shared_gate)
            described.shared = self._network(routing.shared) if routing.shared else abi.Network()
        return described

    def _network(self, network: steps.Network) -> abi.Network:
        gate = network.gate
        return abi.Network(
            tuple(map(self._projection, network.inputs)),
            self._projection(network.output),
            abi.Gate(gate.slope, gate.cubic, gate.limit, gate.offset, gate.interleaved),
        )

    def _projection(self, projection: steps.Projection) -> abi.Projection:
        weight = projection.weight
        assert isinstance(weight, QuantizedWeight)
        call = calls.describe(self._isa, abi.PRODUCT, weight, 0, projection.bias, self._dtype)
        return abi.Projection(call, calls.stack_of(weight.format))


def _norm(norm: steps.Norm | None) -> abi.Norm:
    return abi.Norm(norm.weight.data_ptr(), norm.epsilon, norm.offset) if norm else abi.Norm()


def _scorer(scorer: steps.Projection | None) -> abi.Dense:
    if not scorer or not isinstance(scorer.weight, Tensor):
        return abi.Dense()
    return abi.Dense(scorer.weight.data_ptr(), calls.address(scorer.bias), len(scorer.weight))


def bind(
    run: Callable[[ctypes.Structure], object], isa: int, listed: Sequence[steps.Step], dtype: torch.dtype
) -> steps.Steps:
    table = (abi.Step * len(listed))(*map(Describer(isa, dtype).step, listed))

    def run_steps(x: Tensor, pasts: Sequence[steps.Past], visible: Tensor | None) -> Tensor:
        (batch, tokens, width), out = x.shape, torch.empty_like(x)
        call = abi.Call(isa, k=width, operation=abi.STEPS, type=calls.TYPES[dtype], rows=batch * tokens)
        shown = (0, 0) if visible is None else (visible.data_ptr(), visible.shape[1])
        whole = abi.Pass(calls.with_buffers(call, x, out), batch, tokens, len(table), ctypes.addressof(table), *shown)
        run(_pass_with(len(pasts))(whole, tuple(map(_past, pasts))))
        return out

    return run_steps


@functools.cache
def _pass_with(count: int) -> type[ctypes.Structure]:
    return type("Pass", (ctypes.Structure,), {"_fields_": (("whole", abi.Pass), ("pasts", abi.Past * count))})


def _past(past: steps.Past) -> abi.Past:
    keys, values, cos, sin, _ = past
    sequences, tokens, rotated = cos.shape
    places = (keys.data_ptr(), values.data_ptr(), keys.shape[2], *keys.stride()[:2])
    return abi.Past(*places, cos.data_ptr(), sin.data_ptr(), rotated, tokens * rotated * (sequences > 1))
