"""The Metal source of one kernel, specialised for a format. Shapes stay arguments, so layers share kernels."""

import math
from pathlib import Path

import torch

from qsdk.backend import LATTICES, GroupedFormat
from qsdk_backends._decoder import GATED_COLUMNS

KERNELS = Path(__file__).parent / "kernels"
BLOCK = 32  # columns whose codes fill whole words at every width
THREADS = {"dequantize": 128, "gemv": 256, "matmul": 128}  # in a threadgroup
STEP_THREADS = {"add_and_norm": 256, "rotate_heads": 32, "gate": 256}

_TYPES = {
    torch.float32: "float",
    torch.float16: "half",
    torch.bfloat16: "bfloat",
    torch.int32: "uint",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
}
_WHOLE_ROW = 2**31  # longer than any row, so that one kernel serves one group a row at every K


def kernel_source(kernel: str, format: GroupedFormat, dtype: torch.dtype, rows: int) -> str:
    """`rows` is how many rows of the input one threadgroup takes."""
    k = format.shape[1]
    group_size = format.group_size if format.group_size < k else _WHOLE_ROW
    scale = format.parts["scales"]
    types = {"Real": dtype, "Scale": scale.dtype, "SuperScale": format.parts.get("super_scales", scale).dtype}
    constants = {
        "THREADS": THREADS[kernel],
        "ROWS": rows,
        "BLOCK": BLOCK,
        "BITS": format.bits,
        "ZERO_POINT": format.zero_point,
        "GROUP_SIZE": group_size,
        "SUPER_SIZE": format.super_size if 0 < format.super_size < k else _WHOLE_ROW,
        "RUN": math.gcd(group_size, BLOCK),  # columns that are sure to share a group
        "RAGGED": k % BLOCK != 0,  # only then does a kernel test for the end of a row
        "HAS_TABLE": format.table,
        "FLOAT_CODES": format.float_codes,
        "FLOAT_SCALES": format.narrow_type == "e4m3",
        "HAS_ZEROS": format.zeros,
        "HAS_OFFSETS": format.offsets,
        "HAS_SUPER": format.super_size != 0,
        "PERMUTED": format.permuted and kernel != "matmul",  # its x is gathered beforehand
    }
    constants[f"SCALES_{format.scale_type.upper()}"] = 1
    if not (lattice := LATTICES.get(format.lattice)):
        return _source(types, constants, "weight", kernel)
    constants.update(POINT_LENGTH=lattice.length, INDEX_BITS=lattice.index_bits, SIGNED=lattice.signed)
    points = f"constant uint POINTS[] = {{{', '.join(f'{point}u' for point in lattice.points)}}};"
    return _source(types, constants, "weight", kernel, data=points)


def step_source(kernel: str, dtype: torch.dtype) -> str:
    return _source({"Real": dtype}, {"THREADS": STEP_THREADS[kernel], "COLUMNS": GATED_COLUMNS}, "steps", kernel)


def _source(types: dict[str, torch.dtype], constants: dict[str, int], *files: str, data: str = "") -> str:
    # The include comes first, so that no macro can reach into Apple's headers.
    lines = ["#include <metal_stdlib>", "using namespace metal;", data]
    lines += [f"typedef {_TYPES[type_]} {name};" for name, type_ in types.items()]
    lines += [f"#define {name} {int(value)}u" for name, value in constants.items()]
    lines += [(KERNELS / f"{name}.metal").read_text(encoding="ascii") for name in files]
    return "\n".join(lines)
