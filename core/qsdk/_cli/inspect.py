import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer

from qsdk._checkpoints.damage import find_damage
from qsdk._checkpoints.reading import open_model
from qsdk._cli.options import BackendOption, CacheDtypeOption, GgufOption, ModelArgument, select
from qsdk._cli.output import JsonFlag, print_json, print_table
from qsdk._dispatch.choice import choose
from qsdk._dispatch.selection import current, default_device
from qsdk._errors import CheckpointError, plain
from qsdk._integrations.transformers.building import build_model
from qsdk._integrations.transformers.names import TransformersNames
from qsdk._llm.forecast import forecast
from qsdk._llm.starting import engine_options
from qsdk._models.matching import plan_loading
from qsdk._ops import usual_operator
from qsdk._spec.format import Format, dtype_name
from qsdk._spec.weight import empty_weight

_CONTEXT = "Give the memory for a request of this many tokens. [default: 4096, or the model's if that is less]"
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


def inspect(
    path: ModelArgument,
    context: Annotated[int | None, typer.Option(min=2, help=_CONTEXT)] = None,
    kv_cache_dtype: CacheDtypeOption = "auto",
    backend: BackendOption = None,
    gguf_file: GgufOption = None,
    json: JsonFlag = False,
) -> None:
    """Show a checkpoint's format, memory and kernels, and what is wrong with it. Exits with 1 if anything is."""
    options, built = engine_options(context, 1, None, kv_cache_dtype, None, 0, 0), None
    select(backend)
    found: list[CheckpointError] = []
    checkpoint = open_model(path, found.append, gguf_file=gguf_file)
    warnings, masks = list(checkpoint.warnings), {name for name in checkpoint.dense if "mask" in name}
    try:
        model, _ = build_model(checkpoint, checkpoint.dtype)
        plan = plan_loading(model, checkpoint, TransformersNames(model), found.append)
        parameters = dict(model.named_parameters(remove_duplicate=False))
        masks = {name for name, entry in plan.dense.items() if entry.key not in parameters}
        built = None if found else (model, plan)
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
    engine = dataclasses.asdict(forecast(checkpoint, built, options, default_device()))
    engine["memory_bytes"] = packed + dense + engine["cache_bytes"] + engine["state_bytes"] if engine["runs"] else None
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
        "engine": engine,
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
    print(plain("\n".join(_of_engine(report["engine"]))))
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


def _of_engine(engine: dict[str, Any]) -> Iterator[str]:
    if not engine["runs"]:
        yield f"engine: no, because {engine['reason']}"
        return
    total, cache, state, experts = (
        f"{engine[f'{n}_bytes'] / 1e6:.1f} MB" for n in ("memory", "cache", "state", "mapped_expert")
    )
    yield f"engine: yes, in {total} at a context of {engine['context']:,} tokens"
    yield f"  each request: {cache} of cache" + f", and {state} of recurrent state" * bool(engine["state_bytes"])
    if engine["mapped_expert_bytes"]:
        yield f"  it also runs in less, since {experts} of experts are read from their file when they are chosen"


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
