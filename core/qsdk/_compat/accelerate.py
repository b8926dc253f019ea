"""accelerate's private names. Importing this does not import it."""

from typing import Any

HOOK_ARRIVES = "_old_forward"  # it sets this attribute on a module just before it adds its hook


def hook_of(module: object) -> Any:
    return getattr(module, "_hf_hook", None)
