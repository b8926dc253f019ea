"""vLLM calls `register` in each of its processes. qsdk is not imported until a model asks for it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

NAME = "qsdk"


@functools.cache
def register() -> None:
    from vllm.engine.arg_utils import EngineArgs

    from qsdk_vllm import releases

    # vLLM has no hook that sees the model's name before its config is read, and a GGUF file has no config.json.
    for method in ("create_engine_config", "create_model_config"):
        setattr(EngineArgs, method, _adopting(getattr(EngineArgs, method)))
    with contextlib.suppress(releases.UnsupportedError):  # it is raised again for a model that asks
        releases.checked_import("config")


def _adopting(create: Callable[..., Any]) -> Callable[..., Any]:
    from qsdk_vllm import releases

    @functools.wraps(create)
    def wrapper(arguments: Any, *rest: Any, **options: Any) -> Any:
        if arguments.quantization != NAME:
            config = create(arguments, *rest, **options)
            if getattr(config, "quantization", None) != NAME:  # a folder in qsdk's own format asks by its config
                return config
        releases.checked_import("config")
        adoption = releases.checked_import("arguments")
        adoption.adopt(arguments)
        config = create(arguments, *rest, **options)
        adoption.limit_graphs(arguments, config)
        return config

    return wrapper
