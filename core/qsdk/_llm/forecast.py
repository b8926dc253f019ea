"""Whether a checkpoint would run in the engine, and in how much memory. No weight is read."""

from dataclasses import dataclass
from typing import Any

import torch

from qsdk._checkpoints.source import Checkpoint
from qsdk._compat.transformers import context_length
from qsdk._engine.cache import slot_bytes
from qsdk._engine.placement import USUAL_CONTEXT
from qsdk._engine.sizing import Options, request_bytes
from qsdk._engine.traits import Unsupported
from qsdk._errors import InvalidValueError
from qsdk._integrations.transformers.stock import decoder_of
from qsdk._llm.direct import Direct, generation_settings
from qsdk._models.carry_out import carry_out
from qsdk._models.plan import Plan
from qsdk._spec.decoder import Decoder
from qsdk._spec.steps import FeedForward, Projection, parts_of


@dataclass(frozen=True)
class Forecast:
    runs: bool
    reason: str | None = None  # why not
    context: int | None = None
    cache_bytes: int | None = None  # for one request of that length, as is the next
    state_bytes: int | None = None
    mapped_expert_bytes: int | None = None  # of the weights. They need not all be in memory at once.


def forecast(
    checkpoint: Checkpoint, built: tuple[Any, Plan] | None, options: Options, device: torch.device
) -> Forecast:
    """`built` is transformers' model on the meta device, which is changed, and the plan to load it."""
    if direct := Direct.of(checkpoint, None):
        decoder, most = direct.empty_decoder, direct.context
    elif not built:
        return Forecast(False, "no model could be built of it")
    else:
        try:
            decoder, most = _decoder_of(checkpoint, *built), context_length(built[0].config)
        except Unsupported as reason:
            return Forecast(False, str(reason))
    if (context := options.max_model_len or min(USUAL_CONTEXT, most)) > most:
        raise InvalidValueError(f"a context of {context} is more than the {most} tokens that the model holds")
    mixtures = tuple(step.network for step in decoder.steps if isinstance(step, FeedForward) and step.routing)
    experts = sum(own.weight.nbytes for own in parts_of(mixtures, Projection)) if direct and direct.maps else 0
    state = slot_bytes(decoder)
    return Forecast(True, None, context, request_bytes(decoder, device, context, options) - state, state, experts)


def _decoder_of(checkpoint: Checkpoint, model: Any, plan: Plan) -> Decoder:
    if checkpoint.adapter:
        raise Unsupported("it has an adapter")
    carry_out(model, plan)
    decoder = decoder_of(model.eval())
    generation_settings(checkpoint, {"eos_token_id": None, **(checkpoint.config or {})})  # which may have a rule
    return decoder
