"""What every quantized layer shares: how its weight is held, moved, saved and loaded.

The tensors are frozen integer parameters. Parameters, because accelerate and FSDP move those and not buffers;
integers, because `.half()` leaves those alone. None of their values is cached, so nothing can go stale.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qsdk._compat.accelerate import HOOK_ARRIVES
from qsdk._compat.torch import Stateful, own_parameters, with_parameters
from qsdk._compat.transformers import Initialized
from qsdk._errors import InvalidValueError, MismatchError, ReadOnlyError, concerning, warn
from qsdk._ops import dequantize, is_sharded
from qsdk._spec.format import FLOAT_DTYPES, Format
from qsdk._spec.state import HEADER, header_tensor, read_header
from qsdk._spec.weight import QuantizedWeight, check_values, check_weight, in_spec_layout
from qsdk.nn._view import READ_ONLY, WeightView

Layer = TypeVar("Layer", bound="PackedModule")


class PackedModule(Initialized, Stateful):
    _format: Format
    _dtype: torch.dtype
    _arrived: Mapping[str, Tensor] | None = None  # tensors of a load that still waits for the rest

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
                del own_parameters(self)[self._parameter_name(name)]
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
        format, tensors = self._format, own_parameters(self)
        if format.layout or HEADER not in tensors:  # DataParallel's replicas hold plain attributes
            tensors = {name: getattr(self, self._parameter_name(name)) for name in format.parts}
        if self._arrived and not torch.compiler.is_compiling():
            warn(
                f"a quantized layer was given only {', '.join(self._arrived)} by load_state_dict, "
                "and keeps its old weight until the rest arrives"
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
        if name == HOOK_ARRIVES:  # the hook may refill us from `state_dict`
            self._unprepare()
        super().__setattr__(name, value)

    def _allow(self, activations: str) -> None:
        self._format = dataclasses.replace(self._format, activations=activations)

    def _unprepare(self) -> None:
        if self._format.layout:
            self._hold(in_spec_layout(self.qweight))

    def reset_parameters(self) -> None:
        """Does nothing: a quantized weight has no random initial value."""

    def _cast(self, fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """What to do to each tensor, when torch would move or cast them all by `fn`."""
        device = self.get_parameter(HEADER).device
        probe = fn(torch.empty(0, dtype=self._dtype, device=device))
        if probe.device != device:
            self._unprepare()
        if probe.dtype in FLOAT_DTYPES:
            self._dtype = probe.dtype

        def keep_integers(tensor: Tensor) -> Tensor:
            result = fn(tensor)  # `Module.type` would cast the codes too
            return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

        return keep_integers

    def __getstate__(self) -> dict[str, Any]:
        if not self._format.layout:
            return super().__getstate__()
        plain = self._holding(in_spec_layout(self.qweight))  # a pickle must open where the vendor's backend is absent
        own_parameters(plain).update({n: p for n, p in own_parameters(self).items() if not n.startswith("prepared_")})
        return with_parameters(super().__getstate__(), own_parameters(plain)) | {"_format": plain._format}

    def _save(self, state: dict[str, Any], prefix: str) -> None:
        if self._format.layout:
            for name in self._format.parts:
                del state[prefix + self._parameter_name(name)]
            state.update({prefix + name: t.detach() for name, t in in_spec_layout(self.qweight).tensors.items()})

    def _load(self, state: dict[str, Any], prefix: str, load: Callable[[dict[str, Any], list[str]], None]) -> list[str]:
        """`load` is torch's own loading of a state. This gives the keys that were missing."""
        names = (*self._format.as_saved().parts, HEADER)
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        # Tensors wait until all have come, in one state or several: new codes never meet old scales.
        arrived, self._arrived = {**(self._arrived or {}), **given}, None
        complete = len(arrived) == len(names)
        with concerning(f"cannot load {prefix.rstrip('.') or 'the layer'}", MismatchError):
            if prefix + "weight" in state and not given and state[prefix + "weight"].dim() == 2:
                raise MismatchError("the state holds a dense weight; load it before quantizing the model")
            self._check_arrived(arrived, complete)
        if complete:
            self._unprepare()
        others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in (*names, "weight")}
        ready = {prefix + name: tensor for name, tensor in arrived.items()} if complete else {}
        load({**others, **ready}, absent := list[str]())
        self._arrived = arrived if arrived and not complete else None
        held = {*map(self._parameter_name, self._format.parts), HEADER}
        missing = [key for key in absent if key.removeprefix(prefix) not in held]
        return missing + [prefix + name for name in names if name not in given]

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
