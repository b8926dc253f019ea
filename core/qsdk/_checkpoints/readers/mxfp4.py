"""gpt-oss's experts: E2M1 codes in blocks of 32, the first in the low nibble, each with an e8m0 scale."""

import dataclasses

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredLayer, StoredStack, Window, grouped_layer
from qsdk._checkpoints.source import Source
from qsdk._spec.schemes import scheme_format
from qsdk._spec.tables import E2M1

SUFFIXES = ("_blocks", "_scales")
SEPARATOR = ""


def read_layer(source: Source, name: str) -> StoredStack:
    blocks = source.take(f"{name}_blocks").expect((None, None, None, 16), torch.uint8)
    count, n, groups, _ = blocks.shape
    scales = source.take(f"{name}_scales").expect((count, n, groups), torch.uint8)
    format = scheme_format((n, 32 * groups), "mxfp4", group_size=32)

    def expert(index: int) -> StoredLayer:
        def read(window: Window) -> dict[str, Tensor]:
            place = (slice(index, index + 1), window.rows, window.entries(32))
            codes = blocks.block(*place)[0].flatten(1).view(torch.int32)
            return {"codes": codes, "scales": scales.block(*place)[0], "table": torch.tensor(E2M1, device="cpu")}

        return grouped_layer(format, blocks, read)

    return StoredStack(dataclasses.replace(format, experts=count), expert, blocks)
