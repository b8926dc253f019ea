"""A model's predictions from qsdk's decoder, with its keys and values in a cache of a chosen dtype."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qsdk._engine.sampler import check_logits
from qsdk._engine.traits import Unsupported
from qsdk._errors import InvalidValueError
from qsdk._integrations.transformers.stock import decoder_of
from qsdk._integrations.transformers.tokenizer import check_known
from qsdk._ops.decoder import bind_decoder
from qsdk._progress import track
from qsdk._spec.decoder import BLOCK, NO_SLOT, Batch, Carry, Limits, Span
from qsdk._spec.packing import ceil_div


def predictions(model: Any, samples: list[Tensor], cache_dtype: torch.dtype, progress: str | None) -> Iterator[Tensor]:
    """As `quality.predictions`. A pass writes its keys before it attends, so every token sees them as stored."""
    check_known(model, max(int(ids.max()) for ids in samples))
    try:
        decoder = decoder_of(model, 0)
    except Unsupported as reason:
        raise InvalidValueError(f"the cache's dtype is a setting of the engine, which declines it: {reason}") from None
    longest = max(map(len, samples))
    limits = Limits(1, longest, longest, dict.fromkeys(decoder.windows, ceil_div(longest, BLOCK)), states=1)
    runner = bind_decoder(decoder, cache_dtype, limits).runner
    for ids in track(samples, progress):
        tokens, carry = ids[:-1].tolist(), Carry(NO_SLOT, 0) if decoder.recurrent else None
        blocks = dict.fromkeys(decoder.windows, range(ceil_div(len(tokens), BLOCK)))
        long = 0 < decoder.short_length < len(tokens)
        with torch.no_grad():
            logits = runner.run(Batch([Span(tokens, 0, blocks, len(tokens), long, carry)])).cpu()
        check_logits(logits)
        yield logits
