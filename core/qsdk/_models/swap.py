"""Puts quantized layers in the place of dense ones."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from qsdk._spec.weight import QuantizedWeight
from qsdk.nn import QuantizedEmbedding, QuantizedLinear
from qsdk.nn._packed import PackedModule

_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_", "_is_full_backward"))]


def stand_ins(layers: Mapping[str, nn.Module], qweight: QuantizedWeight) -> dict[str, PackedModule]:
    """Quantized twins of layers that share one weight. They share it too, and keep their biases and hooks."""
    twins: dict[nn.Module, PackedModule] = {}
    for dense in dict.fromkeys(layers.values()):
        twin: PackedModule
        if isinstance(dense, nn.Embedding):
            twin = QuantizedEmbedding.from_qweight(qweight, dense.padding_idx)
        else:
            assert dense.bias is None or isinstance(dense.bias, Tensor)
            twin = QuantizedLinear.from_qweight(qweight, dense.bias)
        twin.__dict__.update({name: dense.__dict__[name] for name in _HOOKS})
        twins[dense] = twin.train(dense.training)
        qweight = twin.qweight  # now made of parameters, which the next twin takes as they are
    return {name: twins[dense] for name, dense in layers.items()}


def install(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    for name, layer in layers.items():
        parent, _, leaf = name.rpartition(".")
        model.get_submodule(parent).register_module(leaf, layer)


def packed_layers(model: nn.Module) -> Iterable[tuple[str, PackedModule]]:
    return [(n, m) for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, PackedModule)]
