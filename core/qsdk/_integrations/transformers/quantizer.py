"""The transformers quantizer. Importing this registers it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qsdk._checkpoints.files import IMPORT_NOTICE, WEIGHTS_KEY, open_shards
from qsdk._checkpoints.reading import open_saved
from qsdk._compat import transformers as compat
from qsdk._errors import InvalidValueError
from qsdk._first_use import announce_use
from qsdk._integrations.accelerate import open_offloaded_on_cpu
from qsdk._integrations.dequantize_model import dequantize_model
from qsdk._integrations.joining import check_joined
from qsdk._integrations.owners import Library, is_ours
from qsdk._integrations.transformers.fusing import set_fusing
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._integrations.transformers.on_load import OnLoad
from qsdk._integrations.transformers.ties import tie_now, ties_kept, untie_unequal
from qsdk._models import config as options
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import plan_quantizing
from qsdk._models.matching import Leeway, plan_loading
from qsdk._models.packed import check_loaded, packed_layers, with_markers
from qsdk._models.prepare import prepare
from qsdk._models.report import QuantizationReport
from qsdk._spec.format import VERSION
from qsdk._spec.state import HEADER, marker_name
from qsdk._spec.weight import empty_weight


@register_quantization_config("qsdk")
class QuantizationConfig(QuantizationConfigMixin):
    """A config.json's record. Each layer's own header says how it is quantized, so any keys will do."""

    def __init__(self, **values: Any) -> None:
        self.__dict__.update({"format_version": VERSION, **values, "quant_method": "qsdk"})


@register_quantizer("qsdk")
class Quantizer(compat.QuantizerHooks, HfQuantizer):
    """`load_pretrained` gives its model a `loading_plan`. For a user's own call of transformers, this makes one."""

    is_trainable = True  # with adapters
    is_compileable = True
    _on_load: OnLoad | None = None
    _stacks: Sequence[str] = ()
    given_state: Mapping[str, Tensor] | None = None  # what `save_pretrained` was asked to save

    def update_attn_implementation(self, config: Any) -> Any:
        """The one call that comes between reading the config and looking for the weights."""
        if getattr(config, WEIGHTS_KEY, None) == IMPORT_NOTICE:
            delattr(config, WEIGHTS_KEY)
        return config

    def is_serializable(self) -> bool:
        return True

    def before_loading(self, model: Any, files: Sequence[str] | None) -> None:
        announce_use()
        check_joined(model)
        plan, record = getattr(model, "loading_plan", None), self.quantization_config.to_dict()
        if not plan:
            compat.keep_in_float32(model, model.config.dtype)
        if not plan and not self.pre_quantized:
            names, (tensors, _) = TransformersNames(model), open_shards([Path(file) for file in files or ()])
            untie_unequal(model, {names(name)[0]: tensor for name, tensor in tensors.items()})
            tie_now(model)
            plan = plan_quantizing(model, options.from_record(record))
            model.quantization_report = QuantizationReport.of(plan)
        elif not plan and files:
            checkpoint, leeway = open_saved([Path(file) for file in files], record), Leeway(True, True, False)
            with ties_kept(model):
                carry_out(model, plan_loading(model, checkpoint, TransformersNames(model), leeway=leeway))
            compat.ignore_keys(model, (f"{marker_name(n, layer.format)}$" for n, layer in checkpoint.layers.items()))
        if plan and not self.pre_quantized:
            self._on_load = OnLoad(model, plan)
        self._stacks = [name for name, layer in packed_layers(model) if layer._format.experts]

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        """A rule made for a dense stack, such as a transpose, would also match the names of its packed tensors."""
        rules = super().update_weight_conversions(conversions, *model)
        return [rule for rule in rules if not any(compat.converts(rule, f"{name}.{HEADER}") for name in self._stacks)]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._on_load is not None and param_name in self._on_load.steps

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self._on_load and (step := self._on_load.steps.get(param_name)) and param_name in step.keys:
            return empty_weight(step.format, step.dtype, "meta").bits_per_weight / 8
        return param.element_size()

    def get_quantize_ops(self) -> OnLoad | None:
        return self._on_load

    def after_loading(self, model: Any) -> None:
        self._on_load = None
        open_offloaded_on_cpu(model)
        adopt(model, self.quantization_config.to_dict())
        set_fusing(model, True)
        if not self.pre_quantized:
            model.quantization_report = model.quantization_report.as_carried_out(model)
        if not vars(model).pop("loading_plan", None):
            if self.pre_quantized:  # transformers read these itself
                check_loaded(model)
            prepare(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        if any(hasattr(module, "_piece_name") for module in model.modules()) and not hasattr(model, "peft_config"):
            raise InvalidValueError("this rank holds only a piece of the model; load it without tp_plan to save it")
        state = model.state_dict() if self.given_state is None else dict(self.given_state)
        return with_markers(model, state, model.all_tied_weights_keys), {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize_model(model, dtype)


def has_record(model: Any) -> bool:
    return hasattr(model.config, "quantization_config")


def adopt(model: Any, record: Mapping[str, Any]) -> None:
    """Makes `save_pretrained` write qsdk's format."""
    model.config.quantization_config = QuantizationConfig(**record)
    model.hf_quantizer = Quantizer(model.config.quantization_config)
    model.quantization_method, model.is_quantized = "qsdk", True
    compat.save_under_own_names(model)  # whatever it was loaded from


def forget(model: Any) -> None:
    recorded = isinstance(getattr(model.config, "quantization_config", None), QuantizationConfig)
    if recorded or is_ours(model):
        compat.forget_quantization(model)
    if recorded:
        del model.config.quantization_config
    if is_ours(model):
        del model.hf_quantizer, model.quantization_method, model.is_quantized


LIBRARY = Library(has_record, adopt, forget)
