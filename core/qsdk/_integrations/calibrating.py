"""Gives calibration its draft, its dense weights and its batches, for a model in memory or in a checkpoint."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._calibration import Read, calibrate, draft_format
from qsdk._calibration.batches import Batch, Batches, as_given, evaluating
from qsdk._calibration.budget import allowed_bytes
from qsdk._errors import InvalidValueError, concerning
from qsdk._integrations.accelerate import is_offloaded
from qsdk._integrations.fusing import fusing
from qsdk._integrations.patching import having
from qsdk._integrations.transformers import samples
from qsdk._integrations.transformers.ties import models_in
from qsdk._integrations.transformers.tokenizer import load_tokenizer
from qsdk._models.carry_out import carried_out
from qsdk._models.choosing import output_head
from qsdk._models.config import MAX_BATCHES, SELF, QuantizationConfig
from qsdk._models.plan import Plan, Step
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.format import Format
from qsdk._spec.schemes import scheme_format
from qsdk._spec.weight import QuantizedWeight

_TOKENS_IN_A_BATCH, _TOKENS_IN_A_PIECE = 2048, 256


def calibrated_in_memory(model: nn.Module, plan: Plan, config: QuantizationConfig, quiet: bool) -> Plan:
    """The model stands as its own draft for a while."""
    dense = {step: model.get_parameter(step.keys[0]) for step in plan.steps}
    if any(weight.is_meta for weight in dense.values()):
        raise InvalidValueError("a model on the meta device has no values to calibrate")
    tokens = _prepare(model, plan, config, getattr(next(iter(models_in(model)), None), "name_or_path", ""))
    with carried_out(model, _draft_plan(model, plan)):
        return _calibrated(model, plan, dense.__getitem__, config, tokens, quiet)


def calibrated_from_files(
    empty: Any, plan: Plan, config: QuantizationConfig, tokenizer: str | Path, fill: Callable[[Plan], object]
) -> Plan:
    """`fill` loads a plan into the `empty` model, which becomes the draft. Dense weights are read again as needed."""
    tokens, drafted = _prepare(empty, plan, config, tokenizer), _draft_plan(empty, plan)
    stored = {entry.key: entry.tensor for entry in plan.dense.values() if not entry.converted}
    with tempfile.TemporaryDirectory(prefix="qsdk-calibration-") as folder:
        readers, steps = dict[Step, Callable[[], Tensor]](), list(drafted.steps)
        for index, step in enumerate(plan.steps):
            if tensor := next((stored[key] for key in step.keys if key in stored), None):
                readers[step] = tensor.read
            else:  # transformers puts it together as it loads, so it is set aside then
                file = Path(folder, f"{index}.pt")
                readers[step] = functools.partial(torch.load, file, "cpu", weights_only=True)
                steps[index] = dataclasses.replace(steps[index], packer=functools.partial(_keeping, file, step))
        fill(dataclasses.replace(drafted, steps=tuple(steps)))
        if any(map(is_offloaded, empty.modules())):
            raise InvalidValueError("calibration needs room for the whole model at 4.5 bits, and some was offloaded")
        return _calibrated(empty, plan, lambda step: readers[step](), config, tokens, False)


def _keeping(file: Path, step: Step, dense: Tensor, format: Format) -> QuantizedWeight:
    if not dense.is_meta:  # the empty layer is made by packing too
        torch.save(dense.mT if step.transposed else dense, file)
    return quantize_as(dense, format)


def _draft_plan(model: nn.Module, plan: Plan) -> Plan:
    """It has the same steps in the same order, and then the head, which a dense product would make slow."""
    head, steps = output_head(model), []
    for step in plan.steps:
        tables = not step.format.experts and any(isinstance(model.get_submodule(n), nn.Embedding) for n in step.layers)
        steps.append(
            Step(
                step.layers,
                draft_format(step.format, tables or head in step.layers),
                step.dtype,
                transposed=step.transposed,
            )
        )
    if head and not any(head in step.layers for step in steps):
        weight = model.get_parameter(f"{head}.weight")
        if not any(model.get_parameter(step.keys[0]) is weight for step in steps):
            steps.append(Step((head,), draft_format(scheme_format((*weight.shape,), "int8"), True), weight.dtype))
    return dataclasses.replace(plan, steps=tuple(steps))


def _prepare(model: nn.Module, plan: Plan, config: QuantizationConfig, tokenizer: str | Path) -> Tensor | None:
    """Whatever can fail is tried before the long work. This gives token ids, if the data comes to those."""
    if config.bits is not None:
        allowed_bytes(plan, config.bits)
    given, owner = config.calibration, next(iter(models_in(model)), None)
    reads_tokens = getattr(owner, "main_input_name", None) == "input_ids"
    if config.calibrates_on == SELF and not _writer(model):
        raise InvalidValueError(
            f"{type(model).__name__} is not a causal language model of transformers, so it cannot write its own "
            f"calibration text; pass {'texts' if reads_tokens else 'batches of its inputs'} as calibration"
        )
    if config.calibrates_on == "texts":
        if not (owner and reads_tokens and tokenizer):
            raise InvalidValueError(f"no tokenizer is known for this {type(model).__name__}; calibrate it on batches")
        with concerning("calibration on texts needs the model's tokenizer"):
            words = load_tokenizer(tokenizer, "calibrate on batches of token ids")
        given = samples.drawn_from(given, words, samples.sample_length(owner), config.seed)
    if not (
        owner and reads_tokens and isinstance(given, Tensor) and given.dim() == 2 and not given.is_floating_point()
    ):
        return None
    known = owner.get_input_embeddings().num_embeddings
    if not given.numel() or not 0 <= given.min() <= given.max() < known:
        raise InvalidValueError(f"calibration needs token ids from 0 to {known - 1}, and at least one")
    return given.long()


def _writer(model: nn.Module) -> Any:
    causal = (m for m in models_in(model) if m.can_generate() and not m.config.is_encoder_decoder)
    return next((m for m in causal if m.main_input_name == "input_ids"), None)


def _calibrated(
    draft: nn.Module, plan: Plan, read: Read, config: QuantizationConfig, tokens: Tensor | None, quiet: bool
) -> Plan:
    given = config.calibration
    if config.calibrates_on == SELF:
        with evaluating(draft), fusing(draft, True):
            tokens = samples.written_by(_writer(draft), config.seed, None if quiet else "Writing calibration text")
    if tokens is None:
        batches = as_given([given] if isinstance(given, Tensor) else given)
    else:
        batches = _of_tokens(tokens, models_in(draft)[0].config.is_encoder_decoder)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fusing(draft, False))
        for settings in {id(m.config): m.config for m in models_in(draft) if hasattr(m.config, "use_cache")}.values():
            stack.enter_context(having(settings, use_cache=False))  # a cache would grow with every block
        return calibrate(draft, plan, read, batches, config.bits, config.seed, quiet)


def _of_tokens(tokens: Tensor, has_decoder: bool) -> Batches:
    def cut(rows: int) -> list[Batch]:
        names = ("input_ids", "decoder_input_ids")[: 1 + has_decoder]
        return [Batch((), dict.fromkeys(names, ids)) for ids in tokens.split(max(1, rows))]

    count, length = tokens.shape
    return Batches(cut(max(_TOKENS_IN_A_BATCH // length, -(-count // MAX_BATCHES))), cut(_TOKENS_IN_A_PIECE // length))
