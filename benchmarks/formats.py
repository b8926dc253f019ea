"""One row by a 4096 x 4096 weight: FP8 and NVFP4 beside int4, and the IQ types beside ggml's own kernels.

Usage: python benchmarks/formats.py [bfloat16|float32] [rows] [names...]
"""

import functools
import sys
from pathlib import Path

import torch

import qsdk
from qsdk._bench import contenders, ggml, layers
from qsdk._checkpoints.readers.gguf.blocks import BLOCKS, Record, block_layer
from qsdk._checkpoints.stored import Stored

SIDE = 4096
LATTICES = dict(sorted((block.name, number) for number, block in BLOCKS.items() if block.type.lattice))


def random_blocks(number: int) -> torch.Tensor:
    """Any bytes are a valid block, once its wide scale is a modest number."""
    blocks = torch.randint(0, 256, (SIDE, SIDE // 256, BLOCKS[number].type.size), dtype=torch.uint8)
    blocks[..., -1 if BLOCKS[number].name == "IQ1_M" else 1] = 0x14
    return blocks


def makers(name: str) -> dict:
    if name in LATTICES:
        blocks = random_blocks(LATTICES[name])
        stored = Stored(Path(), name, tuple(blocks.shape), torch.uint8, lambda: blocks)
        weight = block_layer(Record(stored, LATTICES[name]), None).load(torch.float32)
        peer = {"ggml": functools.partial(ggml.from_blocks, name, blocks.flatten(1))}
    else:
        weight = qsdk.quantize(torch.randn(SIDE, SIDE) / 50, name)
        peer = {"memory read": functools.partial(contenders.memory_read, weight)}
    ours = {f"qsdk {kind}": functools.partial(contenders.qsdk_layer, weight, kind) for kind in ("float", "int8")}
    return {f"{library} {name}": make for library, make in (peer | ours).items()}


def main(dtype: str = "bfloat16", rows: str = "1", *names: str) -> None:
    names = names or ("int4", "fp8", "nvfp4", *LATTICES)
    settings = layers.Settings("", getattr(torch, dtype), torch.device("cpu"), [], 9, 200_000_000)
    everyone = {label: make for name in names for label, make in makers(name).items()}
    timings = layers.time_contenders(everyone, SIDE, SIDE, [int(rows)], settings, torch.Generator())
    print("microseconds, and in brackets the peer's time over qsdk's")
    for name, peer, *ours in zip(names, timings, timings, timings, strict=True):
        cells = [f"{time:,.0f} ({(peer.microseconds or 0) / time:.2f})" for own in ours if (time := own.microseconds)]
        theirs = f"{peer.library.removesuffix(name)}{peer.microseconds or peer.note}"
        print(f"{name:8} {theirs}, exact {cells[0]}, int8 activations {cells[1]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
