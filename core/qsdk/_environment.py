"""The facts about this machine that a report needs. None identifies it or its owner."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch


def environment() -> dict[str, str]:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = match[1]
    return {
        "qsdk": metadata.version("qsdk"),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": processor,
        "threads": str(torch.get_num_threads()),
    }


def is_capturing(device: torch.device) -> bool:
    """Whether its calls are going into a graph, so that nothing may wait for it."""
    return getattr(getattr(torch, device.type, None), "is_current_stream_capturing", lambda: False)()


def new_graph(device: torch.device) -> Any:
    """Something to capture the device's calls in, or None if torch has nothing for it."""
    return getattr(getattr(torch, device.type, None), f"{device.type.upper()}Graph", lambda: None)()
