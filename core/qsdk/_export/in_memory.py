"""The contents of a model that is loaded. The model is left as it is, adapters and all."""

import copy
import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.stored import Stored
from qsdk._compat.torch import own_children, own_parameters
from qsdk._compat.transformers import building, keep_in_float32, loading_rules, note_prefixes
from qsdk._errors import InvalidTypeError, InvalidValueError, require
from qsdk._export.contents import Contents, lazily_packed, lazy, untied
from qsdk._export.unchanged import check_unchanged, has_adapter
from qsdk._integrations.accelerate import is_offloaded
from qsdk._models.unpacking import is_packed, unpack
from qsdk._spec.state import HEADER
from qsdk._spec.weight import QuantizedWeight, in_spec_layout
from qsdk.nn._packed import PackedModule


def from_model(model: Any, dtype: torch.dtype | None) -> Contents:
    model = _base_of(model)
    if any(is_offloaded(module) or hasattr(module, "_piece_name") for module in model.modules()):
        raise InvalidValueError("this model is offloaded or shared among ranks; export its checkpoint by its path")
    config = copy.deepcopy(model.config)
    record = vars(config).pop("quantization_config", None)
    record = record.to_dict() if hasattr(record, "to_dict") else record or {}
    if record.get("quant_method", "qsdk") != "qsdk":
        raise InvalidValueError(
            f"this model's layers are {record['quant_method']}'s; export its checkpoint by its path"
        )
    config.dtype, config.architectures = dtype or model.dtype, [type(model).__name__]
    with building(type(model), config, {}):
        skeleton = type(model)(config)
    keep_in_float32(skeleton, config.dtype)
    note_prefixes(skeleton, loading_rules(model))
    check_unchanged(model, skeleton)
    expected, packed, dense, unpacked = skeleton.state_dict(), dict[str, StoredWeight](), dict[str, Stored](), []
    shared, merged = dict[str, object](), functools.lru_cache(maxsize=1)(_merged)

    def visit(prefix: str, module: Any) -> None:
        if has_adapter(module):
            unpacked.append(any(map(is_packed, module.modules())))
            for key, like in skeleton.get_submodule(prefix[:-1]).state_dict(prefix=prefix).items():
                read = functools.partial(lambda leaf: merged(module)[leaf], key.removeprefix(prefix))
                dense[key] = lazy(key, like.shape, like.dtype, read)
            return
        own = {**own_parameters(module), **dict(module.named_buffers(recurse=False))}
        if isinstance(module, PackedModule):
            format, own = in_spec_layout(module.qweight).format.as_saved(), {"bias": getattr(module, "bias", None)}
            packed[prefix[:-1]] = lazily_packed(prefix[:-1], format, functools.partial(_weight, module))
            shared[prefix[:-1] if format.experts else f"{prefix}weight"] = getattr(module, HEADER)
        for leaf, tensor in own.items():
            if tensor is not None and (prefix + leaf in expected or leaf == "bias"):
                kind, shared[prefix + leaf] = expected.get(prefix + leaf, tensor).dtype, tensor
                dense[prefix + leaf] = lazy(prefix + leaf, tensor.shape, kind, tensor.detach().cpu)
        for name, child in own_children(module).items():
            if child is not None:
                visit(f"{prefix}{name}.", child)

    visit("", model)
    for target, source in skeleton.all_tied_weights_keys.items():
        if target in shared and shared[target] is shared.get(source):
            dense.pop(target, None), packed.pop(target.removesuffix(".weight"), None)
    generation = getattr(model, "generation_config", None)
    return untied(Contents(skeleton, packed, dense, generation, record, unpacked_by_adapter=sum(unpacked)))


def _base_of(model: Any) -> Any:
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise InvalidValueError("this adapter is a learned prompt, which no weights can hold")
        model = model.get_base_model()
    if not isinstance(model, require("transformers", "export").PreTrainedModel):
        raise InvalidTypeError(f"export takes a transformers model or a checkpoint's path, not {type(model).__name__}")
    return model


def _weight(layer: PackedModule, expert: int) -> QuantizedWeight:
    weight = in_spec_layout(layer.qweight)
    return (weight.expert(expert) if weight.format.experts else weight).to("cpu")


@torch.no_grad()
def _merged(wrapper: Any) -> dict[str, Tensor]:
    """In float32, so that the sum is rounded only once."""
    layer = copy.deepcopy(wrapper).float()
    unpack([module for module in layer.modules() if is_packed(module)], trainable=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of adapters that are merged already
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(not layer.disable_adapters, False, None)
        elif hasattr(layer, "merge"):
            layer.unmerge() if layer.disable_adapters else layer.merge()
            layer = layer.get_base_layer()
    return {name: tensor.cpu() for name, tensor in layer.state_dict().items()}
