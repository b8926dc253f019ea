"""peft's private names."""

from collections.abc import Callable
from typing import Any


def amend_lora_layers(amend: Callable[[Any], None]) -> None:
    """Shows `amend` each LoRA layer that peft makes. Its own hook lives on a config, and is lost when that is saved."""
    from peft.tuners.lora import model

    make = model.dispatch_default

    def make_and_amend(*args: Any, **kwargs: Any) -> Any:
        amend(layer := make(*args, **kwargs))
        return layer

    model.dispatch_default = make_and_amend
