"""Each wraps this rank's piece of a layer, which is an ordinary module, and does the communication around it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from qsdk._compat.torch import own_parameters, without_contents
from qsdk._compat.transformers import Initialized
from qsdk._errors import InvalidValueError
from qsdk._ops.run import autocast_dtype, without_autocast

Layer = TypeVar("Layer", bound="Parallel")


def own_span(length: int, mesh: DeviceMesh, what: str) -> range:
    return spans(length, mesh, what)[mesh.get_local_rank()]


def spans(length: int, mesh: DeviceMesh, what: str) -> list[range]:
    """Each rank's share, as torch's `Shard` deals them."""
    size = -(-length // mesh.size())
    shares = [range(start, min(start + size, length)) for start in range(0, length, size)]
    if len(shares) < mesh.size():
        raise InvalidValueError(f"{length} {what} would leave some of {mesh.size()} ranks with none")
    return shares


def shared(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """For one that every rank has, and uses for its own part of the work. Its gradients are added up."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor
    return DTensor.from_local(tensor, mesh, [Replicate()], run_check=False).to_local(grad_placements=[Partial()])


def share_parameters(module: nn.Module, mesh: DeviceMesh) -> None:
    """For a module that each rank applies to its own heads."""

    def add_up(gradient: Tensor) -> Tensor:
        return DTensor.from_local(gradient, mesh, [Partial()], run_check=False).full_tensor()

    for parameter in (parameter for parameter in module.parameters() if parameter.requires_grad):
        parameter.register_hook(add_up)


def share_last_outputs(owner: nn.Module, name: str, count: int, mesh: DeviceMesh) -> None:
    """For a child whose last outputs go straight to each rank's own heads, with or without an adapter around it."""
    handles: list[Any] = []

    def share(child: nn.Module, inputs: object, out: Tensor) -> Tensor:
        handles.pop().remove()
        return torch.cat([out[..., :-count], shared(out[..., -count:], mesh)], -1)

    def before(owner: nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled() and not handles:
            handles.append(getattr(owner, name).register_forward_hook(share))

    owner.register_forward_pre_hook(before)


class Parallel(Initialized, nn.Module):
    _mesh: DeviceMesh
    _piece_name: str

    @classmethod
    def replace(cls: type[Layer], module: nn.Module, piece: nn.Module, mesh: DeviceMesh) -> Layer:
        """In place, because `parallelize_module` keeps the objects that it was given. Hooks stay on `module`."""
        layer: Any = module
        layer.__dict__ = without_contents(module)
        layer.__class__ = cls
        # The rank is in every key of the state, so no saver takes one piece for the whole and no loader another's.
        layer._mesh, layer._piece_name = mesh, f"piece_{mesh.get_local_rank()}_of_{mesh.size()}"
        layer.add_module(layer._piece_name, piece.train(module.training))
        return layer

    @property
    def piece(self) -> Any:
        return getattr(self, self._piece_name)

    def _summed(self, partial: Tensor, layout: Placement) -> DTensor:
        whole = DTensor.from_local(partial, self._mesh, [Partial()], run_check=False)
        return whole.redistribute(placements=[layout])

    def _whole(self, x: Tensor, layout: Placement, width: int) -> Tensor:
        """All of x on every rank. Its gradients are added up on the way back."""
        if layout == Replicate() and not isinstance(x, DTensor):
            return shared(x, self._mesh)
        whole = self._spread(x, layout, width).redistribute(placements=[Replicate()])
        return whole.to_local(grad_placements=[Partial()])

    def _shared(self, tensor: Tensor) -> Tensor:
        return self._whole(tensor, Replicate(), 0)

    def own_part(self, whole: Tensor) -> Tensor:
        """Of a tensor that is shaped like the whole layer's weight."""
        raise NotImplementedError

    def _spread(self, local: Tensor, layout: Placement, width: int) -> DTensor:
        if isinstance(local, DTensor):
            return local
        if layout not in (Shard(-1), Shard(local.dim() - 1)):
            return DTensor.from_local(local, self._mesh, [layout], run_check=False)
        like = torch.empty(*local.shape[:-1], width, device="meta")  # the last rank's share may be short
        last = Shard(local.dim() - 1)
        return DTensor.from_local(local, self._mesh, [last], run_check=False, shape=like.shape, stride=like.stride())


LowRank = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]  # the whole layer's [N, r] and [r, K], and a dropout


class ParallelLinear(Parallel, nn.Linear):
    """An `nn.Linear` in name, so that adapters find it. Their terms come with each call."""

    input_layout: Placement
    output_layout: Placement
    use_local_output: bool

    @property
    def qweight(self) -> Any:
        return self.piece.qweight

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.piece.weight

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"

    def _added(self, out: Tensor, x: Tensor, terms: Sequence[LowRank]) -> Tensor:
        for left, right, dropout in terms:
            left, right = self._own_factors(self._shared(left), self._shared(right))
            out = (out + dropout(x.to(right.dtype)) @ right.T @ left.T).to(out.dtype)
        return out

    def _own_factors(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class ColumnLinear(ParallelLinear):
    """This rank has some of the outputs."""

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return self.piece.bias

    def own_part(self, whole: Tensor) -> Tensor:
        span = own_span(self.out_features, self._mesh, "outputs")
        return whole[span.start : span.stop]

    def _own_factors(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return self.own_part(left), right

    def forward(self, input: Tensor, terms: Sequence[LowRank] = ()) -> Tensor:
        x = self._whole(input, self.input_layout, self.in_features)
        out = self._added(self.piece(x), x, terms)
        if self.use_local_output and self.output_layout == Shard(-1):
            return out
        out = self._spread(out, Shard(-1), self.out_features).redistribute(placements=[self.output_layout])
        return out.to_local() if self.use_local_output else out


class RowLinear(ParallelLinear):
    """This rank has some of the columns: a run of them or, with act-order, those in `columns`."""

    columns: Tensor | None

    def own_part(self, whole: Tensor) -> Tensor:
        span = own_span(self.in_features, self._mesh, "columns")
        return whole[:, span.start : span.stop] if self.columns is None else whole.index_select(1, self.columns)

    def _own_factors(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        return left, self.own_part(right)

    def forward(self, input: Tensor, terms: Sequence[LowRank] = ()) -> Tensor:
        if self.columns is not None:
            x = self._whole(input, self.input_layout, self.in_features).index_select(-1, self.columns)
        elif self.input_layout == Shard(-1) and not isinstance(input, DTensor):
            x = input
        else:
            x = self._spread(input, self.input_layout, self.in_features).redistribute(placements=[Shard(-1)]).to_local()
        dtype = autocast_dtype(x.device) or x.dtype
        # No partial sum may be held in 16 bits, and the bias comes before the one rounding.
        with without_autocast(x.device):
            x, piece = x.to(dtype).float(), self.piece
            partial = nn.functional.linear(x, piece.weight.float()) if type(piece) is nn.Linear else piece(x)
            out: Any = self._summed(self._added(partial, x, terms), self.output_layout)
        if self.bias is not None:
            out = out + DTensor.from_local(self.bias.to(dtype).float(), self._mesh, [Replicate()], run_check=False)
        return out.to_local().to(dtype) if self.use_local_output else out.to(dtype)


class ParallelExperts(Parallel):
    """This rank has the experts in `span`, and every token."""

    span: range
    count: int  # on all ranks
    is_transposed: bool

    def __getattr__(self, name: str) -> Any:
        """A merge writes to the stacks of a piece that it has made dense."""
        own = own_parameters(self.piece) if name.endswith("_proj") and name not in own_parameters(self) else {}
        return own[name] if name in own else super().__getattr__(name)

    def own_part(self, whole: Tensor) -> Tensor:
        return whole[self.span.start : self.span.stop]

    def adding(self, name: str, left: Tensor, right: Tensor) -> AbstractContextManager[None]:
        return self.piece.adding(name, self.own_part(self._shared(left)), self.own_part(self._shared(right)))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, weights = self._shared(hidden_states), self._shared(top_k_weights)
        tokens, slots = ((top_k_index >= self.span.start) & (top_k_index < self.span.stop)).nonzero(as_tuple=True)
        own, inputs = top_k_index[tokens, slots, None] - self.span.start, x[tokens]
        # A packed piece runs even on no tokens, so that its adapters' gradients join the other ranks'.
        runs = len(tokens) or hasattr(self.piece, "adding")
        results = self.piece(inputs, own, torch.ones_like(own, dtype=x.dtype)) if runs else inputs
        weighted = x.new_zeros(*top_k_index.shape, x.shape[-1], dtype=torch.float32)
        weighted[tokens, slots] = results.float() * weights[tokens, slots, None]
        return self._summed(weighted.sum(1), Replicate()).to_local().to(hidden_states.dtype)
