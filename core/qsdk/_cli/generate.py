import sys
import time
from typing import Annotated, Any

import torch
import typer

from qsdk._checkpoints.reading import open_model
from qsdk._cli import options, quantizing
from qsdk._cli.sampling import generate_options
from qsdk._compat.transformers import context_length
from qsdk._errors import InvalidValueError, plain
from qsdk._integrations.transformers.loading import load_checkpoint
from qsdk._integrations.transformers.tokenizer import check_known, load_tokenizer, tokenizer_source
from qsdk._models.packed import packed_layers
from qsdk._ops import explain
from qsdk._spec.handling import check_activations
from qsdk.nn import QuantizedLinear


def generate(
    model: options.ModelArgument,
    prompt: Annotated[str, typer.Option(help="What to ask, or for a base model, the text to continue.")],
    scheme: quantizing.Scheme = None,
    group_size: quantizing.GroupSize = None,
    embeddings: quantizing.Embeddings = False,
    backend: options.BackendOption = None,
    dtype: options.DtypeOption = None,
    activations: options.ActivationsOption = "float",
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Do not put the prompt in the model's chat template.")] = False,
    tokenizer: Annotated[str | None, typer.Option(help="Where the tokenizer is, if not with the model.")] = None,
    gguf_file: options.GgufOption = None,
    head: quantizing.Head = None,
    layer: quantizing.Layers = None,
    calibration: quantizing.Calibration = None,
    bits: quantizing.Bits = None,
    size: quantizing.Size = None,
    seed: quantizing.Seed = None,
) -> None:
    """Run a language model, quantizing it first if it is dense. The answer goes to standard output."""
    chosen_dtype = options.parse_dtype(dtype) if dtype else None
    check_activations(activations)
    options.select(backend)
    checkpoint = open_model(model, gguf_file=gguf_file)
    chosen = quantizing.loading_options(
        checkpoint, scheme, group_size, embeddings, head, layer, calibration, bits, size, seed
    )
    words = load_tokenizer(tokenizer or tokenizer_source(checkpoint))
    if words.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        inputs = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = words(prompt, return_tensors="pt")
    if not (length := inputs["input_ids"].shape[1]):
        raise InvalidValueError("the prompt is empty")

    network, _ = load_checkpoint(checkpoint, chosen_dtype, activations=activations, **chosen)
    if not network.can_generate():
        raise InvalidValueError(f"{model} is a {type(network).__name__}, which does not generate text")
    if (room := context_length(network.config) - length) < 1:
        raise InvalidValueError(f"the prompt has {length} tokens, but the model holds only {length + room}")
    check_known(network, int(inputs["input_ids"].max()))
    if hasattr(network, "quantization_report"):
        print(plain(network.quantization_report), file=sys.stderr)
    streamer = _streamer(words)
    with torch.inference_mode():
        network.generate(
            **{name: inputs[name].to(network.device) for name in ("input_ids", "attention_mask") if name in inputs},
            **generate_options(network.generation_config, temperature),
            num_beams=1,  # a model's own settings may ask for several, which cannot be streamed
            num_return_sequences=1,
            max_new_tokens=min(max_new_tokens, room),
            pad_token_id=words.pad_token_id if words.pad_token_id is not None else words.eos_token_id,
            streamer=streamer,
        )
    print(plain(_summary(network, length, streamer.times)), file=sys.stderr)


def _streamer(tokenizer: Any) -> Any:
    from transformers import TextStreamer

    class Timed(TextStreamer):
        times: list[float]  # of the prompt's arrival, then of each new token

        def put(self, value: torch.Tensor) -> None:
            self.times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(plain(text), stream_end)

    streamer = Timed(tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer.times = []
    return streamer


def _summary(model: Any, prompt_tokens: int, times: list[float]) -> str:
    weights = [layer.qweight for _, layer in packed_layers(model) if isinstance(layer, QuantizedLinear)]
    served = {explain(torch.empty(w.shape[1], dtype=w.dtype, device=w.device), w).backend for w in weights}
    memory = sum(parameter.nbytes for parameter in model.parameters())
    speed = f"{(len(times) - 2) / (times[-1] - times[1]):.1f}" if len(times) > 2 else f"{1 / (times[1] - times[0]):.1f}"
    return (
        f"backend: {' and '.join(map(options.describe_backend, sorted(served))) or 'none'} | "
        f"memory: {memory / 1e6:.0f} MB of weights | "
        f"{speed} tokens/s for {len(times) - 1} tokens, after {prompt_tokens} of prompt in {times[1] - times[0]:.2f} s"
    )
