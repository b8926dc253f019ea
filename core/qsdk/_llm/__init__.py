"""`qsdk.LLM`. Its names are those of vLLM's offline interface."""

import dataclasses
import functools
import itertools
import os
import queue
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from qsdk._chat.dialect import Message
from qsdk._engine.params import SamplingParams
from qsdk._errors import InvalidTypeError, InvalidValueError, QsdkError, adopted, describe, plain, public, warn
from qsdk._integrations.transformers.tokenizer import in_transformers
from qsdk._llm.opening import AUTO
from qsdk._llm.outputs import Answer, CompletionOutput, RequestOutput, name_tokens
from qsdk._llm.starting import engine_options, start
from qsdk._progress import track

Prompt = str | Mapping[str, Any] | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
_LONG_LIST = 8  # of prompts, which gets a progress bar
_CONVERSATION = 'a conversation is a list of messages, such as {"role": "user", "content": "Hi"}'
_LOOK_UP = 0.2  # seconds. On Windows, Ctrl-C does not end a wait.


class LLM:
    """A language model that answers many prompts at once. Any thread may call it. docs/engine.md has the details."""

    @public
    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        tokenizer: Any = None,
        *,
        max_model_len: int | None = None,
        max_num_seqs: int = 64,
        max_num_batched_tokens: int | None = None,
        kv_cache_dtype: str = AUTO,
        kv_cache_memory: int | str | None = None,
        enable_prefix_caching: bool = True,
        speculative: str | os.PathLike[str] | None = AUTO,
        activations: str = AUTO,
        cpu_experts: int | str = AUTO,
        cpu_blocks: int | str = AUTO,
        quiet: bool = False,
        **loading: Any,
    ) -> None:
        """model: anything that `load_pretrained` opens, with its options in `loading`; or a model, which is shared.

        tokenizer: an object, a path or a hub id. By default it is the model's. With none, prompts are token ids.
        max_model_len: of prompt and answer. By default it is the model's context, or what the cache holds of that.
        max_num_seqs: how many answers are written at once.
        max_num_batched_tokens: how many tokens of prompts a pass reads.
        kv_cache_dtype: "auto" for 16 bits, "float32", "float16", "bfloat16" or "int8".
        kv_cache_memory: the most that the cache may take, in bytes or as "2GB". By default, half of the free memory.
        speculative: "auto" guesses tokens from a request's own text, and None turns that off. Or a draft model's path.
        activations: "auto" is "int8" for weights of 6 bits or fewer, and "float" for the others.
        cpu_experts, cpu_blocks: beside an accelerator, how many blocks keep their experts on the CPU, or stay there
            whole. Each is a number or "all". With both "auto", as few as the device's memory calls for.
        """
        sizes = max_model_len, max_num_seqs, max_num_batched_tokens
        switches = {"enable_prefix_caching": enable_prefix_caching, "speculates": speculative is not None}
        options = engine_options(*sizes, kv_cache_dtype, kv_cache_memory, cpu_experts, cpu_blocks, **switches)
        self._service = start(model, tokenizer, options, activations, speculative, loading)
        self._numbers = itertools.count()
        if not quiet:
            print(plain(f"qsdk: {self._service.description}"), file=sys.stderr)

    def __repr__(self) -> str:
        return f"LLM({self._service.description})"

    @property
    def max_model_len(self) -> int:
        """The most tokens of a prompt and its answer."""
        return self._service.context

    def get_tokenizer(self) -> Any:
        """transformers'."""
        return self._whole_tokenizer

    @functools.cached_property
    def _whole_tokenizer(self) -> Any:
        return in_transformers(self._service.tokenizer)

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's own. If it has none, decoding is greedy."""
        return self._service.params()

    def reset_prefix_cache(self) -> None:
        """Later requests borrow nothing from earlier ones."""
        self._service.engine.forget_prefixes()

    @public
    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """A result for each prompt, in order. A prompt is a str, or {"prompt_token_ids": [...]}.

        One that fails has its `error`, and the others go on. If they all fail, the first error is raised.
        """
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if listed and all(isinstance(each, int) for each in listed):
            listed = [listed]
        return self._answer_all(listed, self._tokens_of, sampling_params, use_tqdm, continues=True)

    @public
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation or a list of them."""
        if isinstance(messages, str | Mapping):
            raise InvalidTypeError(_CONVERSATION)
        listed = list(messages)
        conversations = [listed] if listed and isinstance(listed[0], Mapping) else listed
        tokens_of = functools.partial(self._chat_tokens, tools=tools or (), variables=chat_template_kwargs)
        return self._answer_all(conversations, tokens_of, sampling_params, use_tqdm)

    @public
    def stream(
        self, prompt: Prompt | Sequence[Message], sampling_params: SamplingParams | None = None
    ) -> Iterator[CompletionOutput]:
        """What each token adds to the answer, for a prompt or a conversation. Closing the result cancels it."""
        chats = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)
        tokens = self._chat_tokens(prompt) if chats else self._tokens_of(prompt)
        (params,), told = self._each(sampling_params, 1), queue.SimpleQueue[CompletionOutput]()
        how: dict[str, Any] = {"continues": not chats, "streams": True, "salt": _salt_of(prompt)}
        answers = [Answer(self._service, tokens, params, told.put, index=n, **how) for n in range(params.n)]
        return self._deltas(answers, told)

    def _deltas(self, answers: list[Answer], told: "queue.SimpleQueue[CompletionOutput]") -> Iterator[CompletionOutput]:
        requests, left = [answer.request for answer in answers], len(answers)
        try:
            self._service.engine.submit(requests)
            while left:
                delta = next_of(told)
                if delta.finish_reason and (error := answers[delta.index].error):
                    raise error
                left -= bool(delta.finish_reason)
                yield delta
        finally:
            self._service.engine.cancel(requests)

    def _each(self, params: Params, count: int) -> Sequence[SamplingParams]:
        params = self._service.params() if params is None else params
        listed = list(params) if isinstance(params, list | tuple) else [params] * count
        if not all(isinstance(each, SamplingParams) for each in listed):
            raise InvalidTypeError("sampling_params must be a qsdk.SamplingParams, or a list with one for each prompt")
        if len(listed) != count:
            raise InvalidValueError(f"there are {count} prompts, and {len(listed)} SamplingParams")
        return listed  # type: ignore[return-value]

    def _tokens_of(self, prompt: Any) -> Sequence[int]:
        if isinstance(prompt, Mapping):
            prompt = (
                prompt.get("prompt_token_ids", prompt.get("prompt"))
                if len(prompt.keys() - {"cache_salt"}) == 1
                else None
            )
        if isinstance(prompt, str):
            self._check_tokenizer("a prompt of text")
            return self._service.encode(prompt)
        if not isinstance(prompt := getattr(prompt, "tolist", lambda: prompt)(), list | tuple | range):
            raise InvalidTypeError('a prompt is a str, or {"prompt_token_ids": [...]}')
        return prompt

    def _chat_tokens(self, messages: Any, **options: Any) -> Sequence[int]:
        self._check_tokenizer("a conversation")
        if not isinstance(messages, list | tuple) or not messages:
            raise InvalidTypeError(_CONVERSATION)
        return self._service.template.prompt(messages, most=self._service.context, **options).tokens

    def _check_tokenizer(self, purpose: str) -> None:
        if self._service.tokenizer is None:
            way_out = 'pass tokenizer=, or give {"prompt_token_ids": [...]}'
            raise InvalidValueError(f"{purpose} needs a tokenizer, and this model has none; {way_out}")

    def _answer_all(
        self,
        prompts: Sequence[Any],
        tokens_of: Callable[[Any], Sequence[int]],
        params: Params,
        shows_progress: bool,
        continues: bool = False,
    ) -> list[RequestOutput]:
        results, answers, told = list[RequestOutput](), list[list[Answer]](), queue.SimpleQueue[CompletionOutput]()
        for prompt, own in zip(prompts, self._each(params, len(prompts)), strict=True):
            results.append(RequestOutput(str(next(self._numbers)), prompt if isinstance(prompt, str) else None, [], []))
            try:
                tokens = tokens_of(prompt)
                each = [own, *[dataclasses.replace(own, prompt_logprobs=None)] * (own.n - 1)]
                answer = functools.partial(Answer, self._service, tokens, continues=continues, salt=_salt_of(prompt))
                answers.append([answer(params, told.put, index=n) for n, params in enumerate(each)])
            except QsdkError as error:
                answers.append([])
                results[-1].error, results[-1].outputs = error, [CompletionOutput(0, finish_reason="error")]
        requests = [answer.request for own in answers for answer in own]
        try:
            self._service.engine.submit(requests)
            for _ in track(requests, "Answering" if shows_progress and len(prompts) >= _LONG_LIST else None):
                next_of(told)
        finally:
            self._service.engine.cancel(requests)
        for result, own_answers in zip(results, answers, strict=True):
            if own_answers:
                self._fill(result, own_answers)
        _report([(number, result.error) for number, result in enumerate(results) if result.error], len(results))
        return results

    def _fill(self, result: RequestOutput, answers: list[Answer]) -> None:
        first = answers[0].request
        result.prompt_token_ids, result.num_cached_tokens = first.tokens[: first.prompt_length], first.cached_tokens
        result.outputs = [answer.output for answer in answers]
        result.error = next((answer.error for answer in answers if answer.error), None)
        if first.params.prompt_logprobs is not None:
            result.prompt_logprobs = first.prompt_logprobs
            for place in first.prompt_logprobs:
                name_tokens(self._service.tokenizer, place)


def _salt_of(prompt: Any) -> str:
    if not isinstance(salt := prompt.get("cache_salt", "") if isinstance(prompt, Mapping) else "", str):
        raise InvalidTypeError("cache_salt must be a string")
    return salt


def next_of(told: "queue.SimpleQueue[Any]") -> Any:
    while True:
        try:
            return told.get(timeout=_LOOK_UP)
        except queue.Empty:
            continue


def _report(failures: Sequence[tuple[int, Exception]], count: int) -> None:
    if failures and len(failures) == count:
        raise adopted(failures[0][1])
    if failures:
        number, error = failures[0]
        warn(f"{len(failures)} of {count} prompts failed, and have no answer; prompt {number}: {describe(error)}")
