"""A model of random weights in each library, as a function that gives decode and prefill tokens a second."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._bench import contenders, ggml
from qsdk._bench.contender import Unavailable
from qsdk._dispatch.selection import default_device, set_backend
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import plan_quantizing
from qsdk._models.config import QuantizationConfig
from qsdk._models.prepare import prepare
from qsdk._spec.quantizer import quantize
from qsdk._spec.slicing import take_rows
from qsdk._spec.stacks import stack

Measure = Callable[[], tuple[float, float]]
DECODED_TOKENS = 24
DECODE_SECONDS = 5  # a slow library decodes fewer


@dataclass(frozen=True)
class Job:
    scheme: str
    dtype: torch.dtype
    backend: str | None
    prompt_tokens: int


def _random_rows(shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A few rows, and which of them each of N rows is. Speed does not depend on the values."""
    n, k = shape
    return (torch.randn(min(n, 256), k) * 0.02).to(dtype), torch.arange(n) % 256


def _skeleton(folder: Path, job: Job) -> Any:
    import accelerate
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=job.dtype, trust_remote_code=False)
    model.tie_weights()
    return model.eval()


def _fill(model: Any) -> Any:
    """Whatever is still on the meta device."""
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            if empty.is_meta and empty not in made:
                values = torch.ones(empty.shape, dtype=empty.dtype)
                made[empty] = nn.Parameter(values.normal_(0, 0.02) if empty.dim() > 1 else values, False)
            if empty.is_meta:
                setattr(module, name, made[empty])
    return model.to(default_device())


def _qsdk(activations: str, folder: Path, job: Job) -> Measure:
    set_backend(job.backend)
    model = _skeleton(folder, job)
    plan = plan_quantizing(model, QuantizationConfig(job.scheme, skip=[], embeddings=True))
    carry_out(model, plan)
    for step in plan.steps:
        rows, repeated = _random_rows(step.format.shape, job.dtype)
        weight, count = take_rows(quantize(rows, job.scheme), repeated), step.format.experts
        for layer in map(model.get_submodule, step.layers):
            layer.qweight = stack([weight] * count, count) if count else weight
            layer.format, weight = model.get_submodule(step.layers[0]).format, weight if count else layer.qweight
    return _in_transformers(prepare(_fill(model), activations=activations), job)


def _bitsandbytes(folder: Path, job: Job) -> Measure:
    set_backend(job.backend)
    model = _skeleton(folder, job)
    for name, dense in [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear)]:
        rows, repeated = _random_rows(dense.weight.shape, job.dtype)
        layer: Any = contenders.bitsandbytes_maker(rows[repeated].to(default_device()))[0]()
        layer.bias = dense.bias
        model.set_submodule(name, layer)
    return _in_transformers(_fill(model), job)


def _dense(folder: Path, job: Job) -> Measure:
    set_backend(job.backend)
    return _in_transformers(_fill(_skeleton(folder, job)), job)


def _in_transformers(model: Any, job: Job) -> Measure:
    ids = torch.randint(0, model.config.vocab_size, (1, job.prompt_tokens), device=model.device)

    @torch.inference_mode()
    def run(tokens: Tensor, cache: Any = None) -> Any:
        out = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        if not out.logits.isfinite().all():
            raise Unavailable("its logits are not finite")
        return out.cache

    def decoder() -> Callable[[], object]:
        return functools.partial(run, ids[:, :1], run(ids[:, :1]))

    return _timed(lambda: run(ids), decoder, job)


def _timed(prefill: Callable[[], object], decoder: Callable[[], Callable[[], object]], job: Job) -> Measure:
    """Decoding starts from an empty context, as llama-bench's does."""

    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def measure() -> tuple[float, float]:
        step, steps = decoder(), list[float]()
        while len(steps) < DECODED_TOKENS and sum(steps) < DECODE_SECONDS:
            steps.append(seconds(step))
        return 1 / statistics.median(steps), job.prompt_tokens / seconds(prefill)

    decoder()()
    return measure


def _llama_cpp(folder: Path, job: Job) -> Measure:
    import llama_cpp

    model = _skeleton(folder, job)
    if model.config.model_type != "llama":
        raise Unavailable("only a Llama's shape is written out for it")
    _write_gguf(model, folder / "model.gguf", job.prompt_tokens + 1024)
    threads, count = torch.get_num_threads(), job.prompt_tokens
    sizes = {"n_ctx": count + 64, "n_batch": count, "n_ubatch": count, "n_threads": threads, "n_threads_batch": threads}
    # Mapped, the file would count as memory beside its repacked copy.
    engine = llama_cpp.Llama(str(folder / "model.gguf"), **sizes, use_mmap=False, flash_attn=True, verbose=False)
    ids = torch.randint(0, model.config.vocab_size, (count,)).tolist()

    def afresh(tokens: list[int]) -> Callable[[], object]:
        engine.reset()
        engine.eval(tokens)
        return lambda: engine.eval(ids[:1])

    return _timed(lambda: afresh(ids), lambda: afresh(ids[:1]), job)


def _write_gguf(model: Any, file: Path, context: int) -> None:
    """Every matrix in Q4_0, the head too."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, empty in model.named_parameters():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if empty.dim() == 1:
            writer.add_tensor(name, torch.ones(empty.shape).numpy())
        else:
            rows, repeated = _random_rows(empty.shape, torch.float32)
            blocks = ggml.quantize("Q4_0", rows)[repeated].numpy()
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


ENGINES: dict[str, Callable[[Path, Job], Measure]] = {
    "qsdk": functools.partial(_qsdk, "float"),
    "qsdk int8 activations": functools.partial(_qsdk, "int8"),
    "dense": _dense,
    "bitsandbytes": _bitsandbytes,
    "llama.cpp": _llama_cpp,
}
