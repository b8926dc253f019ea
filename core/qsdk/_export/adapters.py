"""Plain LoRA is added to each layer as it is written. Any other adapter needs peft, and so a loaded model."""

import dataclasses
import functools
import re
from pathlib import Path

import torch
from torch import Tensor

from qsdk._checkpoints.files import ADAPTER_CONFIG
from qsdk._checkpoints.stored import Stored, open_safetensors, read_json
from qsdk._compat.transformers import is_conv1d
from qsdk._export.contents import Contents, lazy, matrix_of
from qsdk._ops import dequantize

_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Any other setting that is not off may change what the adapter means.
_UNDERSTOOD = {
    "r", "lora_alpha", "use_rslora", "peft_type", "init_lora_weights", "bias", "fan_in_fan_out", "target_modules",
    "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "inference_mode", "task_type",
    "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size",
}  # fmt: skip


def with_lora(contents: Contents, folder: Path) -> Contents | None:
    """None unless it is plain LoRA that fits."""
    settings, file = read_json(folder / ADAPTER_CONFIG), folder / "adapter_model.safetensors"
    rank, alpha = settings.get("r"), settings.get("lora_alpha")
    plain = settings.get("peft_type") == "LORA" and settings.get("init_lora_weights") in (True, False, "gaussian")
    if any(settings[name] for name in settings.keys() - _UNDERSTOOD) or not (plain and file.is_file()):
        return None
    factors, model = open_safetensors(file)[0], contents.skeleton
    if not (type(rank) is int and isinstance(alpha, int | float) and factors and all(map(_FACTOR.fullmatch, factors))):
        return None
    scale, modules = alpha / rank ** (0.5 if settings.get("use_rslora") else 1), dict(model.named_modules())
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    dense, layers = dict(contents.dense), dict.fromkeys(_FACTOR.sub(r"\1", key) for key in factors)
    for layer in layers:
        key, module = f"{layer}.weight", modules.get(layer)
        if key in tied or not (isinstance(module, torch.nn.Linear) or is_conv1d(module)):
            return None
        like, turned = model.get_parameter(key), is_conv1d(module)
        n, k = like.shape[:: -1 if turned else 1]
        down, up = (factors.get(f"base_model.model.{layer}.lora_{side}.weight") for side in "AB")
        if not (down and up and (down.shape, up.shape) == ((rank, k), (n, rank))):
            return None
        merged = functools.partial(_merged, contents, layer, turned, down, up, scale)
        dense[key] = lazy(key, like.shape, like.dtype, merged)
    packed = {name: weight for name, weight in contents.packed.items() if name not in layers}
    unpacked = len(contents.packed) - len(packed)
    return dataclasses.replace(contents, packed=packed, dense=dense, unpacked_by_adapter=unpacked)


def _merged(base: Contents, layer: str, turned: bool, down: Stored, up: Stored, scale: float) -> Tensor:
    """In float32, so that the sum is rounded only once."""
    if layer in base.packed:
        weight = dequantize(matrix_of(base.packed[layer]))
    else:
        weight = base.dense[f"{layer}.weight"].read().float()
        weight = weight.T if turned else weight
    weight = torch.addmm(weight, up.read().float(), down.read().float(), alpha=scale)
    return weight.T if turned else weight
