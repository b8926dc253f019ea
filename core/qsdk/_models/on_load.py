"""Quantizes a dense checkpoint while transformers loads it, so that only one dense layer is ever held."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any

from torch import Tensor, nn

from qsdk._errors import MismatchError, QsdkError
from qsdk._memory import release_freed_memory
from qsdk._models.config import QuantizationConfig
from qsdk._models.plan import Job, check_skip, make_plan
from qsdk._models.quantize import quantize_job
from qsdk._models.report import QuantizationReport
from qsdk._models.swap import install, job_stand_ins
from qsdk._spec.format import Format
from qsdk._spec.schemes import scheme_format
from qsdk._spec.state import HEADER, header_tensor
from qsdk._spec.weight import QuantizedWeight, empty_weight


class OnLoad:
    """What transformers calls a conversion op."""

    def __init__(self, model: Any, config: QuantizationConfig) -> None:
        self.config = config
        self.error: QsdkError | None = None  # transformers would bury it in a report
        self._sharers: dict[str, list[str]] = defaultdict(list)
        for target, source in model.all_tied_weights_keys.items():  # transformers ties only after loading
            owner, _, leaf = target.rpartition(".")
            setattr(model.get_submodule(owner), leaf, model.get_parameter_or_buffer(source))
        keys: dict[int, list[str]] = defaultdict(list)
        for key, parameter in model.named_parameters(remove_duplicate=False):
            keys[id(parameter)].append(key)

        plan = make_plan(model, check_skip(config.skip), config.embeddings)
        self._jobs: dict[str, Job] = {}
        self._skeletons: dict[str, QuantizedWeight] = {}
        self._filled: set[str] = set()
        self._twins: dict[str, nn.Module] = {}
        sizes = []
        for job in plan.jobs:
            dense = job.dense
            *experts, n, k = dense.mT.shape if job.transposed else dense.shape
            format = scheme_format((n, k), config.scheme, config.group_size, config.symmetric)
            skeleton = empty_weight(dataclasses.replace(format, experts=sum(experts)), dense.dtype, "meta")
            sizes.append((dense.numel(), dense.nbytes, skeleton.nbytes))
            for key in keys[id(dense)]:
                self._jobs[key], self._skeletons[key], self._sharers[key] = job, skeleton, keys[id(dense)]
        self.report = QuantizationReport.of(plan, sizes)

    def takes(self, key: str) -> bool:
        return key in self._jobs

    def hand_over(self, key: str) -> Format | None:
        """The format that a weight would have got, which the caller now sees to."""
        return self._skeletons[key].format if self._jobs.pop(key, None) else None

    def keep_experts(self, key: str, count: int) -> None:
        if self.takes(key):
            whole = self._skeletons[key]
            self._skeletons[key] = empty_weight(dataclasses.replace(whole.format, experts=count), whole.dtype, "meta")

    def bytes_per_element(self, key: str) -> float | None:
        packed = self.takes(key) and key.rpartition(".")[0] in self._jobs[key].layers
        return self._skeletons[key].bits_per_weight / 8 if packed else None

    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Tensor]:
        converted: dict[str, Tensor] = {}
        for key, value in tensors.items():
            dense = value[0] if isinstance(value, list) else value
            try:
                converted.update(self._convert(key, dense, model, missing_keys) if self.takes(key) else {key: dense})
            except QsdkError as error:
                self.error = self.error or error
                raise
        return converted

    def _convert(self, key: str, dense: Tensor, model: Any, missing_keys: set[str]) -> dict[str, Tensor]:
        job, skeleton = self._jobs[key], self._skeletons[key]
        qweight = quantize_job(job, dense, self.config)
        release_freed_memory()
        if qweight.format != skeleton.format:
            raise MismatchError(f"tensor {key} is {list(qweight.shape)}, but the config needs {list(skeleton.shape)}")
        if not self._filled.intersection(self._sharers[key]):
            self._twins.update(twins := job_stand_ins(job, skeleton, self._twins))
            install(model, twins)
        parts = {**qweight.tensors, HEADER: header_tensor(qweight.format, qweight.device)}
        converted: dict[str, Tensor] = {}
        # A file holds one name of a tied weight, or each of them. A name's own tensor always wins.
        for sharer in (sharer for sharer in self._sharers[key] if sharer == key or sharer not in self._filled):
            self._filled.add(sharer)
            missing_keys.discard(sharer)
            if (owner := sharer.rpartition(".")[0]) in job.layers:
                layer = sharer if skeleton.format.experts else owner
                converted.update({f"{layer}.{part}": tensor for part, tensor in parts.items()})
            else:
                converted[sharer] = dense.to(skeleton.dtype)
        return converted
