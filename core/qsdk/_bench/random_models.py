"""Models of a given shape with random weights: in memory, or as a GGUF file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._bench import contenders, ggml
from qsdk._dispatch.selection import default_device
from qsdk._errors import InvalidValueError, require
from qsdk._export import export
from qsdk._integrations.transformers.fusing import set_fusing
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import plan_quantizing
from qsdk._models.config import QuantizationConfig
from qsdk._models.mixing import place_of
from qsdk._ops.quantizer import quantize
from qsdk._spec import mixes
from qsdk._spec.slicing import take_rows
from qsdk._spec.stacks import stack

MIXES = ("q4_0", "q4_k_m")


def _random_rows(shape: Sequence[int], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """A few rows, and which of them each of N rows is. Speed does not depend on the values."""
    n, k = shape
    return (torch.randn(min(n, 256), k) * 0.02).to(dtype), torch.arange(n) % 256


def _skeleton(folder: Path, dtype: torch.dtype) -> Any:
    import accelerate
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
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


def packed(folder: Path, dtype: torch.dtype, scheme: str) -> Any:
    model = _skeleton(folder, dtype)
    plan = plan_quantizing(model, QuantizationConfig(scheme, skip=[], embeddings=True))
    carry_out(model, plan)
    has_experts = any(step.format.experts for step in plan.steps)
    for step in plan.steps:
        rows, repeated = _random_rows(step.format.shape, dtype)
        if has_experts and model.get_submodule(step.layers[0]) is model.get_input_embeddings():
            rows *= 500  # or what the blocks add would drown the token, and all would go to the same few experts
        weight, count = take_rows(quantize(rows, scheme), repeated), step.format.experts
        for layer in map(model.get_submodule, step.layers):
            layer.qweight = stack([weight] * count, count) if count else weight
            layer.format, weight = model.get_submodule(step.layers[0]).format, weight if count else layer.qweight
    set_fusing(model, True)
    return _fill(model)


def bitsandbytes(folder: Path, dtype: torch.dtype) -> Any:
    model = _skeleton(folder, dtype)
    for name, linear in [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear)]:
        rows, repeated = _random_rows(linear.weight.shape, dtype)
        layer: Any = contenders.bitsandbytes_maker(rows[repeated].to(default_device()))[0]()
        layer.bias = linear.bias
        model.set_submodule(name, layer)
    return _fill(model)


def dense(folder: Path, dtype: torch.dtype) -> Any:
    return _fill(_skeleton(folder, dtype))


def _block_type(model: Any, key: str) -> str:
    """In llama.cpp's own mix, Q4_K_M. The embedding takes the head's type, as it does where they are tied."""
    mix = mixes.MIXES["q4_k_m"]
    in_block = key.startswith("model.layers.")
    return (mix.type_at(place_of(model, key.removesuffix(".weight"))) if in_block else mix.head).upper()


def write_gguf(folder: Path, file: Path, mix: str, context: int) -> None:
    """Q4_0 is for every matrix, the head too, and for any architecture that qsdk writes. Q4_K_M is for a Llama."""
    if mix == "q4_0":
        export(packed(folder, torch.float32, "int4"), file, tokenizer="none")
        return
    gguf, model = require("gguf", "writing a GGUF file"), _skeleton(folder, torch.float32)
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
            kind = gguf.GGMLQuantizationType[_block_type(model, key)]
            if rows.shape[1] % (size := gguf.GGML_QUANT_SIZES[kind][0]):
                raise InvalidValueError(f"{kind.name} needs widths that are multiples of {size}, and {key} has none")
            blocks = ggml.quantize(kind.name, rows).numpy()
            writer.add_tensor(name, blocks[repeated.numpy()], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
