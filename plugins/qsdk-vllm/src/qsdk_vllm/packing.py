"""From the copies that a model made into a weight, to packed layers that hold only this rank's slices."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.distributed import tensor_model_parallel_all_gather as all_gather

import qsdk
from qsdk_vllm.deferred import Axis, Deferred, Source, Target
from qsdk_vllm.releases import UnsupportedError

_ZERO = -1  # as an output's place among those of the parts


class Projection(nn.Module):
    """A layer's product on this rank. It has several parts if projections that vLLM joins differ in their format.

    places: for each output, which of the parts' outputs it is.
    gathers: the parts take all ranks' columns. They then give only some of the outputs, and zeros for the rest.
    """

    order: Tensor | None

    def __init__(self, parts: list[nn.Module], count: int, places: Tensor, gathers: bool) -> None:
        super().__init__()
        self.parts, self.gathers = nn.ModuleList(parts), gathers
        places = places.masked_fill(places == _ZERO, count)
        in_order = len(places) >= count and torch.equal(places, torch.arange(len(places)).clamp(max=count))
        self.padding = len(places) - count if in_order else 1
        self.register_buffer("order", None if in_order else places, persistent=False)

    def forward(self, x: Tensor, *experts: Tensor) -> Tensor:
        if self.gathers:
            x = all_gather(x.contiguous())
        outputs = [part(x, *experts) for part in self.parts]
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        if self.padding:
            out = F.pad(out, (0, self.padding))
        return out if self.order is None else out.index_select(-1, self.order)


@dataclasses.dataclass(frozen=True)
class Slice:
    """Some rows of one of the checkpoint's packed weights."""

    weight: Any  # qsdk's lazy one
    expert: int | None  # of that weight
    rows: Tensor
    columns: range
    outputs: Tensor  # of the layer, one for each row

    @property
    def is_cut_inexactly(self) -> bool:
        return len(self.columns) < self.weight.format.shape[1] and not self.weight.splits_columns

    def by_rows(self, rank: int, ranks: int) -> "Slice":
        """Another share of the same layer: all of the columns, and some of the rows."""
        n, k = self.weight.format.shape
        cuts = [self.weight.rows_around(range(n * each // ranks, n)).start for each in range(ranks)] + [n]
        own = (self.rows >= cuts[rank]) & (self.rows < cuts[rank + 1])
        return Slice(self.weight, self.expert, self.rows[own], range(k), self.outputs[own])

    def read(self) -> tuple[qsdk.QuantizedWeight, Tensor]:
        """With the place of each of `rows` in it, since a codebook may come with some of its neighbours."""
        if self.weight.format.kind != "codebook":
            return self.weight.read(self.rows.tolist(), self.columns, self.expert), torch.arange(len(self.rows))
        run = self.weight.rows_around(Axis(None, self.rows).around)
        return self.weight.read(run, self.columns, self.expert), self.rows - run.start


class Band(NamedTuple):
    """Some of a layer's outputs. In a mixture they are the same ones of every expert."""

    weight: qsdk.QuantizedWeight
    outputs: Tensor
    rows: Tensor  # of the weight, one for each output


def pack(target: Target) -> Projection | None:
    """None if the weight is better held dense, as vLLM holds any other."""
    slices, dense_rows = _slices(target)
    is_stack = len(target.shape) == 3
    if not slices or (is_stack and (dense_rows.any() or any(len(own) != target.shape[0] for own in slices))):
        return None
    if gathers := any(each.is_cut_inexactly for own in slices for each in own):
        slices = _shared_by_rows(slices, target)
    parts, count, places = list[nn.Module](), 0, torch.full(target.shape[-2:-1], _ZERO)
    for band in _joined([_band(own, is_stack) for own in slices]):
        weight = band.weight.to(target.device, target.dtype)
        parts.append((qsdk.nn.QuantizedStack if is_stack else qsdk.nn.QuantizedLinear).from_qweight(weight))
        places[band.outputs] = count + band.rows
        count += weight.shape[-2]
    if dense_count := int(dense_rows.sum()):
        parts.append(_dense_layer(target, dense_rows))
        places[dense_rows] = torch.arange(count, count + dense_count)
    return Projection(parts, count + dense_count, places, gathers).to(target.device)


def _slices(target: Target) -> tuple[list[list[Slice]], Tensor]:
    """For each set of outputs, every expert's slice. And a mask of the outputs whose values are not packed."""
    bands = defaultdict[bytes, dict[int, Slice]](dict)
    dense_rows = torch.zeros(target.shape[-2], dtype=torch.bool)
    for place, values in target.copies:
        axes = place.axes()
        if axes is None or len(axes[-1].positions) < target.shape[-1]:
            return [], dense_rows
        found = list(_packed_slices(axes, values))
        dense_rows[axes[-2].positions] |= values is not None and not found
        for expert, each in found:
            bands[each.outputs.numpy().tobytes()][expert] = each
    slices = [[own[expert] for expert in sorted(own)] for own in bands.values()]
    return sorted(slices, key=lambda own: int(own[0].outputs[0])), dense_rows


def _packed_slices(place: list[Axis], values: Tensor | None) -> Iterator[tuple[int, Slice]]:
    """Each with its expert on this rank. There are none unless rows go to rows, and a run of columns to the columns."""
    if not (isinstance(values, Deferred) and isinstance(values.whole, Source) and (axes := values.axes())):
        return
    tensor = values.whole.tensor
    if not tensor.packed:
        return
    rows, columns = axes[-2:][:: -1 if tensor.transposed else 1]
    if (rows.dim, columns.dim) != (place[-2].dim, place[-1].dim) or not columns.is_run:
        return
    own_experts = place[0].positions.tolist() if len(place) == 3 else [0]
    experts = axes[0].positions.tolist() if len(axes) == 3 else [None]
    for weight in tensor.packed:
        start, stop, step = weight.outputs.start, weight.outputs.stop, weight.outputs.step
        inside = (rows.positions >= start) & (rows.positions < stop) & ((rows.positions - start) % step == 0)
        own_rows, outputs = (rows.positions[inside] - start) // step, place[-2].positions[inside]
        for own, expert in zip(own_experts, experts, strict=True) if len(outputs) else ():
            yield own, Slice(weight, expert, own_rows, columns.around, outputs)


def _shared_by_rows(slices: list[list[Slice]], target: Target) -> list[list[Slice]]:
    """Act-order and codebooks cannot be cut along K. The ranks' results are added up, so any shares will do."""
    rank, ranks, width = get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size(), target.shape[-1]
    for each in (each for own in slices for each in own):
        if (each.columns.start, each.weight.format.shape[1]) != (rank * width, ranks * width):
            raise UnsupportedError(
                f"{target.name} is {each.weight.format}, whose columns only tensor parallelism can share out; "
                "for experts under data parallelism, pass --enable-expert-parallel"
            )
    return [[each.by_rows(rank, ranks) for each in own] for own in slices]


def _band(slices: list[Slice], is_stack: bool) -> Band:
    weights, rows = zip(*(each.read() for each in slices), strict=True)
    return Band(qsdk.stack(weights) if is_stack else weights[0], slices[0].outputs, rows[0])


def _joined(bands: list[Band]) -> list[Band]:
    """One product is faster than several."""
    joined = bands[:1]
    for band in bands[1:]:
        last = joined[-1]
        if weight := _side_by_side(last.weight, band.weight):
            rows = torch.cat([last.rows, band.rows + last.weight.shape[-2]])
            joined[-1] = Band(weight, torch.cat([last.outputs, band.outputs]), rows)
        else:
            joined.append(band)
    return joined


def _side_by_side(first: qsdk.QuantizedWeight, second: qsdk.QuantizedWeight) -> qsdk.QuantizedWeight | None:
    if getattr(first.format, "lattice", "") != getattr(second.format, "lattice", ""):
        return None  # qsdk would join them in a wider format
    try:
        return qsdk.join([first, second], -2)
    except qsdk.QsdkError:  # they differ in their format, their table or their order of columns
        return None


def _dense_layer(target: Target, rows: Tensor) -> nn.Linear:
    layer = nn.Linear(target.shape[1], int(rows.sum()), bias=False, device="meta")
    copies = [(place, values) for place, values in target.copies if rows[place.origins[0][..., 0]].any()]
    layer.weight = nn.Parameter(dataclasses.replace(target, copies=copies).dense()[rows], requires_grad=False)
    return layer
