"""Launches the kernels of the recurrent state. The batch's tensors say all that varies, so a graph can replay them."""

import torch
import triton
from torch import Tensor

from qsdk.backend import Batch, State, steps
from qsdk_backends._triton import state_kernels
from qsdk_backends._triton.cache import OnDevice
from qsdk_backends._triton.launch import Launch

MAX_KEY_SIZE, MAX_TAPS = 256, 8
_HELD = 2048  # elements of a matrix, in one program
_MOVED = 512  # columns. No thread has a copy of another's, so none can read what another has just replaced.


class TritonState(State):
    def __init__(self, step: steps.DeltaRule, slots: int, on_device: OnDevice) -> None:
        super().__init__(step, slots)
        self._on_device = on_device

    def advance(self, mixed: Tensor, strengths: Tensor, time_steps: Tensor, batch: Batch) -> Tensor:
        step, inputs = self.step, torch.cat((mixed, strengths, time_steps), 1)
        out, width, taps = (
            mixed.new_empty(len(mixed), step.heads, step.value_size),
            inputs.shape[1],
            step.convolution.shape[1],
        )
        keys = max(16, triton.next_power_of_2(step.key_size))
        columns = min(_HELD // keys, max(16, triton.next_power_of_2(step.value_size)))
        weights = (own.contiguous() for own in (step.convolution, step.log_rates, step.time_biases))
        places = self.recent, batch.carries, batch.starts, batch.snapshots
        sizes = step.heads, step.key_heads, step.key_size, step.value_size, width, step.key_size**-0.5
        arguments = (inputs, *weights, self.matrices, *places, out, *sizes, taps, keys, columns)
        grid = len(batch.spans), step.heads, triton.cdiv(step.value_size, columns)
        with self._on_device():
            Launch(state_kernels.delta_rule, grid, arguments, 4).run()
            grid_of_rows = len(batch.spans), triton.cdiv(width, _MOVED)
            Launch(state_kernels.keep_recent, grid_of_rows, (inputs, *places, width, taps, _MOVED), 4).run()
        return out
