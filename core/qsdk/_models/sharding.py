"""`load_pretrained(tp_plan=...)`: shrinks the empty model to this rank's pieces, so that only those are read."""

from __future__ import annotations

import copy
import fnmatch
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Replicate

from qsdk._checkpoints.layer import StoredLayer, StoredStack, Window
from qsdk._checkpoints.stored import Stored, blaming
from qsdk._dispatch.selection import default_device
from qsdk._errors import InvalidTypeError, InvalidValueError, QsdkError, unknown
from qsdk._models.experts import experts_obstacle, is_experts
from qsdk._models.on_load import OnLoad
from qsdk._models.skeleton import Fit
from qsdk._parallel.layers import ParallelExperts, own_span
from qsdk._parallel.styles import ColwiseParallel, LinearStyle, RowwiseParallel, dense_linear, is_plain_linear, narrowed
from qsdk._spec.quantizer import quantize
from qsdk._spec.slicing import OUTPUTS, columns_format, cut_stored_columns
from qsdk._spec.weight import QuantizedWeight, empty_weight, resized
from qsdk.nn import QuantizedLinear
from qsdk.nn._experts import QuantizedExperts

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

    def shrink(self, model: Any, fit: Fit, on_load: OnLoad | None) -> None:
        plan: dict[str, str] = self._plan if isinstance(self._plan, dict) else model.tp_plan or {}
        experts = {name: m for name, m in model.named_modules() if is_experts(m) or isinstance(m, QuantizedExperts)}
        if not plan and not experts:
            raise InvalidValueError(f"{type(model).__name__} has no tensor-parallel plan; pass tp_plan a dict")
        for name in set(plan.values()) - STYLES.keys():
            raise unknown("tensor-parallel style", name, STYLES)
        self._check_heads(model.config.get_text_config(), plan)
        tied = {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair}
        unused = Counter(pattern for pattern, style in plan.items() if STYLES[style])
        for name, module in [*model.named_modules(), *model.named_parameters()]:
            pattern = next((p for p in plan if _matches(name, p)), None)
            unused.pop(pattern, None)  # type: ignore[arg-type]
            if pattern is None or not (style := STYLES[plan[pattern]]):
                continue
            if style.layouts == (Replicate(), Replicate()) and (name in tied or self._is_odd_head(model, module)):
                continue  # it may stay whole, and a piece of a tied head would be a second copy of the embedding's
            try:
                if isinstance(module, nn.Parameter) and module.dim() == 1 and plan[pattern] == "colwise":
                    self._shrink_vector(model, name, module, fit)
                else:
                    self._shrink_linear(model, name, module, style, fit, on_load)
            except QsdkError as error:
                raise type(error)(f"cannot shard {name}: {error}") from None
        if unused and isinstance(self._plan, dict):
            raise InvalidValueError(f"tp_plan names {next(iter(unused))!r}, but the model has no such module")
        for name, module in experts.items():
            # Whatever else such a module keeps for each expert would be indexed by this rank's own numbers.
            if reason := is_experts(module) and experts_obstacle(module):
                warnings.warn(f"every rank holds all of the experts, because {reason}", stacklevel=2)
            else:
                self._shrink_experts(model, name, module, fit, on_load)

    def wrap(self) -> None:
        """Once the pieces are loaded."""
        while self._wraps:
            self._wraps.pop()()

    def _check_heads(self, config: Any, plan: dict[str, str]) -> None:
        if any(style == "colwise" and re.search("attn|attention", name) for name, style in plan.items()):
            counts = [getattr(config, name, None) or 0 for name in ("num_attention_heads", "num_key_value_heads")]
            if any(count % self._mesh.size() for count in counts):
                fitting = [ranks for ranks in range(1, counts[0] + 1) if not any(count % ranks for count in counts)]
                raise InvalidValueError(
                    f"{self._mesh.size()} ranks cannot share {counts[0]} attention heads and {counts[1] or counts[0]} "
                    f"key-value heads evenly; use {' or '.join(map(str, fitting))}"
                )

    def _is_odd_head(self, model: Any, module: Any) -> bool:
        return module is model.get_output_embeddings() and not is_plain_linear(module)

    def _shrink_vector(self, model: Any, name: str, values: Tensor, fit: Fit) -> None:
        """One value for each head, such as attention sinks."""
        span, (owner, _, leaf) = own_span(len(values), self._mesh, "values"), name.rpartition(".")
        _narrow(fit, name, span, 0)
        model.get_submodule(owner).register_parameter(leaf, narrowed(values, span, 0))

    def _shrink_linear(
        self, model: Any, name: str, module: Any, style: LinearStyle, fit: Fit, on_load: OnLoad | None
    ) -> None:
        span, dim, columns = style._span(module, self._mesh), style.dim, {}
        shape, bias = (module.out_features, module.in_features), style._bias(module, span)
        if bias is not None and dim == OUTPUTS:
            _narrow(fit, f"{name}.bias", span, 0)
        layer = fit.packed.get(name)
        if on_load and (format := on_load.hand_over(f"{name}.weight")):
            layer = _quantized_as_read(fit.state.pop(_source(fit, f"{name}.weight")), format, module.weight.dtype)
        piece: nn.Module
        if isinstance(layer, StoredLayer):

            def load() -> QuantizedWeight:
                weight, columns["own"] = layer.load_piece(span, dim)
                return weight

            cut = resized(layer.format, len(span)) if dim == OUTPUTS else columns_format(layer.format, span)
            piece = QuantizedLinear.from_qweight(empty_weight(cut, module.weight.dtype, "meta"), bias)
            fit.offer(name, cut, load, layer.origin)
        else:
            _narrow(fit, f"{name}.weight", span, dim + 2)
            piece = dense_linear(narrowed(module.weight, span, dim), bias)
        model.set_submodule(name, piece)
        self._wraps.append(lambda: style._wrap(piece, _twin(piece), shape, columns.get("own"), self._mesh))

    def _shrink_experts(self, model: Any, name: str, module: Any, fit: Fit, on_load: OnLoad | None) -> None:
        count = module.num_experts if isinstance(module, QuantizedExperts) else len(module.down_proj)
        span = own_span(count, self._mesh, f"experts in {name}")
        for leaf, parameter in list(module.named_parameters(recurse=False)):
            key = f"{name}.{leaf}"
            module.register_parameter(leaf, narrowed(parameter, span, 0))
            if on_load:
                on_load.keep_experts(key, len(span))
            apart = {source: re.search(r"\.(\d+)\.\w+\.weight$", source) for source in fit.merged.get(key, ())}
            if not apart or not all(apart.values()):
                _narrow(fit, key, span, 0)
            for source in (source for source, number in apart.items() if number and int(number[1]) not in span):
                del fit.state[source]  # transformers stacks whichever it is given
        for leaf, _ in list(module.named_children()):
            if isinstance(stack := fit.packed.get(f"{name}.{leaf}"), StoredStack):
                own = stack.only(span)
                module.hold(leaf, empty_weight(own.format, getattr(module, leaf).qweight.dtype, "meta"))
                fit.offer(f"{name}.{leaf}", own.format, lambda own=own: own.load(torch.float32), own.origin)  # type: ignore[misc]
        module.num_experts = len(span)

        def wrap() -> None:
            loaded = model.get_submodule(name)  # quantizing it on load has put another in its place
            ParallelExperts.replace(loaded, _twin(loaded), self._mesh).span = span

        self._wraps.append(wrap)


def _matches(name: str, pattern: str) -> bool:
    return name.count(".") == pattern.count(".") and fnmatch.fnmatchcase(name, pattern)


def _twin(module: nn.Module) -> nn.Module:
    """Takes over a module's contents, but for its hooks, so that the module itself can become their wrapper."""
    twin = copy.copy(module)
    hooks = {name: value for name, value in vars(nn.Module()).items() if "hook" in name}
    twin.__dict__.update(hooks)
    return twin


def _source(fit: Fit, key: str) -> str:
    if key not in fit.sources:
        raise InvalidValueError(f"transformers converts {key} as it loads, so no rank can read only its own piece")
    return fit.sources[key]


def _narrow(fit: Fit, key: str, span: range, dim: int) -> None:
    fit.state[_source(fit, key)] = fit.state[_source(fit, key)].narrowed(span, dim)


def _quantized_as_read(dense: Stored, format: Any, dtype: torch.dtype) -> StoredLayer:
    """A window holds whole groups, so it gets the codes that one process would choose."""

    def read(window: Window) -> dict[str, Tensor]:
        size = format.group_size
        groups = window.entries(size)
        wide = slice(groups.start * size, min(groups.stop * size, format.shape[1]))
        with blaming(f"{dense.file}: tensor {dense.name}"):
            weight = quantize(
                dense.block(window.rows, wide).to(dtype), format.scheme, group_size=size, symmetric=not format.zeros
            )
        if wide != window.columns:  # one group is the whole row
            weight = cut_stored_columns(weight, range(window.columns.start, window.columns.stop))
        return weight.tensors

    return StoredLayer(format, read, dense)
