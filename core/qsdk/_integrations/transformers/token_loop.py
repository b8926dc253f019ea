"""Greedy and sampled decoding for `model.generate`. It does what transformers' loop does, with the same draws."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from qsdk._compat.torch import is_any_autocast_on, is_traced, is_under_function_mode
from qsdk._compat.transformers import TOKEN_LOOP, is_callers_cache, padding_token
from qsdk._engine.traits import Unsupported
from qsdk._integrations.transformers.session import Session
from qsdk._integrations.transformers.stock import is_librarys

_RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")
_UNDERSTOOD = ("cache", "attention_mask", "position_ids", "use_cache", "logits_to_keep", "streamer", "tokenizer")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_METHODS = (TOKEN_LOOP, "prepare_inputs_for_generation")


def token_loop(
    generate: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **options: Any,
) -> Any:
    """`generate` is the model's `fusing.Generate`."""
    model, arguments = generate.model, (input_ids, logits_processor, stopping_criteria, generation_config)
    cache, mask, positions = (options.get(name) for name in ("cache", "attention_mask", "position_ids"))
    try:
        _check_call(model, generation_config, options)
        shown = generation_config.return_dict_in_generate or is_callers_cache(cache)
        session = Session(
            model, generate.read(), input_ids, mask, positions, cache, generation_config.max_length, shown
        )
    except Unsupported as refusal:
        generate.last_refusal = str(refusal)
        return getattr(type(model), TOKEN_LOOP)(model, *arguments, **options)
    try:
        return _decode(session, *arguments, options.get("streamer"))
    finally:
        session.close()
        generate.last_refusal = session.refusal


def _check_call(model: Any, settings: Any, options: dict[str, Any]) -> None:
    if is_traced() or is_any_autocast_on() or is_under_function_mode():
        raise Unsupported("autocast or a tracer is on")
    if not options.get("use_cache"):
        raise Unsupported("use_cache is off")
    for name in (name for name in _RECORDED if getattr(settings, name, None) or getattr(model.config, name, None)):
        raise Unsupported(f"{name} is on")
    for name, value in options.items():
        only_text = (name in _TOKEN_TYPES and value is not None and not value.any()) or (
            isinstance(value, dict) and not value
        )
        if not (name in _UNDERSTOOD or value is None or value is False or only_text):
            raise Unsupported(f"it was given {name}")
    for name in (name for name in _METHODS if name in vars(model) or not is_librarys(getattr(type(model), name))):
        raise Unsupported(f"{name} was replaced")


def _decode(session: Session, ids: Tensor, processors: Any, criteria: Any, settings: Any, streamer: Any) -> Any:
    whole = settings.return_dict_in_generate
    scores: Any = () if whole and settings.output_scores else None
    raw: Any = () if whole and settings.output_logits else None
    pads = any(hasattr(rule, "eos_token_id") for rule in criteria)
    ended = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    while not ended.all():
        logits = session.logits(ids).to(ids.device)
        processed = processors(ids, logits)
        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        tokens = torch.multinomial(processed.softmax(-1), 1)[:, 0] if settings.do_sample else processed.argmax(-1)
        if pads and len(ids) > 1:
            tokens = torch.where(ended, padding_token(settings).to(ids.device), tokens)  # type: ignore[union-attr]
        ids = torch.cat((ids, tokens[:, None]), -1)
        ended = ended | criteria(ids, scores)
        if streamer is not None:
            streamer.put(tokens.cpu())
    if streamer is not None:
        streamer.end()
    session.close()
    return GenerateDecoderOnlyOutput(sequences=ids, scores=scores, logits=raw, cache=session.cache) if whole else ids
