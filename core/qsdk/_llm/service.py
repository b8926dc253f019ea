"""A model behind an engine, for `LLM`, the commands and the server."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qsdk._chat.encoding import check_length
from qsdk._chat.template import Template
from qsdk._compat.transformers import is_causal
from qsdk._dispatch.choice import FallbackWarning
from qsdk._dispatch.residence import is_apart
from qsdk._dispatch.selection import applied, current
from qsdk._engine import checking
from qsdk._engine.engine import Engine, Stepper
from qsdk._engine.guide import Vocabulary
from qsdk._engine.params import SamplingParams, structure_of
from qsdk._engine.request import Request
from qsdk._engine.sizing import Options, make_batcher
from qsdk._errors import ContextLengthError, InvalidTypeError, InvalidValueError, warn
from qsdk._files import check_text
from qsdk._integrations.transformers.one_at_a_time import OneAtATime
from qsdk._llm.loaded import Loaded
from qsdk._spec.decoder import Decoder
from qsdk._spec.format import dtype_name

_FILTERS = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}  # with transformers' defaults
_OTHER_FILTERS = {"typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "top_h": None}  # and what turns each off


class Service:
    decoder: Decoder | None = None  # if the model runs in the engine

    def __init__(self, loaded: Loaded, tokenizer: Any, options: Options, draft: Loaded | None = None) -> None:
        self.model, self.tokenizer, self.settings = loaded.model, tokenizer, loaded.settings
        self.vocabulary, self.context = loaded.vocabulary, loaded.context
        self.is_encoder_decoder = loaded.model is not None and loaded.model.config.is_encoder_decoder
        if (options.max_model_len or 0) > self.context:
            raise InvalidValueError(
                f"a context of {options.max_model_len} is more than the {self.context} tokens that the model holds"
            )
        stops = self.settings.get("eos_token_id")
        self.stops = {stops} if isinstance(stops, int) else set(stops or ())
        if tokenizer and tokenizer.chat_template:  # a turn ends with its token, which the settings may not have
            self.stops |= {tokenizer.eos_token_id} - {None}
        with applied(current()), torch.inference_mode():  # the engine's thread keeps this choice of backend
            self.engine = Engine(self._stepper(loaded, options, draft))
            self.description = f"{loaded.describe()} | {self._how}"

    @functools.cached_property
    def template(self) -> Template:
        if not (self.tokenizer and self.tokenizer.chat_template):
            raise InvalidValueError("this model has no chat template, so it can only continue a text")
        return Template(self.tokenizer, self.stops)

    @functools.cached_property
    def spelling(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.vocabulary, self._known_stops)

    @functools.cached_property
    def special_tokens(self) -> frozenset[int]:
        return frozenset(number for number, token in self.tokenizer.added_tokens_decoder.items() if token.special)

    @property
    def _known_stops(self) -> set[int]:
        return {token for token in self.stops if 0 <= token < self.vocabulary}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A text to continue. The name of a special token in it is that token."""
        check_text("the prompt", text)
        check_length(self.tokenizer, text, self.context)
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids

    def _stepper(self, loaded: Loaded, options: Options, draft: Loaded | None) -> Stepper:
        if isinstance(decoder := loaded.decoder, str):
            if draft:
                raise InvalidValueError(f"this model cannot have a draft, because {decoder}")
            warn(f"this model runs through transformers, one request at a time, because {decoder}", FallbackWarning)
            _check_own_code(loaded.model)
            self.context, self.at_once = options.max_model_len or self.context, 1
            self._how = f"context: {self.context:,} tokens | one request at a time"
            return OneAtATime(loaded.model, options.enable_prefix_caching)
        if draft and isinstance(draft.decoder, str):
            raise InvalidValueError(f"the draft cannot run in the engine, because {draft.decoder}")
        drafting = (draft.decoder, draft.context) if draft and not isinstance(draft.decoder, str) else None
        sized = make_batcher(decoder, self.context, options, drafting)
        mapped = [each.files for each in (loaded, draft) if each and each.files]
        sized.batcher.checks = [files.check_unchanged for files in mapped]
        if is_apart(decoder.device):
            checking.check_decoder(decoder, sized.cache_dtype)
        self.decoder, self.cache_dtype = sized.bound.runner.decoder, sized.cache_dtype
        self.context, self.at_once = sized.context, options.max_num_seqs
        self._how = f"context: {self.context:,} tokens | cache: {dtype_name(sized.cache_dtype)}"
        self._how += f", up to {sized.budget / 1e6:,.0f} MB"
        self._how += f" | draft: {draft.memory / 1e6:.0f} MB" if draft else ""
        return sized.batcher

    def params(self, temperature: float | None = None, **given: Any) -> SamplingParams:
        """The model's own settings stand in for None, here and in the filters. If it has none, decoding is greedy."""
        setting = self.settings.get
        if temperature is None and setting("do_sample") is not False:  # a GGUF file has only the temperature
            temperature = (
                float(bool(setting("do_sample"))) if setting("temperature") is None else setting("temperature")
            )
        unknown = [name for name, off in _OTHER_FILTERS.items() if setting(name) not in (None, off)]
        if temperature and unknown:
            warn(f"the model's generation config has {unknown[0]}, which qsdk's sampler lacks; model.generate has it")
        for name, usual in _FILTERS.items():
            given[name] = next(v for v in (given.get(name), setting(name), usual) if v is not None)
        return SamplingParams(temperature=0 if temperature is None else temperature, **given)

    def room_after(self, prompt: Sequence[int]) -> int:
        """Raises if the model cannot answer it."""
        if not len(prompt):
            raise InvalidValueError("the prompt is empty")
        if len(prompt) >= self.context:
            raise ContextLengthError(f"the prompt has {len(prompt)} tokens, but the model holds only {self.context}")
        self.check_known("the prompt", prompt)
        return self.context - len(prompt)

    def request(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        listener: Callable[[Request], None],
        index: int = 0,
        salt: str = "",
    ) -> Request:
        """For the engine. `index` says which of the `n` answers it is."""
        room, params = self.room_after(prompt), dataclasses.replace(params)  # which checks it again, and copies it
        self.check_known("logit_bias", list(params.logit_bias or ()))
        self.check_known("stop_token_ids", params.stop_token_ids or ())
        ends = () if params.ignore_eos else self._known_stops
        seed = int(torch.randint(2**62, (), device="cpu")) if params.seed is None and not params.greedy else params.seed
        most, stops = min(params.max_tokens or room, room), {*ends, *(params.stop_token_ids or ())}
        guide = self.spelling.guide(structure_of(params.structured_outputs)) if params.structured_outputs else None
        return Request(list(map(int, prompt)), params, most, stops, (seed or 0) + index, listener, guide, salt)

    def check_known(self, name: str, tokens: Sequence[int]) -> None:
        for token in (t for t in tokens if type(t) is not int or not 0 <= t < self.vocabulary):
            if isinstance(token, bool) or not isinstance(token, numbers.Integral):
                raise InvalidTypeError(f"{name} has {token!r:.40}, which is no token id")
            if not 0 <= int(token) < self.vocabulary:
                raise InvalidValueError(f"{name} has token {token}, outside the vocabulary of {self.vocabulary}")


def _check_own_code(model: Any) -> None:
    if model.device.type in ("cpu", "meta"):
        return
    length = checking.PROMPT + checking.DECODED
    ids = (7 + 7919 * torch.arange(length, device=model.device))[None] % model.get_input_embeddings().num_embeddings
    more = {} if is_causal(model) else {"decoder_input_ids": ids}
    checking.compare(model.device, lambda _: model(ids, **more).logits[0])
