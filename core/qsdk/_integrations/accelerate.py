from torch import nn

from qsdk._compat.accelerate import hook_of


def is_offloaded(module: nn.Module) -> bool:
    return getattr(hook_of(module), "offload", False)


def open_offloaded_on_cpu(model: nn.Module) -> None:
    """accelerate has safetensors open offloaded files on the device, but that knows only the common ones."""
    for module in model.modules():
        files = getattr(getattr(hook_of(module), "weights_map", None), "dataset", None)
        if files is not None and hasattr(files, "device"):
            files.device = "cpu"
