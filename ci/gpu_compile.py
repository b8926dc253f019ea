"""Compiles the Triton kernels for GPUs that are not here, through the backends' own launch code.

    python ci/gpu_compile.py [--all] [TARGET ...]
    python ci/gpu_compile.py --cost sm_90

It fails on register spills, on a tile that does not fit the target's shared memory, and on a product for the matrix
units that has no matrix instruction, or whose weights reach them through shared memory when they need not.
Every shipped tile is compiled, with the formats taking turns; --all compiles each with every format.
The target xpu needs triton-xpu in place of triton, and ocloc.

--cost counts the main loop's instructions for a weight, at 16 rows of bfloat16, and ends with a line of JSON.
"""

import dataclasses
import functools
import json
import re
import subprocess
import sys
import tempfile
import types
from collections import Counter
from collections.abc import Iterator
from typing import Any

import intel_tools
import torch
import triton
from triton.backends.compiler import GPUTarget

from qsdk._conformance.recipes import recipe_format
from qsdk._spec.weight import empty_weight
from qsdk.backend import Batch, Cache, Carry, Decoder, Limits, Span, State, steps
from qsdk_backends._decoder import KernelDecoder
from qsdk_backends._triton.backend import TritonBackend
from qsdk_backends._triton.decoder import launch_step
from qsdk_backends._triton.gpu import Gpu
from qsdk_backends._triton.launch import Launch
from qsdk_backends.cuda.backend import CudaBackend, nvidia_gpu
from qsdk_backends.rocm.backend import RocmBackend, amd_gpu
from qsdk_backends.xpu.backend import XpuBackend

# The most shared memory that one block may have, in KiB.
SHARED_MEMORY = {
    "sm_75": 64, "sm_80": 163, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99,
    "gfx90a": 64, "gfx942": 64, "gfx950": 160, "gfx1100": 64, "xpu": 64,
}  # fmt: skip
FUSED = (
    "nf4", "gptq", "int4", "int8-asym", "q4_k", "int2", "mxfp4", "bnb", "q6_k", "int3", "q5_0", "fp8-block", "nvfp4",
    "iq1_m", "iq2_xs", "iq3_xxs",
)  # fmt: skip
DECODED = ("vptq-everything", "vptq")
COST_LIMITS = {"int4": 4.0, "nf4": 5.5, "q4_k": 5.5, "q6_k": 7.0}  # on sm_90
MATRIX_INSTRUCTIONS = {"ptx": r"mma\.", "amdgcn": r"v_mfma|v_wmma", "llir": r"matrix_mad|MatrixMultiplyAccumulate"}
_run = Launch.run


def backend_for(name: str) -> tuple[TritonBackend, GPUTarget]:
    if name.startswith("sm_"):
        return CudaBackend(nvidia_gpu(name, int(name[3:]), 132)), GPUTarget("cuda", int(name[3:]), 32)
    if name.startswith("gfx"):
        return RocmBackend(amd_gpu(name, name, 304)), GPUTarget("hip", name, 64 if name.startswith("gfx9") else 32)
    return XpuBackend(Gpu(name, "xe", 64)), intel_tools.target()


@functools.cache
def resources(compiled: Any) -> tuple[str, int]:
    """Registers, and how much was spilled."""
    if "cubin" in compiled.asm:
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, spilled = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    elif "amdgcn" in compiled.asm:
        registers, spilled = re.findall(r"\.vgpr_count: +(\d+)\s+\.vgpr_spill_count: +(\d+)", compiled.asm["amdgcn"])[0]
    else:
        return intel_tools.resources(compiled)
    return registers, int(spilled)


def main_loop(compiled: Any) -> list[str]:
    """The opcodes of the innermost loop that holds a matrix instruction, from NVIDIA's machine code."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    opcodes: list[str] = []
    labels, loops = {}, []
    for line in text.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?([\w.]+)[^(]*(?:\((\.L\w+)\))?", line):
            opcodes.append(instruction[1])
            if instruction[2] in labels:  # a branch back
                loops.append(opcodes[labels[instruction[2]] :])
    return min((loop for loop in loops if any("MMA" in opcode for opcode in loop)), key=len)


def faults(launch: Launch, compiled: Any) -> Iterator[str]:
    if spilled := resources(compiled)[1]:
        yield f"spills ({spilled})"
    block = launch.arguments[-1]
    if compiled.name == "product" and block.kernel == "matmul":
        code = next(kind for kind in MATRIX_INSTRUCTIONS if kind in compiled.asm)
        if not re.search(MATRIX_INSTRUCTIONS[code], compiled.asm[code]):
            yield "no matrix instruction"
        elif block.width < 32 and re.search(
            r"= ttg.local_alloc %.*\(tensor<(\d+x)?" + weights_of(block), compiled.asm["ttgir"]
        ):
            yield "the weights pass through shared memory"


def weights_of(block: Any) -> str:
    return f"{block.outputs.value}x{block.columns.value}x"


def weight_of(recipe: str, experts: int = 0) -> Any:
    return empty_weight(dataclasses.replace(recipe_format(recipe, 4096, 4096), experts=experts), torch.float32, "meta")


def calls(backend: TritonBackend, turn: int, everything: bool) -> Iterator[str]:
    """Makes calls on the meta device, and names each once it is made."""

    def some(recipes: tuple[str, ...]) -> Iterator[str]:
        nonlocal turn
        for _ in recipes[: None if everything else 1]:
            turn += 1
            yield recipes[turn % len(recipes)]

    for tile in backend.table(weight_of("nf4")):
        dtypes = (torch.bfloat16, torch.float16, torch.float32)[2 * (not tile.up_to) : 2 + (tile.kernel == "gemv")]
        for recipe in some(FUSED):
            dtype = dtypes[turn // 3 % len(dtypes)]
            x = torch.empty(min(max(1, tile.up_to), 4096), 4096, dtype=dtype, device="meta")
            backend.matmul(x, weight_of(recipe), x[0])
            yield f"{recipe}, {len(x)} rows, {dtype}"
    for recipe in some(FUSED):
        backend.dequantize(weight_of(recipe), torch.bfloat16)
        yield recipe
    for recipe in some(FUSED):
        x, stack = torch.empty(8, 4096, dtype=torch.float16, device="meta"), weight_of(recipe, experts=8)
        backend.matmul_experts(x, stack, x.new_empty(8, 2, dtype=torch.int64), x)
        yield f"{recipe}, experts"
    for recipe in some(DECODED):
        x = torch.empty(4096, 4096, dtype=torch.float16, device="meta")
        backend.matmul(x, weight_of(recipe), None)
        yield f"{recipe}, dense product"
    for plain in (False, True) if everything else (turn % 2 == 0,):
        dtype = torch.float16 if plain or not backend.gpu(x.device).bfloat16 else torch.bfloat16
        attention_step(backend, dtype, plain, 128)
        yield f"steps, with {'no' if plain else 'every'} option"
    for size in (64, 128, 256, 512) if everything else ((64, 128, 256, 512)[turn % 4],):
        for dtype, tokens in ((torch.float16, 1), (torch.float16, 512), (torch.float32, 1)):
            cache = attention_step(backend, dtype, turn % 2 == 0, size, compiles=False)
            heads = torch.empty(tokens, 32, size, dtype=dtype, device="meta")
            batch = Batch([Span([0] * tokens, 512, {0: range(64)})]).to(heads.device)
            cache.grow(64)
            cache.write(heads[:, :8], heads[:, :8], batch)
            cache.attend(heads, batch)
            yield f"a cache of {cache.dtype}, heads of {size}, {tokens} tokens of {dtype}"
    for dtype, size in ((torch.float16, 128), (torch.float32, 256)):
        delta_rule(backend, dtype, size)
        yield f"a recurrent state, heads of {size}, {dtype}"


def delta_rule(backend: TritonBackend, dtype: torch.dtype, size: int) -> None:
    def new(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    norm, projection = steps.Norm(new(size), 1e-6), steps.Projection(new(4096, 4096))
    step = steps.DeltaRule(norm, (projection,) * 4, projection, 16, new(64 * size, 4), new(32), new(32), norm)
    state = backend.new_state(step, 2)
    assert isinstance(state, State)
    state.grow(2)
    batch = Batch([Span([0] * 4, 0, {}, carry=Carry(0, 1))]).to(step.device)
    state.advance(new(4, 64 * size), new(4, 32), new(4, 32), batch)


def attention_step(backend: TritonBackend, dtype: torch.dtype, plain: bool, size: int, compiles: bool = True) -> Cache:
    """Its cache. If it `compiles`, it first makes each launch that lies between two products."""

    def new(*shape: int, kind: torch.dtype = dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=kind, device="meta")

    def option(value: Any) -> Any:
        return None if plain else value

    x, heads, projection = new(1, 4096), new(1, 32, size), steps.Projection(new(4096, 32 * size))
    norm, head_norm = steps.Norm(new(4096), 1e-5), steps.Norm(new(size), 1e-5)
    extras = {"sinks": option(new(32)), "query_norm": option(head_norm), "key_norm": option(head_norm)}
    step = steps.Attention(norm, (projection,) * 3, projection, 32, 8, 1.0, steps.Rope(new(size // 2)), **extras)
    if compiles:
        runner = KernelDecoder(Decoder(x, ()), dtype, Limits(1, 1, 1, {}), launch_step)
        runner.add_and_norm(x, option(x), option(norm), norm)
        runner.rotate(step, heads, heads[:, :8], new(1, 2, size // 2, kind=torch.float32))
        runner.gate(steps.Gate(), x, x)
    cache = backend.new_cache(step, torch.float16 if plain else torch.int8, 64)
    assert isinstance(cache, Cache)
    return cache


def compile_for(target: GPUTarget, device: str = "") -> None:
    """Triton keeps its kernels by the `device`."""
    answers = {"get_current_device": device, "get_current_stream": 0, "get_current_target": target}
    driver = types.SimpleNamespace(**{key: lambda *_, value=value: value for key, value in answers.items()})
    triton.runtime.driver.set_active(driver)


def compile_only(name: str) -> tuple[TritonBackend, list[tuple[Launch, Any]]]:
    """A backend for the target, and the list to which its launches go, compiled, in place of running."""
    backend, target = backend_for(name)
    compile_for(target, name)
    launched = []

    def run(launch: Launch, warmup: bool = True) -> None:
        compiled, limit = _run(launch, warmup), SHARED_MEMORY[name] * 1024
        if compiled.metadata.shared > limit:
            if launch.stages <= 2:
                sys.exit(f"{name} has too little shared memory for {launch.arguments[-2:]}")
            raise triton.OutOfResources(compiled.metadata.shared, limit, "shared memory")
        launched.append((launch, compiled))

    Launch.run = run  # type: ignore[method-assign,assignment]
    return backend, launched


def check(name: str, everything: bool = False) -> int:
    """The number of kernels with a fault."""
    backend, launched = compile_only(name)
    seen, failures = set(), 0
    for call in calls(backend, list(SHARED_MEMORY).index(name), everything):
        for launch, compiled in (each for each in launched if each[1].hash not in seen):
            found = list(faults(launch, compiled))
            usage = f"{resources(compiled)[0]} registers, {compiled.metadata.shared} bytes shared"
            print(f"{name} {compiled.name} ({call}): {usage}", *(f"FAULT: {fault}" for fault in found), flush=True)
            failures += bool(found)
            seen.add(compiled.hash)
        launched.clear()
    return failures


def cost(name: str) -> None:
    """Every instruction of the loop counts, loads and barriers too, over the weights that a thread has in one turn."""
    if not name.startswith("sm_") or name == "sm_75":
        sys.exit("--cost reads NVIDIA's machine code for matrix units; name a target from sm_80 on")
    (backend, launched), costs = compile_only(name), {}
    for recipe in COST_LIMITS:
        backend.matmul(torch.empty(16, 4096, dtype=torch.bfloat16, device="meta"), weight_of(recipe), None)
        launch, compiled = [each for each in launched if each[1].name == "product"][-1]
        block, opcodes = launch.arguments[-1], main_loop(compiled)
        weights = (block.outputs * block.columns * block.slices).value // (32 * launch.warps)
        costs[recipe] = round(len(opcodes) / weights, 2)
        commonest = Counter(opcode.split(".")[0] for opcode in opcodes).most_common(8)
        print(f"{recipe}: {len(opcodes)} instructions for {weights} weights;", *(f"{n} {op}" for op, n in commonest))
    print(json.dumps(costs))
    if name == "sm_90" and (over := [recipe for recipe in costs if costs[recipe] > COST_LIMITS[recipe]]):
        sys.exit(f"over the limit: {', '.join(over)}")


def main(*arguments: str) -> None:
    names = [name for name in arguments if name not in ("--all", "--cost")]
    if strange := set(names) - set(SHARED_MEMORY):
        sys.exit(f"there is no target {min(strange)}; the targets are {', '.join(SHARED_MEMORY)}")
    print(f"Triton {triton.__version__}")
    if "--cost" in arguments:
        return cost(names[0] if names else "sm_90")
    names = names or [name for name in SHARED_MEMORY if name != "xpu"]
    if failures := sum(check(name, "--all" in arguments) for name in names):
        sys.exit(f"{failures} kernels have faults")
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
