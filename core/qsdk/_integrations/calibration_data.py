"""From what a user passes as `calibration` to batches."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qsdk._calibration.batches import Batch, Batches, as_given, evaluating
from qsdk._calibration.journal import Journal
from qsdk._calibration.stages import WRITING, Stages
from qsdk._compat.transformers import is_causal
from qsdk._errors import InvalidValueError, concerning
from qsdk._integrations.transformers import samples
from qsdk._integrations.transformers.fusing import fusing
from qsdk._integrations.transformers.ties import models_in
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from qsdk._models.calibration_option import MAX_BATCHES, ROWS, SELF, TEXTS
from qsdk._models.config import QuantizationConfig

_TOKENS_IN_A_BATCH, _TOKENS_IN_A_PIECE = 2048, 256
_BUDGET_STRIDE = 3  # every third sample is enough to tell how layers differ


class Source(NamedTuple):
    probe: Batch  # a little input, that is there at once
    batches: Callable[[Journal], Batches]  # to be called once the model is a draft, which may have to write


def source_of_batches(
    model: nn.Module, config: QuantizationConfig, tokenizer: str | Path | None, stages: Stages
) -> Source:
    """Bad data is refused now."""
    given, owner = config.calibration, next(iter(models_in(model)), None)
    reader = owner if getattr(owner, "main_input_name", None) == "input_ids" else None
    count = config.calibration_tokens or samples.TOKENS
    if config.calibrates_on == SELF:
        if not (writer := _writer(model)):
            raise InvalidValueError(
                f"{type(model).__name__} is not a causal language model of transformers, so it cannot write its own "
                f"calibration text; pass {'texts' if reader else 'batches of its inputs'} as calibration"
            )
        write = functools.partial(_written, writer, config.seed, count, stages)
        probe = _of_tokens(samples.at_random(writer, config.seed), writer).pieces[0]
        return Source(
            probe, lambda journal: _of_tokens(journal.given(config.seed, count).tensor("text", write), writer)
        )
    if config.calibrates_on == ROWS and reader:
        first = getattr(reader.config.get_text_config(), "bos_token_id", None)
        given = samples.drawn_from_rows(given, first, samples.sample_length(reader), config.seed, count)
    elif config.calibrates_on == ROWS and len(given) > MAX_BATCHES:  # to another model, each is a batch
        raise InvalidValueError(f"calibration has more than {MAX_BATCHES} batches, the limit")
    elif config.calibrates_on == TEXTS:
        if not (reader and (source := tokenizer or reader.name_or_path)):
            raise InvalidValueError(f"no tokenizer is known for this {type(model).__name__}; calibrate it on batches")
        with concerning("calibration on texts needs the model's tokenizer"):
            words = load_tokenizer(source, "calibrate on batches of token ids")
        given = samples.drawn_from_texts(given, words, samples.sample_length(reader), config.seed, count)
    if reader and isinstance(given, Tensor) and given.dim() == 2 and not given.is_floating_point():
        batches = _of_tokens(given.long(), reader)
    else:
        batches = as_given([given] if isinstance(given, Tensor) else given)
    return Source(batches.pieces[0], lambda _: batches)


def _writer(model: nn.Module) -> Any:
    return next((m for m in models_in(model) if is_causal(m) and m.main_input_name == "input_ids"), None)


def _written(writer: Any, seed: int, count: int, stages: Stages) -> Tensor:
    with evaluating(writer), fusing(writer):
        return samples.written_by(writer, seed, count, functools.partial(stages.track, WRITING))


def _of_tokens(tokens: Tensor, model: Any) -> Batches:
    (count, length), known = tokens.shape, model.get_input_embeddings().num_embeddings
    if not tokens.numel() or not 0 <= tokens.min() <= tokens.max() < known:
        raise InvalidValueError(f"calibration needs token ids from 0 to {known - 1}, and at least one")
    tokens = torch.cat([tokens[start::_BUDGET_STRIDE] for start in range(_BUDGET_STRIDE)])

    def cut(rows: int) -> list[Batch]:
        names = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
        return [Batch((), dict.fromkeys(names, ids)) for ids in tokens.split(max(1, rows))]

    rows = max(_TOKENS_IN_A_BATCH // length, -(-count // MAX_BATCHES))
    whole, pieces = cut(rows), cut(_TOKENS_IN_A_PIECE // length)
    if (enough := len(whole) // _BUDGET_STRIDE) < 2:
        return Batches(whole, pieces)
    return Batches(whole, pieces, enough, enough * rows / count)
