"""A make-believe accelerator: tensors that report another device, and do their arithmetic on the host.

It is as strict as a real one about mixing devices, which is what moves and offload get wrong.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from qsdk._errors import BackendError

DEVICES = 2
aten = torch.ops.aten
_KERNEL_KEYS = (torch._C.DispatchKey.PrivateUse1, torch._C.DispatchKey.CompositeExplicitAutograd)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_libraries: dict[str, tuple[torch.library.Library, ...]] = {}  # registrations last only as long as their library


class Simulated(Tensor):
    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """accelerate makes a parameter by calling the old one's class, which for a real device is Parameter."""
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, data: Tensor, requires_grad: bool = False) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        tracing = any(is_fake(tensor) for tensor in tensors)
        if op.namespace != "aten" and not tracing:  # another library's op runs its own kernel, on these tensors
            key = next((key for key in _KERNEL_KEYS if op.has_kernel_for_dispatch_key(key)), None)
            if key is not None:
                return op._op_dk(key, *args, **kwargs)
        if op is aten._has_compatible_shallow_copy_type.default:
            return False
        device = next(tensor.device for tensor in tensors if isinstance(tensor, cls))
        if op is not aten.copy_.default:
            indexing = op.overloadpacket in _TAKE_HOST_INDICES and isinstance(args[0], cls)
            for tensor in tensors:
                if tensor.device != device and not (tensor.is_cpu and (indexing or tensor.dim() == 0)):
                    raise RuntimeError(f"{op}: expected all tensors on one device, found {device} and {tensor.device}")
        if op in (aten.to.dtype_layout, aten.to.device, aten.to.dtype, aten.to.other):  # whole under inference mode
            return op.decompose(*args, **kwargs)
        if kwargs.get("device") is not None:
            device = torch.device(kwargs["device"])
            kwargs["device"] = torch.device("cpu") if device.type in _libraries else device
        host_args, host_kwargs = tree_map_only(cls, lambda tensor: tensor.host, (args, kwargs))
        result = op(*host_args, **host_kwargs)
        given = {id(getattr(tensor, "host", tensor)): tensor for tensor in tensors} if op._schema.is_mutable else {}

        def wrap(value: Any) -> Any:
            if id(value) in given:
                return _follow_host(given[id(value)])
            if not isinstance(value, Tensor) or device.type not in _libraries:
                return value
            # A view of an ordinary tensor must be ordinary too, even under inference mode.
            ordinary = op.is_view and not args[0].is_inference()
            with torch.inference_mode(False) if ordinary else contextlib.nullcontext():
                return _on_device(value, device)

        return tree_map(wrap, result)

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
        torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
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
    tensor: Any = Tensor._make_wrapper_subclass(
        Simulated, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=place
    )
    tensor.host = host
    return tensor


def _follow_host(tensor: Tensor) -> Tensor:
    """An in-place op such as `unsqueeze_` may have changed the host tensor's shape."""
    if isinstance(tensor, Simulated) and (tensor.shape, tensor.stride()) != (tensor.host.shape, tensor.host.stride()):
        host = tensor.host
        with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)  # the wrapper has a shape, but no memory
            tensor.as_strided_(host.shape, host.stride(), host.storage_offset())
    return tensor


def _rebuild(host: Tensor, device: torch.device, requires_grad: bool, parameter: bool) -> Tensor:
    tensor = _on_device(host, device)
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def why_no_simulation(name: str) -> str | None:
    from torch.utils import backend_registration

    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return f"torch {torch.__version__} cannot simulate a device; upgrade torch"
    owner = torch._C._get_privateuse1_backend_name()
    if owner != "privateuseone" and name not in _libraries:
        return f"torch's one slot for an out-of-tree device is taken by {owner!r}"
    return None


def simulate_device(name: str) -> torch.device:
    """Gives this process two devices, `name:0` and `name:1`. There is no undoing it, and room for one name."""
    if reason := why_no_simulation(name):
        raise BackendError(reason)
    if name not in _libraries:
        torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, _runtime(name))
        library, fallbacks = torch.library.Library("aten", "IMPL", "PrivateUse1"), torch.library.Library("_", "IMPL")
        _libraries[name] = (library, fallbacks)
        fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
        aranges = (aten.arange.default, aten.arange.start, aten.arange.start_step)
        for op in (aten.empty.memory_format, aten.empty_strided.default, *aranges):
            library.impl(op, _on_host(op))
        library.impl("_copy_from", lambda source, target, non_blocking=False: _copy(source, target))
        torch._C._accelerator_isAllocatorInitialized = lambda: False  # there is no cache for `empty_cache` to free
        # `Module.to` swaps tensor subclasses, which fails if anything refers to them. A real device's never are.
        swaps = torch.nn.modules.module.is_traceable_wrapper_subclass
        torch.nn.modules.module.is_traceable_wrapper_subclass = lambda t: not isinstance(t, Simulated) and swaps(t)  # type: ignore[assignment]
    return torch.device(name, 0)


def _on_host(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, device, **kwargs: _on_device(factory(*args, device=torch.device("cpu"), **kwargs), device)


def _copy(source: Tensor, target: Tensor) -> Tensor:
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _runtime(name: str) -> types.ModuleType:
    """What torch and accelerate expect to find as `torch.<name>`."""
    runtime = types.ModuleType(f"torch.{name}")
    answers = {
        "is_available": True,
        "is_initialized": True,
        "_is_in_bad_fork": False,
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
