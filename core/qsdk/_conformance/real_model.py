"""A real model's own weights and activations: each layer against the oracle, and then the logits."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.torch import TorchDispatchMode
from qsdk._conformance.case import DTYPES, Case
from qsdk._conformance.checks import check_operator
from qsdk._conformance.operands import Operands
from qsdk._conformance.outcome import Failure
from qsdk._conformance.state import because
from qsdk._conformance.target import Target
from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.selection import use_backend
from qsdk._engine.traits import Unsupported
from qsdk._errors import InvalidValueError
from qsdk._integrations.transformers.stock import decoder_of
from qsdk._models.packed import packed_layers
from qsdk._models.prepare import prepare
from qsdk._ops.decoder import bind_decoder
from qsdk._ops.library import operands_of
from qsdk._ops.operators import EMBEDDING, LINEAR, MATMUL_EXPERTS
from qsdk._spec.decoder import BLOCK, Batch, Limits, Span
from qsdk._spec.weight import QuantizedWeight

LOGITS = "logits"
DECODED_TOKENS = 4  # the last are given one at a time, through the cache
LEEWAY = 4  # times the error that `reference` itself has in the model's dtype
LEAST_ALLOWED = 2.0**-12  # for float32, where that error is nothing


@dataclass(frozen=True)
class Part:
    """A layer of the model by its name, or the logits. To the runner it is a case."""

    name: str
    operator: str
    scheme: str
    category, required = "layer", False

    @property
    def id(self) -> str:
        return f"layer/{self.operator}/{self.scheme}/{self.name}"


class _Calls(TorchDispatchMode):
    """Notes the operands of the first call on each layer."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._names: dict[int, list[str]] = {}  # tied layers share their tensors
        for name, layer in packed_layers(model):
            self._names.setdefault(_address(layer.qweight), []).append(name)
        self.seen: dict[Part, dict[str, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for operator in (o for o in (LINEAR, EMBEDDING, MATMUL_EXPERTS) if func.name() == f"qsdk::{o.name}"):
            given = operands_of(operator, *args)
            if names := self._names.get(_address(given["WEIGHT"])):
                part = Part(names.pop(0), operator.name, given["WEIGHT"].format.scheme or "packed")
                self.seen[part] = {name: t.clone() if isinstance(t, Tensor) else t for name, t in given.items()}
        return func(*args, **(kwargs or {}))


def _address(weight: QuantizedWeight) -> int:
    return next(iter(weight.tensors.values())).data_ptr()


def _through_decoder(model: Any, pieces: Sequence[Tensor]) -> Tensor:
    decoder, length = decoder_of(model), sum(piece.numel() for piece in pieces)
    count, start, logits = -(-length // BLOCK), 0, []
    runner = bind_decoder(
        decoder, decoder.dtype, Limits(1, length, length, dict.fromkeys(decoder.windows, count))
    ).runner
    for tokens in (piece[0].tolist() for piece in pieces):
        blocks, long = dict.fromkeys(decoder.windows, range(count)), 0 < decoder.short_length < length
        logits.append(runner.run(Batch([Span(tokens, start, blocks, len(tokens), long)])).cpu())
        start += len(tokens)
    return torch.cat(logits)


def _through_own_code(model: Any, pieces: Sequence[Tensor]) -> Tensor:
    cache, logits = None, []
    for given in pieces:
        result = model(given, **({} if cache is None else {"cache": cache}), use_cache=True)
        cache = result[1]
        logits.append(result.logits[0].float().cpu())
    return torch.cat(logits)


class Subject:
    """What the model does on `reference`."""

    @torch.no_grad()
    def __init__(self, load: Callable[[], tuple[Any, Tensor]]) -> None:
        with use_backend(REFERENCE):
            self.model, self.tokens = load()
            with _Calls(self.model) as calls:
                self.logits = self.model(self.tokens, use_cache=False).logits[0].float()
        self.calls = calls.seen
        if not self.calls:
            raise InvalidValueError("the model calls no packed layer")
        self.parts = [*self.calls, Part(LOGITS, "model", "whole")]

    def call(self, part: Part, rows: slice = slice(None), flipped: bool = False) -> tuple[Case, Operands]:
        """With `flipped`, the inputs' signs are coin flips, for which the bound is much tighter."""
        given = self.calls[part]
        weight, indices = given["WEIGHT"], given.get("experts", given.get("indices"))
        n, k = weight.format.shape
        if part.operator == EMBEDDING.name:
            indices = indices.flatten()[rows]
            x, lead = torch.zeros(len(indices), k, dtype=given["dtype"]), indices.shape
        elif indices is None:
            x = given["x"].reshape(-1, k)[rows]
            lead = x.shape[:1]
        else:
            indices = indices.flatten(0, -2)[rows].long()
            x, lead = given["x"].reshape(-1, indices.shape[1], k)[rows].flatten(0, 1), indices.shape
        if flipped:
            x = x * (2 * torch.randint(2, x.shape, generator=torch.Generator().manual_seed(0)) - 1)
        dtype = next(name for name, own in DTYPES.items() if own == x.dtype)
        case = Case("layer", part.operator, "nf4", n, k, tuple(lead), dtype, data="random", routing="own")
        case = dataclasses.replace(case, experts=weight.format.experts or case.experts)
        return case, Operands(weight.to(x.dtype), (), x, given.get("bias"), False, flipped, indices)

    def check(self, part: Part, target: Target, started: Callable[[Case, Operands], object]) -> str | None:
        if part not in self.calls:
            return self._check_logits(target)
        decoded: tuple[Any, ...] = ()
        for flipped in (False, True)[: 1 + (part.operator != EMBEDDING.name)]:
            for rows, words in ((slice(None), "the prompt"), (slice(-1, None), "one token")):
                case, operands = self.call(part, rows, flipped)
                decoded = decoded or operands.decode_if_small()
                started(case, operands)
                with because(f"{part.name}, on {words}" + " with random signs" * flipped):
                    check_operator(case, target, dataclasses.replace(operands, decoded=decoded))
        return None

    @functools.cached_property
    @torch.no_grad()
    def _true_logits(self) -> Tensor:
        with use_backend(REFERENCE):
            return copy.deepcopy(self.model).float()(self.tokens, use_cache=False).logits[0]

    @torch.no_grad()
    def _check_logits(self, target: Target) -> str:
        true, tokens = self._true_logits, self.tokens.to(target.device)
        model = prepare(copy.deepcopy(self.model).to(target.device))
        prompt = tokens.shape[1] - DECODED_TOKENS
        pieces = tokens.split([prompt, *[1] * DECODED_TOKENS], 1)
        try:
            got = _through_decoder(model, pieces)
        except Unsupported:
            got = _through_own_code(model, pieces)

        def errors(logits: Tensor) -> Tensor:
            return ((logits - true).norm(dim=1) / (true - true.mean(1, keepdim=True)).norm(dim=1)).nan_to_num(torch.inf)

        # By the median token, since rounding may send one to another expert.
        allowed = max(LEEWAY * errors(self.logits).median().item(), LEAST_ALLOWED)
        for words, own in zip(("the prompt", "the decoded tokens"), errors(got).split(prompt), strict=True):
            if own.median() > allowed or own.isinf().any():
                raise Failure(
                    f"the logits of {words} are off by {own.median():.2g} of their size, and by up to {own.max():.2g} "
                    f"(allowed {allowed:.2g})",
                    {"tokens": self.tokens, "expected": true, "actual": got},
                )
        return "own"
