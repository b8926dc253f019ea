"""An adapter has learned to make up for its base's rounding, so it is saved with how that base was quantized.

Plain rounding is recorded by its options. Other weights, such as calibrated ones, cannot be made again, and are saved.
"""

import dataclasses
import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from qsdk._checkpoints.files import BASE_RECORD, BASE_WEIGHTS
from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.reading import open_saved
from qsdk._checkpoints.settings import Settings
from qsdk._checkpoints.stored import blaming, read_json
from qsdk._compat.transformers import experts_layout, is_conv1d
from qsdk._errors import CheckpointError
from qsdk._files import staged, write_text
from qsdk._models.plan import Plan, Recipe, Step
from qsdk._models.unpacking import STACK_ORIGINS
from qsdk._ops import is_sharded
from qsdk._ops.quantizer import quantize_as
from qsdk._spec.format import FLOAT_DTYPES, VERSION, Format, dtype_name
from qsdk._spec.schemes import scheme_format
from qsdk._spec.state import HEADER, header_tensor
from qsdk._spec.weight import QuantizedWeight, empty_weight, in_spec_layout
from qsdk.nn._packed import CHECKPOINT, UNREPEATABLE, Origin, PackedModule

# Parts of a module's name that peft, torch or tensor parallelism put there.
_WRAPPER = re.compile(r"base_layer|original_module|token_adapter|piece_\d+_of_\d+|_orig_mod|_\w+_wrapped_module")


def write_record(model: nn.Module, options: Mapping[str, Any], folder: Path) -> None:
    """`options` tell the base from other weights of its name. A base that is just its checkpoint needs no record."""
    layers, saved, tensors = defaultdict[str, list[str]](list), dict[object, str](), dict[str, Tensor]()
    for name, (origin, layer) in dict(_origins(model)).items():
        if origin == UNREPEATABLE and _is_at_hand(layer):
            if (header := getattr(layer, HEADER)) not in saved:  # tied layers share it
                saved[header] = name
                tensors |= _tensors(name, layer.qweight)
            origin = {"saved_as": saved[header]}
        if origin != CHECKPOINT:
            layers[json.dumps(origin if isinstance(origin, dict) else {"saved_as": name})].append(name)

    if tensors:
        with staged(folder / BASE_WEIGHTS) as draft:
            save_file(tensors, draft)
    else:
        (folder / BASE_WEIGHTS).unlink(missing_ok=True)
    if not (layers or options):
        (folder / BASE_RECORD).unlink(missing_ok=True)
        return
    groups = [json.loads(origin) | {"layers": names} for origin, names in layers.items()]
    record = {"format_version": VERSION, "options": options, "groups": groups}
    write_text(folder / BASE_RECORD, json.dumps(record, indent=2) + "\n")


def _origins(model: nn.Module) -> Iterator[tuple[str, tuple[Origin, Any]]]:
    """By the name that each layer had before it was wrapped. One that has turned dense still has its packed values."""
    for wrapped, module in model.named_modules(remove_duplicate=False):
        parts = [part for part in wrapped.split(".") if not _WRAPPER.fullmatch(part)]
        if "modules_to_save" in parts:  # a copy, which the adapter holds
            continue
        name = ".".join(parts)
        if origin := getattr(module, "_origin", None):
            yield name, (origin, module)
        for stack, origin in vars(module).get(STACK_ORIGINS, {}).items():
            yield f"{name}.{stack}", (origin, module)


def _is_at_hand(layer: Any) -> bool:
    if not isinstance(layer, PackedModule):
        return False
    header = getattr(layer, HEADER)
    return not (header.is_meta or is_sharded(header))


def _tensors(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    weight = in_spec_layout(weight).to("cpu")
    parts = {**weight.tensors, HEADER: header_tensor(weight.format.as_saved(), weight.device)}
    return {f"{name}.{part}": tensor.detach() for part, tensor in parts.items()}


def read_record(file: Path) -> dict[str, Recipe | StoredWeight]:
    """For each layer, how to round it, or its saved weight."""
    record = Settings(read_json(file), file)
    record.integer("format_version", among=(VERSION,))
    if not isinstance(groups := record.get("groups"), list):
        raise record.invalid("groups", groups, "a list")
    weights = file.with_name(BASE_WEIGHTS)
    saved = open_saved([weights], {"quant_method": "qsdk"}).layers if weights.exists() else {}
    found: dict[str, Recipe | StoredWeight] = {}
    for group in (Settings(values, f"{file}: a group") for values in groups):
        if not (isinstance(names := group.get("layers"), list) and all(isinstance(name, str) for name in names)):
            raise group.invalid("layers", names, "a list of names")
        if (name := group.get("saved_as")) is None:
            dtype = group.word("dtype", among=list(map(dtype_name, FLOAT_DTYPES)))
            recipe = Recipe(group.get("scheme"), group.get("group_size"), group.flag("symmetric"), dtype)
            found |= dict.fromkeys(names, recipe)
        elif str(name) in saved:
            found |= dict.fromkeys(names, saved[name])
        else:
            raise CheckpointError(
                f"the adapter was trained on a weight of {name} that cannot be made again, and {weights} lacks it; "
                "load the base that it was trained on, and call its load_adapter"
            )
    return found


def plan_as_recorded(model: nn.Module, record: Mapping[str, Recipe | StoredWeight], file: Path) -> Plan:
    """For a model in which the record's layers are dense."""
    modules = dict(model.named_modules(remove_duplicate=False))
    parameters = dict(model.named_parameters(remove_duplicate=False))
    steps: dict[object, Step] = {}
    for name, source in record.items():
        layout = experts_layout(modules.get(name.rpartition(".")[0]))
        if (dense := parameters.get(name if layout else f"{name}.weight")) is None:
            raise CheckpointError(f"{file} names {name}, which this {type(model).__name__} does not have")
        transposed = layout.transposed if layout else is_conv1d(modules[name])
        with blaming(f"{file}: layer {name}"):
            step = _step(name, dense, transposed, source)
        shared = id(dense), transposed, source if isinstance(source, Recipe) else id(source)
        earlier = steps[shared].layers if shared in steps else ()
        steps[shared] = dataclasses.replace(step, layers=(*earlier, name))
    return Plan(tuple(steps.values()))


def _step(name: str, dense: Tensor, transposed: bool, source: Recipe | StoredWeight) -> Step:
    *experts, n, k = sizes = (dense.mT if transposed else dense).shape
    if isinstance(source, Recipe):
        format: Format = scheme_format((n, k), source.scheme, source.group_size, source.symmetric)
        format = dataclasses.replace(format, experts=sum(experts))
        packer = functools.partial(_rounded, getattr(torch, source.dtype))
        return Step((name,), format, dense.dtype, transposed=transposed, recipe=source, packer=packer)
    if source.format.sizes != sizes:
        raise source.origin.error(f"holds a weight of shape {list(source.format.sizes)}, not {list(sizes)}")
    return Step((name,), source.format, dense.dtype, transposed=transposed, packer=functools.partial(_saved, source))


def _rounded(dtype: torch.dtype, dense: Tensor, format: Format) -> QuantizedWeight:
    return quantize_as(dense.to(dtype), format).to(dense.dtype)


def _saved(source: StoredWeight, dense: Tensor, format: Format) -> QuantizedWeight:
    if dense.is_meta:
        return empty_weight(format, dense.dtype, dense.device)
    return source.load(dense.dtype).to(dense.device)
