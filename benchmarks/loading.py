"""Time and memory to load a checkpoint, on Linux: python benchmarks/loading.py PATH [SCHEME]"""

import re
import sys
import time
from pathlib import Path

import qsdk


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


qsdk.load_pretrained(Path(__file__).parent.parent / "tests" / "data" / "format_version_1")  # imports everything
before, start = megabytes("VmRSS"), time.perf_counter()
model = qsdk.load_pretrained(sys.argv[1], quantize=sys.argv[2] if sys.argv[2:] else None)
print(f"{time.perf_counter() - start:.1f} s; the model has {model.get_memory_footprint() / 1e6:.0f} MB")
print(f"resident {megabytes('VmRSS') - before:.0f} MB, peak {megabytes('VmHWM') - before:.0f} MB")
