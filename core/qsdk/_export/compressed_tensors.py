"""compressed-tensors, which vLLM and transformers read."""

import dataclasses
import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qsdk._calibration.budget import ENTRY_BYTES
from qsdk._checkpoints.layer import StoredWeight
from qsdk._checkpoints.readers.floats import FP8
from qsdk._checkpoints.stored import Stored
from qsdk._compat.transformers import is_conv1d, opens_without_weights
from qsdk._errors import InvalidValueError, warn
from qsdk._export.contents import Contents, decoded, lazy_group, matrix_of
from qsdk._export.folders import check_biases, write_folder
from qsdk._export.fused import fused_sets, sharing_scale
from qsdk._export.plain import NoExactForm, Plain, as_bytes, check_table, refusing
from qsdk._export.published import published
from qsdk._models.choosing import output_head
from qsdk._models.plan import Choice, Plan, Step
from qsdk._spec.format import FLOAT_DTYPES, Format, GroupedFormat, dtype_name, one_expert
from qsdk._spec.packing import ceil_div, pack_bits
from qsdk._spec.schemes import scheme_like
from qsdk._spec.tables import E2M1

NAME, DEFAULT_SCHEME = "compressed-tensors", "int4"
_BLOCK = 128  # the rows that share an FP8 scale, where any do
_CHOICES = ("int4", 128), ("int4", 64), ("int4", 32), ("int8", 128)  # for a budget: schemes and their groups
_FLOATS = "float-quantized"
_EXPERT = re.compile(r".*\.experts\.\d+\.\w+$")
_ALL_EXPERTS = f"re:{_EXPERT.pattern}"
_Parts = dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclasses.dataclass(frozen=True)
class _Form:
    format: str
    group_size: int
    weights: dict[str, Any]  # as a config's group has them
    parts: _Parts
    make: Callable[[Plain], dict[str, Tensor]]


def check_format(format: Format) -> None:
    _form(format, False, torch.float32)


def fit_plan(model: Any, plan: Plan) -> Plan:
    """Nothing is rounded that is written dense, and a scale that the file repeats is fitted for each of its groups."""
    steps, towers = [], _in_towers(model)
    for step in plan.steps:
        format: Any = step.format
        if towers.intersection(step.layers):
            continue
        if not format.experts and any(isinstance(model.get_submodule(name), nn.Embedding) for name in step.layers):
            warn(f"{NAME} holds {step.layers[0]} dense, so it is not quantized")
        elif format.table:
            steps.append(step)
        else:
            format = dataclasses.replace(format, group_size=math.gcd(format.group_size, format.shape[1]))
            steps.append(dataclasses.replace(step, format=format, recipe=None))
    return dataclasses.replace(plan, steps=tuple(_with_choices(steps, model.config.dtype)))


def _with_choices(steps: list[Step], dtype: torch.dtype) -> Iterator[Step]:
    """For a budget: what vLLM's kernels take. Layers that it joins choose together, and so do all experts."""
    bounds = {name: fused[0] for fused in fused_sets(step.layers[0] for step in steps) for name in fused}
    bounds |= {step.layers[0]: "experts" for step in steps if step.format.experts or _EXPERT.fullmatch(step.layers[0])}
    wholes, pinned_formats = dict[str, int](), dict[str, Format]()  # by bound: what divides all rows; the first pinned
    for step in steps:
        bound = bounds.setdefault(step.layers[0], step.layers[0])
        wholes[bound] = math.gcd(wholes.get(bound, 0), step.format.shape[1])
        if step.pinned:
            pinned_formats.setdefault(bound, step.format)
    for step in steps:
        bound = bounds[step.layers[0]]
        if pinned := step.format if step.pinned else pinned_formats.get(bound):
            formats = [dataclasses.replace(pinned, shape=step.format.shape, experts=step.format.experts)]
        else:
            own = (scheme_like(step.format, scheme, math.gcd(group, wholes[bound])) for scheme, group in _CHOICES)
            formats = list(dict.fromkeys(own))
        choices = tuple(Choice(format, _bytes_of(step, format, dtype)) for format in formats)
        yield dataclasses.replace(step, choices=choices, bound=bound)


def _bytes_of(step: Step, format: Format, dtype: torch.dtype) -> int:
    """At most. A stack comes apart into matrices, perhaps two for an expert, whose entries count too."""
    with refusing(step.layers[0], format, NAME, DEFAULT_SCHEME):
        parts = _form(one_expert(format), False, dtype).parts.values()
    nbytes = sum(math.prod(shape) * kind.itemsize for shape, kind in parts)
    if not format.experts:
        return nbytes
    return format.experts * (nbytes + 2 * len(parts) * (len(step.layers[0]) + 2 * ENTRY_BYTES))


def _in_towers(model: Any) -> set[str]:
    """The linear layers of a vision or audio tower. transformers cannot open some towers, such as SigLIP, packed."""
    if model.config.get_text_config() is model.config or not model.can_generate():
        return set()
    own = {*model.get_decoder().modules(), model.get_output_embeddings()}
    return {name for name, module in model.named_modules() if isinstance(module, nn.Linear) and module not in own}


def write(contents: Contents, folder: Path) -> None:
    model = contents.skeleton
    check_biases(contents)
    modules = dict(model.named_modules())
    tables = {name for name, module in modules.items() if isinstance(module, nn.Embedding)}
    if tables & contents.packed.keys() and model.config.dtype != torch.float32:
        kind = dtype_name(model.config.dtype)
        warn(f"the packed embedding is written dense, and so rounded to {kind}; --dtype fp32 keeps it exact")
    linears = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
    dense = tables | _in_towers(model)  # vLLM packs the tables of only some models
    for fused in fused_sets(linears) if contents.unpacked_by_adapter else ():
        if not contents.packed.keys() >= set(fused):  # an adapter has made some of them dense
            dense.update(fused)
    tensors, packed, names = published(decoded(contents, dense.__contains__))
    if not packed:
        raise InvalidValueError(f"no layer of this model is quantized; pass --quantize {DEFAULT_SCHEME}, or --to dense")
    forms, for_experts = {}, _group_of_experts(packed)
    for name, weight in packed.items():
        if weight.format.experts or is_conv1d(modules.get(name)):
            raise InvalidValueError(f"{name} is no linear layer, and {NAME} holds no other kind; use --to dense")
        with refusing(name, weight.format, NAME, DEFAULT_SCHEME):
            group = for_experts if _EXPERT.fullmatch(name) else None
            forms[name] = _form(weight.format, _in_blocks(weight), model.config.dtype, group)
    if not opens_without_weights(
        model, (name for name in linears if name in forms and "weight" not in forms[name].parts)
    ):
        warn(f"transformers cannot open a {type(model).__name__} in {NAME}; for it, use qsdk's format or --to dense")
    schemes = {name: _scheme(name, form) for name, form in forms.items()}
    _check_experts(schemes, tensors.keys() - contents.spare.keys())

    for fused in fused_sets((*linears, *packed)):
        _check_alike(fused, schemes)
        if fused[0] in forms and forms[fused[0]].weights["strategy"] == "tensor_group":
            packed |= sharing_scale({name: packed[name] for name in fused})
    for name, weight in packed.items():
        tensors |= _parts(name, names[name], weight, forms[name])

    # transformers looks for the model's own names, and vLLM for the file's.
    ignored = {known for name in linears if name not in packed for known in (name, names[name])}
    ignored |= {key.removesuffix(".weight") for key in tensors if key.endswith(".gate.weight") or key in contents.spare}
    ignored |= {name.removeprefix(f"{model.base_model_prefix}.") for name in ignored}  # as AutoModel has them
    groups = _groups(schemes, names, output_head(model))
    formats = {group["format"] for group in groups}
    record = {
        "quant_method": NAME,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(name for name in ignored if not name.endswith(".bias")),
    }
    write_folder(contents, tensors, record, folder)


def _group_of_experts(packed: Mapping[str, StoredWeight]) -> int | None:
    """Of integers. All experts need one, though a short row has a smaller one. None if each row is a single group."""
    formats: list[Any] = [weight.format for name, weight in packed.items() if _EXPERT.fullmatch(name)]
    if not all(isinstance(each, GroupedFormat) and not (each.table or each.float_codes) for each in formats):
        return None
    if all(each.group_size >= each.shape[1] for each in formats):
        return None
    return math.gcd(*(size for each in formats for size in (each.group_size, each.shape[1])))


def _scheme(name: str, form: _Form) -> dict[str, Any]:
    scheme: dict[str, Any] = {"format": form.format, "weights": form.weights}
    if form.format == _FLOATS and _EXPERT.fullmatch(name):  # vLLM has no kernel for these with 16-bit inputs
        in_blocks = form.weights["strategy"] == "block"
        strategy = {"strategy": "group", "group_size": _BLOCK} if in_blocks else {"strategy": "token"}
        scheme["input_activations"] = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True, **strategy}
    return scheme


def _groups(schemes: Mapping[str, Any], names: Mapping[str, str], head: str | None) -> list[dict[str, Any]]:
    """Each scheme with its targets."""
    layers = defaultdict[str, list[str]](list)
    for name, scheme in schemes.items():
        layers[json.dumps(scheme)].append(name)

    def targets(name: str) -> tuple[str, ...]:
        if name == head:  # in vLLM it is no Linear, and may lie within a language model
            return name, names[name], f"re:(.*\\.)?{name.rpartition('.')[2]}$"
        if len(layers) == 1:
            return ("Linear",)
        return (_ALL_EXPERTS,) if _EXPERT.fullmatch(name) else (name, names[name])

    return [
        json.loads(text) | {"targets": list(dict.fromkeys(target for name in own for target in targets(name)))}
        for text, own in layers.items()
    ]


def _check_alike(fused: list[str], schemes: Mapping[str, Any]) -> None:
    if any(schemes.get(name) != schemes.get(fused[0]) for name in fused):
        raise InvalidValueError(
            f"vLLM joins {', '.join(fused)} into one matrix, so they need one scheme; "
            f"--quantize {DEFAULT_SCHEME} gives them one, and --layer must name them all"
        )


def _check_experts(schemes: Mapping[str, Any], dense: Iterable[str]) -> None:
    """transformers decodes them all by one scheme, with no zero points, and may then be wrong without a word."""
    own = [scheme for name, scheme in schemes.items() if _EXPERT.fullmatch(name)]
    some_dense = any(_EXPERT.fullmatch(key.removesuffix(".weight")) for key in dense)
    if some_dense or not all(scheme == own[0] and scheme["weights"]["symmetric"] for scheme in own):
        way_out = f"--quantize {DEFAULT_SCHEME} gives them one"
        raise InvalidValueError(f"the readers of {NAME} need one symmetric scheme for all experts; {way_out}")


def _parts(name: str, saved_as: str, weight: StoredWeight, form: _Form) -> dict[str, Stored]:
    def make() -> dict[str, Tensor]:
        with refusing(name, weight.format, NAME, DEFAULT_SCHEME):
            parts = form.make(Plain(matrix_of(weight), form.group_size))
        return {f"{saved_as}.{part}": tensor for part, tensor in parts.items()}

    return lazy_group({f"{saved_as}.{part}": like for part, like in form.parts.items()}, make)


def _in_blocks(weight: StoredWeight) -> bool:
    """Whether it is FP8 with a scale for each square block, of which qsdk keeps a copy in every row."""
    format = weight.format
    if not (isinstance(format, GroupedFormat) and format.float_codes and format.group_size == _BLOCK):
        return False
    scales = Plain(matrix_of(weight), _BLOCK).stored("scales")
    return torch.equal(scales[::_BLOCK].repeat_interleave(_BLOCK, 0)[: len(scales)], scales)


def _form(format: Format, in_blocks: bool, dtype: torch.dtype, group: int | None = None) -> _Form:
    if not isinstance(format, GroupedFormat) or format.offsets or format.lattice:
        raise NoExactForm("that has no offsets, lattices or codebooks")
    (n, k), kept = format.shape, format.scale_type in map(dtype_name, FLOAT_DTYPES) and not format.super_size
    # Its readers want whole groups, so the scales of a row that ends in a short one are repeated.
    size = format.group_size if in_blocks else group or math.gcd(format.group_size, k)
    # An expert is decoded in the type of its scales, so a float32 model has those in float32.
    scale_type = getattr(torch, format.scale_type) if kept and dtype != torch.float32 else torch.float32
    scales = (ceil_div(n, _BLOCK) if in_blocks else n, ceil_div(k, size)), scale_type
    strategy: Any = {"strategy": "channel"} if size == k and not group else {"strategy": "group", "group_size": size}
    if format.table:
        return _fp4_form(format)
    if format.float_codes:
        strategy = {"strategy": "block", "block_structure": [_BLOCK, _BLOCK]} if in_blocks else strategy
        parts: _Parts = {"weight": ((n, k), FP8), "weight_scale": scales}
        weights = {"type": "float", "num_bits": 8, "symmetric": True, **strategy}
        return _Form(_FLOATS, size, weights, parts, functools.partial(_fp8, _BLOCK if in_blocks else 1))
    symmetric = not format.zeros and format.zero_point == 2 ** (format.bits - 1)
    parts = {"weight_packed": ((n, ceil_div(k * format.bits, 32)), torch.int32), "weight_scale": scales}
    parts["weight_shape"] = (2,), torch.int64
    if not symmetric:
        parts["weight_zero_point"] = (ceil_div(n * format.bits, 32), k // size), torch.int32
    weights = {"type": "int", "num_bits": format.bits, "symmetric": symmetric, **strategy}
    return _Form("pack-quantized", size, weights, parts, functools.partial(_integers, symmetric))


def _fp4_form(format: GroupedFormat) -> _Form:
    (n, k), size = format.shape, {"mxfp4": 32, "nvfp4": 16}.get(format.scheme)
    if not size:
        raise NoExactForm("the only tables there are those of mxfp4 and nvfp4")
    if k % size or format.group_size % size:
        raise NoExactForm(f"there its rows must be whole groups of {size}")
    kind = torch.uint8 if format.scheme == "mxfp4" else FP8
    parts: _Parts = {"weight_packed": ((n, k // 2), torch.uint8), "weight_scale": ((n, k // size), kind)}
    parts |= {"weight_global_scale": ((1,), torch.float32)} if kind == FP8 else {}
    weights = {"type": "float", "num_bits": 4, "symmetric": True, "group_size": size, "scale_dtype": str(kind)}
    weights["strategy"] = "tensor_group" if kind == FP8 else "group"
    return _Form(f"{format.scheme}-pack-quantized", size, weights, parts, _fp4)


def _stream(fields: Tensor, bits: int) -> Tensor:
    return pack_bits(fields, bits)[:, : ceil_div(fields.shape[1] * bits, 32)]


def _integers(symmetric: bool, plain: Plain) -> dict[str, Tensor]:
    bits, zeros = plain.format.bits, plain.zeros()
    if zeros.max() >= 2**bits:
        raise NoExactForm("a zero point lies beyond its codes")
    parts = {"weight_packed": plain.words(), "weight_scale": plain.reals("scales")}
    parts["weight_shape"] = torch.tensor(plain.format.shape, device="cpu")
    return parts | ({} if symmetric else {"weight_zero_point": _stream(zeros.T, bits).T})


def _fp8(height: int, plain: Plain) -> dict[str, Tensor]:
    codes = as_bytes(plain.words()).view(FP8)[:, : plain.format.shape[1]]
    return {"weight": codes, "weight_scale": plain.reals("scales")[::height]}


def _fp4(plain: Plain) -> dict[str, Tensor]:
    check_table(plain.weight, E2M1)
    codes, scales = as_bytes(plain.words()), plain.stored("scales")
    if not plain.format.super_size:
        return {"weight_packed": codes, "weight_scale": scales}
    if len(wide := plain.stored("super_scales").unique()) > 1:
        raise NoExactForm("it was joined from weights that each had a scale of their own")
    return {"weight_packed": codes, "weight_scale": scales.view(FP8), "weight_global_scale": 1 / wide}
