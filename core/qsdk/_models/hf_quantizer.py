"""The transformers quantizer. Importing this registers it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from qsdk._checkpoints.files import open_shards
from qsdk._checkpoints.reading import read_layers
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.source import Checkpoint, Source
from qsdk._checkpoints.stored import blaming
from qsdk._errors import InvalidValueError
from qsdk._models import config as options
from qsdk._models.on_load import OnLoad
from qsdk._models.quantize import prepare
from qsdk._models.skeleton import fit_checkpoint
from qsdk._models.swap import packed_layers
from qsdk._spec.format import VERSION
from qsdk._spec.state import HEADER, marker_name
from qsdk._spec.weight import check_values

if TYPE_CHECKING:
    from qsdk._models.sharding import Sharding

# transformers only warns of a quant_method that it does not know, and would go on with random weights.
# A `weight` of the wrong shape makes it stop.
MARKER = b"This layer is quantized: install qsdk, and import it before loading."


@dataclass
class Loading:
    """What `load_pretrained` and the quantizer share during one call of `from_pretrained`."""

    checkpoint: Checkpoint
    sharding: Sharding | None = None
    state: dict[str, Any] = field(default_factory=dict)
    on_load: OnLoad | None = None


loading: ContextVar[Loading | None] = ContextVar("qsdk_loading", default=None)


@register_quantization_config("qsdk")
class QuantizationConfig(QuantizationConfigMixin):
    """A config.json's record. Each layer's own header says how it is quantized, so any keys will do."""

    def __init__(self, **values: Any) -> None:
        self.__dict__.update({"format_version": VERSION, **values, "quant_method": "qsdk"})


@register_quantizer("qsdk")
class Quantizer(HfQuantizer):
    is_trainable = True  # with adapters
    is_compileable = True
    _on_load: OnLoad | None = None
    _stacks: Sequence[str] = ()

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        ours = loading.get()
        record = self.quantization_config.to_dict()
        if ours:
            fit = fit_checkpoint(model, ours.checkpoint)
            fit.require_sound()
        elif self.pre_quantized and checkpoint_files:
            files = [Path(file) for file in checkpoint_files]
            tensors, metadata, size = open_shards(files)
            checkpoint = read_layers(
                Source(files[0], tensors, Settings(record, "quantization_config"), metadata), None, size
            )
            checkpoint.require_sound()
            fit_checkpoint(model, checkpoint, whole=False).require_sound()
            markers = (f"{marker_name(name, layer.format)}$" for name, layer in checkpoint.layers.items())
            model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *markers}
        if not self.pre_quantized:
            names = {option.name for option in dataclasses.fields(options.QuantizationConfig)}
            chosen = options.QuantizationConfig(**{name: value for name, value in record.items() if name in names})
            self._on_load = OnLoad(model, chosen)
        if ours:
            if ours.sharding:
                ours.sharding.shrink(model, fit, self._on_load)
            ours.on_load = self._on_load
            ours.state.update(fit.state)
        self._stacks = [name for name, layer in packed_layers(model) if layer._format.experts]

    def update_weight_conversions(self, conversions: list[Any], *model: Any) -> list[Any]:
        """A rule made for a dense stack, such as a transpose, would also match the names of its packed tensors."""
        return [
            rule
            for rule in super().update_weight_conversions(conversions, *model)
            if not hasattr(rule, "operations")
            or not any(rule._scoped_match(f"{name}.{HEADER}") for name in self._stacks)
        ]

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._on_load is not None and self._on_load.takes(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return (self._on_load and self._on_load.bytes_per_element(param_name)) or param.element_size()

    def get_quantize_ops(self) -> OnLoad | None:
        return self._on_load

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self._on_load:
            model.quantization_report, self._on_load = self._on_load.report, None
        elif not loading.get():  # transformers read these itself
            for name, layer in packed_layers(model):
                with blaming(f"layer {name}"):
                    check_values(layer.qweight)
        for module in model.modules():
            # accelerate has safetensors open offloaded files on the device, but it knows only the common ones.
            files = getattr(getattr(getattr(module, "_hf_hook", None), "weights_map", None), "dataset", None)
            if files is not None and hasattr(files, "device"):
                files.device = "cpu"
        adopt(model, self.quantization_config.to_dict())
        return prepare(model)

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
    model._weight_conversions = []  # saved under the model's own names, whatever it was loaded from
