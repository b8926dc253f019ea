"""torch's private names."""

import contextlib
import inspect
import operator
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch.autograd import forward_ad
from torch.utils import _pytree, backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.hooks import RemovableHandle

aten, pytree = torch.ops.aten, _pytree
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
is_any_autocast_on = torch._C._is_any_autocast_enabled
unsafe_view = aten._unsafe_view.default  # autograd forbids changing in place a true view that was made inside an op


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_traced() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own table, with an entry of None for an absent bias. It is far quicker than an attribute."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


forward_hooks = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")  # of a module's attributes
contents_of = operator.itemgetter("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
is_under_function_mode = torch._C._is_torch_function_mode_enabled


def hooks_of(module: nn.Module) -> list[Any]:
    return [hook for table in forward_hooks(vars(module)) for hook in table.values()]


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get("_compiled_call_impl") is not None


def hooks_ever_added() -> int:
    return RemovableHandle.next_id


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def take_over(twin: nn.Module, module: nn.Module) -> None:
    """Gives a twin all that the module has but its parameters: attributes, buffers, children and hooks."""
    ours = own_parameters(twin)
    vars(twin).update(vars(module), _parameters=ours, _buffers={**module._buffers}, _modules={**module._modules})
    vars(twin).pop("_compiled_call_impl", None)
    claim_hooks(twin)


def claim_hooks(module: nn.Module) -> None:
    """Those that remember which module they are for."""
    for hook in module._load_state_dict_pre_hooks.values():
        if getattr(hook, "with_module", False):
            hook.module = weakref.ref(module)  # type: ignore[attr-defined]


def writes_to(tensor: Tensor) -> int:
    """How often it has been changed in place, as far as torch counts."""
    return 0 if tensor.is_inference() else tensor._version


def is_load_strict() -> bool:
    """Inside `load_state_dict`, which tells every module that it is."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is _LOAD_STATE)
    return next((frame.f_locals["strict"] for frame in frames), False)


_LOAD_STATE = inspect.unwrap(nn.Module.load_state_dict).__code__
PARAMETERS = "_parameters"


def with_parameters(attributes: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    return {**attributes, "_parameters": parameters}


def without_contents(module: nn.Module) -> dict[str, Any]:
    """The attributes that every module has, with no parameters, buffers or children."""
    return {key: vars(module)[key] for key in vars(nn.Module())} | {"_parameters": {}, "_buffers": {}, "_modules": {}}


class Stateful(nn.Module):
    """Hands the three methods by which torch moves, saves and loads a module to `_cast`, `_save` and `_load`."""

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(self._cast(fn), recurse)

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self._save(destination, prefix)

    def _load_from_state_dict(
        self: Any, state: Any, prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        load = super()._load_from_state_dict
        missing += self._load(state, prefix, lambda part, absent: load(part, prefix, metadata, strict, absent, *rest))


class Style:
    """Hands the method that `parallelize_module` calls on a style to `_shard`."""

    def _apply(self: Any, module: nn.Module, device_mesh: Any) -> nn.Module:
        return self._shard(module, device_mesh)


def int4_product(codes: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    """Codes [N, K] packed for torch's own int4 kernel, and that kernel."""
    if codes.is_cpu:
        return aten._convert_weight_to_int4pack_for_cpu(codes, 1), torch._weight_int4pack_mm_for_cpu
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
    return torch._convert_weight_to_int4pack(pairs, 2), torch._weight_int4pack_mm


# For tensor subclasses.
make_wrapper = Tensor._make_wrapper_subclass
without_subclasses = torch._C.DisableTorchFunctionSubclass
no_torch_function = torch._C._disabled_torch_function_impl
set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]


def schema_of(op: Any) -> Any:
    return op._schema


# For a simulated device.
SHALLOW_COPY_CHECK = aten._has_compatible_shallow_copy_type.default
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
COPY_BETWEEN_DEVICES = "_copy_from"
IS_IN_BAD_FORK = "_is_in_bad_fork"


def device_kernel(op: Any) -> Callable[..., Any] | None:
    """What an out-of-tree device would run for this op."""
    keys = (torch._C.DispatchKey.PrivateUse1, torch._C.DispatchKey.CompositeExplicitAutograd)
    key = next((key for key in keys if op.has_kernel_for_dispatch_key(key)), None)
    return None if key is None else lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)


@contextlib.contextmanager
def on_shapes_only() -> Iterator[None]:
    with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
        torch._C._set_meta_in_tls_dispatch_include(True)
        yield


def python_device_slot() -> str | None:
    """Who has torch's one slot for an out-of-tree device: "" for nobody, and None if Python code cannot take it."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        return None
    return torch._C._get_privateuse1_backend_name().replace("privateuseone", "")


def add_python_device(name: str, runtime: object, tensors: type[Tensor]) -> None:
    backend_registration._setup_privateuseone_for_python_backend(name, runtime)
    torch._C._accelerator_isAllocatorInitialized = lambda: False  # there is no cache for `empty_cache` to free
    # `Module.to` swaps tensor subclasses, which fails if anything refers to them. A real device's never are.
    swaps = nn.modules.module.is_traceable_wrapper_subclass
    nn.modules.module.is_traceable_wrapper_subclass = lambda t: not isinstance(t, tensors) and swaps(t)  # type: ignore[assignment]
