"""From a decoder and a user's options to a batcher whose cache fits its budget."""

import bisect
import dataclasses
import math
from dataclasses import dataclass

import torch

from qsdk._engine.batcher import Batcher
from qsdk._engine.cache import (
    BlockCache,
    block_bytes,
    blocks_for,
    free_for_cache,
    largest_cache,
    most_slots,
    slot_bytes,
)
from qsdk._engine.draft import Draft
from qsdk._engine.scheduler import Pace, Scheduler
from qsdk._engine.speculation import Speculator
from qsdk._engine.states import StateSlots
from qsdk._errors import InvalidValueError
from qsdk._ops.decoder import Bound, bind_decoder
from qsdk._spec.decoder import BLOCK, Decoder, Limits

IDLE_TOKENS = 8192  # of finished requests that stay cached, unless a budget is given
IDLE_STATES = 16  # snapshots of a recurrent state, likewise
# Tokens of prompts in a pass: alone, and beside answers. The second is the least that keeps the products efficient.
_CPU_CHUNKS, _DEVICE_CHUNKS = (512, 128), (2048, 512)


@dataclass(frozen=True)
class Options:
    """As `LLM` takes them. None is for the default."""

    max_model_len: int | None = None
    max_num_seqs: int = 64
    max_num_batched_tokens: int | None = None
    kv_cache_dtype: torch.dtype | None = None
    kv_cache_memory: int | None = None
    enable_prefix_caching: bool = True
    speculates: bool = True
    responsive: bool = False  # a request may come at any time, so no pass is long
    cpu_experts: int | None = None  # beside an accelerator, how many of the first blocks keep their experts on the host
    cpu_blocks: int | None = None  # and how many stay there whole


@dataclass(frozen=True)
class Sized:
    batcher: Batcher
    bound: Bound
    context: int
    cache_dtype: torch.dtype
    budget: int


def make_batcher(decoder: Decoder, context: int, options: Options, draft: tuple[Decoder, int] | None = None) -> Sized:
    """`context` is the model's own. By default the result has as much of it as the budget holds.

    `draft` is a draft model and its context. The two share the budget by the sizes of their blocks.
    """
    pace = _pace(decoder.device, options)
    dtype, free = _cache_dtype(decoder, options), free_for_cache(decoder)
    budget, drafts_budget = min(options.kv_cache_memory or free // 2, free), 0
    if draft:
        own, drafts = (sum(block_bytes(each, _cache_dtype(each, options)).values()) for each in (decoder, draft[0]))
        drafts_budget = budget * drafts // (own + drafts)
    cache, limits, budget = _fit(decoder, context, options, pace, budget - drafts_budget)
    bound, guesser = bind_decoder(decoder, dtype, limits), None
    if draft:
        anyhow = dataclasses.replace(options, max_model_len=None)
        reach = min(limits.length, draft[1], draft[0].short_length or draft[1])
        own_cache, own_limits, drafts_budget = _fit(draft[0], reach, anyhow, pace, drafts_budget)
        runner = bind_decoder(draft[0], _cache_dtype(draft[0], options), own_limits).runner
        guesser = Draft(runner, own_cache, own_limits, decoder.outputs, options.enable_prefix_caching)
    scheduler = Scheduler(cache, pace, decoder.short_length, options.enable_prefix_caching)
    batcher = Batcher(bound.runner, scheduler, Speculator(guesser) if options.speculates else None)
    return Sized(batcher, bound, limits.length, dtype, budget + drafts_budget)


def request_bytes(decoder: Decoder, device: torch.device, length: int, options: Options) -> int:
    """The cache that one request of this length needs, with its recurrent state."""
    sizes, chunk = block_bytes(decoder, _cache_dtype(decoder, options)), _pace(device, options).prompt_tokens
    return sum(size * blocks_for(window, length, chunk) for window, size in sizes.items()) + slot_bytes(decoder)


def _pace(device: torch.device, options: Options) -> Pace:
    usual = _CPU_CHUNKS if device.type == "cpu" else _DEVICE_CHUNKS
    chunk = options.max_num_batched_tokens or (usual[1] if options.responsive else None)
    return Pace(options.max_num_seqs, *((chunk, chunk) if chunk else usual))


def _cache_dtype(decoder: Decoder, options: Options) -> torch.dtype:
    return options.kv_cache_dtype or (torch.bfloat16 if decoder.dtype == torch.bfloat16 else torch.float16)


def _fit(decoder: Decoder, context: int, options: Options, pace: Pace, budget: int) -> tuple[BlockCache, Limits, int]:
    """A cache, the limits that go with it, and how much of the budget it may come to take."""
    sizes, slot = block_bytes(decoder, _cache_dtype(decoder, options)), slot_bytes(decoder)
    largest = largest_cache(decoder, _cache_dtype(decoder, options))

    def assured(length: int) -> dict[int, int]:
        return {window: blocks_for(window, length, pace.prompt_tokens) for window in sizes}

    def needed(length: int) -> int:
        return sum(sizes[window] * count for window, count in assured(length).items())

    wanted = options.max_model_len or min(BLOCK, context)
    if needed(wanted) > largest:
        raise InvalidValueError(
            f"a request of {wanted} tokens needs a larger buffer for its keys than the device has; "
            "lower max_model_len, or pass kv_cache_dtype='int8'"
        )
    if (least := needed(wanted) + slot) > budget:
        raise InvalidValueError(
            f"a request of {wanted} tokens needs {least:,} bytes of cache, and the budget is {budget:,}; "
            "raise kv_cache_memory, lower max_model_len, or pass kv_cache_dtype='int8'"
        )
    # Recurrent states get up to half, and for good, since memory that the blocks have taken never comes back.
    slots = max(1, min(budget // 2, budget - needed(wanted)) // slot) if slot else 0
    slots = slots if options.kv_cache_memory else min(slots, pace.sequences + IDLE_STATES)
    slots = min(slots, most_slots(decoder))
    states = StateSlots(slot, slots, math.inf if options.kv_cache_memory else IDLE_STATES) if slots else None
    budget = min(budget - slots * slot, largest)
    length = options.max_model_len or bisect.bisect(range(1, context + 1), budget, key=needed)
    if not options.kv_cache_memory:
        budget = min(budget, pace.sequences * needed(length) + IDLE_TOKENS // BLOCK * sum(sizes.values()))
    cache = BlockCache(sizes, assured(length), budget, math.inf if options.kv_cache_memory else IDLE_TOKENS, states)
    limits = Limits(pace.sequences, pace.sequences + pace.prompt_tokens, length, cache.most_blocks, True, slots)
    return cache, limits, budget + slots * slot
