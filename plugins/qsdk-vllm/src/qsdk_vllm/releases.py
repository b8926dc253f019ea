"""Which releases of vLLM the plugin serves. It builds on classes that vLLM changes from one release to the next."""

import importlib
import os
from types import ModuleType

import vllm

TESTED = ("0.36",)
ANY_RELEASE = "QSDK_VLLM_ANY_RELEASE"


class UnsupportedError(ValueError):
    """The plugin cannot serve this release, option or layer."""


def checked_import(module: str) -> ModuleType:
    tested = f"it is tested with vLLM {', '.join(TESTED)}"
    if ".".join(vllm.__version__.split(".")[:2]) not in TESTED and os.environ.get(ANY_RELEASE) != "1":
        way_out = f"install one of those, or set {ANY_RELEASE}=1 to try this one"
        raise UnsupportedError(f"qsdk-vllm does not know vLLM {vllm.__version__}: {tested}; {way_out}")
    try:
        return importlib.import_module(f"qsdk_vllm.{module}")
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(f"qsdk-vllm cannot work with vLLM {vllm.__version__} ({error}); {tested}") from None
