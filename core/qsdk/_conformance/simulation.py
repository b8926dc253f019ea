"""A make-believe accelerator: tensors that report another device, and do their arithmetic on the host.

It is as strict as a real one about mixing devices, which is what moves and offload get wrong.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qsdk._compat import torch as compat
from qsdk._compat.torch import aten, pytree
from qsdk._errors import BackendError

DEVICES = 2
_libraries: dict[str, tuple[torch.library.Library, ...]] = {}  # registrations last only as long as their library


class Simulated(Tensor):
    host: Tensor
    __torch_function__ = compat.no_torch_function  # type: ignore[assignment]

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes a parameter by calling the old one's class, which for a real device is Parameter."""
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tracing = any(compat.is_fake(tensor) for tensor in tensors)
        if op.namespace != "aten" and not tracing and (kernel := compat.device_kernel(op)):
            return kernel(*args, **kwargs)  # another library's op runs its own kernel, on these tensors
        if op is compat.SHALLOW_COPY_CHECK:
            return False
        device = next(tensor.device for tensor in tensors if isinstance(tensor, cls))
        if op is not aten.copy_.default:
            indexing = op.overloadpacket in compat.INDEXING and isinstance(args[0], cls)
            for tensor in tensors:
                if tensor.device != device and not (tensor.is_cpu and (indexing or tensor.dim() == 0)):
                    raise RuntimeError(f"{op}: expected all tensors on one device, found {device} and {tensor.device}")
        if op in (aten.to.dtype_layout, aten.to.device, aten.to.dtype, aten.to.other):  # whole under inference mode
            return op.decompose(*args, **kwargs)
        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"])
            kwargs["device"] = torch.device("cpu") if device.type in _libraries else device
        host_args, host_kwargs = pytree.tree_map_only(cls, lambda tensor: tensor.host, (args, kwargs))
        result = op(*host_args, **host_kwargs)
        given = {id(getattr(t, "host", t)): t for t in tensors} if compat.schema_of(op).is_mutable else {}

        def wrap(value: Any) -> Any:
            if id(value) in given:
                return _follow_host(given[id(value)])
            if not isinstance(value, Tensor) or device.type not in _libraries:
                return value
            # A view of an ordinary tensor must be ordinary too, even under inference mode.
            ordinary = op.is_view and not args[0].is_inference()
            with torch.inference_mode(False) if ordinary else contextlib.nullcontext():
                return _on_device(value, device)

        return pytree.tree_map(wrap, result)

    # The rest reach a tensor's memory without going through an op.

    def __tensor_flatten__(self) -> tuple[list[str], torch.device]:
        return ["host"], self.device

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], device: torch.device, *sizes: Any) -> Simulated:
        return _on_device(inner["host"], device)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:  # how `Module.to` casts a parameter
        compat.set_data(self, other)
        self.host = other.host  # type: ignore[attr-defined]

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        # Savers tell shared tensors by their storage. torch's tracers need the wrapper's own, empty one.
        tracer = sys._getframe(1).f_globals["__name__"].startswith("torch._")
        return super().untyped_storage() if tracer else self.host.untyped_storage()

    def tolist(self) -> Any:
        return self.host.tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{repr(self.host)[:-1]}, device='{self.device}')"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _rebuild(self.host.clone(), self.device, self.requires_grad, isinstance(self, torch.nn.Parameter))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self.host, self.device, self.requires_grad, isinstance(self, torch.nn.Parameter))


def _on_device(host: Tensor, device: torch.device) -> Simulated:
    if (device.index or 0) >= DEVICES:
        raise RuntimeError(f"invalid device ordinal: {device}")
    place = torch.device(device.type, device.index or 0)
    tensor: Any = compat.make_wrapper(
        Simulated, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=place
    )
    tensor.host = host
    return tensor


def _follow_host(tensor: Tensor) -> Tensor:
    """An in-place op such as `unsqueeze_` may have changed the host tensor's shape."""
    if isinstance(tensor, Simulated) and (tensor.shape, tensor.stride()) != (tensor.host.shape, tensor.host.stride()):
        host = tensor.host
        with compat.on_shapes_only():  # the wrapper has a shape, but no memory
            tensor.as_strided_(host.shape, host.stride(), host.storage_offset())
    return tensor


def _rebuild(host: Tensor, device: torch.device, requires_grad: bool, parameter: bool) -> Tensor:
    tensor = _on_device(host, device)
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def why_no_simulation(name: str) -> str | None:
    """Why `simulate_device(name)` would fail in this process, or None."""
    if (owner := compat.python_device_slot()) is None:
        return f"torch {torch.__version__} cannot simulate a device; upgrade torch"
    if owner and name not in _libraries:
        return f"torch's one slot for an out-of-tree device is taken by {owner!r}"
    return None


def simulate_device(name: str) -> torch.device:
    """Gives this process two devices, `name:0` and `name:1`. There is no undoing it, and room for one name."""
    if reason := why_no_simulation(name):
        raise BackendError(reason)
    if name not in _libraries:
        compat.add_python_device(name, _runtime(name), Simulated)
        library, fallbacks = torch.library.Library("aten", "IMPL", "PrivateUse1"), torch.library.Library("_", "IMPL")
        _libraries[name] = (library, fallbacks)
        fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        aranges = (aten.arange.default, aten.arange.start, aten.arange.start_step)
        for op in (aten.empty.memory_format, aten.empty_strided.default, *aranges):
            library.impl(op, functools.partial(_on_host, op))
        library.impl(compat.COPY_BETWEEN_DEVICES, _copy)
    return torch.device(name, 0)


def _on_host(factory: Callable[..., Tensor], *args: Any, device: torch.device, **kwargs: Any) -> Tensor:
    return _on_device(factory(*args, device=torch.device("cpu"), **kwargs), device)


def _copy(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _runtime(name: str) -> types.ModuleType:
    """What torch and accelerate expect to find as `torch.<name>`."""
    runtime = types.ModuleType(f"torch.{name}")
    answers = {
        "is_available": True,
        "is_initialized": True,
        compat.IS_IN_BAD_FORK: False,
        "current_device": 0,
        "device_count": DEVICES,
        "get_amp_supported_dtype": [torch.float16, torch.bfloat16],
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),  # random numbers come from the host's generator
        **dict.fromkeys(("manual_seed_all", "set_rng_state", "synchronize", "empty_cache")),
    }
    for function, answer in answers.items():
        setattr(runtime, function, lambda *args, _answer=answer, **kwargs: _answer)
    runtime.device = contextlib.nullcontext  # type: ignore[attr-defined]
    return runtime
