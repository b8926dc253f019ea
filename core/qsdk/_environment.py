"""The facts about this machine that a report needs. None identifies it or its owner."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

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
