"""Has transformers put a plan's tensors into the model, on the right devices. Each is read when it is asked for."""

import functools
import itertools
import threading
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.stored import Stored
from qsdk._compat import transformers as compat
from qsdk._memory import release_freed_memory
from qsdk._models.plan import Plan
from qsdk._spec.state import HEADER, header_tensor

_one_at_a_time = threading.Lock()  # transformers loads on several threads, and each conversion needs scratch
_layers_read = itertools.count()


def fill(model: Any, plan: Plan, folder: Path, **options: Any) -> dict[str, Any]:
    """Gives transformers' account of the loading. `options` are those of `from_pretrained`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    staying = parameters.keys() - {key for step in plan.steps for key in step.keys}  # the quantizer checks the others
    state = {
        name: tensor.checked(parameters[key].dtype) if key in staying else tensor
        for name, (tensor, key, _) in plan.dense.items()
    }
    for step in plan.steps:
        state.update(stored_parts(step.layers[0], step.source) if step.source else {})
    model.loading_plan = plan
    return compat.fill(model, folder, config=model.config, state_dict=state, **options)


def stored_parts(layer: str, source: StoredWeight) -> dict[str, Stored]:
    """A layer is converted when its first tensor is asked for, and lets go of each as it is taken."""
    format, file, waiting = source.format, source.origin.file, dict[str, Tensor]()

    def take(part: str) -> Tensor:
        if part == HEADER:
            return header_tensor(format, torch.device("cpu"))
        with _one_at_a_time:
            if part not in waiting:
                waiting.update(source.load(torch.float32).tensors)
                if next(_layers_read) % 8 == 0:  # what is released must be faulted in again by the next layer
                    release_freed_memory()
            return waiting.pop(part)

    return {
        f"{layer}.{part}": Stored(file, f"{layer}.{part}", shape, dtype, functools.partial(take, part))
        for part, shape, dtype in (*format.stored, (HEADER, (len(format.text),), torch.uint8))
    }
