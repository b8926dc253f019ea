"""One call of one operator, with its operands on the device between canaries. It can be made any number of times."""

import contextlib
import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qsdk import _ops
from qsdk._conformance.case import Case
from qsdk._conformance.compare import expect_dense, expect_product, true_result
from qsdk._conformance.diagnose import LEAST_WRONG
from qsdk._conformance.memory import Arena
from qsdk._conformance.operands import Operands, make_operands, shares_inputs
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.target import Target
from qsdk._dispatch.choice import DeclinedError, kernel_for
from qsdk._dispatch.prepare import prepare_weight
from qsdk._ops import operators
from qsdk._spec.format import one_expert
from qsdk._spec.weight import in_spec_layout


class Job:
    """A product. The operator `bound` is `linear` through the function that the backend's `bind` gives."""

    def __init__(self, case: Case, target: Target, operands: Operands) -> None:
        self.case, self.target, self.operands = case, target, operands
        self.arena = Arena(target.device, case.layout)
        self.weight = self.arena.place_weight(operands.weight)
        self.placed = {f"weight.{name}": tensor for name, tensor in self.weight.tensors.items()}
        for name, tensor in operands.tensors().items():
            if name not in self.placed:
                self.placed[name] = self.arena.place(name, self.as_given(name, tensor), strided=name == "x")
        self.bound: Callable[[Tensor], Tensor] | None = None

    def as_given(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.view(*self.case.lead, tensor.shape[1]) if name == "x" else tensor

    def prepare(self) -> bool:
        """Moves on to the backend's own layout, if it has one."""
        with self.target.guarded(self.arena):
            prepared = prepare_weight(self.weight)
        if prepared is self.weight:
            return False
        if self.target.uploads:  # a copy that still waits in a queue must not need them
            for tensor in self.weight.tensors.values():
                tensor.data.bitwise_not_()
            self.arena.accept_contents()
        back, forth = ("download", "upload") if self.target.uploads else ("unprepare", "prepare")
        for name, tensor in in_spec_layout(prepared).tensors.items():
            if not torch.equal(tensor.cpu(), self.operands.weight.tensors[name]):
                raise Failure(f"{back} did not give back the {name} tensor that {forth} was given")
        if self.target.uploads and not prepared.nbytes >= self.weight.shape.numel() // 16:
            raise Failure(f"it says that a weight of {self.weight.nbytes} bytes takes {prepared.nbytes} on the device")
        self.weight, self.bound = prepared, None
        return True

    def rewrite(self, tensors: Mapping[str, Tensor]) -> None:
        """New values at the old addresses. As with a write through `.data`, no version counter shows it."""
        self.operands = self.operands.holding(tensors)
        for name, tensor in tensors.items():
            self.placed[name].data.copy_(self.as_given(name, tensor))
        self.arena.accept_contents()

    def with_input(self, source: Operands, layout: str = "contiguous") -> "Job":
        """The same weight and bound function, for the x and indices of `source`, at new addresses."""
        twin, given = copy.copy(self), {name: t for name, t in source.tensors().items() if name in ("x", "indices")}
        arena = Arena(self.target.device, layout)
        twin.operands = self.operands.holding(given)
        twin.placed = self.placed | {name: arena.place(name, self.as_given(name, t)) for name, t in given.items()}
        return twin

    def bind(self) -> Callable[[Tensor], Tensor] | None:
        """As a layer does, after a call that `linear` would have made in the same way."""
        x = self.placed["x"]
        if not (self.target.binds and x.numel() and x.is_contiguous()):
            return None
        try:
            choice = kernel_for(operators.LINEAR, self.weight, x.dtype, self.case.rows)
        except DeclinedError:
            return None
        served = kernel_for(self._operator, self.weight, x.dtype, self.case.rows).explanation
        return (
            choice.bind(x, self.weight, self.placed.get("bias"))
            if choice.bind and choice.explanation == served
            else None
        )

    def run(self) -> Tensor:
        x = self.placed["x"]
        if not self.bound:
            got = getattr(_ops, self._operator.name)(x, self.weight, self.placed.get("bias"))
            if self.case.operator != "bound":
                return got
            if not (bound := self.bind()):
                raise NotRun("the backend does not bind this product")
            self.bound = bound
        return self.bound(x)

    def check(self, got: Tensor) -> None:
        try:
            self._compare(got)
        except Failure as failure:  # it may have been found in a part of the result
            failure.tensors = self.operands.saved() | {"expected": true_result(self.case, self.operands)}
            failure.tensors |= {"actual": got} if isinstance(got, Tensor) else {}
            raise

    def _compare(self, got: Tensor) -> None:
        self._check_form(got, *self.case.lead, self.case.n)
        rounding = self.target.rounding(self._operator, self.weight.format, self.operands.x)
        expect_product(got, self.operands, rounding=rounding)

    def run_and_check(self) -> Tensor:
        with self.target.guarded(self.arena):
            got = self.run()
        self.check(got)
        return got

    @property
    def _operator(self) -> operators.Operator:
        return getattr(operators, self.case.operator.upper(), operators.LINEAR)

    def _check_form(self, got: Tensor, *shape: int) -> None:
        if not isinstance(got, Tensor):
            raise Failure(f"the result is {type(got).__name__}, not a tensor")
        if (got.shape, got.dtype, got.device) != (shape, self.operands.x.dtype, self.weight.device):
            raise Failure(
                f"the result is {list(got.shape)} {got.dtype} on {got.device}; "
                f"expected {list(shape)} {self.operands.x.dtype} on {self.weight.device}"
            )
        if not got.is_contiguous():
            raise Failure(f"the result has strides {got.stride()}; it must be contiguous")
        if self.arena.overlaps_input(got):
            raise Failure("the result shares memory with an input")


class _Unbound(Job):
    def bind(self) -> None:
        return None

    def _start(self) -> Tensor:
        """An input to take a gradient of."""
        like = self.placed["x"]
        return torch.ones(*self.case.lead, self.case.k, dtype=like.dtype, device=like.device, requires_grad=True)


class _Dequantize(_Unbound):
    def run(self) -> Tensor:
        return _ops.dequantize(self.weight)

    def _compare(self, got: Tensor) -> None:
        self._check_form(got, self.case.n, self.case.k)
        expect_dense(got, self.operands)


class _Embedding(_Unbound):
    def prepare(self) -> bool:
        return self.target.uploads and super().prepare()

    def run(self) -> Tensor:
        return _ops.embedding(self.placed["indices"], self.weight)

    def _compare(self, got: Tensor) -> None:
        self._check_form(got, *self.case.lead, self.case.k)
        expect_dense(got, self.operands)


class _Backward(_Unbound):
    def run(self) -> Tensor:
        start = self._start()
        return torch.autograd.grad(_ops.linear(start, self.weight, self.placed.get("bias")), start, self.placed["x"])[0]

    def _compare(self, got: Tensor) -> None:
        self._check_form(got, *self.case.lead, self.case.k)
        expect_product(got, self.operands, backward=True)


class _Experts(_Unbound):
    """The rows of each expert are held to the bound of an ordinary product."""

    def as_given(self, name: str, tensor: Tensor) -> Tensor:
        tensor = super().as_given(name, tensor)
        if not shares_inputs(self.case):
            return tensor
        return tensor[..., 0, :] if name == "x" else tensor.int() if name == "indices" else tensor

    def run(self) -> Tensor:
        x = self._start() if self.case.backward else self.placed["x"]
        got = _ops.matmul_experts(x, self.weight, self.placed["indices"], self.placed.get("bias"))
        return torch.autograd.grad(got, x, self.placed["x"])[0] if self.case.backward else got

    def _compare(self, got: Tensor) -> None:
        case, operands, format = self.case, self.operands, self.weight.format
        self._check_form(got, *case.lead, case.k if case.backward else case.n)
        assert operands.indices is not None
        rows, routes, own_kernel = (
            got.cpu().flatten(0, -2),
            operands.indices.flatten(),
            "matmul_experts" in self.target.calls,
        )
        for index in routes.unique().tolist():
            own, rounding = routes == index, None
            if not 0 <= index < case.experts:
                if not rows[own].isnan().all():
                    message = f"expert {index} is outside the stack of {case.experts}: raise IndexError, or give NaN"
                    raise Failure(message, {"actual": got})
                continue
            if own_kernel and not case.backward:
                rounding = self.target.rounding(operators.MATMUL_EXPERTS, format, operands.x)
            elif not case.backward:
                rounding = self.target.rounding(operators.LINEAR, one_expert(format), operands.x[own])
            try:
                expect_product(rows[own], operands.expert(index, own), case.backward, rounding)
            except Failure as failure:
                failure = self._with_other_expert(failure, rows[own], own, index)
                raise failure.within(f"in the rows of expert {index}") from None

    def _with_other_expert(self, failure: Failure, got: Tensor, own: Tensor, index: int) -> Failure:
        """With the cause, if the rows are right for the index's low byte."""
        if index >= 256 and got.numel() >= LEAST_WRONG and "likely cause" not in str(failure):
            with contextlib.suppress(Failure):
                expect_product(got, self.operands.expert(index % 256, own), self.case.backward)
                return Failure(f"{failure}\nlikely cause: the expert's index wraps at 8 bits", failure.tensors)
        return failure


JOBS: dict[str, type[Job]] = {
    **dict.fromkeys(("gemv", "matmul_4bit", "linear", "bound"), Job),
    "dequantize": _Dequantize,
    "embedding": _Embedding,
    "backward": _Backward,
    "matmul_experts": _Experts,
    "experts_backward": _Experts,
}


def make_job(case: Case, target: Target, operands: Operands | None = None) -> Job:
    return JOBS[case.operator](case, target, operands or make_operands(case))
