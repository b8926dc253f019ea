"""A recurrent state in the layout of native/recurrence.h."""

import ctypes

from torch import Tensor

from qsdk.backend import MOST_PENDING, Batch, State, steps
from qsdk_backends.cpu import abi, calls
from qsdk_backends.cpu.cache import Run, describe_batch, untouched


def _padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class CpuState(State):
    """It maps all of its slots at once."""

    def __init__(self, run: Run, isa: int, step: steps.DeltaRule, slots: int) -> None:
        super().__init__(step, slots)
        self._run, self._isa, sharing = run, isa, step.heads // step.key_heads
        values = sharing * _padded(step.value_size, 32)
        row = 2 * _padded(step.key_size, 16) + values + 2 * _padded(sharing, 16)
        record = step.key_size * values + (step.convolution.shape[1] - 1 + MOST_PENDING) * row
        self._records = untouched(4 * slots * step.key_heads * record, huge=True)

    def grow(self, slots: int) -> None:
        pass

    def describe(self, convolution: int, log_rates: int, time_biases: int) -> abi.State:
        """From the addresses of those."""
        step = self.step
        sizes = step.heads, step.key_heads, step.key_size, step.value_size, step.convolution.shape[1]
        return abi.State(self._records.data_ptr(), *sizes, convolution, log_rates, time_biases)

    def advance(self, mixed: Tensor, strengths: Tensor, time_steps: Tensor, batch: Batch) -> Tensor:
        step = self.step
        weights = [own.to(mixed.dtype).contiguous() for own in (step.convolution, step.log_rates, step.time_biases)]
        state, out = (
            self.describe(*map(Tensor.data_ptr, weights)),
            mixed.new_empty(len(mixed), step.heads, step.value_size),
        )
        call = abi.Call(self._isa, operation=abi.ADVANCE, type=calls.TYPES[mixed.dtype], rows=len(mixed))
        call, others = calls.with_buffers(call, mixed, out), (strengths.data_ptr(), time_steps.data_ptr())
        self._run(abi.Pass(call, describe_batch(batch), None, None, ctypes.addressof(state), others))
        return out
