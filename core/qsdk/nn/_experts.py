"""Stand-ins for transformers' fused experts."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from qsdk._compat.accelerate import rebind_hook
from qsdk._compat.torch import is_traced, own_children, own_parameters, take_over
from qsdk._compat.transformers import ExpertsLayout, Initialized, expert_norm, experts_activation, experts_layout
from qsdk._errors import MismatchError, public
from qsdk._ops import dequantize, matmul_experts
from qsdk._ops.routes import same_choice
from qsdk._spec.weight import QuantizedWeight
from qsdk.nn._packed import PackedModule

FUSED, HALVES = "gate_up_proj", ("gate_proj", "up_proj")


class QuantizedStack(PackedModule):
    """One projection of every expert: [E, N, K]. A call is `qsdk.matmul_experts`."""

    @classmethod
    @public
    def from_qweight(cls, qweight: QuantizedWeight) -> "QuantizedStack":
        """A layer around an existing stack, whose memory it shares."""
        layer = cls._holding(qweight)
        if not qweight.format.experts:
            raise MismatchError(f"{qweight.format} is no stack of experts; make one with qsdk.stack")
        return layer

    def forward(self, input: Tensor, experts: Tensor, bias: Tensor | None = None) -> Tensor:
        return matmul_experts(input, self._weight_to_run(), experts, bias)


class QuantizedExperts(Initialized, nn.Module):
    """It starts with the dense module's parameters, and `hold` puts a stack in the place of each.

    The projections are `down_proj`, and `gate_up_proj` or else `up_proj`. A file may give `gate_up_proj` as two stacks.
    """

    _dense_class: type[nn.Module] | None
    _layout: ExpertsLayout
    _low_ranks: tuple[tuple[str, Tensor, Tensor], ...] = ()

    def __init__(self, dense: nn.Module) -> None:
        super().__init__()
        take_over(self, dense)
        own_parameters(self).update(own_parameters(dense))
        self.num_experts, self._dense_class = len(dense.get_parameter("down_proj")), type(dense)
        rebind_hook(self)
        layout = experts_layout(dense)
        assert layout
        self._activate, self._layout = experts_activation(dense), layout

    def hold(self, name: str, qweight: QuantizedWeight) -> QuantizedStack:
        own_parameters(self).pop(FUSED if name == "gate_proj" else name, None)
        self.add_module(name, stack := QuantizedStack.from_qweight(qweight))
        return stack

    def projections(self) -> dict[str, list[QuantizedStack]]:
        """The stacks in the place of each dense parameter."""
        inner = {FUSED: HALVES} if hasattr(self, "gate_proj") else {FUSED: (FUSED,)} if hasattr(self, FUSED) else {}
        names = {**(inner or {"up_proj": ("up_proj",)}), "down_proj": ("down_proj",)}
        return {dense: [getattr(self, name) for name in stacks] for dense, stacks in names.items()}

    def dense_shape(self, name: str) -> tuple[int, int, int]:
        count, n, k = (stacks := self.projections()[name])[0]._format.sizes
        return (count, k, n * len(stacks)) if self._layout.transposed else (count, n * len(stacks), k)

    def dense_values(self, name: str) -> Tensor:
        values = joined([dequantize(stack.qweight).mT for stack in self.projections()[name]], self._layout)
        return (values if self._layout.transposed else values.mT).contiguous()

    def stack_names(self) -> list[str]:
        return [name for name, child in own_children(self).items() if isinstance(child, QuantizedStack)]

    @contextlib.contextmanager
    def adding(self, name: str, left: Tensor, right: Tensor) -> Iterator[None]:
        """For a while, runs as if the dense parameter were larger by `left @ right`."""
        before = self._low_ranks
        self._low_ranks = (*before, (name, left, right) if self._layout.transposed else (name, right.mT, left.mT))
        try:
            yield
        finally:
            self._low_ranks = before

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor | None = None, top_k_weights: Tensor | None = None
    ) -> Tensor:
        """With no routing, each expert has an equal run of the rows."""
        if top_k_index is None or top_k_weights is None:
            rows = torch.arange(len(hidden_states), device=hidden_states.device)
            return self._run(hidden_states, rows[:, None] * self.num_experts // len(rows))[:, 0]
        weighted = self._run(hidden_states, top_k_index).float() * top_k_weights.unsqueeze(-1)
        return weighted.sum(-2).to(hidden_states.dtype)

    def _run(self, x: Tensor, chosen: Tensor) -> Tensor:
        inner, outer = self.projections().items()
        with contextlib.nullcontext() if is_traced() else same_choice():
            out = self._project(*outer, self._activate(self._project(*inner, x, chosen)), chosen)
        return expert_norm(self._dense_class, self, out, chosen) if self._layout.normed else out

    def _project(self, name: str, stacks: list[QuantizedStack], x: Tensor, chosen: Tensor) -> Tensor:
        bias = getattr(self, f"{name}_bias", None)
        if len(stacks) == 1:
            out = stacks[0](x, chosen, bias)
        else:
            out = joined([stack(x, chosen) for stack in stacks], self._layout)
            out = out if bias is None else out + bias[chosen]
        for _, first, second in (term for term in self._low_ranks if term[0] == name):
            out = (out + _low_rank_product(x, chosen, first, second)).to(out.dtype)
        return out


def joined(halves: list[Tensor], layout: ExpertsLayout) -> Tensor:
    """The gate's outputs and the others, along the last dimension."""
    if len(halves) == 1:
        return halves[0]
    return torch.stack(halves, -1).flatten(-2) if layout.interleaved else torch.cat(halves, -1)


def _low_rank_product(x: Tensor, chosen: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """`x @ first[e] @ second[e]`, for each chosen expert e. The rows of one expert go together."""
    sorted_experts, order = chosen.flatten().sort()
    rows = x.flatten(0, -2)[order // chosen.shape[-1] if x.dim() == chosen.dim() else order].to(first.dtype)
    runs = rows.split(sorted_experts.bincount(minlength=len(first)).tolist())
    products = torch.cat([run @ a @ b for run, a, b in zip(runs, first.unbind(), second.unbind(), strict=True)])
    return products[order.argsort()].view(*chosen.shape, second.shape[-1])
