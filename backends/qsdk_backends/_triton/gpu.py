"""What the kernels need to know about a GPU."""

from dataclasses import dataclass
from typing import Any

from qsdk_backends._triton.arguments import RUN
from qsdk_backends._triton.tiles import Tile


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str
    units: int  # multiprocessors
    bfloat16: bool = True
    unsupported: str | None = None  # why the kernels cannot run on it
    ptx: bool = False  # it has the instructions of `ptx.py`

    def warps(self, usual: int) -> int:
        """For a block of weights that is decoded whole. An Intel warp has a quarter of the others' registers."""
        return 4 * usual if self.architecture == "xe" else usual

    def operand_width(self, tile: Tile, w: Any) -> int:
        """How many neighbours along K Triton gives a thread of the left operand, or RUN to keep K in its order.

        A wrong answer costs only time. `ci/gpu_compile.py` fails if the weights then pass through shared memory.
        """
        if not self.ptx or tile.columns < 4 * RUN:
            return RUN
        if not tile.sliced and tile.outputs >= 64 and tile.rows >= 16 and tile.warps >= 4:  # fit for a warp group
            if self.architecture == "sm_90":
                return 2
            if self.architecture.startswith(("sm_10", "sm_11")):  # these units read their operands from memory
                return RUN
        return 8 if any(getattr(part, "itemsize", 0) == 1 for part in w) else 4
