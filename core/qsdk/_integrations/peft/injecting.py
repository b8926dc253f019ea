"""Putting adapters on a model: peft sees it as the dense one, and what it would write to a weight is honoured."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import loftq_utils
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from qsdk._compat.peft import CREATE_LAYER
from qsdk._compat.torch import own_children, own_parameters
from qsdk._errors import InvalidValueError, ReadOnlyError, warn
from qsdk._integrations.loftq import fit_to_checkpoint, open_dense
from qsdk._integrations.patching import around, having
from qsdk._integrations.peft.merging import forget_merge
from qsdk._integrations.peft.stacks import placeholders
from qsdk._models.packed import has_packed
from qsdk._models.unpacking import is_packed, repack, unpack
from qsdk._spec.state import HEADER
from qsdk.nn import QuantizedLinear
from qsdk.nn._corrected import correct
from qsdk.nn._experts import QuantizedExperts

_NEED_DENSE = ("GLORA", "LN_TUNING", "PACA")  # they check the layer's exact type, train a copy, or write on each call


@around(BaseTuner, "inject_adapter")
def _inject(original: Any, tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **options: Any) -> Any:
    sharded: list[Any] = [module for module in model.modules() if hasattr(module, "_piece_name")]
    if not sharded and not has_packed(model):
        return original(tuner, model, adapter_name, *arguments, **options)
    config, create = tuner.peft_config[adapter_name], functools.partial(_create, getattr(tuner, CREATE_LAYER))
    starts_by_loftq = getattr(config, "init_lora_weights", None) == "loftq" and not config.inference_mode
    dense = open_dense(getattr(model, "name_or_path", "")) if starts_by_loftq else None  # before anything changes
    _unpack_targeted_weights(model, getattr(config, "target_parameters", None) or ())
    with contextlib.ExitStack() as stack:
        if sharded:
            from qsdk._integrations.peft import parallel  # DTensor is slow to import

            create = functools.partial(parallel.create, create)
            stack.callback(parallel.agree, model, adapter_name, sharded[0]._mesh)
        stack.enter_context(having(tuner, **{CREATE_LAYER: create}))
        for module in list(model.modules()):
            stack.enter_context(_as_dense(module))
        original(tuner, model, adapter_name, *arguments, **options)
    for name, parameter in (pair for layer in sharded for pair in layer.piece.named_parameters()):  # peft saw none
        parameter.requires_grad_(name == "bias" and getattr(config, "bias", None) == "all")
    if dense:
        fit_to_checkpoint(model, dense, adapter_name)
    return None


@around(loftq_utils, "replace_lora_weights_loftq")
def _replace_by_loftq(
    original: Any, peft_model: Any, model_path: Any = None, adapter_name: str = "default", callback: Any = None
) -> None:
    if not has_packed(peft_model):
        return original(peft_model, model_path, adapter_name, callback)
    base, accepts = peft_model.get_base_model(), lambda name: not callback or callback(peft_model, name)
    return fit_to_checkpoint(base, open_dense(model_path or base.name_or_path), adapter_name, accepts)


@contextlib.contextmanager
def _as_dense(module: Any) -> Iterator[None]:
    """peft finds its targets by their names and kinds, so stacks look like parameters, and a piece is no child."""
    piece = getattr(module, "piece", module) if hasattr(module, "_piece_name") else module
    if piece is module and not isinstance(module, QuantizedExperts):
        yield
        return
    likes = placeholders(module) if isinstance(piece, QuantizedExperts) else {}
    if piece is not module and not likes and not isinstance(module, nn.Linear):
        likes = dict(piece.named_parameters(recurse=False))  # dense experts, which `parallel` refuses
    children, parameters = own_children(module), own_parameters(module)
    everything, others = {**children}, {**parameters}
    hidden = {name: children.pop(name) for name in (module.stack_names() if piece is module else [module._piece_name])}
    parameters.clear()
    parameters.update(likes | others)
    try:
        with having(module, **{name: child for name, child in hidden.items() if name not in likes}):
            yield
    finally:
        for name in likes:
            del parameters[name]
        added = {**children}
        children.clear()
        children.update(everything | added)


def _unpack_targeted_weights(model: nn.Module, targets: Any) -> None:
    layers = {f".{name}.weight": module for name, module in model.named_modules() if hasattr(module, HEADER)}
    named = [layer for key, layer in layers.items() if any(key.endswith(f".{target}") for target in targets)]
    if unpack(filter(is_packed, named), trainable=False):
        warn("the layers named by target_parameters are now dense; name them in target_modules to keep them packed")


def _create(
    create: Any, config: Any, adapter: str, target: Any, name: str, parent: nn.Module, *rest: Any, **options: Any
) -> None:
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    if config.peft_type in _NEED_DENSE and unpack(filter(is_packed, base.modules()), trainable=False):
        warn(f"{config.peft_type.value} works only on dense layers, so its layers are now dense")
    packed, start = is_packed(base), getattr(config, "init_lora_weights", True)
    if packed and start == "loftq":  # peft's own is for bitsandbytes' rounding
        config = copy.copy(config)
        config.init_lora_weights = True
    make = functools.partial(create, config, adapter, target, name, parent, *rest, **options)
    if not packed:
        if start not in (True, False, "gaussian"):
            forget_merge(base)
        return make()
    draws = torch.get_rng_state()
    with contextlib.suppress(ReadOnlyError):
        return make()
    torch.set_rng_state(draws)  # so that a seed gives the start that it gives on the dense model

    # The method changes the weight as it starts.
    (before,) = unpack([base], trainable=False)
    original = base.weight.detach().clone()
    try:
        make()
    except BaseException:
        repack(base, before)
        raise
    layer = target if isinstance(target, BaseTunerLayer) else getattr(parent, name)
    if before.kind is QuantizedLinear and (taken := _taken_out(layer, adapter, original, base.weight)):
        repack(base, before)
        correct(base, *taken)
    else:
        warn(f"{config.peft_type.value} rewrites the weights of its layers, so they are now dense")
    return None


@torch.no_grad()
def _taken_out(layer: Any, adapter: str, before: torch.Tensor, after: torch.Tensor) -> tuple[Any, Any] | None:
    """The factors of a new LoRA adapter, if the weight has lost just that."""
    if adapter not in getattr(layer, "lora_A", ()) or not isinstance(layer.lora_A[adapter], nn.Linear):
        return None
    left, right = layer.lora_B[adapter].weight * layer.scaling[adapter], layer.lora_A[adapter].weight
    lost = (before.float() - after.float()).mT if layer.fan_in_fan_out else before.float() - after.float()
    rounding = 8 * torch.finfo(before.dtype).eps * (before.float().norm() + lost.norm())
    return (left, right) if (lost - left.float() @ right.float()).norm() <= rounding else None


@around(ModulesToSaveWrapper, "update")
def _copy_to_train(original: Any, wrapper: Any, adapter_name: str, tied_module: Any = None, **options: Any) -> None:
    """peft trains a copy of such a module, so the copy is dense."""
    if any(hasattr(module, "_piece_name") for module in wrapper.original_module.modules()):
        raise InvalidValueError("modules_to_save cannot hold a tensor-parallel layer; leave it out of the tp_plan")
    original(wrapper, adapter_name, tied_module, **options)
    copied = wrapper.modules_to_save[adapter_name]
    unpack(filter(is_packed, copied.modules()), trainable=adapter_name == wrapper.active_adapter)
