"""Intel's Triton with no GPU, and what Intel's GPU compiler makes of its SPIR-V."""

import array
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

_CAPABILITY, _EXTENSION, _EXECUTION_MODE = 17, 10, 16  # opcodes
_KERNEL_ATTRIBUTES, _MAX_WORKGROUP_SIZE = 5892, 5893


def target(matrix_units: bool = True) -> GPUTarget:
    # The one release of triton-xpu on PyPI is an old beta, where a constexpr hides its value's attributes,
    # and an optional pass aborts on a flat gather. Triton 3.4 has neither fault.
    triton._C.libtriton.passes.ttgpuir.add_optimize_thread_locality = lambda _: None
    triton.language.constexpr.__getattr__ = lambda self, name: triton.language.constexpr(getattr(self.value, name))
    # Its compiler asks a helper, built against SYCL's headers, for nothing but the chip's name.
    helper = types.SimpleNamespace(parse_device_arch=lambda _: "")
    triton.backends.backends["intel"].compiler.__init__.__globals__["compile_module_from_src"] = lambda *_: helper
    chip = {"sub_group_sizes": [16, 32], "max_work_group_size": 1024, "max_num_sub_groups": 64}
    units = dict.fromkeys(("has_subgroup_matrix_multiply_accumulate", "has_bfloat16_conversions"), matrix_units)
    return GPUTarget("xpu", chip | units, 32)


def without_hint(spirv: bytes) -> bytes:
    """Less the largest size of a work group, which is only a hint, in an extension that these tools lack."""
    words = array.array("I", spirv)
    kept, start = words[:5], 5
    while start < len(words):
        length, opcode = divmod(words[start], 2**16)
        own, start = words[start : start + length], start + length
        if not (
            (opcode == _CAPABILITY and own[1] == _KERNEL_ATTRIBUTES)
            or (opcode == _EXECUTION_MODE and own[2] == _MAX_WORKGROUP_SIZE)
            or (opcode == _EXTENSION and b"SPV_INTEL_kernel_attributes" in own.tobytes())
        ):
            kept += own
    return kept.tobytes()


def resources(compiled: Any) -> tuple[str, int]:
    """Registers, and the bytes that were spilled, on a Data Center GPU Max."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(without_hint(compiled.asm["spv"]))
        command = ["ocloc", "compile", "-file", "kernel.spv", "-spirv_input", "-device", "pvc"]
        done = subprocess.run(
            [*command, "-options", compiled.metadata.build_flags], cwd=folder, capture_output=True, text=True
        )
    if done.returncode or "Build succeeded" not in done.stdout:
        sys.exit(f"ocloc failed on {compiled.name}: {done.stdout}{done.stderr}")
    spilled = re.search(r"allocated (\d+) regs and spilled around (\d+)", done.stdout + done.stderr)
    return (spilled[1], int(spilled[2])) if spilled else ("?", 0)
