"""Things that happen to a layer. After each, its output must still be exactly right."""

import contextvars
import copy
import dataclasses
import gc
import importlib.util
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from qsdk._conformance.case import Case
from qsdk._conformance.compare import expect_product
from qsdk._conformance.operands import Operands, make_operands
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.target import Target
from qsdk._dispatch.prepare import prepare_weight
from qsdk._environment import new_graph
from qsdk._models.prepare import prepare
from qsdk._ops.operators import LINEAR
from qsdk._spec.weight import in_spec_layout
from qsdk.nn import QuantizedLinear

LIFECYCLE = (
    "repeat", "refill", "move", "cast", "save", "copy", "meta", "prepare", "free", "inference-mode", "autocast",
    "threads", "compile", "export", "offload", "stream", "graph", "second-device",
)  # fmt: skip


def check_lifecycle(case: Case, target: Target) -> None:
    for prepared in (False, True)[: 1 + target.prepares]:
        scene = _Scene(case, target, prepared)
        if prepared and not scene.layer.qweight.format.layout:
            return
        try:
            getattr(scene, case.operator.replace("-", "_"))()
        except Failure as failure:
            raise (failure.within("after prepare") if prepared else failure) from None


class _Scene:
    """One method for each name in LIFECYCLE."""

    def __init__(self, case: Case, target: Target, prepared: bool) -> None:
        self.case, self.target, self.device, self.prepared = case, target, target.device, prepared
        self.operands = self.variant()
        self.layer = self.build(self.operands)
        self.formats = (self.layer.qweight.format, self.operands.weight.format)  # a move or a copy unprepares it

    def variant(self, **changes: object) -> Operands:
        return make_operands(dataclasses.replace(self.case, **{"lead": (40,), **changes}))  # type: ignore[arg-type]

    def build(self, operands: Operands) -> QuantizedLinear:
        layer = copy.deepcopy(QuantizedLinear.from_qweight(operands.weight, operands.bias)).to(self.device)
        return prepare(layer) if self.prepared else layer

    def check(self, got: Tensor, operands: Operands) -> None:
        roundings = (self.target.rounding(LINEAR, format, operands.x.to(got.dtype)) for format in self.formats)
        expect_product(got, operands, rounding=next(filter(None, roundings), None))

    def expect(
        self, run: nn.Module | None = None, operands: Operands | None = None, device: torch.device | None = None
    ) -> None:
        """Checks the kernels for few rows and for many."""
        whole = operands or self.operands
        for rows in (2, len(whole.x)):
            part = dataclasses.replace(whole, x=whole.x[:rows])
            with torch.no_grad():
                self.check((self.layer if run is None else run)(part.x.to(device or self.device)), part)

    def repeat(self) -> None:
        noisy = self.variant(data="random", k=2048, dtype="fp32")
        layer = self.build(noisy)
        with torch.no_grad():
            for x in (noisy.x[:1].to(self.device), noisy.x.to(self.device)):
                first = layer(x)
                kept = first.clone()
                layer(-x)
                if not torch.equal(first, kept):
                    raise Failure("a later call changed an earlier result: the output buffer is reused")
                if not all(torch.equal(layer(x), kept) for _ in range(5)):
                    raise Failure("the same call gave different bits: sums must be added in a fixed order")

    def refill(self) -> None:  # the same addresses with new contents
        x = self.operands.x.to(self.device, copy=True)
        with torch.no_grad():
            self.layer(x), self.layer(x[:2])
            other = self.variant(seed=1)
            self.layer.load_state_dict(self.build(other).state_dict())
            x.copy_(other.x)
            try:
                self.check(self.layer(x[:2]), dataclasses.replace(other, x=other.x[:2]))
                self.check(self.layer(x), other)
            except Failure as failure:
                raise failure.within("after new values were loaded in place") from None

    def move(self) -> None:
        self.expect()
        self.layer.to(self.device).to("cpu").to(self.device)
        self.expect()

    def cast(self) -> None:
        assert self.operands.bias is not None
        for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.bfloat16):
            cast = dataclasses.replace(self.operands, x=self.operands.x.to(dtype))
            self.expect(self.layer.to(dtype), cast)

    def save(self) -> None:
        self.expect()
        state = {name: tensor.cpu() for name, tensor in self.layer.state_dict().items()}
        for name, tensor in self.operands.weight.tensors.items():
            if not torch.equal(state[name], tensor):
                raise Failure(f"the saved {name} tensor is not what the layer was made from")
        other = self.build(self.variant(seed=1))
        other.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
        self.expect(other)
        self.expect()

    def copy(self) -> None:
        self.expect()
        twin = copy.deepcopy(self.layer)
        self.expect(twin)
        self.expect(pickle.loads(pickle.dumps(self.layer)))
        twin.load_state_dict(self.build(self.variant(seed=1)).state_dict())
        self.expect()

    def meta(self) -> None:
        empty = copy.deepcopy(self.layer).to("meta")
        empty.load_state_dict(self.layer.state_dict(), assign=True)
        self.expect(empty)

    def prepare(self) -> None:
        weight = self.operands.weight.to(self.device)
        back = in_spec_layout(prepare_weight(weight))
        for name, tensor in weight.tensors.items():
            if not torch.equal(back.tensors[name], tensor):
                raise Failure(f"unprepare did not give back the {name} tensor that prepare was given")
        self.formats = (prepare(prepare(self.layer)).qweight.format, weight.format)
        self.expect()

    def free(self) -> None:
        self.expect()
        held = [StorageWeakRef(tensor.untyped_storage()) for tensor in self.layer.qweight.tensors.values()]
        del self.layer
        if not all(storage.expired() for storage in held):
            gc.collect()
        if not all(storage.expired() for storage in held):
            raise Failure("the backend still holds the weight of a deleted layer")

    def inference_mode(self) -> None:
        with torch.inference_mode():
            self.expect()
        gradient = self.variant(operator="backward")
        x = self.operands.x.to(self.device, copy=True).requires_grad_()
        out = self.layer(x)
        self.check(out, self.operands)
        out.backward(gradient.x.to(self.device))
        assert x.grad is not None
        expect_product(x.grad, gradient, backward=True)

    def autocast(self) -> None:
        wide = dataclasses.replace(self.operands, x=self.operands.x.float())
        with torch.autocast(self.device.type, torch.float16):
            got = self.layer.float()(wide.x.to(self.device))
        if got.dtype != torch.float16:
            raise Failure(f"under float16 autocast the result is {got.dtype}")
        self.check(got, wide)
        self.expect(operands=wide)

    def threads(self) -> None:
        parts = [dataclasses.replace(self.operands, x=self.operands.x[-rows:]) for rows in (1, 3, 20, 40)]
        start = threading.Barrier(len(parts))

        @torch.no_grad()
        def work(part: Operands) -> list[Tensor]:
            x = part.x.to(self.device)
            start.wait()
            return [self.layer(x).clone() for _ in range(6)]

        with ThreadPoolExecutor(len(parts)) as pool:
            runs = [pool.submit(contextvars.copy_context().run, work, part) for part in parts]
        for part, run in zip(parts, runs, strict=True):
            for got in run.result():
                self.check(got, part)

    def compile(self) -> None:
        torch.compiler.reset()
        compiled = torch.compile(self.layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graph)
        self.expect(compiled)  # type: ignore[arg-type]
        self.layer.to(self.device).to(torch.bfloat16)
        self.expect(compiled)  # type: ignore[arg-type]

    def export(self) -> None:
        x = self.operands.x.to(self.device)
        with torch.no_grad():
            self.check(torch.export.export(self.layer, (x,)).module()(x), self.operands)
        self.move()

    def offload(self) -> None:
        if not importlib.util.find_spec("accelerate"):
            raise NotRun("it needs accelerate")
        import accelerate

        self.expect(accelerate.cpu_offload(nn.Sequential(self.layer), self.device))

    def stream(self) -> None:
        runtime = self._runtime("Stream", "stream", "synchronize")
        source = self.operands.x.to(self.device)
        x, busy = torch.zeros_like(source), torch.ones(2048, 2048, device=self.device)
        self.expect()
        runtime.synchronize()
        with runtime.stream(runtime.Stream()), torch.no_grad():
            for _ in range(20):  # holds this stream back, so a kernel on any other would still see zeros
                busy @ busy
            x.copy_(source)
            few, many = self.layer(x[:2]), self.layer(x)
        runtime.synchronize()
        self.check(few, dataclasses.replace(self.operands, x=self.operands.x[:2]))
        self.check(many, self.operands)

    def graph(self) -> None:
        runtime = self._runtime("graph")
        self.expect()
        for rows in (2, 40):
            part = dataclasses.replace(self.operands, x=self.operands.x[:rows])
            x, recording = torch.zeros_like(part.x, device=self.device), new_graph(self.device)
            with torch.no_grad(), runtime.graph(recording):
                got = self.layer(x)
            x.copy_(part.x)
            recording.replay()
            self.check(got, part)

    def second_device(self) -> None:
        count = self._runtime("device_count").device_count()
        if count < 2:
            raise NotRun("it needs a second device")
        other = torch.device(self.device.type, ((self.device.index or 0) + 1) % count)
        self.expect()
        self.expect(self.layer.to(other), device=other)

    def _runtime(self, *needs: str) -> Any:
        runtime = getattr(torch, self.device.type, None)
        if self.device.type == "cpu" or not all(hasattr(runtime, name) for name in needs):
            raise NotRun(f"{self.device.type} has no {self.case.operator.replace('-', ' ')}")
        return runtime
