"""Hands a decoder to the backend that serves it."""

from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._dispatch.choice import kernel_for
from qsdk._dispatch.interface import implements
from qsdk._dispatch.registry import registry
from qsdk._dispatch.selection import current
from qsdk._errors import public
from qsdk._ops import usual_operator
from qsdk._ops.composed_decoder import ComposedDecoder
from qsdk._ops.relay import Relay, stages_of
from qsdk._ops.resident_decoder import with_resident_weights
from qsdk._spec.decoder import Decoder, Limits
from qsdk._spec.runner import Runner


class Bound(NamedTuple):
    runner: Runner
    backend: str  # who serves its products
    composed: str | None  # why that backend does not run it whole

    def __str__(self) -> str:
        return f"by {self.backend}, " + (
            f"composed from its products: {self.composed}" if self.composed else "natively"
        )


@public
def bind_decoder(decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> Bound:
    """If its steps are on several devices, each run of them is bound alone."""
    decoder = with_resident_weights(decoder)
    if len(stages := stages_of(decoder, limits.tokens)) == 1:
        return _bind_whole(decoder, cache_dtype, limits)
    bound = [_bind_whole(stage, cache_dtype, limits) for stage in stages]
    backends = " and ".join(dict.fromkeys(each.backend for each in bound))
    composed = next(filter(None, (each.composed for each in bound)), None)
    return Bound(Relay(decoder, [each.runner for each in bound]), backends, composed)


def _bind_whole(decoder: Decoder, cache_dtype: torch.dtype, limits: Limits) -> Bound:
    """A backend is offered the decoder only if it would serve all of its packed weights."""
    packed = {p.weight.format.text: p.weight for p in decoder.projections() if not isinstance(p.weight, Tensor)}
    names = {kernel_for(usual_operator(w.format), w, decoder.dtype, 1).explanation.backend for w in packed.values()}
    first = next(entry.name for entry in current().candidates(decoder.device.type) if not entry.problem())
    name, *others = sorted(names or {first})
    answer: Runner | str = "it has no decoder of its own"
    if others:
        answer = "no one backend takes all of its weights"
    elif implements(backend := registry().find(name).backend, "bind_decoder"):
        answer = backend.bind_decoder(decoder, cache_dtype, limits)
    if not isinstance(answer, str) and (most := max(answer.row_counts, default=limits.tokens)) < limits.tokens:
        answer = f"its decoder takes {most} tokens in a pass, and this one may have {limits.tokens}"
    if isinstance(answer, str):
        return Bound(ComposedDecoder(decoder, cache_dtype, limits), " and ".join((name, *others)), answer)
    return Bound(answer, name, None)
