"""How much an error in each layer's output would change the model's, from one backward pass."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._calibration.batches import Batch
from qsdk._calibration.spilling import activations_spilled
from qsdk._compat.torch import pytree
from qsdk._errors import describe, warn
from qsdk._memory import release_freed_memory
from qsdk._models.plan import Step
from qsdk._progress import track
from qsdk.nn import QuantizedEmbedding


@dataclass
class Sensitivity:
    """Sums of squared gradients."""

    tokens: list[Tensor] = field(default_factory=list)  # for each batch, by row of the layer's first input
    rows: Tensor | None = None  # [N], by row of the weight, with every token counting alike
    lookups: Tensor | None = None  # [K], by column of a weight that is an embedding

    @property
    def is_known(self) -> bool:
        return any(sums is not None and bool(sums.any()) for sums in (self.rows, self.lookups))


def measure(
    model: nn.Module,
    batches: Sequence[Batch],
    layers: Mapping[Step, Sequence[nn.Module]],
    seed: int,
    progress: str | None,
) -> dict[Step, Sensitivity]:
    found, generator = {step: Sensitivity() for step in layers}, torch.Generator("cpu").manual_seed(seed)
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
            out.register_hook(functools.partial(_note, found[step], step not in called))
            called.add(step)
        return out

    with contextlib.ExitStack() as stack:
        for step in layers:
            for module in layers[step]:
                stack.enter_context(module.register_forward_hook(functools.partial(watch, step), prepend=True))
        stack.enter_context(torch.enable_grad())
        rewind = stack.enter_context(activations_spilled(model))
        for batch in track(batches, progress, logged=True):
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
    return found


def _note(sensitivity: Sensitivity, first: bool, gradient: Tensor) -> None:
    squares = _squares(gradient)
    sizes = squares.sum(1)
    sensitivity.tokens += [sizes] * first
    sensitivity.rows = _plus(sensitivity.rows, squares.div_(sizes.clamp(min=1e-30)[:, None]).sum(0))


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
