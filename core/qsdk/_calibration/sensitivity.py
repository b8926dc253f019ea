"""How much an error in each layer's output would change the model's, from one backward pass."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._calibration.batches import Batch
from qsdk._calibration.journal import Journal
from qsdk._calibration.outputs import add_products
from qsdk._calibration.spilling import activations_spilled
from qsdk._compat.torch import pytree
from qsdk._errors import describe, warn
from qsdk._memory import release_freed_memory
from qsdk._models.choosing import output_head
from qsdk._models.plan import Step
from qsdk.nn import QuantizedEmbedding

_SAVED_EVERY = 120  # seconds
_SUMS = ("rows", "lookups", "outputs")


@dataclass
class Sensitivity:
    """Sums of squared gradients."""

    tokens: list[Tensor] = field(default_factory=list)  # for each batch, by row of the layer's first input
    rows: Tensor | None = None  # [N], by row of the weight, with every token counting alike
    lookups: Tensor | None = None  # [K], by column of a weight that is an embedding
    outputs: Tensor | None = None  # as `rows`, with the products of neighbours too; see outputs.py

    @property
    def is_known(self) -> bool:
        return any(sums is not None and bool(sums.any()) for sums in (self.rows, self.lookups))


def measure(
    model: nn.Module,
    batches: Sequence[Batch],
    layers: Mapping[Step, Sequence[nn.Module]],
    seed: int,
    progress: Callable[[Sequence[Batch], int], Iterable[Batch]],
    journal: Journal,
) -> dict[Step, Sensitivity]:
    found, generator = {step: Sensitivity() for step in layers}, torch.Generator("cpu").manual_seed(seed)
    done, saved_at = _restore(journal, found, generator, next(model.parameters()).device), time.monotonic()
    head = output_head(model)
    inner = {step for step, modules in layers.items() if _is_inner(step, modules, head)}
    called: set[Step] = set()  # by this batch
    # Every output depends on this zero, so its gradient passes them all, and no parameter gets one.
    probe = torch.zeros((), device="cpu", requires_grad=True)

    def watch(step: Step, module: nn.Module, arguments: tuple[Any, ...], out: Any) -> Any:
        if not isinstance(out, Tensor):
            return out
        out = out + probe.to(out.device)
        if out.requires_grad and isinstance(module, QuantizedEmbedding) and arguments:
            plain = QuantizedEmbedding.forward(module, arguments[0])  # a subclass may scale its rows
            gain = (out.detach().float().norm() / plain.float().norm()).nan_to_num(1, 1)
            out.register_hook(functools.partial(_note_lookups, found[step], gain))
        elif out.requires_grad and out.shape[-1] == step.format.shape[0]:
            out.register_hook(functools.partial(_note, found[step], step not in called, step in inner))
            called.add(step)
        return out

    with contextlib.ExitStack() as stack:
        for step in layers:
            for module in layers[step]:
                stack.enter_context(module.register_forward_hook(functools.partial(watch, step), prepend=True))
        stack.enter_context(torch.enable_grad())
        rewind = stack.enter_context(activations_spilled(model))
        for index, batch in enumerate(progress(batches, done)):
            if index < done:
                continue
            if time.monotonic() > saved_at + _SAVED_EVERY:
                _save(journal, found, generator, index)
                saved_at = time.monotonic()
            called.clear()
            rewind()
            release_freed_memory()
            if not (pushed := _push(batch.run(model), batch.options.get("attention_mask"), generator)):
                continue
            try:
                torch.autograd.grad(pushed[0], probe, pushed[1], allow_unused=True)
            except RuntimeError as error:
                warn(f"every token counts alike in calibration, because the model has no gradient: {describe(error)}")
                return {step: Sensitivity() for step in layers}
    if done < len(batches):
        _save(journal, found, generator, len(batches))
    return found


def _is_inner(step: Step, modules: Sequence[nn.Module], head: str | None) -> bool:
    """A row of an embedding or a head is one token's, and one that the data lacks must not take others' errors."""
    is_end = head in step.layers or any(isinstance(module, nn.Embedding) for module in modules)
    return not (is_end or step.format.experts)


def _save(journal: Journal, found: Mapping[Step, Sensitivity], generator: torch.Generator, done: int) -> None:
    record = {"done": torch.tensor(done, device="cpu"), "generator": generator.get_state()}
    for index, own in enumerate(found.values()):
        sums = {name: getattr(own, name) for name in _SUMS} | {"tokens": torch.cat(own.tokens) if own.tokens else None}
        record |= {f"{index}.{name}": tensor for name, tensor in sums.items() if tensor is not None}
    journal.write("sensitivity", record)


def _restore(
    journal: Journal, found: Mapping[Step, Sensitivity], generator: torch.Generator, device: torch.device
) -> int:
    """How many batches are done."""
    if (record := journal.read("sensitivity")) is None:
        return 0
    for index, own in enumerate(found.values()):
        for name in (name for name in (*_SUMS, "tokens") if f"{index}.{name}" in record):
            tensor = record[f"{index}.{name}"].to(device)
            setattr(own, name, [tensor] if name == "tokens" else tensor)
    generator.set_state(record["generator"])
    return int(record["done"])


def _note(sensitivity: Sensitivity, first: bool, with_outputs: bool, gradient: Tensor) -> None:
    rows = gradient.reshape(-1, gradient.shape[-1]).float().nan_to_num(0, 0, 0)  # float16 may overflow
    sizes = rows.square().sum(1).nan_to_num_(0, 0)
    if first:
        sensitivity.tokens.append(sizes)
    rows.mul_(torch.where(sizes > 1e-30, sizes.rsqrt(), 0)[:, None])
    if with_outputs:
        sensitivity.outputs = add_products(sensitivity.outputs, rows)
    sensitivity.rows = _plus(sensitivity.rows, rows.square_().sum(0))


def _note_lookups(sensitivity: Sensitivity, gain: Tensor, gradient: Tensor) -> None:
    sensitivity.lookups = _plus(sensitivity.lookups, _squares(gradient).sum(0) * gain**2)


def _squares(gradient: Tensor) -> Tensor:
    return gradient.reshape(-1, gradient.shape[-1]).float().square().nan_to_num_(0, 0)  # float16 may overflow


def _plus(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)


def _push(output: Any, mask: Any, generator: torch.Generator) -> tuple[Tensor, Tensor] | None:
    """The output, and a random direction in it, such that squared gradients estimate the loss's curvature.

    The loss is the KL divergence for logits, and the squared error for any other output.
    """
    logits: Any = getattr(output, "logits", None)
    leaves = (leaf for leaf in pytree.tree_leaves([logits, output]) if isinstance(leaf, Tensor))
    out: Any = next((leaf for leaf in leaves if leaf.requires_grad), None)
    if out is None:
        return None
    signs = torch.randint(2, out.shape, generator=generator, dtype=torch.int8, device="cpu").mul_(2).sub_(1)
    direction = signs.to(out.device, torch.float32)
    if out is logits and out.shape[-1] > 1:
        # It has the covariance of a sampled label's gradient, with far less noise in its size.
        chances = out.detach().softmax(-1, torch.float32)
        direction.mul_(chances.sqrt())
        direction.addcmul_(chances, direction.sum(-1, keepdim=True), value=-1)
    if isinstance(mask, Tensor) and mask.shape == out.shape[:-1]:
        direction.mul_(mask.to(out.device)[..., None])
    return out, direction.to(out.dtype)
