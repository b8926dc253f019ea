"""Puts quantized layers in the place of dense ones."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from qsdk._models.plan import Job
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn import QuantizedEmbedding, QuantizedLinear
from qsdk.nn._experts import QuantizedExperts
from qsdk.nn._packed import PackedModule

_HOOKS = [name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_", "_is_full_backward"))]


def _keep_hooks(dense: nn.Module, twin: nn.Module) -> None:
    twin.__dict__.update({name: dense.__dict__[name] for name in _HOOKS})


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
        _keep_hooks(dense, twin)
        twin.format = next(iter(twins.values()), twin).format
        twins[dense] = twin.train(dense.training)
        qweight = twin.qweight  # now made of parameters, which the next twin takes as they are
    return {name: twins[dense] for name, dense in layers.items()}


def experts_stand_in(dense: nn.Module) -> QuantizedExperts:
    twin = QuantizedExperts(dense)
    _keep_hooks(dense, twin)
    return twin


def job_stand_ins(job: Job, qweight: QuantizedWeight, made: Mapping[str, nn.Module]) -> Mapping[str, nn.Module]:
    """Experts take a job for each of their stacks, so their twin may already be among those `made`."""
    if job.parameter == "weight":
        return stand_ins(job.layers, qweight)
    name, dense = next(iter(job.layers.items()))
    twin = made[name] if name in made else experts_stand_in(dense)
    assert isinstance(twin, QuantizedExperts)
    twin.hold(job.parameter, qweight)
    return dict.fromkeys(job.layers, twin)


def install(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    # transformers ties weights by their names, which are about to change.
    owners: list[Any] = [module for module in model.modules() if hasattr(module, "all_tied_weights_keys")]
    declared = [owner.get_expanded_tied_weights_keys() for owner in owners]
    for name, layer in layers.items():
        parent, _, leaf = name.rpartition(".")
        model.get_submodule(parent).register_module(leaf, layer)
    for owner, ties in zip(owners, declared, strict=True):
        if (renamed := _renamed_ties(owner, ties)) != ties:
            owner._tied_weights_keys = renamed
        owner.all_tied_weights_keys = _renamed_ties(owner, owner.all_tied_weights_keys)


def _renamed_ties(model: nn.Module, ties: Mapping[str, str]) -> dict[str, str]:
    """A tie between two weights becomes one for each packed tensor that they share."""
    renamed = {}
    for target, source in ties.items():
        (follower, _, leaf), (leader, _, _) = target.rpartition("."), source.rpartition(".")
        modules = [model.get_submodule(name) for name in (follower, leader)]
        if leaf != "weight" or not any(isinstance(module, PackedModule) for module in modules):
            renamed[target] = source
            continue
        ours, theirs = (module._parameters for module in modules)
        shared = (name for name, tensor in ours.items() if name != "bias" and tensor is theirs.get(name))
        renamed.update({f"{follower}.{name}": f"{leader}.{name}" for name in shared})
    return renamed


def packed_layers(model: nn.Module) -> Iterable[tuple[str, PackedModule]]:
    return [(n, m) for n, m in model.named_modules(remove_duplicate=False) if isinstance(m, PackedModule)]
