"""How a linear layer, quantized or dense, is cut for one rank."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from qsdk._compat.torch import Style
from qsdk._dispatch.prepare import prepare_weight
from qsdk._errors import InvalidTypeError, public
from qsdk._parallel.layers import ColumnLinear, ParallelLinear, RowLinear, spans
from qsdk._spec.slicing import COLUMNS, OUTPUTS, check_cuts, cut_outputs, cut_stored_columns
from qsdk._spec.weight import in_spec_layout
from qsdk.nn import QuantizedLinear


def is_plain_linear(module: object) -> bool:
    return isinstance(module, QuantizedLinear) or type(module) is nn.Linear


def dense_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight, layer.bias = weight, bias  # type: ignore[assignment]
    return layer


def narrowed(parameter: Any, span: range, dim: int) -> Any:
    """A copy, so that the whole can be freed."""
    if parameter is None:
        return None
    piece = parameter.detach().narrow(dim, span.start, len(span)).clone(memory_format=torch.contiguous_format)
    return nn.Parameter(piece, parameter.requires_grad)


class LinearStyle(Style, ParallelStyle):
    dim: int
    layer: type[ParallelLinear]
    layouts: tuple[Placement, Placement]

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__()
        self.layouts = (input_layouts or self.layouts[0], output_layouts or self.layouts[1])
        self.use_local_output = use_local_output

    def _span(self, module: Any, mesh: DeviceMesh) -> range:
        """Every rank raises alike, or none does."""
        if not is_plain_linear(module):
            raise InvalidTypeError(f"{type(self).__name__} takes a linear layer, not {type(module).__name__}")
        shares = spans((module.out_features, module.in_features)[self.dim], mesh, ("outputs", "columns")[self.dim])
        if isinstance(module, QuantizedLinear):
            check_cuts(module._format, shares, self.dim)
        return shares[mesh.get_local_rank()]

    def _bias(self, module: Any, span: range) -> Any:
        return narrowed(module.bias, span, 0) if self.dim == OUTPUTS else module.bias

    @public
    def _shard(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        """Each rank cuts its piece from its own copy of the layer, so nothing is sent."""
        span, columns = self._span(module, device_mesh), None
        piece: nn.Module
        if isinstance(module, QuantizedLinear):
            whole = in_spec_layout(module.qweight)
            cut = (cut_outputs if self.dim == OUTPUTS else cut_stored_columns)(whole, span)
            if self.dim == COLUMNS and whole.format.permuted:
                columns = whole.tensors["permutation"][span.start : span.stop].clone()
            cut = prepare_weight(cut) if module._format.layout else cut
            piece = QuantizedLinear.from_qweight(cut, self._bias(module, span))
        else:
            piece = dense_linear(narrowed(module.weight, span, self.dim), self._bias(module, span))
        layer = self._wrap(module, piece, (module.out_features, module.in_features), columns, device_mesh)
        in_place = layer.weight.is_meta or layer.weight.device.type == device_mesh.device_type
        return layer if in_place else layer.to(device_mesh.device_type)

    def _wrap(
        self, module: nn.Module, piece: Any, shape: tuple[int, int], columns: Tensor | None, mesh: DeviceMesh
    ) -> ParallelLinear:
        layer = self.layer.replace(module, piece, mesh)
        layer.out_features, layer.in_features = shape
        (layer.input_layout, layer.output_layout), layer.use_local_output = self.layouts, self.use_local_output
        if self.dim == COLUMNS:
            layer.register_parameter("bias", piece.bias)
            layer.register_buffer("columns", None if columns is None else columns.to(piece.weight.device), False)
            piece.bias = None
        return layer


class ColwiseParallel(LinearStyle):
    """Shares out a layer's outputs. The arguments are those of torch's style of this name."""

    dim, layer, layouts = OUTPUTS, ColumnLinear, (Replicate(), Shard(-1))


class RowwiseParallel(LinearStyle):
    """Shares out a layer's inputs, and adds the ranks' results in float32. The arguments are torch's."""

    dim, layer, layouts = COLUMNS, RowLinear, (Shard(-1), Replicate())
