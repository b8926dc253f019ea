"""From what a user passes as `calibration` to batches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qsdk._calibration.batches import Batch, Batches, as_given, evaluating
from qsdk._compat.transformers import is_causal
from qsdk._errors import InvalidValueError, concerning
from qsdk._integrations.transformers import samples
from qsdk._integrations.transformers.fusing import fusing
from qsdk._integrations.transformers.ties import models_in
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from qsdk._models.config import MAX_BATCHES, SELF, QuantizationConfig

_TOKENS_IN_A_BATCH, _TOKENS_IN_A_PIECE = 2048, 256


def source_of_batches(
    model: nn.Module, config: QuantizationConfig, tokenizer: str | Path | None, quiet: bool
) -> Callable[[], Batches]:
    """Bad data is refused now. The result is to be called once the model is a draft, which may have to write."""
    given, owner = config.calibration, next(iter(models_in(model)), None)
    reader = owner if getattr(owner, "main_input_name", None) == "input_ids" else None
    if config.calibrates_on == SELF:
        if not (writer := _writer(model)):
            raise InvalidValueError(
                f"{type(model).__name__} is not a causal language model of transformers, so it cannot write its own "
                f"calibration text; pass {'texts' if reader else 'batches of its inputs'} as calibration"
            )
        return lambda: _of_tokens(_written(writer, config.seed, quiet), writer)
    if config.calibrates_on == "texts":
        if not (reader and (source := tokenizer or reader.name_or_path)):
            raise InvalidValueError(f"no tokenizer is known for this {type(model).__name__}; calibrate it on batches")
        with concerning("calibration on texts needs the model's tokenizer"):
            words = load_tokenizer(source, "calibrate on batches of token ids")
        given = samples.drawn_from(given, words, samples.sample_length(reader), config.seed)
    if reader and isinstance(given, Tensor) and given.dim() == 2 and not given.is_floating_point():
        batches = _of_tokens(given.long(), reader)
    else:
        batches = as_given([given] if isinstance(given, Tensor) else given)
    return lambda: batches


def _writer(model: nn.Module) -> Any:
    return next((m for m in models_in(model) if is_causal(m) and m.main_input_name == "input_ids"), None)


def _written(writer: Any, seed: int, quiet: bool) -> Tensor:
    with evaluating(writer), fusing(writer):
        return samples.written_by(writer, seed, None if quiet else "Writing calibration text")


def _of_tokens(tokens: Tensor, model: Any) -> Batches:
    (count, length), known = tokens.shape, model.get_input_embeddings().num_embeddings
    if not tokens.numel() or not 0 <= tokens.min() <= tokens.max() < known:
        raise InvalidValueError(f"calibration needs token ids from 0 to {known - 1}, and at least one")

    def cut(rows: int) -> list[Batch]:
        names = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
        return [Batch((), dict.fromkeys(names, ids)) for ids in tokens.split(max(1, rows))]

    return Batches(cut(max(_TOKENS_IN_A_BATCH // length, -(-count // MAX_BATCHES))), cut(_TOKENS_IN_A_PIECE // length))
