"""What a conversion was asked to do, and what that means for its target."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from qsdk._errors import InvalidValueError
from qsdk._export import compressed_tensors, gguf
from qsdk._export.plain import refusing
from qsdk._files import size_in_bytes
from qsdk._loading.pretrained import FitPlan, quantizing_options
from qsdk._models.calibration_option import SELF
from qsdk._models.config import ANY_BITS, BUDGETED, QuantizationConfig
from qsdk._models.mixing import mix_named
from qsdk._models.plan import Plan
from qsdk._spec.schemes import scheme_format

OWN, DENSE, GGUF = "qsdk", "dense", "gguf"
TARGETS = {GGUF: gguf, "compressed-tensors": compressed_tensors, DENSE: None}  # with those that hold only some schemes


@dataclasses.dataclass(frozen=True)
class Job:
    """Its fields are as for `export`, or else as for `load_checkpoint`."""

    to: str
    dtype: torch.dtype | None = None
    tokenizer: Any = None
    overwrite: bool = False
    allow_differences: bool = False
    quantize: QuantizationConfig | None = None
    head_scheme: Any = None
    file_bytes: int | None = None
    device_map: Any = "cpu"
    journal_folder: Path | None = None
    fixed_bytes: int = 0  # of `file_bytes`, that no weight can have

    @property
    def fit_plan(self) -> FitPlan:
        """With the bytes that the file needs whatever the plan."""
        target = TARGETS.get(self.to)

        def fit(model: Any, plan: Plan) -> Plan:
            plan = target.fit_plan(model, plan) if target else plan
            return dataclasses.replace(plan, other_bytes=plan.other_bytes + self.fixed_bytes)

        return fit


def default_scheme(to: str) -> str:
    return getattr(TARGETS.get(to), "DEFAULT_SCHEME", "nf4")


def quantizing(job: Job, config: QuantizationConfig | None, given: dict[str, Any], size: int | str | None) -> Job:
    file_bytes = None if size is None else size_in_bytes("size", str(size))
    if file_bytes is not None:
        if "bits" in given or (config and config.bits is not None):
            raise InvalidValueError("size and bits are both budgets; pass only one")
        given["bits"] = ANY_BITS
    if config or given:
        config = config or QuantizationConfig("nf4" if "bits" in given else default_scheme(job.to))
        config = dataclasses.replace(config, **given)
    head_scheme = BUDGETED if job.to == GGUF and config and config.skip is None and _is_for_all(config) else None
    return dataclasses.replace(job, quantize=config, head_scheme=head_scheme, file_bytes=file_bytes)


def _is_for_all(config: QuantizationConfig) -> bool:
    """Whether it has a type for every matrix of a GGUF file, the embedding and the head too."""
    return config.bits is not None or mix_named(config.scheme) is not None


def calibrates(job: Job) -> bool:
    config = (for_gguf(job) if job.to == GGUF else job).quantize
    return bool(config and config.calibrates_on)


def for_gguf(job: Job) -> Job:
    """As in llama.cpp, a mix packs the embedding too, and the smallest need calibration."""
    if not ((config := job.quantize) and _is_for_all(config)):
        return job
    if (mix := mix_named(config.scheme)) and mix.calibrates and not config.calibrates_on:
        config = dataclasses.replace(config, calibration=SELF)
    if job.head_scheme is not None:
        config = dataclasses.replace(config, embeddings=True)
    return dataclasses.replace(job, quantize=config)


def check_schemes(job: Job) -> None:
    if not (job.quantize and (target := TARGETS.get(job.to))):
        return
    whole = job.quantize if job.quantize.bits is None else None
    head = None if job.head_scheme is BUDGETED else quantizing_options(job.head_scheme)
    for config in filter(None, (whole, head, *(job.quantize.layers or {}).values())):
        scheme = mix.main if (mix := mix_named(config.scheme)) else config.scheme
        format = scheme_format((1, 4096), scheme, config.group_size, config.symmetric)
        with refusing("the scheme", format, target.NAME, target.DEFAULT_SCHEME):
            target.check_format(format)
