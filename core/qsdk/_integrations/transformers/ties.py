"""transformers ties weights by their names, which packing changes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from qsdk._checkpoints.stored import Stored
from qsdk._compat.torch import own_parameters
from qsdk._compat.transformers import declare_ties, declared_ties, expanded_ties
from qsdk.nn._packed import PACKED_NAMES, PackedModule


def models_in(model: nn.Module) -> list[Any]:
    """The transformers models among its modules, the outermost first."""
    return [module for module in model.modules() if hasattr(module, "all_tied_weights_keys")]


def untie_unequal(model: Any, stored: Mapping[str, Stored]) -> None:
    """A file may hold a weight of its own for a layer that its config ties. transformers then leaves the two apart."""
    leaders, apart = dict[str, Stored](), set[str]()
    for target, source in model.all_tied_weights_keys.items():
        if own := stored.get(target):
            leader = leaders.setdefault(source, stored.get(source, own))
            if leader is not own and not torch.equal(leader.read().to(own.dtype), own.read()):
                apart.add(target)
    for name, owner in model.named_modules() if apart else ():
        if hasattr(owner, "all_tied_weights_keys"):
            ended = {key.removeprefix(f"{name}.") for key in apart if key.startswith(name)}
            if ended & (declared := expanded_ties(owner)).keys():
                declare_ties(owner, _without(declared, ended))
            owner.all_tied_weights_keys = _without(owner.all_tied_weights_keys, ended)


def _without(ties: Mapping[str, str], targets: set[str]) -> dict[str, str]:
    return {target: source for target, source in ties.items() if target not in targets}


def tie_now(model: Any) -> None:
    """transformers ties only after loading, and a plan must see what is shared."""
    for target, source in model.all_tied_weights_keys.items():
        owner, _, leaf = target.rpartition(".")
        setattr(model.get_submodule(owner), leaf, model.get_parameter_or_buffer(source))


@contextlib.contextmanager
def ties_kept(model: nn.Module) -> Iterator[None]:
    """Around `carry_out`."""
    declared = {owner: expanded_ties(owner) for owner in models_in(model)}
    yield
    for owner, ties in declared.items():
        if (renamed := _renamed(owner, ties)) != ties:
            declare_ties(owner, renamed)
        owner.all_tied_weights_keys = _renamed(owner, owner.all_tied_weights_keys)


def retie(model: nn.Module) -> None:
    """After layers were unpacked or replaced: a tie between packed tensors becomes one between weights, or ends."""
    for owner in models_in(model):
        if (renamed := _unpacked(owner, ties := declared_ties(owner))) != ties:
            declare_ties(owner, renamed)
        owner.all_tied_weights_keys = _unpacked(owner, owner.all_tied_weights_keys)


def _unpacked(model: nn.Module, ties: Mapping[str, str]) -> dict[str, str]:
    modules, renamed = dict(model.named_modules(remove_duplicate=False)), {}
    parameters = dict(model.named_parameters(remove_duplicate=False)) if ties else {}
    for target, source in ties.items():
        (follower, _, leaf), (leader, _, _) = target.rpartition("."), source.rpartition(".")
        ends = [own_parameters(modules[name]) for name in (follower, leader) if name in modules]
        if leaf in PACKED_NAMES and {follower, leader} <= parameters.keys():  # stacks of experts
            renamed.update({follower: leader} if parameters[follower] is parameters[leader] else {})
        elif leaf not in PACKED_NAMES or len(ends) < 2 or not any("weight" in end for end in ends):
            renamed[target] = source  # an adapter's layer has neither name, and gives the base back when unloaded
        elif ends[0].get("weight") is ends[1].get("weight"):
            renamed[f"{follower}.weight"] = f"{leader}.weight"
    return renamed


def _renamed(model: nn.Module, ties: Mapping[str, str]) -> dict[str, str]:
    """A tie between two weights becomes one for each packed tensor that they share."""
    everything, renamed = dict(model.named_modules(remove_duplicate=False)), {}
    for target, source in ties.items():
        follower, leader = target.removesuffix(".weight"), source.removesuffix(".weight")  # a stack keeps its name
        modules: list[Any] = [everything.get(name) for name in (follower, leader)]
        if None in modules or not any(isinstance(module, PackedModule) for module in modules):
            renamed[target] = source
            continue
        ours, theirs = map(own_parameters, modules)
        shared = (name for name, tensor in ours.items() if name != "bias" and tensor is theirs.get(name))
        renamed.update({f"{follower}.{name}": f"{leader}.{name}" for name in shared})
    return renamed
