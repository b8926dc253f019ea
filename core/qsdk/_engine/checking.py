"""Most accelerators have never run qsdk, so a few tokens there are first compared with the reference backend's."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qsdk._dispatch.registry import REFERENCE
from qsdk._dispatch.residence import keeper
from qsdk._dispatch.selection import use_backend
from qsdk._errors import BackendError, describe
from qsdk._ops.decoder import bind_decoder
from qsdk._spec.decoder import NO_SLOT, Batch, Carry, Decoder, Limits, Span
from qsdk._spec.steps import Attention, Projection, Step, parts_of

PROMPT, DECODED = 19, 4  # tokens
# Of a token's logits. It tells a wrong kernel from the roundings of 16-bit sums and 8-bit activations.
_TOLERANCE = 0.1


def compare(device: torch.device | str, run: Callable[[bool], Tensor]) -> None:
    """`run` gives the logits of PROMPT + DECODED tokens. It is told whether it may take them all at once."""
    try:
        got = run(False).float().cpu()
    except Exception as error:
        raise BackendError(f"a first few tokens failed on {device}: {describe(error)}") from error
    with use_backend(REFERENCE, strict=True):
        expected = run(True).float().cpu()
    if not expected.isfinite().all():  # that is the model's fault, and each request will say so
        return
    errors = ((got - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1)).nan_to_num(9)
    # By the median token, since rounding may send one to another expert.
    if (worst := max(part.median() for part in errors.split(PROMPT))) > _TOLERANCE:
        raise BackendError(f"a first few tokens on {device} are {worst:.0%} off those of the reference backend")


def check_decoder(decoder: Decoder, cache_dtype: torch.dtype) -> None:
    """It takes one step of each kind, which reaches every kernel, and keeps the reference backend's work small."""
    kinds: dict[object, Step] = {}
    for step in decoder.steps[:-1]:
        formats = (getattr(getattr(own.weight, "format", None), "text", None) for own in parts_of(step, Projection))
        if not isinstance(step, Attention) or step.shares is None:  # one that shares has no kernel that the others lack
            kinds.setdefault((type(step), step.device, getattr(step, "window", 0), *formats), step)
    short, length = dataclasses.replace(decoder, steps=(*kinds.values(), decoder.steps[-1])), PROMPT + DECODED
    tokens = [(7 + 7919 * index) % decoder.embedding.shape[0] for index in range(length)]
    blocks = dict.fromkeys(short.windows, (1, 0))

    def run(at_once: bool) -> Tensor:
        limits = Limits(1, length, length, dict.fromkeys(short.windows, 2), states=1)
        runner = bind_decoder(short, cache_dtype, limits).runner
        ends: Sequence[int] = [length] if at_once else range(PROMPT, length + 1)
        spans = (
            Span(tokens[start:end], start, blocks, end - start, carry=Carry(0 if start else NO_SLOT, 0))
            for start, end in zip([0, *ends], ends, strict=False)
        )
        return torch.cat([runner.run(Batch([span])) for span in spans])

    entry = keeper(decoder.device)
    compare(entry.name if entry else decoder.device, run)
