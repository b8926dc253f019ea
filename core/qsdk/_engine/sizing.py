"""From a decoder and a user's options to a batcher whose cache fits its budget."""

import bisect
import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from qsdk._engine.batcher import Batcher
from qsdk._engine.cache import BlockCache, block_bytes, blocks_for
from qsdk._engine.scheduler import Pace, Scheduler
from qsdk._errors import InvalidValueError, require
from qsdk._ops.decoder import Bound, bind_decoder
from qsdk._spec.decoder import BLOCK, Decoder, Limits

IDLE_TOKENS = 8192  # of finished requests that stay cached, unless a budget is given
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
    responsive: bool = False  # a request may come at any time, so no pass is long


@dataclass(frozen=True)
class Sized:
    batcher: Batcher
    bound: Bound
    context: int
    cache_dtype: torch.dtype
    budget: int


def free_memory(device: torch.device) -> int:
    if ask := getattr(getattr(torch, device.type, None), "mem_get_info", None):
        return ask(device)[0]
    free, group = require("psutil", "sizing the cache").virtual_memory().available, Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError, ValueError):  # a container may have less
        stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(stat["anon"]))
    return free


def make_batcher(decoder: Decoder, context: int, options: Options) -> Sized:
    """`context` is the model's own. By default the result has as much of it as the budget holds."""
    dtype = options.kv_cache_dtype or (torch.bfloat16 if decoder.dtype == torch.bfloat16 else torch.float16)
    usual = _CPU_CHUNKS if decoder.device.type == "cpu" else _DEVICE_CHUNKS
    chunk = options.max_num_batched_tokens or (usual[1] if options.responsive else None)
    pace = Pace(options.max_num_seqs, *((chunk, chunk) if chunk else usual))
    sizes, free = block_bytes(decoder, dtype), free_memory(decoder.device)
    budget = min(options.kv_cache_memory or free // 2, free)

    def assured(length: int) -> dict[int, int]:
        return {window: blocks_for(window, length, pace.prompt_tokens) for window in sizes}

    def needed(length: int) -> int:
        return sum(sizes[window] * count for window, count in assured(length).items())

    wanted = options.max_model_len or min(BLOCK, context)
    if needed(wanted) > budget:
        raise InvalidValueError(
            f"a request of {wanted} tokens needs {needed(wanted):,} bytes of cache, and the budget is {budget:,}; "
            "raise kv_cache_memory, lower max_model_len, or pass kv_cache_dtype='int8'"
        )
    length = options.max_model_len or bisect.bisect(range(1, context + 1), budget, key=needed)
    if not options.kv_cache_memory:
        budget = min(budget, pace.sequences * needed(length) + IDLE_TOKENS // BLOCK * sum(sizes.values()))
    cache = BlockCache(sizes, assured(length), budget, math.inf if options.kv_cache_memory else IDLE_TOKENS)
    limits = Limits(pace.sequences, pace.sequences + pace.prompt_tokens, length, cache.most_blocks, True)
    bound = bind_decoder(decoder, dtype, limits)
    scheduler = Scheduler(cache, pace, decoder.short_length, options.enable_prefix_caching)
    return Sized(Batcher(bound.runner, scheduler), bound, length, dtype, budget)
