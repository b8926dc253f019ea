"""Modules that hold all their experts in stacks, and the experts that a checkpoint stores for them."""

import re
from collections import defaultdict
from typing import Any

from qsdk._checkpoints.layer import StoredLayer, StoredStack
from qsdk._checkpoints.source import Checkpoint, Complain
from qsdk._compat.transformers import is_experts
from qsdk._errors import MismatchError
from qsdk._models.names import Names
from qsdk._models.plan import Step
from qsdk._spec.format import FLOAT_DTYPES
from qsdk._spec.stacks import common_format


def expert_sizes(module: Any) -> dict[str, tuple[int, ...]]:
    """[E, N, K] of each dense stack."""
    stacks = {name: getattr(module, name) for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")}
    return {name: tuple((weight.mT if module.is_transposed else weight).shape) for name, weight in stacks.items()}


def experts_obstacle(module: Any) -> str | None:
    """Why `QuantizedExperts` could not stand in for it."""
    held = dict(module.named_parameters()) | dict(module.named_buffers())
    stacks = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
    if {name.removesuffix("_bias") for name in held} != stacks or getattr(module, "has_post_expert_norm", False):
        return f"{type(module).__name__} has more than its projections"
    if any(held[name].dtype not in FLOAT_DTYPES or held[name].dim() != 3 or not held[name].numel() for name in stacks):
        return "its projections are not stacks of floats"
    return None


def stack_steps(model: Any, checkpoint: Checkpoint, names: Names, complain: Complain) -> tuple[list[Step], set[str]]:
    """The steps of each module whose experts can stay packed, and the checkpoint's layers that go into them."""
    found: dict[str, dict[str, Any]] = defaultdict(lambda: defaultdict(dict))  # module, stack, expert -> layer name
    for name, layer in checkpoint.layers.items():
        if isinstance(layer, StoredStack):
            parent, _, role = name.rpartition(".")
            found[names(f"{parent}.down_proj")[0].rpartition(".")[0]][role][None] = name
        elif (number := re.search(r"\.(\d+)\.\w+$", name)) and (place := names.stacked(f"{name}.weight")):
            owner, _, role = place[0].rpartition(".")
            found[owner][role if place[1] is None else ("gate_proj", "up_proj")[place[1]]][int(number[1])] = name

    modules, steps, used = dict(model.named_modules()), [], set[str]()
    for owner, roles in found.items():
        module = modules.get(owner)
        if module is None or not is_experts(module) or experts_obstacle(module):
            continue
        sizes = expert_sizes(module)
        if "gate_proj" in roles and "gate_up_proj" in sizes:
            count, n, k = sizes.pop("gate_up_proj")
            sizes.update(dict.fromkeys(("gate_proj", "up_proj"), (count, n // 2, k)))
        stacks = {role: _as_stack(roles.get(role, {}), sizes[role][0], checkpoint) for role in sizes}
        if roles.keys() != sizes.keys() or not all(stacks.values()):
            continue
        used.update(name for layers in roles.values() for name in layers.values())
        for role, stack in stacks.items():
            assert stack
            if stack.format.sizes != sizes[role]:
                problem = f"makes a stack of shape {list(stack.format.sizes)}, but the config needs {list(sizes[role])}"
                complain(stack.origin.error(problem))
            steps.append(Step((f"{owner}.{role}",), stack.format, module.down_proj.dtype, stack))
    for bias in filter(None, (checkpoint.dense.get(f"{name}.bias") for name in sorted(used))):
        if bias.read().any():  # AutoGPTQ writes a bias of zeros for every layer
            complain(bias.error("is a bias, which this model's experts do not have"))
    return steps, used


def _as_stack(names: dict[int | None, str], count: int, checkpoint: Checkpoint) -> StoredStack | None:
    layers = {index: checkpoint.layers[name] for index, name in names.items()}
    if isinstance(whole := layers.get(None), StoredStack):
        return whole
    experts = [layer for index in range(count) if isinstance(layer := layers.get(index), StoredLayer)]
    if not len(experts) == len(layers) == count:
        return None
    try:
        return StoredStack.of(experts, common_format([expert.format for expert in experts]))
    except MismatchError:
        return None
