"""The forward passes of one call of `model.generate`.

The backend holds the keys and values meanwhile. They are copied from transformers' cache at the start, and back at
the end if the caller can reach that. So such a cache is always an ordinary one.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from qsdk._dispatch.choice import FallbackWarning
from qsdk._dispatch.residence import is_apart
from qsdk._dispatch.selection import current
from qsdk._engine.cache import BlockCache, block_bytes, free_for_cache, largest_cache, slot_bytes
from qsdk._engine.checking import check_decoder
from qsdk._engine.states import StateSlots
from qsdk._engine.traits import Unsupported
from qsdk._errors import BackendError, warn
from qsdk._integrations.transformers.stock import Reading
from qsdk._ops.decoder import bind_decoder
from qsdk._spec.decoder import BLOCK, Batch, Decoder, Limits, Span
from qsdk._spec.packing import ceil_div

_TOKENS_IN_A_PASS = 2048
_verdicts: dict[tuple[Any, ...], str | None] = {}  # of the first few tokens on an accelerator


class Session:
    """A column is a place in the rows of ids, which may start with padding."""

    refusal: str | None = None  # why the model's own code took over

    def __init__(
        self,
        model: Any,
        reading: Reading,
        ids: Tensor,
        mask: Any,
        positions: Any,
        cache: Any,
        most_columns: int,
        shown: bool,
    ) -> None:
        """`shown`: whether the caller can reach the cache."""
        self._model, self.cache, self._shown = model, cache, shown
        self._decoder = decoder = reading.decoder
        if decoder.recurrent and shown:
            raise Unsupported("the caller can reach the cache, and a recurrent state is not copied to or from it")
        self._pads = _padding(ids, mask, positions)
        self._done = self._stored = _columns_in(cache, decoder, ids)  # columns in our cache, and in transformers'
        _check_device(decoder)
        self._glance, self._seen = reading.snapshot.glance, reading.snapshot.glance()
        self._most_positions = _usual_positions(model.config.get_text_config())

        most_columns, sizes = max(most_columns, ids.shape[1] + 1), block_bytes(decoder, decoder.dtype)
        block = max(1, sum(sizes.values()))
        room = min(free_for_cache(decoder), largest_cache(decoder, decoder.dtype))
        count = min(len(ids) * ceil_div(most_columns, BLOCK), max(1, room // block))
        states = StateSlots(slot_bytes(decoder), len(ids), 0) if decoder.recurrent else None
        blocks = dict.fromkeys(sizes, count)
        self._blocks = BlockCache(sizes, blocks, count * block, 0, states)
        self._holdings = [self._blocks.open((), False, 0) for _ in self._pads]
        limits = Limits(len(ids), max(len(ids), _TOKENS_IN_A_PASS), most_columns, blocks, states=len(ids))
        self._runner: Any = bind_decoder(decoder, decoder.dtype, limits).runner
        self._rows = [row[pad:] for row, pad in zip(ids.tolist(), self._pads, strict=True)]
        if self._done:
            self._take_cache()

    def logits(self, ids: Tensor) -> Tensor:
        """float32 [rows, vocabulary], for the last column."""
        if self._runner:
            try:
                return self._our_logits(ids)
            except Unsupported as refusal:
                self.refusal, self._shown = str(refusal), True
                self.close()
        return self._own_logits(ids)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        # With a recurrent state, the model's own code reads the text again if it takes over.
        if runner and self._shown and self._done > self._stored and not runner.states:
            self._give_cache(runner)

    def _our_logits(self, ids: Tensor) -> Tensor:
        end, short = ids.shape[1], self._decoder.short_length
        if self._glance() != self._seen:  # by a streamer or a logits processor
            raise Unsupported("a hook was added, or a tensor replaced, while it ran")
        before, reach = self._done - min(self._pads), end - min(self._pads)
        if reach > self._most_positions or 0 < before <= short < reach:
            raise Unsupported("its rope changed with the length")
        if len(self._rows[0]) + self._pads[0] < end:
            for row, token in zip(self._rows, ids[:, -1].tolist(), strict=True):
                row.append(token)
        while True:
            stop = min(end, max(self._done, min(self._pads)) + max(1, _TOKENS_IN_A_PASS // len(ids)))
            logits = self._runner.run(Batch(self._spans(self._done, stop, stop == end, 0 < short < reach)))
            self._done = stop
            for holding, pad in zip(self._holdings, self._pads, strict=True):
                holding.computed = max(0, stop - pad)
                if self._runner.states or not (self._shown or short):  # or else a window's past may still be asked for
                    self._blocks.advance(holding, (), holding.computed)
            if stop == end:
                return logits

    def _spans(self, start: int, stop: int, wanted: bool = False, long: bool = False) -> Sequence[Span]:
        """Of the rows that have tokens in these columns."""
        spans = []
        for row, pad, holding in zip(self._rows, self._pads, self._holdings, strict=True):
            if stop > pad:
                if not self._blocks.extend(holding, row, stop - pad):
                    raise Unsupported("its cache outgrew the free memory")
                first, end = max(0, start - pad), stop - pad
                carry = self._blocks.carry(holding, row, first, end)
                spans.append(Span(row[first:end], first, holding.blocks, wanted, long, carry))
        return spans

    def _tokens_in(self, start: int, stop: int) -> Tensor:
        """The places, among rows * columns, that are no padding."""
        pads = torch.tensor(self._pads, device="cpu")[:, None]
        return (torch.arange(start, stop, device="cpu") >= pads).flatten().nonzero()[:, 0].to(self._decoder.device)

    def _take_cache(self) -> None:
        batches: dict[int, tuple[Batch, Tensor]] = {}
        for ours, layer in zip(self._runner.caches, self.cache.layers, strict=False):
            if (start := self._done - layer.keys.shape[2]) not in batches:
                if not (spans := self._spans(start, self._done)):
                    continue
                self._runner.reserve(batch := Batch(spans))
                batches[start] = batch.to(self._decoder.device), self._tokens_in(start, self._done)
            batch, places = batches[start]
            keys, values = (part.transpose(1, 2).flatten(0, 1)[places] for part in (layer.keys, layer.values))
            ours.write(keys, values, batch)

    def _give_cache(self, runner: Any) -> None:
        rows, columns = len(self._pads), self._done - self._stored
        batch = Batch(self._spans(self._stored, self._done)).to(self._decoder.device)
        places = self._tokens_in(self._stored, self._done)
        for index in range(len(runner.caches)):
            ours = runner.caches.pop(0)  # which frees it, so that only one layer is ever held twice
            parts = ours.read(batch.slots(ours.step.window))
            padded = (part.new_zeros(rows * columns, *part.shape[1:]).index_copy_(0, places, part) for part in parts)
            self.cache.update(*(part.unflatten(0, (rows, columns)).transpose(1, 2) for part in padded), index)

    def _own_logits(self, ids: Tensor) -> Tensor:
        columns = torch.arange(ids.shape[1], device=ids.device) - ids.new_tensor(self._pads)[:, None]
        inputs = self._model.prepare_inputs_for_generation(
            ids,
            next_sequence_length=ids.shape[1] - self.cache.get_seq_length(),
            cache=self.cache,
            attention_mask=(columns >= 0).long(),
            position_ids=columns.clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
        )
        result = self._model(**inputs, return_dict=True)
        self.cache = result.cache
        return result.logits[:, -1].to(torch.float32, copy=True)


def _padding(ids: Tensor, mask: Any, positions: Any) -> list[int]:
    """How many columns of it each row starts with."""
    mask = torch.ones_like(ids) if mask is None else mask
    if not isinstance(mask, Tensor) or mask.shape != ids.shape or not ids.numel():
        raise Unsupported("its attention_mask is not one flag for each token")
    mask = mask.bool().cpu()
    if (F.pad(mask, (0, 1), value=True).int().diff() < 0).any() or not mask[:, -1].all():
        raise Unsupported("its padding is not all on the left")
    if positions is not None and (
        positions.shape[-1:] != ids.shape[1:] or ((positions.cpu() != mask.cumsum(1) - 1) & mask).any()
    ):
        raise Unsupported("it was given position_ids of its own")
    return (~mask).sum(1).tolist()


def _columns_in(cache: Any, decoder: Decoder, ids: Tensor) -> int:
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        raise Unsupported(f"the cache is a {type(cache).__name__}{' that offloads' * getattr(cache, 'offloading', 0)}")
    if decoder.recurrent:  # it is a new one
        return 0
    columns, steps = cache.get_seq_length(), decoder.attention
    if columns >= ids.shape[1] or (cache.layers and len(cache.layers) < len(steps)):
        raise Unsupported("the cache does not go with the input")
    for layer, step in zip(cache.layers, steps, strict=False):
        slides = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == step.window
        if not (slides or type(layer) is DynamicLayer) or layer.get_seq_length() != columns:
            raise Unsupported(f"a {type(layer).__name__} in the cache does not go with the model or the others")
        for part in (layer.keys, layer.values) if columns else ():
            wanted = len(ids), step.key_heads, step.head_size, decoder.dtype, decoder.device
            enough = min(columns, step.window - 1 if slides else columns) <= part.shape[2] <= columns
            if (*part.shape[:2], part.shape[3], part.dtype, part.device) != wanted or not enough:
                raise Unsupported(f"the cache holds {part.dtype} {list(part.shape)}, which does not go with the input")
    return columns


def _usual_positions(config: Any) -> float:
    """Past its context a dynamic rope changes with every token."""
    return config.max_position_embeddings if "'dynamic'" in str(config.rope_parameters) else float("inf")


def _check_device(decoder: Decoder) -> None:
    if not is_apart(decoder.device):
        return
    formats = frozenset(getattr(getattr(own.weight, "format", None), "text", None) for own in decoder.projections())
    if (key := (current(), decoder.device, decoder.dtype, decoder.windows, formats)) not in _verdicts:
        try:
            check_decoder(decoder, decoder.dtype)
            _verdicts[key] = None
        except BackendError as error:
            _verdicts[key] = str(error)
            warn(f"generate takes the model's own code, because {error}", FallbackWarning)
    if verdict := _verdicts[key]:
        raise Unsupported(verdict)
