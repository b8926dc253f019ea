"""What every quantized layer shares: how its weight is held, moved, saved and loaded.

The tensors are frozen integer parameters. Parameters, because accelerate and FSDP move those and not buffers;
integers, because `.half()` leaves those alone. None of their values is cached, so nothing can go stale.

A backend with its own memory takes them over at the layer's first call. They come back when anything else wants them.
"""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qsdk._compat.accelerate import HOOK_ARRIVES
from qsdk._compat.torch import (
    PARAMETERS,
    Stateful,
    is_load_strict,
    is_traced,
    is_wrapped,
    own_parameters,
    with_parameters,
    writes_to,
)
from qsdk._compat.transformers import Initialized
from qsdk._dispatch.residence import is_kept_by, keeper, kept_by, would_keep
from qsdk._errors import InvalidValueError, MismatchError, concerning
from qsdk._first_use import announce_use
from qsdk._ops import dequantize, is_sharded
from qsdk._spec.format import FLOAT_DTYPES, CodebookFormat, Format, GroupedFormat
from qsdk._spec.state import HEADER, header_tensor, read_header
from qsdk._spec.weight import QuantizedWeight, check_values, check_weight, in_spec_layout
from qsdk.nn._ties import Tie, key_of, moving, tie_of
from qsdk.nn._view import WeightView, read_only

# Where a packed weight came from: one of these two, or the options by which the dense weight was rounded.
Origin = str | dict[str, Any]
CHECKPOINT, UNREPEATABLE = "checkpoint", "unrepeatable"

Layer = TypeVar("Layer", bound="PackedModule")
PACKED_NAMES = frozenset((HEADER, *GroupedFormat.part_names, *CodebookFormat.part_names))  # of a layer's parameters
format_and_parameters = operator.itemgetter("_format", PARAMETERS)  # of a layer's attributes, in one step


def _parameter_name(format: Format, part: str) -> str:
    # A vendor's tensors get names of their own, so that nothing can refill them with the spec's.
    return f"prepared_{part}" if format.layout else part


class PackedModule(Initialized, Stateful):
    _format: Format
    _dtype: torch.dtype
    _arrived: Mapping[str, Tensor] | None = None  # tensors of a load that still waits for the rest
    _dense_class: type[nn.Module] | None = None  # of the layer whose place it took
    _origin: Origin = UNREPEATABLE  # it stays when the layer turns dense
    _place = "a quantized layer"  # for messages
    _header_seen: tuple[int, ...] | None = None
    _tie: Tie | None = None
    _is_managed = False  # offloading or sharding puts its tensors in place, so they stay where torch sees them

    @classmethod
    def _holding(cls: type[Layer], qweight: QuantizedWeight) -> Layer:
        check_weight(qweight)
        layer = cls.__new__(cls)
        nn.Module.__init__(layer)
        layer._hold(qweight)
        return layer

    def _hold(self, weight: QuantizedWeight, header: Tensor | None = None) -> None:
        announce_use()
        format, parameters = weight.format, {}
        tensors = {_parameter_name(format, name): tensor for name, tensor in weight.tensors.items()}
        with torch.inference_mode(False):
            tensors[HEADER] = header_tensor(format.as_saved(), weight.device) if header is None else header
            for name, tensor in tensors.items():
                if tensor.is_inference():  # autograd could not save it for backward
                    tensor = tensor.clone()
                # If it is a parameter already, another layer is tied to this one.
                parameters[name] = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
        parameters |= self._other_parameters()
        # In one step, so that a call on another thread has the old weight or the new one.
        vars(self).update({PARAMETERS: parameters, "_format": format, "_dtype": weight.dtype})
        self._note_tie()

    def _packed_parameters(self) -> list[Any]:
        return list(map(own_parameters(self).get, self._packed_names()))

    def _note_tie(self) -> None:
        vars(self)["_tie"] = tie_of(self, self._packed_parameters())

    def _has_own_tensors(self) -> bool:
        """Not while `functional_call` or a wrapper has put others in behind its back."""
        tie = self._tie
        return tie is not None and self in tie.layers and tie.key == key_of(self._packed_parameters())

    def _tied_layers(self) -> list["PackedModule"]:
        """With this one."""
        tie = self._tie if self._has_own_tensors() else None
        return [layer for layer in tie.layers if layer._tie is tie and layer._has_own_tensors()] if tie else [self]

    def _move(self, weight: QuantizedWeight) -> None:
        """Gives the same values, in another place, to it and to the layers that are tied to it."""
        header = own_parameters(self)[HEADER]
        for layer in self._tied_layers():
            format = dataclasses.replace(weight.format, activations=layer._format.activations)
            layer._hold(QuantizedWeight(format, weight.tensors, layer._dtype), header)
            weight = layer.qweight  # now made of parameters, which the next one takes as they are

    def _settle(self) -> None:
        """Into the memory of the selected backend, if that has its own. Or else back to the host."""
        entry = keeper()
        if not (entry or self._format.is_resident) or is_kept_by(entry, self._format):
            return
        with moving:
            plain = all(type(tensor) is nn.Parameter for tensor in self._packed_parameters())
            if not (plain and self._has_own_tensors()) or any(layer._is_managed for layer in self._tied_layers()):
                return
            weight = self.qweight
            if entry and would_keep(entry, weight, as_table=isinstance(self, nn.Embedding)):
                self._move(kept_by(entry, weight))
            else:
                self._come_back()

    def _packed_names(self) -> list[str]:
        """Of the parameters that make up the weight."""
        return [*map(self._parameter_name, self._format.parts), HEADER] if "_format" in vars(self) else []

    def _other_parameters(self) -> dict[str, Any]:
        packed = self._packed_names()
        return {name: parameter for name, parameter in own_parameters(self).items() if name not in packed}

    def _parameter_name(self, part: str) -> str:
        return _parameter_name(self._format, part)

    @property
    def qweight(self) -> QuantizedWeight:
        """The layer's weight. It shares the layer's memory. Assigning one of the same shape replaces it."""
        compiling = torch.compiler.is_compiling()
        format, tensors = (self._format, own_parameters(self)) if compiling else format_and_parameters(vars(self))
        if HEADER not in tensors:  # DataParallel's replicas hold plain attributes
            tensors = {name: getattr(self, _parameter_name(format, name)) for name in format.parts}
        elif format.layout:
            tensors = {name: tensors.get(_parameter_name(format, name)) for name in format.parts}
        if self._arrived:  # its old weight would pass for the new one
            given = ", ".join(self._arrived)
            raise MismatchError(f"{self._place} was given only {given} by load_state_dict; load the rest of it first")
        return QuantizedWeight(format, tensors, self._dtype)

    @qweight.setter
    def qweight(self, weight: QuantizedWeight) -> None:
        check_weight(weight)
        if weight.format.sizes != self._format.sizes:
            raise MismatchError(f"qweight has shape {list(weight.shape)}, not {list(self._format.sizes)}")
        self._hold(weight.to(self._dtype))
        self._arrived, self._origin = None, UNREPEATABLE

    def _weight_to_run(self) -> QuantizedWeight:
        """Tensors can be put in a module behind its back, so a header that is new or was written to is read."""
        if not torch.compiler.is_compiling():
            format, parameters = format_and_parameters(vars(self))
            header = parameters.get(HEADER)
            readable = type(header) in (Tensor, nn.Parameter) and not header.is_meta and not is_wrapped(header)
            if readable and self._header_seen != (seen := (id(header), header.data_ptr(), writes_to(header))):
                _check_header(header, format.as_saved(), self._place)
                vars(self)["_header_seen"] = seen
            if not is_traced():
                self._settle()
        return self.qweight

    def _dense_weight(self) -> Tensor:
        return dequantize(self.qweight)

    @property
    def weight(self) -> Tensor:
        """A read-only view of the dense matrix, decoded only when its values are read."""
        if torch.compiler.is_compiling():
            return self._dense_weight()  # dropped from the graph if only its dtype or shape is used
        return WeightView(self.qweight, self._place)

    def __getattr__(self, name: str) -> Any:
        if name in PACKED_NAMES and "_format" in vars(self) and name in self._format.as_saved().parts:
            self._come_back()
        return super().__getattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        if name in self._packed_names():
            self._note_tie()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in PACKED_NAMES or name == HOOK_ARRIVES or is_sharded(value):
            self._come_back()
        if name == HOOK_ARRIVES or is_sharded(value):
            vars(self)["_is_managed"] = True
        if name == "weight":
            if isinstance(value, WeightView) and value.shows(self.qweight):  # peft hands a layer its own weight
                return
            raise read_only(self._place)
        if is_sharded(value) and self._format.layout:
            raise InvalidValueError(
                f"this layer is in the {self._format.layout.backend} backend's own layout, which cannot be sharded; "
                "load the model with device_map='cpu', or move it there, before fully_shard"
            )
        if name == HOOK_ARRIVES:  # the hook may refill us from `state_dict`
            self._unprepare()
        super().__setattr__(name, value)

    def _allow(self, activations: str) -> None:
        if activations != self._format.activations:
            if not self._format.is_resident:
                self._unprepare()  # a vendor's layout may rest on what was allowed
            self._format = dataclasses.replace(self._format, activations=activations)

    def _unprepare(self) -> None:
        self._come_back()
        if self._format.layout:
            self._hold(in_spec_layout(self.qweight))

    def _come_back(self) -> None:
        """From a device's own memory. Its next call takes it there again."""
        with moving:
            if "_format" in vars(self) and self._format.is_resident:
                self._move(in_spec_layout(self.qweight))

    def reset_parameters(self) -> None:
        """Does nothing: a quantized weight has no random initial value."""

    def _cast(self, fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """What to do to each tensor, when torch would move or cast them all by `fn`."""
        self._come_back()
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        announce_use()
        super().__setstate__(state)
        self._note_tie()

    def __getstate__(self) -> dict[str, Any]:
        self._come_back()
        state = {name: value for name, value in super().__getstate__().items() if name != "_tie"}
        if not self._format.layout:
            return state
        plain = self._holding(in_spec_layout(self.qweight))  # a pickle must open where the vendor's backend is absent
        own_parameters(plain).update({n: p for n, p in own_parameters(self).items() if not n.startswith("prepared_")})
        return with_parameters(state, own_parameters(plain)) | {"_format": plain._format}

    def _save(self, state: dict[str, Any], prefix: str) -> None:
        if self._format.layout:
            for name in self._format.parts:
                del state[prefix + self._parameter_name(name)]
            self._come_back()
            state.update({prefix + name: t.detach() for name, t in in_spec_layout(self.qweight).tensors.items()})

    def _load(self, state: dict[str, Any], prefix: str, load: Callable[[dict[str, Any], list[str]], None]) -> list[str]:
        """`load` is torch's own loading of a state. This gives the keys that were missing."""
        names = (*self._format.as_saved().parts, HEADER)
        given = {name: state[prefix + name] for name in names if prefix + name in state}
        if given:
            self._come_back()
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
        self._arrived = arrived if arrived and not complete and not is_load_strict() else None
        held = self._packed_names()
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
        activations = self._format.activations
        return f"{self._format}, dtype={self._dtype}" + f", activations={activations}" * (activations != "float")


def _check_header(header: Tensor, format: Format, place: str) -> None:
    try:
        found: object = read_header(header)
    except InvalidValueError:
        found = "no format, as after arithmetic on its integer parameters"
    if found != format:
        raise MismatchError(f"{place} is {format}, but its tensors hold {found}; assign layer.qweight to replace them")
