import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
import typer

from qsdk._checkpoints.damage import find_damage
from qsdk._checkpoints.reading import open_model
from qsdk._cli.options import BackendOption, GgufOption, ModelArgument, select
from qsdk._cli.output import JsonFlag, print_json, print_table
from qsdk._dispatch.choice import choose
from qsdk._dispatch.selection import current, default_device
from qsdk._errors import CheckpointError, plain
from qsdk._integrations.transformers.building import build_model
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._models.matching import plan_loading
from qsdk._ops import usual_operator
from qsdk._spec.format import Format, dtype_name
from qsdk._spec.weight import empty_weight

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def inspect(
    path: ModelArgument, backend: BackendOption = None, gguf_file: GgufOption = None, json: JsonFlag = False
) -> None:
    """Show a checkpoint's format, size and kernels, and what is wrong with it. Exits with 1 if anything is."""
    select(backend)
    found: list[CheckpointError] = []
    checkpoint = open_model(path, found.append, gguf_file=gguf_file)
    warnings, masks = list(checkpoint.warnings), {name for name in checkpoint.dense if "mask" in name}
    try:
        model, _ = build_model(checkpoint, checkpoint.dtype)
        plan = plan_loading(model, checkpoint, TransformersNames(model), found.append)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        masks = {name for name, entry in plan.dense.items() if entry.key not in parameters}
    except CheckpointError as error:
        found.append(error)
    except ImportError as error:
        warnings.append(f"tensors were not checked against config.json: {error}")
    find_damage(checkpoint, masks, found.append)
    problems = list(dict.fromkeys(map(str, found)))

    layers = [_layer(name, layer.format, checkpoint.dtype) for name, layer in checkpoint.layers.items()]
    packed, weights = sum(row["bytes"] for row in layers), sum(math.prod(row["shape"]) for row in layers)
    dense = sum(
        math.prod(t.shape) * (checkpoint.dtype if t.is_floating_point() else t.dtype).itemsize
        for t in checkpoint.dense.values()
    )
    report = {
        "path": str(checkpoint.where),
        "format": checkpoint.method,
        "adapter": checkpoint.adapter and str(checkpoint.adapter),
        "dtype": dtype_name(checkpoint.dtype),
        "file_bytes": checkpoint.file_bytes,
        "memory_bytes": packed + dense,
        "quantized_bytes": packed,
        "bits_per_weight": round(8 * packed / weights, 3) if weights else None,
        "calibration": checkpoint.calibration or None,
        "layers": layers,
        "notes": [f"its scheme also quantizes {what}; qsdk does not" for what in checkpoint.left_as_floats],
        "problems": problems,
        "warnings": warnings,
    }
    (print_json if json else _print)(report)
    if problems:
        raise typer.Exit(1)


def _layer(name: str, format: Format, dtype: torch.dtype) -> dict[str, Any]:
    operator, weight = usual_operator(format), empty_weight(format, dtype, "meta")
    few, many = (choose(operator, format, dtype, rows, default_device(), current()).explanation for rows in (1, 512))
    return {
        "name": name,
        "format": str(format),
        "shape": list(format.sizes),
        "bytes": weight.nbytes,
        "bits_per_weight": round(weight.bits_per_weight, 3),
        "one_row": {"backend": few.backend, "kernel": few.kernel},
        "many_rows": {"backend": many.backend, "kernel": many.kernel},
        "declined": {**many.declined, **few.declined},
    }


def _print(report: dict[str, Any]) -> None:
    bits = f", {report['bits_per_weight']:.2f} bits a weight" if report["layers"] else ""
    print(plain(f"{report['path']}\nformat: {report['format']}, {len(report['layers'])} quantized layers{bits}"))
    print(
        f"memory: {report['memory_bytes'] / 1e6:.1f} MB in {report['dtype']}, "
        f"from {report['file_bytes'] / 1e6:.1f} MB on disk"
    )
    if report["adapter"]:
        print(plain(f"adapter: {report['adapter']}"))
    if how := report["calibration"]:
        budget = f", within {how['bits']:.4g} bits a weight" if isinstance(how["bits"], float) else ""
        print(plain(f"calibration: {how['calibration']}, seed {how['seed']}{budget}"))
    if report["layers"]:
        print_table(("layers", "count", "format", "bits", "one row", "many rows"), _summed_up(report["layers"]))
    declined = (f"{name} declined: {why}" for row in report["layers"] for name, why in row["declined"].items())
    notes = [
        *dict.fromkeys(declined),
        *(f"{kind}: {text}" for kind in ("note", "warning") for text in report[f"{kind}s"]),
    ]
    print(plain("\n".join([*notes, *([f"problem: {text}" for text in report["problems"]] or ["No problems found."])])))


def _summed_up(layers: list[dict[str, Any]]) -> Iterator[tuple[object, ...]]:
    """A row for the layers that differ only in their block. It lists the blocks, unless it is for them all."""
    kinds: dict[str, dict[tuple[str, ...], list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in layers:
        served = (" ".join(row[rows].values()) for rows in ("one_row", "many_rows"))
        cells = (row["format"], f"{row['bits_per_weight']:.2f}", *served)
        kinds[_INDEX.sub("*", row["name"])][cells].append("".join(_INDEX.findall(row["name"])[:1]))
    for name, alike in kinds.items():
        for cells, blocks in alike.items():
            listed = "{" + ",".join(sorted(set(blocks), key=lambda index: (len(index), index))) + "}"
            yield name if len(alike) == 1 else name.replace("*", listed, 1), len(blocks), *cells
