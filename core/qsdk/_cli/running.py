"""What generate, chat and serve share: their options for loading a model, and how an answer is printed."""

import dataclasses
import functools
import inspect
import sys
import time
from collections.abc import Callable
from typing import Annotated, Any

import torch
import typer

from qsdk._checkpoints.reading import open_model
from qsdk._cli import options, quantizing
from qsdk._errors import InvalidValueError, plain
from qsdk._integrations.transformers.building import build_model
from qsdk._integrations.transformers.loading import load_checkpoint
from qsdk._integrations.transformers.speaker import Listener, Speaker
from qsdk._integrations.transformers.tokenizer import load_tokenizer, tokenizer_source
from qsdk._models.packed import packed_layers
from qsdk._ops import explain
from qsdk._spec.handling import check_activations
from qsdk.nn import QuantizedLinear

Context = Annotated[
    int | None, typer.Option(min=16, help="The most tokens of prompt and answer. [default: the model's]")
]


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
    bits: quantizing.Bits = None
    size: quantizing.Size = None
    seed: quantizing.Seed = None
    backend: options.BackendOption = None
    dtype: options.DtypeOption = None
    activations: options.ActivationsOption = "float"
    tokenizer: Annotated[str | None, typer.Option(help="Where the tokenizer is, if not with the model.")] = None
    gguf_file: options.GgufOption = None

    def __post_init__(self) -> None:
        self._dtype = options.parse_dtype(self.dtype) if self.dtype else None
        check_activations(self.activations)
        options.select(self.backend)
        self._checkpoint = open_model(self.model, gguf_file=self.gguf_file)
        scheme = self.scheme, self.group_size, self.embeddings, self.head, self.layer
        tuning = self.calibration, self.bits, self.size, self.seed
        self._quantizing = quantizing.loading_options(self._checkpoint, *scheme, *tuning)
        self._check_writes_text()
        self.words = load_tokenizer(self.tokenizer or tokenizer_source(self._checkpoint))

    def _check_writes_text(self) -> None:
        empty, _ = build_model(self._checkpoint, self._checkpoint.dtype)
        kind = f"{self.model} is a {type(empty).__name__}"
        if not empty.can_generate():
            raise InvalidValueError(f"{kind}, which does not generate text")
        if empty.main_input_name != "input_ids":
            way_out = "load it with qsdk.load_pretrained, and give it its processor's output"
            raise InvalidValueError(f"{kind}, which takes {empty.main_input_name} and not a text prompt; {way_out}")

    def check_chats(self) -> None:
        if not self.words.chat_template:
            way_out = "qsdk generate continues a text, and --tokenizer names a tokenizer that has one"
            raise InvalidValueError(f"{self.model} has no chat template; {way_out}")

    def speaker(self, context: int | None = None) -> Speaker:
        network, _ = load_checkpoint(self._checkpoint, self._dtype, activations=self.activations, **self._quantizing)
        if hasattr(network, "quantization_report"):
            note(network.quantization_report)
        return Speaker(network, self.words, context)


def with_loading(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the options of `Loading` in place of the command's first parameter."""
    shared, (_, *own) = inspect.signature(Loading).parameters, inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(Loading(**{name: values.pop(name) for name in shared}), **values)

    first, *rest = shared.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (first, *own, *rest)]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def note(text: object) -> None:
    """On standard error, so that standard output has only what the model says."""
    print(plain(text), file=sys.stderr, flush=True)


def describe_model(model: Any) -> str:
    weights = [layer.qweight for _, layer in packed_layers(model) if isinstance(layer, QuantizedLinear)]
    served = {explain(torch.empty(w.shape[1], dtype=w.dtype, device=w.device), w).backend for w in weights}
    memory = sum(parameter.nbytes for parameter in model.parameters())
    backends = " and ".join(map(options.describe_backend, sorted(served))) or "none"
    return f"backend: {backends} | memory: {memory / 1e6:.0f} MB of weights"


class Printer:
    """Prints one answer as its `listener` hears it."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers import TextStreamer

        self._streamer = TextStreamer(tokenizer, skip_special_tokens=True)
        self._streamer.on_finalized_text = lambda text, **_: print(plain(text), end="", flush=True)
        self._times, self.listener = [time.perf_counter()], Listener(self._hear)

    def _hear(self, token: int) -> None:
        self._times.append(time.perf_counter())
        self._streamer.put(torch.tensor([token], device="cpu"))

    def finish(self, prompt_tokens: int) -> str:
        """Ends the line, and says how fast it was."""
        self._streamer.end()
        print(flush=True)
        start, *times = self._times
        if not times:
            return "no tokens"
        speed = (len(times) - 1) / (times[-1] - times[0]) if times[1:] else 1 / (times[0] - start)
        reading = f"{prompt_tokens} of prompt in {times[0] - start:.2f} s"
        return f"{speed:.1f} tokens/s for {len(times)} tokens, after {reading}"
