"""What the cuda, rocm and xpu backends share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
import triton
from torch import Tensor

from qsdk.backend import Backend, Cache, Call, Decoder, Format, Limits, QuantizedWeight, Runner, State
from qsdk.backend import steps as spec
from qsdk_backends._decoder import other_dtypes
from qsdk_backends._triton import NARROW_DOTS, launch, tiles, version
from qsdk_backends._triton.arguments import MAX_SIDE, constants, tiled_outputs
from qsdk_backends._triton.cache import MAX_HEAD_SIZE, TritonCache
from qsdk_backends._triton.decoder import MAX_GRAPHED, MAX_WIDTH, CudaGraphs, EmulatedGraphs, TritonDecoder
from qsdk_backends._triton.gpu import Gpu
from qsdk_backends._triton.replay import replayer
from qsdk_backends._triton.state import MAX_KEY_SIZE, MAX_TAPS, TritonState

Result = TypeVar("Result")

FLOAT32_ROWS = 16  # matrix units would round float32 inputs, so those take gemv up to here, and then the BLAS
ROUTED_ROWS = 64  # each reads its expert anew, so beyond this, or two an expert, one product for each expert reads less


class TritonBackend(Backend):
    kinds = ("grouped", "codebook")
    bits = range(2, 9)
    features = (
        "table", "zeros", "offsets", "permutation", "super_scales", "e8m0", "e4m3_scales", "float_codes", "lattice",
        "residuals", "outliers", "column_norms",
    )  # fmt: skip
    gemv_rows = 16

    runtime: Any  # torch.cuda or torch.xpu
    tile_file: Path

    def __init__(self, stand_in: Gpu | None = None) -> None:
        """With `stand_in`, every tensor counts as being on that GPU, and its shipped tiles are used."""
        self._stand_in, self.emulated = stand_in, stand_in is not None
        self._gpus: dict[torch.device, Gpu] = {}
        self._tables: dict[tuple[Gpu, str], tiles.Table] = {}

    def inspect(self, index: int) -> Gpu:
        raise NotImplementedError

    def gpu(self, device: torch.device) -> Gpu:
        if device not in self._gpus:
            self._gpus[device] = self._stand_in or self.inspect(device.index)
        return self._gpus[device]

    def describe(self) -> str:
        gpu = self._stand_in or self.inspect(self.runtime.current_device())
        return f"{gpu.name}, {gpu.architecture}, Triton {triton.__version__}"

    def supports(self, call: Call) -> Literal[True] | str:
        if max(*call.format.shape, call.rows) > MAX_SIDE:
            return "N, K and the number of rows may each be at most 2**30"
        if call.kernel == "matmul_experts":
            if not _most_routed(call.format):
                return "the stack has no fused kernel"
            if call.rows > _most_routed(call.format):
                return "with this many rows, experts share their reads"
        return self.gpu(call.device).unsupported or True

    def dequantize(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        if self._lacks(dtype, weight.device):
            return self.dequantize(weight, torch.float32).to(dtype)
        with self._on(weight.device):
            outputs, order = range(weight.format.shape[0]), weight.tensors.get("permutation")
            return launch.dequantize(weight, dtype, self.gpu(weight.device), outputs, order)

    def matmul(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
        if self._lacks(x.dtype, weight.device):
            return self.matmul(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)
        with self._on(weight.device):
            tile = self.tile(weight, x.dtype, len(x))
            out = _fitting(tile, lambda tile: launch.fused(x, weight, bias, tile, self.gpu(weight.device)).run())
            return launch.dense(x, weight, bias, self.gpu(weight.device)) if out is None else out

    gemv = matmul  # the tile table knows best at how many rows the kernels cross over

    def matmul_experts(self, x: Tensor, weight: QuantizedWeight, experts: Tensor, bias: Tensor | None) -> Tensor:
        if self._lacks(x.dtype, weight.device):
            return self.matmul_experts(x.float(), weight, experts, None if bias is None else bias.float()).to(x.dtype)
        with self._on(weight.device):
            if weight.format.permuted:
                orders = weight.tensors["permutation"][experts.clamp(0, weight.format.experts - 1)].long()
                x = x.view(len(x), -1, x.shape[-1]).expand_as(orders).gather(2, orders)

            def routed(tile: tiles.Tile) -> Tensor:
                return launch.fused(x, weight, bias, tile, self.gpu(weight.device), experts).run()

            tile = self.tile(weight, x.dtype, 1)
            out = _fitting(tile, routed) if tile and tile.rows == 1 else None
            return (routed(self.table(weight)[0]) if out is None else out).view(*experts.shape, -1)

    def bind(self, x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
        flat, device, shape = x.view(-1, x.shape[-1]), weight.device, (*x.shape[:-1], weight.format.shape[0])
        if weight.format.layout or self._lacks(x.dtype, device) or self.emulated:
            return None
        with self._on(device):
            tile = self.tile(weight, x.dtype, len(flat))
            run = _fitting(tile, lambda tile: replayer(launch.fused(flat, weight, bias, tile, self.gpu(device)), shape))
        if run is None:
            return None

        def on_its_device(x: Tensor) -> Tensor:
            with self._on(device):
                return run(x)

        return on_its_device

    def new_cache(self, step: spec.Attention, dtype: torch.dtype, blocks: int, /) -> Cache | str:
        device = step.device
        if self._lacks(dtype, device) or self._lacks(step.output.weight.dtype, device):
            return "this GPU has no bfloat16"
        if step.head_size > MAX_HEAD_SIZE:
            return f"its kernels take heads up to {MAX_HEAD_SIZE}"
        return self.gpu(device).unsupported or TritonCache(
            step, dtype, blocks, self.gpu(device), lambda: self._on(device)
        )

    def new_state(self, step: spec.DeltaRule, slots: int, /) -> State | str:
        device = step.device
        if self._lacks(step.output.weight.dtype, device):
            return "this GPU has no bfloat16"
        if step.key_size > MAX_KEY_SIZE or step.convolution.shape[1] > MAX_TAPS:
            return f"its kernels take keys up to {MAX_KEY_SIZE}, and up to {MAX_TAPS} taps"
        return self.gpu(device).unsupported or TritonState(step, slots, lambda: self._on(device))

    def bind_decoder(self, decoder: Decoder, cache_dtype: torch.dtype, limits: Limits, /) -> Runner | str:
        device = decoder.device
        if self._lacks(decoder.dtype, device):
            return "this GPU has no bfloat16"
        norms = (len(norm.weight) for norm in spec.parts_of(decoder, spec.Norm))
        if max(decoder.width, *norms, *(step.head_size for step in decoder.attention), 0) > MAX_WIDTH:
            return f"its kernels take rows up to {MAX_WIDTH}"
        graphs = EmulatedGraphs if self.emulated else CudaGraphs
        most = self._most_without_waiting(decoder) if self.runtime is torch.cuda else 0
        refusal = self.gpu(device).unsupported or other_dtypes(decoder)
        return refusal or TritonDecoder(decoder, cache_dtype, limits, lambda: self._on(device), graphs, most)

    def _most_without_waiting(self, decoder: Decoder) -> int:
        """Tokens. Experts that this backend declines are composed, which waits for the device, as no graph may."""
        most = MAX_GRAPHED
        for step in decoder.steps:
            if isinstance(step, spec.FeedForward) and step.routing:
                stacks, rows = [own.weight for own in spec.parts_of(step.network, spec.Projection)], step.routing.top
            elif isinstance(step, spec.Attention) and step.latent:
                halves = step.latent.keys.weight, step.latent.values.weight
                stacks, rows = [half for half in halves if isinstance(half, QuantizedWeight)], step.heads
            else:
                continue
            for stack in stacks:
                most = min(most, _most_routed(stack.format) // rows if isinstance(stack, QuantizedWeight) else 0)
        return most

    def matmul_backward(self, grad: Tensor, weight: QuantizedWeight) -> Tensor:
        if self._lacks(grad.dtype, weight.device):
            return self.matmul_backward(grad.float(), weight).to(grad.dtype)
        with self._on(weight.device):
            out = launch.dense_backward(grad, weight, self.gpu(weight.device))
        if weight.format.permuted:
            out = torch.empty_like(out).index_copy_(1, weight.tensors["permutation"].long(), out)
        return out

    def tile(self, weight: QuantizedWeight, dtype: torch.dtype, rows: int) -> tiles.Tile | None:
        """None for the dense product."""
        if not constants(weight.format).fused:
            return None
        table = self.table(weight)
        if dtype == torch.float32:
            return table[0] if rows <= FLOAT32_ROWS else None
        return next((tile for tile in table if rows <= tile.up_to), None)

    def table(self, weight: QuantizedWeight) -> tiles.Table:
        gpu, family = key = self.gpu(weight.device), _family(weight)
        if key not in self._tables:
            tuned = None if self.emulated else tiles.read_tuned(tiles.tuned_file(gpu.name, family))
            self._tables[key] = tuned or self._shipped(gpu)
        return self._tables[key]

    def tune(self, weights: Sequence[QuantizedWeight], dtype: torch.dtype) -> Iterator[str]:
        from qsdk_backends._triton.tuning import search

        device = weights[0].device
        gpu = self.gpu(device)
        if dtype == torch.float32 or self._lacks(dtype, device):
            raise ValueError(f"tune with {'bf16 or ' * gpu.bfloat16}fp16 input; the other types share those tiles")
        if not constants(weights[0].format).fused:
            raise ValueError(f"there is nothing to tune: {weights[0].format} has no fused kernel")
        file = tiles.tuned_file(gpu.name, _family(weights[0]))
        with self._on(device):
            for line, table in search(weights, dtype, self._shipped(gpu), gpu):
                tiles.write_tuned(file, table)
                self._tables[gpu, _family(weights[0])] = table
                yield line
        yield f"stored in {file}"

    def _shipped(self, gpu: Gpu) -> tiles.Table:
        table = tiles.shipped(self.tile_file, gpu.architecture)
        return tuple(tile for tile in table if tile.kernel == "gemv" or tile.rows >= 16 or version() >= NARROW_DOTS)

    def _lacks(self, dtype: torch.dtype, device: torch.device) -> bool:
        """Then the kernels work in float32, and torch makes the one rounding."""
        return dtype == torch.bfloat16 and not self.gpu(device).bfloat16

    def _on(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the current device's current stream, wherever the tensors are."""
        if self.emulated or device.index == self.runtime.current_device():
            return contextlib.nullcontext()
        return self.runtime.device(device.index)


def _most_routed(stack: Format) -> int:
    """The rows that one launch takes for a stack of experts."""
    fused = constants(stack).fused and tiled_outputs(stack) <= MAX_SIDE
    return max(ROUTED_ROWS, 2 * stack.experts) if fused else 0


def _fitting(tile: tiles.Tile | None, use: Callable[[tiles.Tile], Result]) -> Result | None:
    """Wider codes take more shared memory, so a tile may fit only with fewer stages, or not at all."""
    while tile:
        with contextlib.suppress(triton.OutOfResources):
            return use(tile)
        tile = dataclasses.replace(tile, stages=tile.stages - 1) if tile.stages > 1 else None
    return None


def _family(weight: QuantizedWeight) -> str:
    """Formats that decode alike share a tuned table."""
    fixed = constants(weight.format)
    kind = "lattice" if fixed.point_length else "float" if fixed.float_codes else "int"
    return f"{'table' if kind == 'int' and 'table' in weight.tensors else kind}{fixed.bits}"
