"""The transformers quantizer. Importing this registers it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qsdk._checkpoints.files import open_shards
from qsdk._checkpoints.reading import read_layers
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Source
from qsdk._checkpoints.stored import blaming
from qsdk._compat import transformers as compat
from qsdk._errors import InvalidValueError
from qsdk._integrations.accelerate import open_offloaded_on_cpu
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._integrations.transformers.on_load import OnLoad
from qsdk._integrations.transformers.ties import tie_now, ties_kept
from qsdk._models import config as options
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import plan_quantizing
from qsdk._models.matching import plan_loading
from qsdk._models.prepare import packed_layers, prepare
from qsdk._models.report import QuantizationReport
from qsdk._spec.format import VERSION
from qsdk._spec.state import HEADER, marker_name
from qsdk._spec.weight import check_values, empty_weight

# transformers only warns of a quant_method that it does not know, and would go on with random weights.
# A `weight` of the wrong shape makes it stop.
MARKER = b"This layer is quantized: install qsdk, and import it before loading."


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

    def is_serializable(self) -> bool:
        return True

    def before_loading(self, model: Any, files: Sequence[str] | None) -> None:
        plan, record = getattr(model, "loading_plan", None), self.quantization_config.to_dict()
        if not plan and not self.pre_quantized:
            names = {option.name for option in dataclasses.fields(options.QuantizationConfig)}
            tie_now(model)
            plan = plan_quantizing(model, options.QuantizationConfig(**{n: record[n] for n in names & record.keys()}))
            model.quantization_report = QuantizationReport.of(plan)
        elif not plan and files:
            tensors, metadata, size = open_shards([Path(file) for file in files])
            source = Source(Path(files[0]), tensors, Settings(record, "quantization_config"), metadata)
            checkpoint = read_layers(source, None, size)
            with ties_kept(model):
                carry_out(model, plan_loading(model, checkpoint, TransformersNames(model), whole=False))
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
        if not vars(model).pop("loading_plan", None):
            for name, layer in packed_layers(model) if self.pre_quantized else ():  # transformers read these itself
                with blaming(f"layer {name}"):
                    check_values(layer.qweight)
            prepare(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        if any(hasattr(module, "_piece_name") for module in model.modules()):
            raise InvalidValueError("this rank holds only a piece of the model; load it without tp_plan to save it")
        state = model.state_dict()
        for name, layer in packed_layers(model):
            if f"{name}.{HEADER}" not in model.all_tied_weights_keys:  # a layer tied to another is not saved
                state[marker_name(name, layer._format)] = torch.tensor(list(MARKER), dtype=torch.uint8, device="cpu")
        return state, {}


def adopt(model: Any, record: dict[str, Any]) -> None:
    """Makes `save_pretrained` write qsdk's format."""
    model.config.quantization_config = QuantizationConfig(**record)
    model.hf_quantizer = Quantizer(model.config.quantization_config)
    model.quantization_method = "qsdk"
    model.is_quantized = False  # transformers' flag for a model that must not be cast, which ours may be
    compat.save_under_own_names(model)  # whatever it was loaded from
