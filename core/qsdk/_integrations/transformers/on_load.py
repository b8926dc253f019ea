"""Quantizes a dense checkpoint while transformers loads it, so that only one dense layer is ever held."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from qsdk._errors import MismatchError
from qsdk._integrations.transformers.ties import ties_kept
from qsdk._memory import release_freed_memory
from qsdk._models.carry_out import carry_out, pack
from qsdk._models.plan import Plan, Step
from qsdk._spec.state import HEADER, header_tensor


class OnLoad:
    """What transformers calls a conversion op. It looks for the dense names, so each step waits for its tensor."""

    def __init__(self, model: Any, plan: Plan) -> None:
        keys = defaultdict(list)
        for key, parameter in model.named_parameters(remove_duplicate=False):
            keys[parameter].append(key)
        # A layer that stays dense may share its weight with one that does not.
        self._sharers = {step: keys[model.get_parameter(step.keys[0])] for step in plan.steps if not step.source}
        self.steps = {key: step for step, sharers in self._sharers.items() for key in sharers}
        self._filled: set[str] = set()
        self._sums: dict[Step, float] = {}

    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> Any:
        """The work waits for `items()`, because transformers buries any error of this call in a report."""
        dense = {key: value[0] if isinstance(value, list) else value for key, value in tensors.items()}
        pairs = (pair for key in dense for pair in self._convert(key, dense[key], model, missing_keys))
        return SimpleNamespace(items=lambda: pairs)

    def _convert(self, key: str, dense: Tensor, model: Any, missing_keys: set[str]) -> Iterator[tuple[str, Tensor]]:
        if not (step := self.steps.get(key)):
            yield key, dense
            return
        if (shape := (dense.mT if step.transposed else dense).shape) != step.format.sizes:
            raise MismatchError(f"tensor {key} is {list(shape)}, but the config needs {list(step.format.sizes)}")
        if len(self._sharers[step]) > 1:
            self._check_tie(step, key, dense)
        parts = {**pack(step, dense).tensors, HEADER: header_tensor(step.format.as_saved(), dense.device)}
        release_freed_memory()
        if self._filled.isdisjoint(self._sharers[step]):
            with ties_kept(model) if len(self._sharers[step]) > 1 else nullcontext():  # it walks the whole model
                carry_out(model, Plan((step,)))
        layers = dict(zip(step.keys, step.layers, strict=True))
        # A file holds one name of a tied weight, or each of them. Those of a file are known to be equal.
        for sharer in (sharer for sharer in self._sharers[step] if sharer == key or sharer not in self._filled):
            self._filled.add(sharer)
            missing_keys.discard(sharer)
            if sharer in layers:
                yield from ((f"{layers[sharer]}.{part}", tensor) for part, tensor in parts.items())
            else:
                yield sharer, dense.to(step.dtype)

    def _check_tie(self, step: Step, key: str, dense: Tensor) -> None:
        """A state that is given in place of files was not seen when the plan was made."""
        total = dense.sum(-1).to("cpu", torch.float64).sum().item()
        if self._sums.setdefault(step, total) != total and math.isfinite(total):
            raise MismatchError(
                f"{key} differs from the weight that the config ties it to; set tie_word_embeddings=False"
            )
