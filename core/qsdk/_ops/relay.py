"""A decoder whose steps are on several devices. Each run of steps is a decoder of its own, and hands x to the next."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from qsdk._spec.decoder import Batch, Decoder, Span
from qsdk._spec.runner import Runner


def stages_of(decoder: Decoder, tokens: int) -> list[Decoder]:
    """A later stage's embedding is only room for x, so no backend needs to know of stages."""
    runs = [(device, tuple(steps)) for device, steps in itertools.groupby(decoder.steps, lambda step: step.device)]
    if len(runs) < 2:
        return [decoder]
    devices = {device for device, _ in runs[1:]}
    rooms = {device: torch.zeros(tokens, decoder.width, dtype=decoder.dtype, device=device) for device in devices}
    stages = [Decoder(rooms[device], steps, short_length=decoder.short_length) for device, steps in runs[1:]]
    stages[-1] = dataclasses.replace(stages[-1], head=decoder.head, softcap=decoder.softcap)
    return [dataclasses.replace(decoder, steps=runs[0][1], head=None, softcap=0.0), *stages]


class Relay(Runner):
    def __init__(self, decoder: Decoder, runners: Sequence[Runner]) -> None:
        caches = [cache for runner in runners for cache in runner.caches]
        super().__init__(decoder, caches, [state for runner in runners for state in runner.states])
        self._runners = runners

    def compute(self, batch: Batch) -> Tensor:
        first, *others = self._runners
        x = first.run_reserved(_for_stage(batch, first.decoder.windows, is_first=True, is_last=False))
        batches: dict[tuple[tuple[int, ...], bool], Batch] = {}
        for runner in others:
            windows, is_last = key = runner.decoder.windows, runner is others[-1]
            if key not in batches:
                batches[key] = _for_stage(batch, windows, is_first=False, is_last=is_last)
            room = runner.decoder.embedding
            assert isinstance(room, Tensor)
            room[: len(x)].copy_(x)
            x = runner.run_reserved(batches[key])
        return x


def _for_stage(batch: Batch, windows: Sequence[int], is_first: bool, is_last: bool) -> Batch:
    """After the first stage a token is its row of x. Before the last, every token is wanted."""
    spans, row = list[Span](), 0
    for span in batch.spans:
        tokens = span.tokens if is_first else range(row, row + len(span.tokens))
        blocks = {window: span.blocks[window] for window in windows}
        spans.append(span._replace(tokens=tokens, blocks=blocks, wanted=span.wanted if is_last else len(tokens)))
        row += len(tokens)
    return Batch(spans)
