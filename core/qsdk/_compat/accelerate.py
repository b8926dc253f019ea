"""accelerate's private names. Importing this does not import it."""

import functools
import inspect
from types import MethodType
from typing import Any

HOOK_ARRIVES = "_old_forward"  # it sets this attribute on a module just before it adds its hook


def hook_of(module: object) -> Any:
    return getattr(module, "_hf_hook", None)


def has_replaced_forward(module: Any) -> bool:
    """Whether more than accelerate's hook stands between a call and the `forward` of the module's class."""
    forward = vars(module).get(HOOK_ARRIVES if hook_of(module) else "forward")
    return forward is not None and not (inspect.ismethod(forward) and forward.__func__ is type(module).forward)


def rebind_hook(module: Any) -> None:
    """For a module that has another's attributes, or a new class."""
    attributes = vars(module)
    if hook_of(module):
        attributes[HOOK_ARRIVES] = forward = MethodType(type(module).forward, module)
        attributes["forward"] = functools.update_wrapper(functools.partial(module.forward.func, module), forward)
    else:
        attributes.pop("forward", None)  # a hook that was removed leaves this behind
