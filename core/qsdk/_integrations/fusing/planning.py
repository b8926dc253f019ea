"""Binds a decoder's steps, once they have given the same results as its own code."""

import contextlib
import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from qsdk._dispatch.selection import current
from qsdk._errors import describe
from qsdk._integrations.fusing import caches
from qsdk._integrations.fusing.recognizing import Recognizer, Unfusable
from qsdk._models.watch import Watch
from qsdk._ops.steps import bind_steps
from qsdk._spec.format import FLOAT_DTYPES
from qsdk._spec.steps import Attention, Past, Step

# Of what a block adds. They tell a different function from a different order of roundings.
_EXACT_TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 0.05


class Plan:
    """For a decoder as it is now. With a `refusal`, it takes its own code until something changes."""

    refusal: str | None = None

    def __init__(self, decoder: Any, own_forward: Callable[..., Any], last_position: int) -> None:
        self._watch, self._selection, self._config = Watch(), current(), decoder.config
        self._settings = {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in vars(self._config).items()}
        try:
            recognizer = Recognizer(decoder, self._watch)
            self.steps = recognizer.steps()
            kinds = {(t.dtype, t.device) for t in recognizer.tensors if t.is_floating_point()}
            (self.dtype, self.device), *others = kinds
            if others or self.dtype not in FLOAT_DTYPES or any(t.device != self.device for t in recognizer.tensors):
                raise Unfusable("its blocks are not all of one dtype that qsdk runs, on one device")
            self.shapes = [
                caches.Shape(s.key_heads, s.head_size, s.window) for s in self.steps if isinstance(s, Attention)
            ]
            self.blocks = {shape: [i for i, own in enumerate(self.shapes) if own == shape] for shape in self.shapes}
            self.width, self._by_layer_type = len(decoder.norm.weight), hasattr(decoder.rotary_emb, "layer_types")
            with torch.no_grad():
                self._compare(decoder, own_forward, last_position)
            self.run = bind_steps(self.steps, self.dtype)
        except Exception as error:  # the model's own code will say what is wrong, if anything is
            self.steps, self.refusal = [], str(error) if isinstance(error, Unfusable) else describe(error)
        self._watch.start(self.refusal is None)
        self.has_no_new_hooks = self._watch.has_no_new_hooks

    def holds_for(self, decoder: Any) -> bool:
        same = decoder.config is self._config and vars(self._config) == self._settings and current() == self._selection
        return same and self._watch.is_unchanged()

    def angles(self, decoder: Any, x: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each block. The model's own module makes them, so every rope rule holds."""

        def made(*kind: str) -> Any:
            cos, sin = decoder.rotary_emb(x, positions, *kind)
            if (
                cos.shape[:2] not in (x.shape[:2], (1, x.shape[1]))
                or cos.shape != sin.shape
                or cos.dtype != x.dtype
                or cos.device != x.device
            ):
                raise Unfusable("position_ids does not go with the input")
            if type(decoder).__name__ == "GptOssModel":  # it gives each angle once
                cos, sin = torch.cat((cos, cos), -1), torch.cat((sin, sin), -1)
            if cos.shape[-1] % 2 or cos.shape[-1] > self.shapes[0].size or sin.dtype != x.dtype:
                raise Unfusable("its rotary angles do not go with its heads")
            return cos.contiguous(), sin.contiguous()

        if not self._by_layer_type:
            return [made()] * len(self.shapes)
        by_type = {kind: made(kind) for kind in set(self._config.layer_types)}
        return [by_type[kind] for kind in self._config.layer_types[: len(self.shapes)]]

    def _compare(self, decoder: Any, own_forward: Callable[..., Any], last_position: int) -> None:
        """Block by block, each with the input that the model's own code gave it."""
        draws = torch.Generator().manual_seed(0)
        x = (0.02 * torch.randn(1, 4, self.width, generator=draws, device="cpu")).to(self.device, self.dtype)
        # They end where the real call does, so that a rope rule with a state is left as that call would leave it.
        positions = torch.tensor([[0, 1, 2, max(3, last_position)]], device=self.device)
        results, thread = [], threading.get_ident()

        def note(block: Any, inputs: Any, result: Tensor) -> None:
            results.extend([result] * (threading.get_ident() == thread))

        with contextlib.ExitStack() as stack:
            for block in decoder.layers:
                stack.enter_context(block.register_forward_hook(note))
            final = own_forward(
                decoder, inputs_embeds=x, position_ids=positions, attention_mask=positions >= 0, use_cache=False
            )
        angles = self.angles(decoder, x, positions)
        for index, (expected, shape, turns) in enumerate(zip(results, self.shapes, angles, strict=True)):
            steps = self.steps[2 * index : 2 * index + 2]
            past = Past(*caches.fresh_pair(shape, x), *turns)
            if not _agree(x, bind_steps(steps, self.dtype)(x, [past], None), expected, steps):
                raise Unfusable(f"layers.{index} gave another result than its fused steps")
            x = expected
        if not _agree(0 * x, bind_steps(self.steps[-1:], self.dtype)(x, [], None), final[0], []):
            raise Unfusable("its last norm gave another result than its fused step")


def _agree(x: Tensor, got: Tensor, expected: Tensor, steps: Sequence[Step]) -> bool:
    """By the median token, since rounding may send one to another expert."""
    formats = [p.weight.format for step in steps for p in step.projections() if not isinstance(p.weight, Tensor)]
    exact = x.dtype == torch.float32 and all(format.activations != "int8" for format in formats)
    added, whole, error = (t.norm(dim=-1) for t in (expected.float() - x, expected.float(), expected.float() - got))
    allowed = (_EXACT_TOLERANCE if exact else _ROUNDED_TOLERANCE) * added + 2 * torch.finfo(x.dtype).eps * whole
    return bool((error - allowed).median() <= 0)
