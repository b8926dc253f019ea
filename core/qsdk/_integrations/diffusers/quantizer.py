"""The diffusers quantizer. Importing this registers it."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from qsdk._checkpoints.reading import open_saved
from qsdk._compat import diffusers as compat
from qsdk._errors import CheckpointError
from qsdk._first_use import announce_use
from qsdk._integrations.dequantize_model import dequantize_model
from qsdk._integrations.joining import check_joined
from qsdk._integrations.owners import Library, is_ours
from qsdk._models import config as options
from qsdk._models.carry_out import carry_out
from qsdk._models.choosing import plan_quantizing
from qsdk._models.matching import Leeway, plan_loading
from qsdk._models.packed import check_loaded, with_markers
from qsdk._models.plan import Plan, Step
from qsdk._models.prepare import prepare
from qsdk._models.report import QuantizationReport
from qsdk._spec.format import VERSION
from qsdk._spec.state import marker_name


class _Method(str):
    """diffusers takes it for a member of its own enum."""

    value = "qsdk"


class Record:
    """A config.json's record, or a pipeline's `quant_kwargs`."""

    quant_method = _Method("qsdk")

    def __init__(self, **values: Any) -> None:
        self._values = {"format_version": VERSION, **values, "quant_method": "qsdk"}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Record":
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._values)


class _Names:
    """`Names`: a file has the model's own."""

    base = ""

    def __init__(self, model: Any) -> None:
        self.expected, self.ignored = model.state_dict(), compat.ignored_keys(model)
        self.ties: Mapping[str, str] = {}

    def __call__(self, key: str) -> tuple[str, bool]:
        return key, False

    def transposes(self, key: str) -> bool:
        return False

    def stacked(self, key: str) -> None:
        return None


class Quantizer(compat.QuantizerHooks, DiffusersQuantizer):
    is_trainable = is_serializable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False
    model: Any  # while it is being saved

    def __init__(self, quantization_config: Any, **rest: Any) -> None:
        super().__init__(Record(**quantization_config.to_dict()), **rest)
        self._waiting: dict[str, Step] = {}

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Sequence[str]) -> list[str]:
        if not self.pre_quantized:
            return loaded_keys
        self._checkpoint = open_saved([Path(file) for file in checkpoint_files], self.quantization_config.to_dict())
        markers = {marker_name(name, layer.format) for name, layer in self._checkpoint.layers.items()}
        return [key for key in loaded_keys if key not in markers]

    def before_loading(self, model: Any) -> None:
        announce_use()
        check_joined(model)
        for name, parameter in model.named_parameters():  # a packed layer takes its dtype from the dense one
            if parameter.is_floating_point() and set(name.split(".")).intersection(compat.float32_modules(model)):
                parameter.data = parameter.data.float()
        if self.pre_quantized:
            checkpoint = self._checkpoint
            del self._checkpoint
            return carry_out(model, plan_loading(model, checkpoint, _Names(model), leeway=Leeway(can_decode=False)))
        plan = plan_quantizing(model, options.from_record(self.quantization_config.to_dict()))
        self._waiting = {key: step for step in plan.steps for key in step.keys}
        model.quantization_report = QuantizationReport.of(plan)
        return None

    def check_if_quantized_param(self, model: Any, value: Tensor, name: str, *_: Any, **__: Any) -> bool:
        return name in self._waiting

    def create_quantized_param(self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **__: Any) -> None:
        step = self._waiting.pop(name)
        dense = torch.nn.Parameter(value.to(device, step.dtype))
        model.get_submodule(layer := name.rpartition(".")[0]).weight = dense
        carry_out(model, Plan((Step((layer,), step.format, step.dtype),)))

    def after_loading(self, model: Any) -> None:
        if self.pre_quantized:
            check_loaded(model)
        else:
            model.quantization_report = model.quantization_report.as_carried_out(model)
        self._waiting = {}
        prepare(model)

    def get_state_dict_and_metadata(self, state_dict: dict[str, Tensor], **_: Any) -> tuple[dict[str, Tensor], Any]:
        if any(tensor.is_meta for tensor in state_dict.values()):
            raise CheckpointError("the model is offloaded, so it has no values to save; save it before offloading")
        return with_markers(self.model, state_dict), {}

    def dequantize(self, model: Any) -> Any:
        return dequantize_model(model)


def has_record(model: Any) -> bool:
    return "quantization_config" in model.config


def adopt(model: Any, record: Mapping[str, Any]) -> None:
    """Makes `save_pretrained` write qsdk's format."""
    model.register_to_config(quantization_config=Record(**record).to_dict())
    model.hf_quantizer, model.quantization_method, model.is_quantized = Quantizer(Record(**record)), "qsdk", True


def forget(model: Any) -> None:
    if is_ours(model):
        del model.hf_quantizer, model.quantization_method, model.is_quantized
        compat.drop_from_config(model, "quantization_config")


LIBRARY = Library(has_record, adopt, forget)

auto.AUTO_QUANTIZER_MAPPING["qsdk"] = Quantizer
# A pipeline's `quant_mapping` takes only the classes in this table, so the public one is there too.
auto.AUTO_QUANTIZATION_CONFIG_MAPPING.update({"qsdk": Record, "qsdk.QuantizationConfig": options.QuantizationConfig})
