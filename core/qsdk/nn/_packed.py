"""What every quantized layer shares: how its weight is held, moved, saved and loaded.

The tensors are frozen integer parameters. Parameters, because accelerate and FSDP move those and not buffers;
integers, because `.half()` leaves those alone. None of their values is cached, so nothing can go stale.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qsdk._dispatch.prepare import unprepare
from qsdk._errors import InvalidValueError, MismatchError, QsdkError, ReadOnlyError
from qsdk._ops import dequantize, is_sharded
from qsdk._ops.shortcut import Shortcut
from qsdk._spec.format import FLOAT_DTYPES, Format
from qsdk._spec.state import HEADER, header_tensor, read_header
from qsdk._spec.weight import QuantizedWeight, check_values, check_weight
from qsdk.nn._view import READ_ONLY, WeightView

Layer = TypeVar("Layer", bound="PackedModule")


class PackedModule(nn.Module):
    _format: Format
    _dtype: torch.dtype
    _arrived: Mapping[str, Tensor] | None = None  # tensors of a load that still waits for the rest
    _shortcut: Shortcut | None = None
    _is_hf_initialized = True  # keeps transformers from initializing a loaded layer

    @classmethod
    def _holding(cls: type[Layer], qweight: QuantizedWeight) -> Layer:
        check_weight(qweight)
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._hold(qweight)
        return layer

    def _hold(self, weight: QuantizedWeight) -> None:
        if "_format" in self.__dict__:
            for name in self._format.parts:
                del self._parameters[self._parameter_name(name)]
        self._format, self._dtype = weight.format, weight.dtype
        tensors = {self._parameter_name(name): tensor for name, tensor in weight.tensors.items()}
        with torch.inference_mode(False):
            tensors[HEADER] = header_tensor(self._format.as_saved(), weight.device)
            for name, tensor in tensors.items():
                if tensor.is_inference():  # autograd could not save it for backward
                    tensor = tensor.clone()
                if not isinstance(tensor, nn.Parameter):  # if it is, another layer is tied to this one
                    tensor = nn.Parameter(tensor, requires_grad=False)
                self.register_parameter(name, tensor)

    def _parameter_name(self, part: str) -> str:
        # A vendor's tensors get names of their own, so that nothing can refill them with the spec's.
        return f"prepared_{part}" if self._format.layout else part

    @property
    def qweight(self) -> QuantizedWeight:
        """The layer's weight. It shares the layer's memory. Assigning one of the same shape replaces it."""
        format, tensors = self._format, self._parameters
        if format.layout or HEADER not in tensors:  # DataParallel's replicas hold plain attributes
            tensors = {name: getattr(self, self._parameter_name(name)) for name in format.parts}
        if self._arrived and not torch.compiler.is_compiling():
            warnings.warn(
                f"a quantized layer was given only {', '.join(self._arrived)} by load_state_dict, "
                "and keeps its old weight until the rest arrives",
                stacklevel=2,
            )
        return QuantizedWeight(format, tensors, self._dtype)

    @qweight.setter
    def qweight(self, weight: QuantizedWeight) -> None:
        check_weight(weight)
        if weight.format.sizes != self._format.sizes:
            raise MismatchError(f"qweight has shape {list(weight.shape)}, not {list(self._format.sizes)}")
        self._hold(weight.to(self._dtype))
        self._arrived = None

    @property
    def weight(self) -> Tensor:
        """A read-only view of the dense matrix, decoded only when its values are read."""
        if torch.compiler.is_compiling():
            return dequantize(self.qweight)  # dropped from the graph if only its dtype or shape is used
        return WeightView(self.qweight)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            if isinstance(value, WeightView) and value.shows(self.qweight):  # peft hands a layer its own weight
                return
            raise ReadOnlyError(READ_ONLY)
        if is_sharded(value) and self._format.layout:
            raise InvalidValueError(
                f"this layer is in the {self._format.layout.backend} backend's own layout, which cannot be sharded; "
                "load the model with device_map='cpu', or move it there, before fully_shard"
            )
        if name in ("_format", "_arrived"):
            self.__dict__.pop("_shortcut", None)
        if name == "_old_forward":  # accelerate is adding a hook, which may refill us from `state_dict`
            self._unprepare()
        super().__setattr__(name, value)

    def _allow(self, activations: str) -> None:
        self._format = dataclasses.replace(self._format, activations=activations)

    def _unprepare(self) -> None:
        if self._format.layout:
            self._hold(unprepare(self.qweight))

    def reset_parameters(self) -> None:
        """Does nothing: a quantized weight has no random initial value."""

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        device = self.get_parameter(HEADER).device
        probe = fn(torch.empty(0, dtype=self._dtype, device=device))
        if probe.device != device:
            self._unprepare()
        if probe.dtype in FLOAT_DTYPES:
            self._dtype = probe.dtype

        def keep_integers(tensor: Tensor) -> Tensor:
            result = fn(tensor)  # `Module.type` would cast the codes too
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(keep_integers, recurse)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state.pop("_shortcut", None)
        if self._format.layout:  # a pickle must open where the vendor's backend is absent
            plain = self._holding(unprepare(self.qweight))
            kept = {name: p for name, p in self._parameters.items() if not name.startswith("prepared_")}
            state.update(_format=plain._format, _parameters={**plain._parameters, **kept})
        return state

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._format.layout:
            for name in self._format.parts:
                del destination[prefix + self._parameter_name(name)]
            for name, tensor in unprepare(self.qweight).tensors.items():
                destination[prefix + name] = tensor.detach()

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        names = (*self._format.as_saved().parts, HEADER)
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        # Tensors wait until all have come, in one state or several: new codes never meet old scales.
        arrived = {**(self._arrived or {}), **given}
        complete = len(arrived) == len(names)
        try:
            if prefix + "weight" in state and not given and state[prefix + "weight"].dim() == 2:
                raise MismatchError("the state holds a dense weight; load it before quantizing the model")
            self._check_arrived(arrived, complete)
        except QsdkError as error:
            self._arrived = None
            raise MismatchError(f"cannot load {prefix.rstrip('.') or 'the layer'}: {error}") from None
        self._arrived = None
        if complete:
            self._unprepare()
        others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in (*names, "weight")}
        ready = {prefix + name: tensor for name, tensor in arrived.items()} if complete else {}
        absent: list[str] = []
        super()._load_from_state_dict({**others, **ready}, prefix, metadata, strict, absent, *rest)
        held = {*map(self._parameter_name, self._format.parts), HEADER}
        missing += [key for key in absent if key.removeprefix(prefix) not in held]
        missing += [prefix + name for name in names if name not in given]
        if arrived and not complete:
            self._arrived = arrived

    def _check_arrived(self, arrived: Mapping[str, Tensor], complete: bool) -> None:
        format = self._format.as_saved()
        # Under FSDP each rank has a slice of every tensor. One layer at a time is gathered to be checked.
        arrived = {name: t.full_tensor() if is_sharded(t) else t for name, t in arrived.items()}  # type: ignore[attr-defined]
        if HEADER in arrived and not arrived[HEADER].is_meta and (saved := read_header(arrived[HEADER])) != format:
            raise MismatchError(f"the state holds {saved}, but the layer is {format}; build it with that scheme")
        if complete:
            for name, _, stored in format.stored:
                if arrived[name].dtype != stored:
                    raise MismatchError(f"{name} has dtype {arrived[name].dtype}, not {stored}")
            check_values(QuantizedWeight(format, arrived, self._dtype))

    def extra_repr(self) -> str:
        return f"{self._format}, dtype={self._dtype}" + ", activations=int8" * (self._format.activations == "int8")
