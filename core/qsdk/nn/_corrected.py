from torch import Tensor, nn

from qsdk.nn._linear import QuantizedLinear
from qsdk.nn._view import WeightView


class CorrectedLinear(QuantizedLinear):
    """A packed weight less `left @ right`, as PiSSA and its like leave a layer. Nothing is rounded again."""

    left: Tensor
    right: Tensor

    def forward(self, input: Tensor) -> Tensor:
        out = super().forward(input)
        taken = nn.functional.linear(nn.functional.linear(input.to(self.right.dtype), self.right), self.left)
        return (out - taken).to(out.dtype)

    def _dense_weight(self) -> Tensor:
        return (super()._dense_weight() - self.left @ self.right).to(self._dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return WeightView(self._dense_weight(), self._place)


def correct(layer: QuantizedLinear, left: Tensor, right: Tensor) -> None:
    """In place. No file holds the factors: whoever loads the adapter makes them again."""
    layer.__class__ = CorrectedLinear
    layer.register_buffer("left", left.detach().clone(), persistent=False)
    layer.register_buffer("right", right.detach().clone(), persistent=False)
