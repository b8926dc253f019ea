"""The runtime: buffers, kernels and one queue. Nothing here knows of weights or models."""

import contextlib
import functools
import re
import struct
import threading
from collections.abc import Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeAlias

import torch
import wgpu
from torch import Tensor
from wgpu.backends.wgpu_native.extras import set_instance_extras

Buffer: TypeAlias = wgpu.GPUBuffer
THREADS = 64  # in a workgroup, unless a launch says otherwise
_MOST_GROUPS = 65535  # along one side of a grid
_USAGE = wgpu.BufferUsage
_DECLARATION = re.compile(r"^var<storage(, read_write)?> (\w+)", re.MULTILINE)
_ENTRY = """
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let group = id.y * %d + id.x;
    if (group < a.groups) { run(group, thread); }
}
"""


class Launch(NamedTuple):
    """A kernel with all of its arguments. It can be submitted any number of times."""

    pipeline: wgpu.GPUComputePipeline
    arguments: wgpu.GPUBindGroup
    groups: int


@functools.cache
def find_adapter() -> wgpu.GPUAdapter | None:
    # Merely listing OpenGL's drivers loads an LLVM beside which Triton crashes. It is too late if wgpu is in use.
    with contextlib.suppress(RuntimeError):
        set_instance_extras(backends=["Primary"])
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError:
        return None


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Device:
    """Any thread may use it. Only `read` and `wait` wait for the device."""

    def __init__(self) -> None:
        adapter = find_adapter()
        assert adapter
        limits = {name: adapter.limits[name] for name in ("max-buffer-size", "max-storage-buffer-binding-size")}
        self.info, self.largest = adapter.info, min(*limits.values(), 2**30)  # bytes that a kernel can see of a buffer
        self._device = adapter.request_device_sync(required_limits=limits)
        self._lock, self._pipelines = threading.RLock(), dict[str, tuple[Any, Any]]()
        self._absent = self.empty(4)

    def empty(self, words: int) -> Buffer:
        """It holds zeros."""
        usage = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
        with self._lock:
            return self._device.create_buffer(size=4 * max(words, 1), usage=usage)

    def holding(self, tensor: Tensor) -> Buffer:
        return self.write(self.empty(tensor.numel()), tensor)

    def write(self, buffer: Buffer, tensor: Tensor) -> Buffer:
        """As float32 or int32. The queue takes a copy at once, and writes it after all that was submitted before."""
        words = tensor.detach().to(torch.float32 if tensor.is_floating_point() else torch.int32)
        if words.numel():
            with self._lock:
                self._device.queue.write_buffer(buffer, 0, words.contiguous().flatten().numpy())
        return buffer

    def enlarged(self, buffer: Buffer, words: int) -> Buffer:
        with self._lock:
            larger, encoder = self.empty(words), self._device.create_command_encoder()
            encoder.copy_buffer_to_buffer(buffer, 0, larger, 0, buffer.size)
            self._device.queue.submit([encoder.finish()])
        return larger

    def launch(self, kernel: str, groups: int, **arguments: Any) -> Launch:
        """`kernel` names files in `kernels`, joined by +. One has `run(group, thread)`, which each thread calls.

        An argument in capitals is a constant of the kernel. A buffer goes to the variable of its name, and the constant
        `HAS_NAME` says whether it was given. Any other is a field of the struct `a`: u32 for an int, f32 for a float.
        """
        source, buffers = _source(kernel)
        constants = {"THREADS": THREADS} | {f"HAS_{name.upper()}": bool(arguments.get(name)) for name in buffers}
        constants |= {name: value for name, value in arguments.items() if name.isupper()}
        numbers = {name: value for name, value in arguments.items() if name.islower() and name not in buffers}
        kinds = {name: "f" if isinstance(value, float) else "u" for name, value in numbers.items()}
        header = "".join(f"const {name} = {_literal(value)};\n" for name, value in constants.items())
        header += f"struct Arguments {{ groups: u32, {', '.join(f'{n}: {kind}32' for n, kind in kinds.items())} }}\n"
        packed = struct.pack("I" + "".join(kinds.values()).replace("u", "I"), groups, *numbers.values())
        with self._lock:
            pipeline, layout = self._compiled(header + source, list(buffers.values()))
            uniform = self._device.create_buffer_with_data(data=packed + bytes(-len(packed) % 16), usage=_USAGE.UNIFORM)
            bound = [uniform, *(arguments.get(name) or self._absent for name in buffers)]
            entries = [{"binding": index, "resource": buffer} for index, buffer in enumerate(bound)]
            return Launch(pipeline, self._device.create_bind_group(layout=layout, entries=entries), groups)

    def _compiled(self, code: str, access: Sequence[str]) -> tuple[Any, Any]:
        if code not in self._pipelines:
            kinds, stage = enumerate(["uniform", *access]), wgpu.ShaderStage.COMPUTE
            entries = [{"binding": index, "visibility": stage, "buffer": {"type": kind}} for index, kind in kinds]
            layout = self._device.create_bind_group_layout(entries=entries)
            pipeline = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._device.create_shader_module(code=code)},
            )
            self._pipelines[code] = pipeline, layout
        return self._pipelines[code]

    def submit(self, launches: Sequence[Launch]) -> None:
        with self._lock:
            self._device.queue.submit([self._encoded(launches).finish()])

    def read(self, launches: Sequence[Launch], pieces: Sequence[tuple[Buffer, int]]) -> Tensor:
        """Runs these, and gives so many first words of each buffer, end to end, as float32. It is one submission."""
        with self._lock:
            encoder, size = self._encoded(launches), 0
            total, usage = 4 * sum(words for _, words in pieces), _USAGE.MAP_READ | _USAGE.COPY_DST
            staging = self._device.create_buffer(size=total, usage=usage)
            for buffer, words in pieces:
                encoder.copy_buffer_to_buffer(buffer, 0, staging, size, 4 * words)
                size += 4 * words
            self._device.queue.submit([encoder.finish()])
            staging.map_sync("READ_NOSYNC")  # plain READ submits once more
            result = torch.frombuffer(staging.read_mapped(), dtype=torch.float32)
            staging.unmap()
        return result

    def wait(self) -> None:
        self.read([], [(self._absent, 1)])

    def _encoded(self, launches: Sequence[Launch]) -> wgpu.GPUCommandEncoder:
        encoder = self._device.create_command_encoder()
        commands = encoder.begin_compute_pass()
        for pipeline, arguments, groups in launches:
            commands.set_pipeline(pipeline)
            commands.set_bind_group(0, arguments)
            commands.dispatch_workgroups(min(groups, _MOST_GROUPS), ceil_div(groups, _MOST_GROUPS))
        commands.end()
        return encoder


@functools.cache
def _source(kernel: str) -> tuple[str, dict[str, str]]:
    """With its bindings numbered. And each buffer's access, by its name."""
    folder, buffers = resources.files(__package__) / "kernels", dict[str, str]()

    def numbered(found: re.Match[str]) -> str:
        buffers[found[2]] = "storage" if found[1] else "read-only-storage"
        return f"@group(0) @binding({len(buffers)}) {found[0]}"

    text = "".join((folder / f"{name}.wgsl").read_text("utf-8") for name in ("numbers", *kernel.split("+")))
    return "@group(0) @binding(0) var<uniform> a: Arguments;\n" + _DECLARATION.sub(
        numbered, text
    ) + _ENTRY % _MOST_GROUPS, buffers


def _literal(value: int) -> str:
    return str(value).lower() if isinstance(value, bool) else f"{value}u"
