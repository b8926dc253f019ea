"""ggml, as llama-cpp-python built it for this processor, with its weights repacked as llama.cpp does."""

import ctypes
import functools
import importlib.util
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsdk._bench.contender import Contender, Run, Unavailable
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS

TYPES = {block.name: (number, block.type.values, block.type.size) for number, block in BLOCKS.items()}
_F32 = 0
_SILENT = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
_POINTER_RESULTS = (
    "init", "new_tensor_2d", "mul_mat", "new_graph_custom", "backend_cpu_init", "backend_get_device",
    "backend_dev_backend_reg", "backend_reg_get_proc_address", "backend_cpu_buffer_from_ptr",
    "backend_alloc_ctx_tensors_from_buft", "backend_buft_name", "backend_cpu_buffer_type",
)  # fmt: skip


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def _api() -> Callable[..., Any]:
    spec = importlib.util.find_spec("llama_cpp")
    if not spec or not spec.origin:
        raise ModuleNotFoundError(name="llama-cpp-python")
    library = ctypes.CDLL(str(next(Path(spec.origin).parent.glob("lib/*ggml-cpu.*"))))

    @functools.cache
    def find(name: str) -> Any:
        function = getattr(library, f"ggml_{name}", None) or getattr(library, name)
        function.restype = c_void_p if name in _POINTER_RESULTS else c_int
        return function

    def call(name: str, *arguments: Any) -> Any:
        result = find(name)(*arguments)
        return c_void_p(result) if name in _POINTER_RESULTS else result

    return call


@functools.cache
def _backend() -> tuple[c_void_p, c_void_p]:
    """The CPU backend, and its buffer type that repacks weights."""
    ggml = _api()
    ggml("log_set", _SILENT, None)
    backend = ggml("backend_cpu_init")
    device = ggml("backend_get_device", backend)
    registry = ggml("backend_dev_backend_reg", device)
    address = ggml("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(device)
    for kind in iter(iter(kinds).__next__, None):
        if b"REPACK" in (ctypes.cast(ggml("backend_buft_name", c_void_p(kind)), c_char_p).value or b""):
            return backend, c_void_p(kind)
    raise Unavailable("this build of ggml does not repack weights")


class _Memory:
    """A ggml context, and the buffer behind its tensors."""

    def __init__(self) -> None:
        self.context = _api()("init", _InitParams(2**16, None, True))
        weakref.finalize(self, _api(), "free", self.context)

    def matrix(self, kind: int, rows: int, columns: int) -> c_void_p:
        return _api()("new_tensor_2d", self.context, kind, c_int64(columns), c_int64(rows))

    def place(self, matrix: c_void_p, data: Tensor) -> None:
        address = c_void_p(data.data_ptr())
        buffer = _api()("backend_cpu_buffer_from_ptr", address, c_size_t(data.nbytes))
        _api()("backend_tensor_alloc", buffer, matrix, address)
        weakref.finalize(self, _api(), "backend_buffer_free", buffer)

    def allocate(self, buffer_type: c_void_p) -> None:
        buffer = _api()("backend_alloc_ctx_tensors_from_buft", self.context, buffer_type)
        weakref.finalize(self, _api(), "backend_buffer_free", buffer)


def quantize(name: str, weight: Tensor) -> Tensor:
    """ggml's own blocks, as bytes [N, bytes in a row]."""
    (kind, values, size), (n, k) = TYPES[name], weight.shape
    source, blocks = weight.float().contiguous(), torch.empty(n, k // values * size, dtype=torch.uint8)
    pointers = c_void_p(source.data_ptr()), c_void_p(blocks.data_ptr())
    _api()("quantize_chunk", kind, *pointers, c_int64(0), c_int64(n), c_int64(k), None)
    return blocks


def contender(name: str, weight: Tensor) -> Contender:
    values, (n, k) = TYPES[name][1], weight.shape
    if not weight.is_cpu or k % values or n % 8:
        raise Unavailable(f"it needs the CPU, N in multiples of 8 and K in multiples of {values}")
    return from_blocks(name, quantize(name, weight))


def from_blocks(name: str, blocks: Tensor) -> Contender:
    ggml, (backend, memory_type), (kind, values, size) = _api(), _backend(), TYPES[name]
    n, k = len(blocks), blocks.shape[1] // size * values
    if BLOCKS[kind].type.lattice:  # ggml repacks none of these
        memory_type = ggml("backend_cpu_buffer_type")
    ggml("backend_cpu_set_n_threads", backend, torch.get_num_threads())
    dense = torch.empty(n, k, dtype=torch.float32)
    ggml(
        f"dequantize_row_{name.lower().replace('_k', '_K')}",
        c_void_p(blocks.data_ptr()),
        c_void_p(dense.data_ptr()),
        c_int64(n * k),
    )

    @functools.lru_cache(maxsize=1)
    def operands(x: Tensor) -> tuple[_Memory, c_void_p, Tensor]:
        """All copies share one input and one result, which is how a model's layers find them: already in place."""
        memory = _Memory()
        source, out = memory.matrix(_F32, len(x), k), torch.empty(len(x), n, dtype=torch.float32)
        memory.place(source, x)
        return memory, source, out

    def new_copy() -> Run:
        held = _Memory()
        matrix = held.matrix(kind, n, k)
        held.allocate(memory_type)
        ggml("backend_tensor_set", matrix, c_void_p(blocks.data_ptr()), c_size_t(0), c_size_t(blocks.nbytes))

        @functools.lru_cache(maxsize=1)
        def graph_for(x: Tensor) -> tuple[c_void_p, Tensor, object]:
            memory, (shared, source, out) = _Memory(), operands(x)
            product = ggml("mul_mat", memory.context, matrix, source)
            memory.place(product, out)
            graph = ggml("new_graph_custom", memory.context, c_size_t(8), False)
            ggml("build_forward_expand", graph, product)
            return graph, out, (memory, shared, held)

        def run(x: Tensor) -> Tensor:
            graph, out, _ = graph_for(x)
            ggml("backend_graph_compute", backend, graph)
            return out

        return run

    widen = functools.lru_cache(maxsize=1)(lambda x: x.to(torch.float32, copy=True))
    return Contender(dense, blocks.nbytes, new_copy, widen, sets_up=True)
