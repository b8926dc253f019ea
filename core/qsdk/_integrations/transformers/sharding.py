"""`load_pretrained(tp_plan=...)`: shrinks the empty model to this rank's pieces, so that only those are read."""

import copy
import fnmatch
import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate

from qsdk._checkpoints.layer import StoredLayer, StoredStack, Window
from qsdk._checkpoints.rounding import quantized_as_read
from qsdk._compat.transformers import experts_layout
from qsdk._dispatch.selection import default_device
from qsdk._errors import InvalidTypeError, InvalidValueError, concerning, unknown, warn
from qsdk._models.carry_out import stand_ins
from qsdk._models.obstacles import experts_obstacle
from qsdk._models.plan import Plan, Step
from qsdk._parallel.layers import ParallelExperts, own_span, share_last_outputs, share_parameters
from qsdk._parallel.styles import ColwiseParallel, LinearStyle, RowwiseParallel, dense_linear, is_plain_linear, narrowed
from qsdk._spec.slicing import OUTPUTS, columns_format
from qsdk._spec.weight import empty_weight, resized

STYLES: dict[str, LinearStyle | None] = {
    "colwise": ColwiseParallel(),
    "colwise_gather_output": ColwiseParallel(output_layouts=Replicate()),
    "rowwise": RowwiseParallel(),
    "rowwise_split_input": RowwiseParallel(input_layouts=Replicate()),
    # These are right with the module left whole on every rank.
    **dict.fromkeys(("replicate", "replicated_with_grad_allreduce", "local_params")),
    **dict.fromkeys(("mla_kv_a_proj", "embedding_rowwise", "embedding_colwise")),
}


class Sharding:
    def __init__(self, plan: object, mesh: DeviceMesh | None) -> None:
        names = isinstance(plan, dict) and all(isinstance(text, str) for pair in plan.items() for text in pair)
        if plan != "auto" and not names:
            raise InvalidTypeError(f"tp_plan must be 'auto' or a dict from modules to names of styles, not {plan!r}")
        if not isinstance(mesh, DeviceMesh | None):
            raise InvalidTypeError(f"device_mesh must be a DeviceMesh, not {type(mesh).__name__}")
        if mesh is None and not torch.distributed.is_initialized() and "WORLD_SIZE" not in os.environ:
            raise InvalidValueError("tp_plan needs several processes; start this one with torchrun --nproc-per-node N")
        self.device = torch.device(mesh.device_type) if mesh else default_device()
        runtime = torch.get_device_module(self.device)
        if self.device.type != "cpu":
            if mesh is None:
                runtime.set_device(int(os.environ.get("LOCAL_RANK", runtime.current_device())))
            self.device = torch.device(self.device.type, runtime.current_device())
        if mesh is None:
            started = torch.distributed.is_initialized()
            ranks = torch.distributed.get_world_size() if started else int(os.environ["WORLD_SIZE"])
            mesh = init_device_mesh(self.device.type, (ranks,))
        if mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ()):
            raise InvalidValueError("a device_mesh of several dimensions needs one that is named 'tp'")
        self._plan, self._mesh = plan, mesh if mesh.ndim == 1 else mesh["tp"]
        self._wraps: list[Callable[[], object]] = []

    def shrink(self, model: Any, whole: Plan) -> Plan:
        """Gives the plan for this rank's pieces, and leaves the model with only those."""
        self._steps, self._dense = {name: step for step in whole.steps for name in step.layers}, dict(whole.dense)
        self._sources = {entry.key: name for name, entry in whole.dense.items() if not entry.converted}
        plan: dict[str, str] = self._plan if isinstance(self._plan, dict) else model.tp_plan or {}
        experts = {name: module for name, module in model.named_modules() if experts_layout(module)}
        if not plan and not experts:
            raise InvalidValueError(f"{type(model).__name__} has no tensor-parallel plan; pass tp_plan a dict")
        for name in set(plan.values()) - STYLES.keys():
            raise unknown("tensor-parallel style", name, STYLES)
        self._check_heads(model.config.get_text_config(), plan)
        tied = {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair}
        unused = dict.fromkeys(pattern for pattern, style in plan.items() if STYLES[style])
        for name, module in [*model.named_modules(), *model.named_parameters()]:
            pattern = next((p for p in plan if _matches(name, p)), None)
            unused.pop(pattern, None)  # type: ignore[arg-type]
            if pattern and isinstance(module, nn.Module):
                self._wraps.append(functools.partial(self._add_up_gradients, model, name, plan[pattern]))
            if pattern is None or not (style := STYLES[plan[pattern]]):
                continue
            linear = is_plain_linear(module) or (name in self._steps and self._steps[name].source)
            odd_head = module is model.get_output_embeddings() and not linear
            if style.layouts == (Replicate(), Replicate()) and (name in tied or odd_head):
                continue  # it may stay whole, and a piece of a tied head would be a second copy of the embedding's
            with concerning(f"cannot shard {name}"):
                if isinstance(module, nn.Parameter) and module.dim() == 1 and plan[pattern] == "colwise":
                    self._shrink_vector(model, name, module)
                else:
                    self._shrink_linear(model, name, module, style)
        if unused and isinstance(self._plan, dict):
            raise InvalidValueError(f"tp_plan names {next(iter(unused))!r}, but the model has no such module")
        for name, module in experts.items():
            # Whatever else such a module keeps for each expert would be indexed by this rank's own numbers.
            plain = (layout := experts_layout(module)) and layout.routed and not layout.normed
            if reason := experts_obstacle(module) or (not plain and f"{type(module).__name__} is of its own kind"):
                warn(f"every rank holds all of the experts, because {reason}")
            else:
                self._shrink_experts(model, name, module)
        return Plan(tuple(dict.fromkeys(self._steps.values())), whole.skipped, self._dense)

    def wrap(self) -> None:
        """Once the pieces are loaded."""
        while self._wraps:
            self._wraps.pop()()

    def _add_up_gradients(self, model: Any, name: str, style: str) -> None:
        if style == "replicated_with_grad_allreduce":
            share_parameters(model.get_submodule(name), self._mesh)
        elif style == "mla_kv_a_proj":
            attention = model.get_submodule(name.rpartition(".")[0])
            share_last_outputs(attention, name.rpartition(".")[2], attention.qk_rope_head_dim, self._mesh)

    def _check_heads(self, config: Any, plan: dict[str, str]) -> None:
        if any(style == "colwise" and re.search("attn|attention", name) for name, style in plan.items()):
            counts = [getattr(config, name, None) or 0 for name in ("num_attention_heads", "num_key_value_heads")]
            if any(count % self._mesh.size() for count in counts):
                fitting = [ranks for ranks in range(1, counts[0] + 1) if not any(count % ranks for count in counts)]
                raise InvalidValueError(
                    f"{self._mesh.size()} ranks cannot share {counts[0]} attention heads and {counts[1] or counts[0]} "
                    f"key-value heads evenly; use {' or '.join(map(str, fitting))}"
                )

    def _source(self, key: str) -> str:
        if key not in self._sources:
            raise InvalidValueError(f"transformers converts {key} as it loads, so no rank can read only its own piece")
        return self._sources[key]

    def _narrow(self, key: str, span: range, dim: int) -> None:
        entry = self._dense[self._source(key)]
        self._dense[self._source(key)] = entry._replace(tensor=entry.tensor.narrowed(span, dim))

    def _shrink_vector(self, model: Any, name: str, values: Tensor) -> None:
        """One value for each head, such as attention sinks."""
        span, (owner, _, leaf) = own_span(len(values), self._mesh, "values"), name.rpartition(".")
        self._narrow(name, span, 0)
        model.get_submodule(owner).register_parameter(leaf, narrowed(values, span, 0))

    def _shrink_linear(self, model: Any, name: str, module: Any, style: LinearStyle) -> None:
        if (step := self._steps.get(name)) and step.source:  # only the packed layer knows where it can be cut
            (module,) = stand_ins(step, [module], empty_weight(step.format, step.dtype, "meta"))
        span, dim, columns = style._span(module, self._mesh), style.dim, {}
        shape, bias = (module.out_features, module.in_features), style._bias(module, span)
        if bias is not None and dim == OUTPUTS:
            self._narrow(f"{name}.bias", span, 0)
        if step and len(step.layers) > 1:
            raise InvalidValueError(f"its weight is shared by {' and '.join(step.layers)}")
        if step:
            layer: Any = step.source
            if not layer:
                layer = quantized_as_read(self._dense.pop(self._source(step.keys[0])).tensor, step.format, step.dtype)

            def read(_: Window) -> dict[str, Tensor]:
                weight, columns["own"] = layer.load_piece(span, dim)
                return weight.tensors

            cut = resized(step.format, len(span)) if dim == OUTPUTS else columns_format(step.format, span)
            self._steps[name] = Step(
                step.layers, cut, step.dtype, StoredLayer(cut, read, layer.origin), recipe=step.recipe
            )
        else:
            self._narrow(f"{name}.weight", span, dim + 2)
        empty = torch.empty(shape, dtype=module.weight.dtype, device="meta")
        model.set_submodule(name, dense_linear(narrowed(nn.Parameter(empty), span, dim), bias))

        def wrap() -> None:
            piece = model.get_submodule(name)
            style._wrap(piece, _twin(piece), shape, columns.get("own"), self._mesh)

        self._wraps.append(wrap)

    def _shrink_experts(self, model: Any, name: str, module: Any) -> None:
        count, transposed = len(module.down_proj), module.is_transposed
        span = own_span(count, self._mesh, f"experts in {name}")
        own = {key: step for key, step in self._steps.items() if key.rpartition(".")[0] == name}
        packed = any(step.source for step in own.values())
        for key, step in own.items():
            source = step.source.only(span) if isinstance(step.source, StoredStack) else None
            self._steps[key] = replace(step, format=replace(step.format, experts=len(span)), source=source)
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            module.register_parameter(leaf, narrowed(parameter, span, 0))
            merged = [file for file, entry in self._dense.items() if entry.converted and entry.key == f"{name}.{leaf}"]
            apart = {source: re.search(r"\.(\d+)\.\w+\.weight$", source) for source in merged}
            if not (apart and all(apart.values())) and not (packed and parameter.dim() == 3):
                self._narrow(f"{name}.{leaf}", span, 0)
            for other in (source for source, number in apart.items() if number and int(number[1]) not in span):
                del self._dense[other]  # transformers stacks whichever it is given
        module.num_experts = len(span)

        def wrap() -> None:
            loaded = model.get_submodule(name)  # packing it has put another in its place
            layer = ParallelExperts.replace(loaded, _twin(loaded), self._mesh)
            layer.span, layer.count, layer.is_transposed = span, count, transposed

        self._wraps.append(wrap)


def _matches(name: str, pattern: str) -> bool:
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _twin(module: nn.Module) -> nn.Module:
    """Takes over a module's contents, but for its hooks, so that the module itself can become their wrapper."""
    twin = copy.copy(module)
    hooks = {name: value for name, value in vars(nn.Module()).items() if "hook" in name}
    twin.__dict__.update(hooks)
    return twin
