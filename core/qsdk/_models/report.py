from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from torch import nn

from qsdk._models.plan import Plan
from qsdk._spec.weight import QuantizedWeight, empty_weight
from qsdk.nn._packed import PackedModule


@dataclass(frozen=True)
class QuantizationReport:
    """What `quantize_model` did. It is kept as `model.quantization_report`."""

    quantized: list[str]
    skipped: dict[str, str]  # name -> reason
    weights: int
    dense_bytes: int
    packed_bytes: int

    @classmethod
    def of(cls, plan: Plan) -> QuantizationReport:
        weights = [empty_weight(step.format, step.dtype, "meta") for step in plan.steps]
        return cls._over(weights, [name for step in plan.steps for name in step.layers], dict(plan.skipped))

    @classmethod
    def _over(cls, weights: list[QuantizedWeight], names: list[str], skipped: dict[str, str]) -> QuantizationReport:
        count, dense = sum(w.shape.numel() for w in weights), sum(w.shape.numel() * w.dtype.itemsize for w in weights)
        return cls(names, skipped, count, dense, sum(weight.nbytes for weight in weights))

    def as_carried_out(self, model: nn.Module) -> QuantizationReport:
        """A loader leaves a layer dense if the checkpoint has no weight for it, as for a task's new head."""
        modules = dict(model.named_modules(remove_duplicate=False))
        packed = {name: layer for name in self.quantized if isinstance(layer := modules.get(name), PackedModule)}
        unique = {id(layer.format): empty_weight(layer._format, layer._dtype, "meta") for layer in packed.values()}
        left = dict.fromkeys((name for name in self.quantized if name not in packed), "it had no weight to load")
        return self._over([*unique.values()], [*packed], self.skipped | left)

    def __str__(self) -> str:
        lines = [f"Quantized {len(self.quantized)} layers"]
        if self.weights:
            sizes = f"{self.dense_bytes / 1e6:.1f} MB -> {self.packed_bytes / 1e6:.1f} MB"
            lines[0] += f": {sizes}, {8 * self.packed_bytes / self.weights:.2f} bits a weight"
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            more = f" and {len(names) - 3} more" if len(names) > 3 else ""
            lines.append(f"  skipped {', '.join(names[:3])}{more}: {reason}")
        return "\n".join(lines)
