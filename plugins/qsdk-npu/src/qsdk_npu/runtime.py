"""Whether torch-npu can run here, and on which chip."""

import importlib
import re
from importlib import metadata

import torch

_CANN_LIBRARY = re.compile(r"lib(hccl|ascend|acl|ge_|graph|opapi)\w*\.so")


def why_unavailable() -> str | None:
    wanted = _release(torch.__version__)
    fix = f"run `pip install 'torch-npu=={wanted}.*'`"
    try:
        installed = metadata.version("torch-npu")
    except metadata.PackageNotFoundError:
        return f"torch-npu is not installed; on a machine with an Ascend NPU and CANN, {fix}"
    if _release(installed) != wanted:  # it links against one torch, so it is not safe even to import
        return f"torch-npu {installed} is built for torch {_release(installed)}, and this is torch {wanted}; {fix}"
    try:
        runtime = importlib.import_module("torch_npu").npu
        if not runtime.is_available():
            return "torch-npu sees no NPU; check the driver with `npu-smi info`, and ASCEND_RT_VISIBLE_DEVICES"
    except Exception as error:
        if library := _CANN_LIBRARY.search(str(error)):
            return (
                f"torch-npu cannot load CANN's {library[0]}; install the CANN toolkit and source its set_env.sh, "
                "or with no NPU run `pip uninstall torch-npu`"
            )
        return f"torch-npu failed to start: {type(error).__name__}: {error}"
    return None


def chip_name() -> str:
    return importlib.import_module("torch_npu").npu.get_device_name()


def _release(version: str) -> str:
    """2.9.0.post2 and 2.9.0+cpu are both 2.9.0."""
    return ".".join(re.findall(r"\d+", version)[:3])
