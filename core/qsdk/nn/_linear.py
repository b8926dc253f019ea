from __future__ import annotations

import torch
from torch import Tensor, nn

from qsdk._compat.transformers import is_conv1d
from qsdk._errors import InvalidTypeError, MismatchError, public
from qsdk._ops import linear
from qsdk._ops.quantizer import quantize, zero_weight
from qsdk._ops.shortcut import Shortcut
from qsdk._spec.handling import check_activations
from qsdk._spec.schemes import scheme_format
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule, format_and_parameters


class QuantizedLinear(PackedModule, nn.Linear):  # type: ignore[override]
    """`nn.Linear` with a frozen, quantized weight. Gradients reach the input and the bias.

    The constructor makes a layer of zeros to load a state into. `from_linear` converts a dense layer.
    """

    _shortcut: Shortcut | None = None

    @public
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scheme: str = "nf4",
        group_size: int | None = None,
        symmetric: bool = True,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate a dense weight
        weight = zero_weight(scheme_format((out_features, in_features), scheme, group_size, symmetric), dtype, device)
        self._hold(weight)
        self._finish(torch.zeros(out_features, dtype=weight.dtype, device=weight.device) if bias else None)

    @classmethod
    @public
    def from_linear(
        cls,
        linear: nn.Module,
        scheme: str = "nf4",
        *,
        group_size: int | None = None,
        symmetric: bool = True,
        activations: str = "float",
    ) -> QuantizedLinear:
        """A quantized copy of an `nn.Linear` or a `Conv1D`. Options are as for `qsdk.quantize` and `qsdk.prepare`."""
        check_activations(activations)
        if not (isinstance(linear, nn.Linear) or is_conv1d(linear)):
            raise InvalidTypeError(f"linear must be an nn.Linear or a Conv1D, not {type(linear).__name__}")
        weight, bias = linear.weight, linear.bias
        assert isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))
        dense = weight.T if is_conv1d(linear) else weight
        if bias is not None:
            with torch.inference_mode(False):
                bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        qweight = quantize(dense, scheme, group_size=group_size, symmetric=symmetric)
        layer = cls.from_qweight(qweight, bias).train(linear.training)
        layer._allow(activations)
        return layer

    @classmethod
    @public
    def from_qweight(cls, qweight: QuantizedWeight, bias: Tensor | None = None) -> QuantizedLinear:
        """A layer around an existing weight and bias, whose memory it shares."""
        layer = cls._holding(qweight)
        if qweight.format.experts:
            raise MismatchError(f"{qweight.format} is a stack of experts; take one with qweight.expert(i)")
        if bias is not None and bias.shape != qweight.shape[:1]:
            raise MismatchError(f"bias has shape {list(bias.shape)}, but the weight is {list(qweight.shape)}")
        layer._finish(bias)
        return layer

    def _finish(self, bias: Tensor | None) -> None:
        self.out_features, self.in_features = self._format.shape
        self.register_parameter("bias", bias if bias is None or isinstance(bias, nn.Parameter) else nn.Parameter(bias))

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return linear(input, self.qweight, self.bias)
        shortcut, (format, parameters) = self._shortcut, format_and_parameters(vars(self))
        if shortcut and not self._arrived and (out := shortcut.run(input, format, parameters)) is not None:
            return out
        weight = self._weight_to_run()
        out = linear(input, weight, self.bias)
        if "bias" in parameters:  # a wrapper may have moved the bias elsewhere
            names = [self._parameter_name(name) for name in weight.tensors]
            self.__dict__["_shortcut"] = Shortcut.find(input, weight, parameters, names)
        return out

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"
