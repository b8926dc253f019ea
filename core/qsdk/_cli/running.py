"""What generate, chat and serve share: their options for loading a model, and how an answer is printed."""

import dataclasses
import functools
import inspect
import queue
import sys
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
import typer

from qsdk._chat.reply import Expected
from qsdk._checkpoints.pooling import read_pooling
from qsdk._checkpoints.reading import open_model
from qsdk._cli import options, quantizing
from qsdk._engine.params import SamplingParams
from qsdk._errors import InvalidValueError, plain
from qsdk._integrations.transformers.building import build_model
from qsdk._integrations.transformers.tokenizer import load_tokenizer, quick_tokenizer, tokenizer_source
from qsdk._llm import next_of
from qsdk._llm.direct import Direct
from qsdk._llm.embedding import Embedder
from qsdk._llm.loaded import check_writes_text
from qsdk._llm.opening import AUTO, DraftModel, load_model, meanwhile, open_service
from qsdk._llm.outputs import Answer, CompletionOutput, Reply
from qsdk._llm.service import Service
from qsdk._llm.starting import check_asked_activations, engine_options
from qsdk._loading.pretrained import load_checkpoint
from qsdk._models.prepare import prepare

_ACTIVATIONS = "auto is int8, which is faster, for weights of 6 bits or fewer. Or int8, float, or exact."
_CONTEXT = "The most tokens of prompt and answer. [default: the model's, or what the cache holds]"
_CPU_BLOCKS = "Beside an accelerator, how many blocks stay on the CPU: a number, all, or auto for as few as must."
_CPU_EXPERTS = "Likewise, how many blocks keep only their experts on the CPU."
_EMBEDDING_SCHEMES = "int8", None  # such models are small, and 4 bits would move their vectors
_SPECULATIVE = "auto guesses tokens from a request's own text, and none turns that off. Or a draft model."
_THREADS = "How many threads run the model on the CPU. [default: one for each physical core]"
_MEMORY = "The most that the cache may take, such as 2GB. [default: half of the free memory]"


@dataclasses.dataclass
class Loading:
    """Its fields are options. All that can be wrong with them shows before the weights are read."""

    model: options.ModelArgument
    scheme: quantizing.Scheme = None
    group_size: quantizing.GroupSize = None
    embeddings: quantizing.Embeddings = False
    head: quantizing.Head = None
    layer: quantizing.Layers = None
    calibration: quantizing.Calibration = None
    calibration_tokens: quantizing.Tokens = None
    bits: quantizing.Bits = None
    size: quantizing.Size = None
    seed: quantizing.Seed = None
    backend: options.BackendOption = None
    dtype: options.DtypeOption = None
    activations: Annotated[str, typer.Option(help=_ACTIVATIONS)] = AUTO
    context: Annotated[int | None, typer.Option(min=16, help=_CONTEXT)] = None
    max_num_seqs: Annotated[int, typer.Option(min=1, help="How many answers are written at once.")] = 64
    max_num_batched_tokens: Annotated[int | None, typer.Option(min=1, help="Tokens of prompts in a pass.")] = None
    kv_cache_dtype: options.CacheDtypeOption = AUTO
    kv_cache_memory: Annotated[str | None, typer.Option(help=_MEMORY)] = None
    cpu_experts: Annotated[str, typer.Option(help=_CPU_EXPERTS)] = AUTO
    cpu_blocks: Annotated[str, typer.Option(help=_CPU_BLOCKS)] = AUTO
    speculative: Annotated[str, typer.Option(help=_SPECULATIVE)] = AUTO
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help=_THREADS)] = None
    tokenizer: Annotated[str | None, typer.Option(help="Where the tokenizer is, if not with the model.")] = None
    gguf_file: options.GgufOption = None
    serving: dataclasses.InitVar[bool] = False  # no option: a server takes embedding models too

    def __post_init__(self, serving: bool) -> None:
        self._dtype = options.parse_dtype(self.dtype) if self.dtype else None
        check_asked_activations(self.activations)
        sizes = self.context, self.max_num_seqs, self.max_num_batched_tokens
        switches = {"responsive": serving, "speculates": self.speculative.lower() != "none"}
        cache, on_host = (self.kv_cache_dtype, self.kv_cache_memory), (self.cpu_experts, self.cpu_blocks)
        self._options = engine_options(*sizes, *cache, *on_host, **switches)
        self._draft = None if self.speculative.lower() in (AUTO, "none") else DraftModel(self.speculative)
        if self.threads:
            torch.set_num_threads(self.threads)
        options.select(self.backend)
        self._checkpoint = open_model(self.model, gguf_file=self.gguf_file)
        scheme = self.scheme, self.group_size, self.embeddings, self.head, self.layer
        tuning = self.calibration, self.bits, self.size, self.seed, self.calibration_tokens
        embeds = serving and not self._checkpoint.is_gguf
        self.pooling = read_pooling(self._checkpoint.files[0].parent) if embeds else None
        usual = _EMBEDDING_SCHEMES if self.pooling else quantizing.USUAL
        self._quantizing = quantizing.loading_options(self._checkpoint, *scheme, *tuning, usual)
        self._direct = None if self._quantizing or self.pooling else Direct.of(self._checkpoint, self._dtype)
        if not self._direct:
            empty, _ = build_model(self._checkpoint, self._checkpoint.dtype)
            empty.name_or_path = self.model
            if not self.pooling:
                check_writes_text(empty)
        read = load_tokenizer if self.pooling else functools.partial(quick_tokenizer, checkpoint=self._checkpoint)
        source = self.tokenizer or tokenizer_source(self._checkpoint)
        self._words = meanwhile(lambda: read(source), apart=bool(self._direct and not self.tokenizer))

    @property
    def words(self) -> Any:
        return self._words.result()

    def check_chats(self) -> None:
        if not self.words.chat_template:
            way_out = "qsdk generate continues a text, and --tokenizer names a tokenizer that has one"
            raise InvalidValueError(f"{self.model} has no chat template; {way_out}")

    def service(self) -> Service:
        load = functools.partial(load_model, self._direct, self._load, self.activations, self._options)
        return open_service(load, self._words, self._options, self._draft, placed=False)

    def embedder(self) -> Embedder:
        assert self.pooling
        activations = "float" if self.activations == AUTO else self.activations
        return Embedder(prepare(self._load(), activations=activations), self.words, self.pooling, self.context)

    def _load(self, **where: Any) -> Any:
        network, _ = load_checkpoint(self._checkpoint, self._dtype, **self._quantizing, **where)
        if hasattr(network, "quantization_report"):
            note(network.quantization_report)
        return network


def with_loading(command: Callable[..., None], serving: bool = False) -> Callable[..., None]:
    """Shows typer the options of `Loading` in place of the command's first parameter."""
    shared = {name: each for name, each in inspect.signature(Loading).parameters.items() if name != "serving"}
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(Loading(**{name: values.pop(name) for name in shared}, serving=serving), **values)

    first, *rest = shared.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (first, *own, *rest)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def note(text: object) -> None:
    """On standard error, so that standard output has only what the model says."""
    print(plain(text), file=sys.stderr, flush=True)


class Printer:
    """Prints one answer as it comes. Its thought goes to standard error."""

    def __init__(
        self, service: Service, prompt: Sequence[int], params: SamplingParams, expected: Expected | None
    ) -> None:
        """With nothing `expected`, it continues a text."""
        self._service, self._told, self._thinking = service, queue.SimpleQueue[CompletionOutput](), False
        self._answer = Answer(
            service, prompt, params, self._told.put, continues=not expected, streams=True, expected=expected
        )
        self.text, self.finish_reason, self._times = "", "abort", list[float]()

    def run(self) -> None:
        """Whatever stops it, Ctrl-C too, cancels the request."""
        self._started, requests = time.perf_counter(), [self._answer.request]
        try:
            self._service.engine.submit(requests)
            while not (delta := next_of(self._told)).finish_reason:
                self._show(delta)
            if self._answer.error:
                raise self._answer.error
            self._show(delta)
            self.finish_reason = delta.finish_reason
        finally:
            self._service.engine.cancel(requests)
            self._think("")
            print(end="\n" * bool(self._times), flush=True)

    def _think(self, thought: str) -> None:
        """An empty one ends it."""
        if thought or self._thinking:
            print(plain(thought) or "\n", end="", file=sys.stderr, flush=True)
        self._thinking = bool(thought)

    def _show(self, delta: CompletionOutput) -> None:
        self._times += [time.perf_counter()] * len(delta.token_ids)
        if isinstance(delta, Reply) and delta.thought:
            self._think(delta.thought)
        if delta.text:
            self._think("")
        self.text += delta.text
        print(plain(delta.text), end="", flush=True)

    @property
    def speed(self) -> str:
        if not (times := self._times):
            return "no tokens"
        request = self._answer.request
        speed = (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 1 / (times[0] - self._started)
        reading = f"{request.prompt_length - request.cached_tokens} of prompt in {times[0] - self._started:.2f} s"
        return f"{speed:.1f} tokens/s for {len(times)} tokens, after {reading}, with {request.cached_tokens} cached"
