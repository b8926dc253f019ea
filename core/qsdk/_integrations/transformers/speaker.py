"""Generation for the commands: a prompt is read a piece at a time, so that it can be stopped, and only once."""

import contextlib
import operator
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qsdk._compat.transformers import context_length, is_causal, resumes
from qsdk._errors import InvalidValueError, describe
from qsdk._integrations.transformers.logs import plain_logs
from qsdk._integrations.transformers.sampling import FiniteLogits
from qsdk._integrations.transformers.tokenizer import check_known

Message = Mapping[str, Any]
PIECE = 512  # tokens of a prompt


def chat_prompt(tokenizer: Any, messages: Sequence[Message], **template_options: Any) -> list[int]:
    """Only the template writes special tokens. In a message, the name of one is ordinary text."""
    names = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special and token.content[1:]]
    special, seam = re.compile("|".join(map(re.escape, names)) or "(?!)"), secrets.token_hex(16)

    def with_seams(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {with_seams(key): with_seams(item) for key, item in value.items()}
        if isinstance(value, str):
            return special.sub(lambda name: name[0][0] + seam + name[0][1:], value)
        return list(map(with_seams, value)) if isinstance(value, list) else value

    try:
        options = {**with_seams(template_options), "add_generation_prompt": True, "tokenize": False}
        first, *rest = tokenizer.apply_chat_template(with_seams(list(messages)), **options).split(seam)
    except Exception as error:  # a template refuses by raising whatever it likes
        raise InvalidValueError(f"the chat template does not take these messages: {describe(error)}") from None
    # SentencePiece puts a space at the start of a text, but not after a special token.
    pieces = tokenizer([first, *(names[0] + piece for piece in rest)], add_special_tokens=False, verbose=False)
    return [token for index, piece in enumerate(pieces.input_ids) for token in piece[bool(index) :]]


@dataclass
class Listener:
    """The streamer and the stopping rule of `generate`. `hear` is given each new token."""

    hear: Callable[[int], object] = lambda token: None
    tokens: list[int] = field(default_factory=list)
    stopped: bool = False  # any thread may set it
    started: bool = False

    def put(self, value: Tensor) -> None:
        for token in value.flatten().tolist() if self.started else ():  # the prompt comes first
            self.tokens.append(token)
            self.hear(token)
        self.started = True

    def end(self) -> None:
        pass

    def __call__(self, ids: Tensor, scores: Tensor, **_: Any) -> Tensor:
        return torch.full((1,), self.stopped, device=ids.device)


class Speaker:
    """A model that keeps the cache of its last answer, for a prompt that begins with the same tokens."""

    def __init__(self, model: Any, tokenizer: Any, context: int | None = None) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.context = context or context_length(model.config)
        if self.context > (most := context_length(model.config)):
            raise InvalidValueError(f"--context {context} is more than the {most} tokens that the model holds")
        stops = model.generation_config.eos_token_id
        self.stops = [stops] if isinstance(stops, int) else list(stops or ())
        # A chat model's turn ends with its tokenizer's token, which its generation config may not have.
        self.stops += {tokenizer.eos_token_id} - {None, *self.stops} if tokenizer.chat_template else ()
        self._resumes = is_causal(model)  # until its first cache shows otherwise
        self.forget()

    def forget(self) -> None:
        self._cache: Any = None
        self._cached: list[int] = []

    def has_ended(self, answer: Sequence[int]) -> bool:
        return bool(answer) and answer[-1] in self.stops

    def room_after(self, prompt: Sequence[int]) -> int:
        """Raises if the model cannot answer it."""
        if not prompt:
            raise InvalidValueError("the prompt is empty")
        if len(prompt) >= self.context:
            raise InvalidValueError(f"the prompt has {len(prompt)} tokens, but the model holds only {self.context}")
        check_known(self.model, max(prompt))
        return self.context - len(prompt)

    @plain_logs()
    def answer(self, prompt: list[int], most: int | None, listener: Listener, **options: Any) -> int:
        """Gives how many of the prompt's tokens were in the cache. `options` go to `generate`."""
        room, reused = self.room_after(prompt), self._keep_start_of(prompt)
        for end in range(reused + PIECE, len(prompt), PIECE):
            if self._resumes and not listener.stopped:
                self._generate(prompt[:end], max_new_tokens=1, do_sample=False)
        if not listener.stopped:
            callbacks = {"streamer": listener, "stopping_criteria": [listener]}
            options["logits_processor"] = [FiniteLogits(), *options.get("logits_processor", ())]
            self._generate(prompt, max_new_tokens=min(most or room, room), **callbacks, **options)
        return reused

    def _keep_start_of(self, prompt: list[int]) -> int:
        alike = [*map(operator.eq, self._cached, prompt[:-1]), False]  # the last token must be run, for its logits
        shared = alike.index(False)
        with contextlib.suppress(RuntimeError):  # a window that has moved on, or a recurrent state, cannot go back
            if 0 < shared < len(self._cached):
                self._cache.crop(shared - len(self._cached))
                del self._cached[shared:]
        if shared < len(self._cached):
            self.forget()
        return len(self._cached)

    @torch.inference_mode()
    def _generate(self, prompt: list[int], **options: Any) -> None:
        ids, cache = torch.tensor([prompt], device=self.model.device), self._cache
        self.forget()  # a failure would leave it half written
        padding = self.tokenizer.pad_token_id
        result = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            **({"cache": cache} if cache is not None else {}),
            **({"use_cache": True, "cache_implementation": None} if self._resumes else {}),
            num_beams=1,  # a model's own settings may ask for several, which cannot be streamed
            num_return_sequences=1,
            eos_token_id=self.stops or None,
            pad_token_id=next(iter(self.stops), None) if padding is None else padding,
            return_dict_in_generate=True,
            **options,
        )
        self._resumes &= resumes(self.model, result.cache)
        if self._resumes:
            self._cache, self._cached = result.cache, result.sequences[0, :-1].tolist()
