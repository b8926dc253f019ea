"""Spares `generate` a look at every module for each token, where nothing can have changed one."""

from contextvars import ContextVar
from typing import Any

from transformers.generation.utils import GenerationMixin

from qsdk._compat.torch import hooks_of
from qsdk._compat.transformers import TOKEN_LOOP, is_library_class
from qsdk._integrations.fusing.state import FUSION
from qsdk._integrations.patching import around

# Within a loop that runs no code of the user's: the plans that were found to hold in it.
trusted: ContextVar[set[object] | None] = ContextVar("qsdk_trusted_plans", default=None)


@around(GenerationMixin, TOKEN_LOOP)
def _loop(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    token = trusted.set(set() if len(arguments) == 1 and _is_sealed(model, **options) else None)
    try:
        return original(model, *arguments, **options)
    finally:
        trusted.reset(token)


def _is_sealed(
    model: Any, logits_processor: Any = (), stopping_criteria: Any = (), streamer: Any = None, **_: Any
) -> bool:
    if not is_library_class(type(model)) or FUSION not in vars(decoder := model.base_model):
        return False
    around_steps = (model, *model.children(), decoder.embed_tokens, decoder.rotary_emb)
    callbacks = (*logits_processor, *stopping_criteria, *filter(None, [streamer]))
    known = all(
        type(part).__module__.startswith(("transformers.", "qsdk.", "torch.")) for part in (*around_steps, *callbacks)
    )
    replaced = any(
        callable(value) and callable(getattr(type(m), name, None))
        for m in around_steps
        for name, value in vars(m).items()
    )
    calls_back = any(callable(value) for processor in logits_processor for value in vars(processor).values())
    return known and not (replaced or calls_back or any(map(hooks_of, around_steps)))
