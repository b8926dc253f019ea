"""Runs the suite on the SPIR-V of xpu's kernels, in Intel's OpenCL runtime for processors.

It needs triton-xpu, pyopencl and conda-forge's intel-opencl-rt. The arguments go to `qsdk conformance`.
That runtime has no matrix units, so Triton multiplies without them. oneDNN has the stand-in of `--emulate`.
"""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qsdk.backend import Backend, BackendInfo, hookimpl

_SCALARS = {"i1": np.uint8, "i32": np.int32, "i64": np.int64, "fp32": np.float32}


class Runtime:
    def __init__(self) -> None:
        import pyopencl

        self._cl = pyopencl
        (self.device,) = (d for each in pyopencl.get_platforms() for d in each.get_devices() if "Intel" in each.vendor)
        self._context = pyopencl.Context([self.device])
        self._queue = pyopencl.CommandQueue(self._context)
        self._kernel = functools.cache(self._built)

    def _built(self, spirv: bytes, name: str) -> Any:
        from intel_tools import without_hint

        return self._cl.Kernel(self._cl.Program(self._context, without_hint(spirv)).build(), name)

    def run(self, compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        facts, kernel = compiled.metadata, self._kernel(compiled.asm["spv"], compiled.name)
        given = [*self._flat(tuple(compiled.src.signature.values()), arguments)]
        kernel.set_args(*given, *([self._cl.LocalMemory(facts.shared)] if facts.shared else []))
        (x, y, z), threads = (*grid, 1, 1)[:3], facts.num_warps * facts.threads_per_warp
        self._cl.enqueue_nd_range_kernel(self._queue, kernel, (x * threads, y, z), (threads, 1, 1)).wait()

    def _flat(self, kind: Any, value: Any) -> Iterator[Any]:
        if isinstance(kind, tuple):
            for pair in zip(kind, value, strict=True):
                yield from self._flat(*pair)
        elif kind.startswith("*"):  # the tensor's own memory, so the suite's canaries and fences hold
            yield self._cl.SVM(value.detach().view(-1).view(torch.uint8).numpy())
        elif kind != "constexpr":
            yield _SCALARS[kind](value)


def load() -> Backend:
    import gpu_compile
    import intel_tools

    from qsdk_backends._triton.gpu import Gpu
    from qsdk_backends._triton.launch import Launch
    from qsdk_backends.xpu import stand_in
    from qsdk_backends.xpu.backend import XpuBackend

    runtime, compiling = Runtime(), Launch.run
    gpu_compile.compile_for(intel_tools.target(matrix_units=False))

    def run(launch: Launch, warmup: bool = False) -> Any:
        with torch._C.DisableTorchFunction():
            compiled = compiling(launch, warmup=True)
            if not warmup:
                runtime.run(compiled, launch.grid, launch.arguments)
        return compiled

    Launch.run = run  # type: ignore[method-assign,assignment]
    stand_in.install()
    return XpuBackend(Gpu(f"OpenCL {runtime.device.driver_version}", "xe", units=64, bfloat16=False))


@hookimpl
def qsdk_backends() -> list[BackendInfo]:
    return [BackendInfo(name="xpu-opencl", device_type="cpu", api_version=1, load=load)]


def main(*options: str) -> None:
    with tempfile.TemporaryDirectory() as site:
        (info := Path(site, "qsdk_opencl-1.dist-info")).mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: qsdk-opencl\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[qsdk]\nxpu-opencl = intel_opencl\n")
        paths = os.pathsep.join(filter(None, [site, str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "qsdk", "conformance", "--backend", "xpu-opencl", "--timeout", "300"]
        sys.exit(subprocess.call([*command, *options], env=os.environ | {"PYTHONPATH": paths}))


if __name__ == "__main__":
    main(*sys.argv[1:])
