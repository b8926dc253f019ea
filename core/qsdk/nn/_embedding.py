from __future__ import annotations

import torch
from torch import Tensor, nn

from qsdk._errors import InvalidTypeError, InvalidValueError, public
from qsdk._ops import embedding
from qsdk._ops.quantizer import quantize, zero_weight
from qsdk._spec.format import GroupedFormat
from qsdk._spec.schemes import scheme_format
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule


class QuantizedEmbedding(PackedModule, nn.Embedding):  # type: ignore[override]
    """`nn.Embedding` with a frozen, quantized table. Only the rows asked for are decoded."""

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    @public
    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        scheme: str = "nf4",
        group_size: int | None = None,
        symmetric: bool = True,
    ) -> None:
        nn.Module.__init__(self)
        format = scheme_format((num_embeddings, embedding_dim), scheme, group_size, symmetric)
        self._hold(zero_weight(format, dtype, device))
        self._finish(padding_idx)

    @classmethod
    @public
    def from_embedding(
        cls, embedding: nn.Embedding, scheme: str = "nf4", *, group_size: int | None = None, symmetric: bool = True
    ) -> QuantizedEmbedding:
        """A quantized copy of an `nn.Embedding`. Options are as for `qsdk.quantize`."""
        if not isinstance(embedding, nn.Embedding):
            raise InvalidTypeError(f"embedding must be an nn.Embedding, not {type(embedding).__name__}")
        if embedding.max_norm is not None:
            raise InvalidValueError("an embedding with max_norm rewrites its own weight, so it cannot be quantized")
        qweight = quantize(embedding.weight, scheme, group_size=group_size, symmetric=symmetric)
        return cls.from_qweight(qweight, embedding.padding_idx).train(embedding.training)

    @classmethod
    @public
    def from_qweight(cls, qweight: QuantizedWeight, padding_idx: int | None = None) -> QuantizedEmbedding:
        """A layer around an existing weight, whose memory it shares."""
        layer = cls._holding(qweight)
        if not isinstance(qweight.format, GroupedFormat) or qweight.format.experts:
            raise InvalidValueError(f"an embedding needs a grouped [N, K] weight, not {qweight.format}")
        if not qweight.format.is_resident:
            layer._unprepare()
        layer._finish(padding_idx)
        return layer

    def _finish(self, padding_idx: int | None) -> None:
        self.num_embeddings, self.embedding_dim = self._format.shape
        self.padding_idx = padding_idx

    def forward(self, input: Tensor) -> Tensor:
        return embedding(input, self._weight_to_run())
