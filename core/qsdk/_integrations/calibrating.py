"""Gives calibration its draft and its dense weights, for a model in memory or in a checkpoint."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qsdk._calibration import calibrate
from qsdk._calibration.budget import allowed_bytes
from qsdk._calibration.draft import Read, draft_plan, sharpen
from qsdk._calibration.journal import Journal
from qsdk._calibration.stages import Stages
from qsdk._errors import InvalidValueError
from qsdk._files import load_tensor, save_tensor, temporary_folder
from qsdk._integrations.accelerate import is_offloaded
from qsdk._integrations.calibration_data import Source, source_of_batches
from qsdk._integrations.patching import having
from qsdk._integrations.transformers.fusing import forget_readings
from qsdk._integrations.transformers.ties import models_in
from qsdk._models.carry_out import carried_out
from qsdk._models.config import QuantizationConfig
from qsdk._models.plan import Plan, Step
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.format import Format
from qsdk._spec.weight import QuantizedWeight


def calibrated_in_memory(model: nn.Module, plan: Plan, config: QuantizationConfig, quiet: bool) -> Plan:
    """The model stands as its own draft for a while."""
    dense = {step: model.get_parameter(step.keys[0]) for step in plan.steps}
    if any(weight.is_meta for weight in dense.values()):
        raise InvalidValueError("a model on the meta device has no values to calibrate")
    stages, journal = Stages(config.bits is not None, quiet), Journal()
    source = source_of_batches(model, config, None, stages)
    _check_budget(plan, config)
    with carried_out(model, draft_plan(model, plan)):
        return _calibrated(model, plan, dense.__getitem__, source, config, stages, journal)


def calibrated_from_files(
    empty: Any,
    plan: Plan,
    config: QuantizationConfig,
    tokenizer: str | Path,
    fill: Callable[[Plan], object],
    journal_folder: Path | None,
) -> Plan:
    """`fill` loads a plan into the `empty` model, which becomes the draft. Dense weights are read again as needed."""
    stages = Stages(config.bits is not None, quiet=False)
    source, drafted = source_of_batches(empty, config, tokenizer, stages), draft_plan(empty, plan)
    _check_budget(plan, config)
    stored = plan.stored
    with temporary_folder("qsdk-calibration-") as folder:
        readers, steps = dict[Step, Callable[[], Tensor]](), list(drafted.steps)
        for index, step in enumerate(plan.steps):
            if tensor := next((stored[key] for key in step.keys if key in stored), None):
                readers[step] = tensor.read
            else:  # transformers puts it together as it loads, so it is set aside then
                file = folder / f"{index}.safetensors"
                readers[step] = functools.partial(load_tensor, file)
                steps[index] = dataclasses.replace(steps[index], packer=functools.partial(_keeping, file, step))
        fill(dataclasses.replace(drafted, steps=tuple(steps)))
        if any(map(is_offloaded, empty.modules())):
            raise InvalidValueError("calibration needs room for the whole model at 4.5 bits, and some was offloaded")
        journal = Journal(journal_folder)
        if journal_folder:
            journal = journal.given(metadata.version("qsdk"), _settings(empty), empty.state_dict())
        return _calibrated(empty, plan, lambda step: readers[step](), source, config, stages, journal)


def _settings(model: Any) -> str:
    """Less those that change nothing in the draft."""
    settings = json.loads(model.config.to_json_string(use_diff=False))
    return repr({key: value for key, value in settings.items() if key not in ("_name_or_path", "quantization_config")})


def _keeping(file: Path, step: Step, dense: Tensor, format: Format) -> QuantizedWeight:
    if not dense.is_meta:  # the empty layer is made by packing too
        save_tensor(dense.mT if step.transposed else dense, file)
    return quantize_as(dense, format)


def _check_budget(plan: Plan, config: QuantizationConfig) -> None:
    """Before the long work."""
    if config.bits is not None:
        allowed_bytes(plan, config.bits)


def _calibrated(
    draft: nn.Module,
    plan: Plan,
    read: Read,
    source: Source,
    config: QuantizationConfig,
    stages: Stages,
    journal: Journal,
) -> Plan:
    sharpen(draft, plan, read, source.probe)
    batches = source.batches(journal)
    forget_readings(draft)  # or what wrote the text would keep the draft's first weights beside the new ones
    with contextlib.ExitStack() as stack:
        for owner in (owner for owner in models_in(draft) if hasattr(owner.config, "use_cache")):
            stack.enter_context(having(owner.config, use_cache=False))  # a cache would grow with every block
        return calibrate(draft, plan, read, batches, config.bits, config.seed, stages, journal)
