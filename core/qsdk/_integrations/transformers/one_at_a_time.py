"""The engine's requests for a model outside its families, through transformers' `generate`."""

import contextlib
import operator
from collections import deque
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.transformers import is_causal, resumes
from qsdk._engine import sampler
from qsdk._engine.batcher import score_prompt
from qsdk._engine.request import Request
from qsdk._errors import InvalidValueError
from qsdk._integrations.transformers.logs import plain_logs

PIECE = 512  # tokens of a prompt, after which it can be cancelled


class OneAtATime:
    """It keeps the cache of its last answer, for a prompt that goes on from the last one."""

    def __init__(self, model: Any, reuses: bool = True) -> None:
        self._model, self._waiting, self._reuses = model, deque[Request](), reuses
        self._salt = ""
        self._resumes = is_causal(model)  # until its first cache shows otherwise
        self.forget_prefixes()

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def forget_prefixes(self) -> None:
        self._cache: Any = None
        self._cached: list[int] = []
        self._last_prompt = 0

    def step(self) -> bool:
        if not self._waiting:
            return False
        if not (request := self._waiting.popleft()).finish_reason:
            try:
                self._answer(request)
            except Exception as error:
                request.end("error", error)
        if not request.finish_reason:  # it was cancelled, or a rule of the model's own settings ended it
            request.end("abort" if request.cancelled else "stop")
        return True

    @plain_logs()
    def _answer(self, request: Request) -> None:
        prompt = list(request.tokens)
        if request.lacks_prompt_logprobs:
            self._score(request)
        if request.salt != self._salt:
            self.forget_prefixes()
            self._salt = request.salt
        request.cached_tokens = self._keep_start_of(prompt)
        for end in range(request.cached_tokens + PIECE, len(prompt), PIECE):
            if self._resumes and not request.cancelled:
                self._generate(prompt[:end], (), max_new_tokens=1)

        def choose(ids: Tensor, scores: Tensor) -> Tensor:
            """The request's own sampler, so that it means the same here. It leaves `generate` one choice."""
            if not request.finish_reason and sampler.advance([request], scores.clone()):
                raise sampler.not_finite()
            return torch.zeros_like(scores).index_fill_(1, ids.new_tensor(request.tokens[-1:]).to(scores.device), 1)

        def has_ended(ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
            return torch.full((1,), bool(request.finish_reason or request.cancelled), device=ids.device)

        if not request.cancelled:
            self._generate(
                prompt,
                request.stops,
                max_new_tokens=request.most,
                logits_processor=[choose],
                stopping_criteria=[has_ended],
            )
        self._last_prompt = len(prompt)

    def _score(self, request: Request) -> None:
        if not is_causal(self._model):
            raise InvalidValueError(f"a {type(self._model).__name__} gives its prompt no log-probabilities")
        logits = self._model(torch.tensor([request.tokens], device=self._model.device), use_cache=False).logits
        if not score_prompt(request, logits[0].float(), 0):
            raise sampler.not_finite()

    def _keep_start_of(self, prompt: list[int]) -> int:
        """A cache changes the order of roundings, so a prompt that is asked again takes none."""
        alike = [*map(operator.eq, self._cached, prompt[:-1]), False]  # the last token must be run, for its logits
        shared = alike.index(False) if self._reuses and len(prompt) > self._last_prompt else 0
        with contextlib.suppress(RuntimeError):  # a window that has moved on, or a recurrent state, cannot go back
            if 0 < shared < len(self._cached):
                self._cache.crop(shared - len(self._cached))
                del self._cached[shared:]
        if shared < len(self._cached):
            self.forget_prefixes()
        return len(self._cached)

    def _generate(self, prompt: list[int], stops: Collection[int], **options: Any) -> None:
        ids, cache = torch.tensor([prompt], device=self._model.device), self._cache
        self.forget_prefixes()  # a failure would leave it half written
        result = self._model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            **({"cache": cache} if cache is not None else {}),
            **({"use_cache": True, "cache_implementation": None} if self._resumes else {}),
            # The request has its own sampling and its own ends, whatever the model's settings say.
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            repetition_penalty=1.0,
            stop_strings=None,
            return_dict_in_generate=True,
            eos_token_id=list(stops) or None,
            pad_token_id=next(iter(stops), None),
            **options,
        )
        self._resumes &= resumes(self._model, result.cache)
        if self._resumes:
            self._cache, self._cached = result.cache, result.sequences[0, :-1].tolist()
