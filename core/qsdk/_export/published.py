"""Other runtimes know a model's tensors by the names in its published files, and not by those that it has in memory."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from qsdk._checkpoints.layer import StoredStack, StoredWeight
from qsdk._checkpoints.stored import Stored
from qsdk._compat.transformers import SavedNames
from qsdk._export.contents import Contents, lazy, lazy_group
from qsdk._export.experts import experts_in, taken_apart
from qsdk._integrations.transformers.names import TransformersNames

_ROLES = ("gate_proj", "up_proj", "down_proj")


class Published(NamedTuple):
    dense: dict[str, Stored]  # by their names in the file
    packed: dict[str, StoredWeight]  # by their names in the model, but with each expert a layer
    names: dict[str, str]  # in the file, of those layers and of the model's other modules


def published(contents: Contents) -> Published:
    """As the dense model's own files have them."""
    saved, names = SavedNames(contents.skeleton), TransformersNames(contents.skeleton)
    dense, packed = _one_by_one(contents, saved, names)
    conversions = defaultdict[str, dict[str, Stored]](dict)
    for key in list(dense):
        # transformers turns some only on loading, and by their shape, so it would misread a square one.
        if saved.transposes(key) and dense[key].shape[-1] != dense[key].shape[-2]:
            dense[key] = dense[key].transposed()
        elif conversion := saved.conversion(key):
            conversions[conversion][key] = dense.pop(key)
    modules = [*packed, *(name for name, _ in contents.skeleton.named_modules())]
    renamed = saved.renamed({*dense, *(f"{name}.weight" for name in modules)})
    tensors = {renamed[key]: tensor for key, tensor in dense.items()}
    for group in conversions.values():
        tensors |= _converted(saved, group)

    layers = {name: renamed[f"{name}.weight"].removesuffix(".weight") for name in modules}
    for name in packed.keys() & dict(contents.skeleton.named_modules()).keys():
        # Packed tensors cannot be merged or split, and a rule may know only the dense weight's name.
        if saved.conversion(f"{name}.weight") or names(f"{layers[name]}.weight_scale")[0] != f"{name}.weight_scale":
            layers[name] = name
    return Published({**contents.spare, **tensors}, packed, layers)


def _converted(saved: SavedNames, group: Mapping[str, Stored]) -> dict[str, Stored]:
    def make() -> dict[str, Tensor]:
        return saved.converted({key: tensor.read() for key, tensor in group.items()})

    empty = {key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in group.items()}
    return lazy_group({name: (like.shape, like.dtype) for name, like in saved.converted(empty).items()}, make)


def _one_by_one(
    contents: Contents, saved: SavedNames, names: TransformersNames
) -> tuple[dict[str, Stored], dict[str, StoredWeight]]:
    """The dense tensors and the packed layers, with each expert a layer where the model's published files have that."""
    apart = {}
    for owner in experts_in(contents):
        for leaves in (("w1", "w3", "w2"), _ROLES):
            (down,) = saved.renamed([f"{owner}.0.{leaves[2]}.weight"]).values()
            if names.stacked(down) == (f"{owner}.down_proj", None):
                apart[owner] = leaves
    contents, stacks = taken_apart(contents, list(apart))
    dense, packed = dict(contents.dense), dict(contents.packed)
    for owner, leaves in apart.items():
        whole = [(packed.pop(f"{owner}.{role}", None), stacks.get(f"{owner}.{role}")) for role in _ROLES]
        for index in range(len(contents.skeleton.get_submodule(owner).down_proj)):
            for name, (weight, stack) in zip((f"{owner}.{index}.{leaf}" for leaf in leaves), whole, strict=True):
                if isinstance(weight, StoredStack):
                    packed[name] = weight.expert(index)
                elif stack:
                    read = functools.partial(stack.expert, index)
                    dense[f"{name}.weight"] = lazy(f"{name}.weight", stack.shape[1:], stack.dtype, read)
    return dense, packed
