"""Stands before a decoder's `forward`, and takes the calls that fused steps give the same result for."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import DynamicCache

from qsdk._compat.torch import has_global_hooks, is_any_autocast_on, is_traced, is_under_function_mode
from qsdk._compat.transformers import DECODERS
from qsdk._integrations.fusing import caches
from qsdk._integrations.fusing.generating import trusted
from qsdk._integrations.fusing.planning import Plan
from qsdk._integrations.fusing.recognizing import Unfusable
from qsdk._integrations.fusing.state import FUSION, State
from qsdk._spec.steps import Past

_RECORDED = ("output_attentions", "output_hidden_states", "output_router_logits")
_NAMED = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")


def forward(own_forward: Callable[..., Any], decoder: Any, *arguments: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling() or not (fusion := vars(decoder).get(FUSION)) or not fusion.enabled:
        return own_forward(decoder, *arguments, **options)
    given = dict(zip(_NAMED, arguments, strict=False))
    try:
        if len(given) < len(arguments) or given.keys() & options.keys():
            raise Unfusable("its arguments make no sense")
        fusion.last_refusal = None
        return _fused(decoder, fusion, **given, **options)
    except Unfusable as refusal:
        fusion.last_refusal = str(refusal)
    return own_forward(decoder, *arguments, **options)


def plan_for(decoder: Any, fusion: State, last_position: Callable[[], int] = int) -> Plan:
    plan, checked = fusion.plan, trusted.get()
    if checked and plan in checked and plan.has_no_new_hooks():  # another thread may add one
        return plan
    if not (plan and plan.holds_for(decoder)):
        with fusion.lock:
            if not ((plan := fusion.plan) and plan.holds_for(decoder)):  # another thread may have made it by now
                fusion.plan = plan = None  # frees what the old one held
                fusion.plan = plan = Plan(decoder, fusion.own_forward, last_position())
    if checked is not None:
        checked.add(plan)
    return plan


def _check_call(decoder: Any, rest: dict[str, Any]) -> None:
    if torch.is_grad_enabled():
        raise Unfusable("gradients are on")
    if is_traced() or is_any_autocast_on() or is_under_function_mode() or has_global_hooks():
        raise Unfusable("autocast, a tracer or a global hook is on")
    settings = vars(decoder.config)
    for name in _RECORDED:
        if rest.pop(name, None) or settings.get(name) or settings.get(f"_{name}"):
            raise Unfusable(f"{name} is on")
    if rest.pop("return_dict", settings.get("return_dict")) is False:
        raise Unfusable("return_dict is off")
    for name in (name for name, value in rest.items() if value is not None):
        raise Unfusable(f"it was given {name}")


def _fused(
    decoder: Any,
    fusion: State,
    /,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **rest: Any,
) -> Any:
    if cache is None:
        cache = rest.pop("past_key_values", None)  # its older name
    _check_call(decoder, rest)
    given: Any = input_ids if inputs_embeds is None else inputs_embeds
    if (input_ids is None) == (inputs_embeds is None) or given.dim() != 2 + (input_ids is None) or not given.numel():
        raise Unfusable("its input is not a batch of tokens")
    (batch, tokens), use_cache = given.shape[:2], decoder.config.use_cache if use_cache is None else use_cache
    if cache is not None and not use_cache:
        raise Unfusable("it has a cache, but use_cache is off")
    if (
        cache is None
        and not use_cache
        and position_ids is not None
        and attention_mask is None
        and (position_ids.diff() != 1).any()
    ):
        raise Unfusable("position_ids packs several sequences into one")
    if cache is not None:
        caches.check_kind(cache)
    seen, static = 0 if cache is None else cache.get_seq_length(), caches.is_static(cache)  # then `seen` is a tensor
    if attention_mask is not None:
        flags: Any = getattr(attention_mask, "shape", ())
        if len(flags) != 2 or flags[0] != batch or not (static or flags[1] == seen + tokens):
            raise Unfusable("its attention_mask is not one flag for each token")
    plan = plan_for(decoder, fusion, lambda: int(seen + tokens - 1 if position_ids is None else position_ids.max()))
    if plan.refusal:
        raise Unfusable(plan.refusal)
    if cache is None and use_cache:
        cache = DynamicCache(config=decoder.config)

    x = decoder.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
    if (x.dtype, x.device, x.shape) != (plan.dtype, plan.device, (batch, tokens, plan.width)) or x.is_neg():
        raise Unfusable("its embeddings are not of the blocks' dtype, device and width")
    room = caches.Filling(cache, plan.shapes, x) if static else caches.Lengthening(cache, plan.blocks, x)
    if position_ids is None:
        position_ids = (torch.arange(seen, seen + tokens, device=x.device) if room.places is None else room.places)[
            None
        ]
    angles = plan.angles(decoder, x, position_ids)
    pasts = [Past(*pair, *turns, room.places) for pair, turns in zip(room.pairs, angles, strict=True)]
    visible = None if attention_mask is None else attention_mask.to(x.device, torch.bool).contiguous()
    if visible is not None and static:
        visible = F.pad(visible, (0, pasts[0].keys.shape[2] - visible.shape[1]))
    x = plan.run(x, pasts, None if visible is None or (visible.is_cpu and visible.all()) else visible)
    room.keep()
    output = getattr(sys.modules[type(decoder).__module__], DECODERS[type(decoder).__name__])
    return output(x, cache)
