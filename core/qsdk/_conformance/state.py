"""Whether one call, weight or thread changes the result of another. A case's `routing` names its scene."""

import contextlib
import contextvars
import dataclasses
import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from qsdk._conformance.case import Case
from qsdk._conformance.jobs import Job, make_job
from qsdk._conformance.operands import Operands, make_operands
from qsdk._conformance.outcome import Failure, NotRun
from qsdk._conformance.target import Target
from qsdk._dispatch.choice import DeclinedError

T = TypeVar("T")
SCENES = ("kept", "rewritten", "twins", "neighbours", "threads", "thread-counts", "many", "reactivated", "released")
MANY_CALLS = 300  # past a count in 8 bits, and a ring of buffers


def check_state(case: Case, target: Target) -> None:
    (name,) = case.words.intersection(SCENES)
    getattr(_Scene(case, target, False), name.replace("-", "_"))()
    if target.prepares and make_job(case, target).prepare():
        with because("after prepare"):
            getattr(_Scene(case, target, True), name.replace("-", "_"))()


@contextlib.contextmanager
def because(context: str) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        raise failure.within(context) from None


def at_once(works: Sequence[Callable[[], T]], times: int) -> list[list[T]]:
    """Each work's results, from a thread of its own."""
    start, interval = threading.Barrier(len(works)), sys.getswitchinterval()

    def repeat(work: Callable[[], T]) -> list[T]:
        start.wait()
        return [work() for _ in range(times)]

    sys.setswitchinterval(1e-5)  # or one thread would finish before the next began
    try:
        with ThreadPoolExecutor(len(works)) as pool:
            runs = [pool.submit(contextvars.copy_context().run, repeat, work) for work in works]
    finally:
        sys.setswitchinterval(interval)
    return [run.result() for run in runs]


def same_bits(one: Tensor, other: Tensor) -> bool:
    """NaN equals NaN here."""
    alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return alike and torch.equal(*(tensor.detach().cpu().flatten().view(torch.uint8) for tensor in (one, other)))


class Kept:
    """Results that later calls must leave as they are."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def add(self, result: Tensor) -> Tensor:
        if result.numel():  # all empty ones have the same address
            self._pairs.append((result, result.clone()))
        return result

    def verify(self) -> None:
        places = {result.data_ptr() for result, _ in self._pairs}
        if len(places) < len(self._pairs) or not all(same_bits(*pair) for pair in self._pairs):
            raise Failure("a later call wrote to the memory of an earlier result: the output buffer is reused")


class _Scene:
    """One method for each name in SCENES."""

    def __init__(self, case: Case, target: Target, prepared: bool) -> None:
        self.case, self.target, self.prepared = case, target, prepared

    def job(self, **changes: Any) -> Job:
        job = make_job(self.case.varied(**changes) or self.case, self.target)
        if self.prepared:
            job.prepare()
        return job

    def others(self, seed: int) -> Operands:
        return make_operands(dataclasses.replace(self.case, seed=self.case.seed + seed))

    def kept(self) -> None:
        job, kept = self.job(), Kept()
        job.check(kept.add(job.run()))
        later = [job.with_input(self.others(seed), ("contiguous", "unaligned")[seed % 2]) for seed in range(1, 5)]
        results = [kept.add(each.run()) for each in later]
        kept.verify()
        with because("with a new x at a new address"):
            for each, got in zip(later, results, strict=True):
                each.check(got)

    def rewritten(self) -> None:
        job = self.job()
        job.check(job.run())
        for name, values in self.others(1).tensors().items():
            if not (self.prepared and name.startswith("weight.")):
                job.rewrite({name: values})
                with because(f"after new values were written to {name}, in place"):
                    job.check(job.run())

    def twins(self) -> None:
        jobs = [self.job(seed=self.case.seed + seed) for seed in range(3)]
        kept = Kept()
        jobs[0].check(kept.add(jobs[0].run()))
        with because("after a call with another weight of the same format"):
            for job in (*jobs[1:], *jobs):
                job.check(kept.add(job.run()))
        kept.verify()

    def neighbours(self) -> None:
        case, job = self.case, self.job()
        job.check(first := job.run().clone())
        lead, turn = case.lead, {"bf16": "fp16", "fp16": "fp32", "fp32": "bf16"}
        differences: dict[str, dict[str, Any]] = {
            "more rows": {"lead": (2 * lead[0] + 1, *lead[1:]) if lead else ()},
            "fewer rows": {"lead": (1, *lead[1:]) if lead else ()},
            "a larger N": {"n": 2 * case.n + 7},
            "a larger K": {"k": 2 * case.k + 7},
            "N and K the other way round": {"n": case.k, "k": case.n},
            "NaN in a longer x": {"data": "nan-inside", "k": case.k + 40},
            "another dtype": {"dtype": turn[case.dtype]},
            "no bias" if case.bias else "a bias": {"bias": not case.bias},
            "another group size": {"group": 16},
            "int8 activations": {"routing": f"{case.routing}+int8"},
            **{f"a {name} weight": {"weight": name} for name in ("fp4", "int8", "int4-asym", "q4_0", "int4-zero3")},
        }
        for difference, changes in differences.items():
            with contextlib.suppress(DeclinedError, NotRun):
                other = self.job(**changes, seed=case.seed + 1)
                with because(f"in a call like the one before it, but with {difference}"):
                    other.check(other.run())
            with because(f"after a call with {difference}"):
                self._expect_again(job, first, job.run())

    def threads(self) -> None:
        jobs = [self.job(seed=self.case.seed + seed) for seed in range(3)]
        alone = [job.run().clone() for job in jobs]
        for job, got in zip(jobs, alone, strict=True):
            job.check(got)
        # One more thread shares the first weight, with an input of its own.
        jobs.append(jobs[0].with_input(jobs[1].operands))
        alone.append(jobs[-1].run().clone())
        jobs[-1].check(alone[-1])
        with because("with several threads calling at once"):
            for job, first, results in zip(
                jobs, alone, at_once([job.run for job in jobs], 2 if self.target.emulated else 8), strict=True
            ):
                for got in results:
                    self._expect_again(job, first, got)

    def thread_counts(self) -> None:
        job, usual = self.job(), torch.get_num_threads()
        try:
            for count in (2, 1, 3, 7):
                torch.set_num_threads(count)
                got = job.run()
                torch.set_num_threads(usual)
                with because(f"with torch.set_num_threads({count})"):
                    job.check(got)
        finally:
            torch.set_num_threads(usual)

    def many(self) -> None:
        job, kept = self.job(), Kept()
        job.check(first := job.run().clone())
        for count in range(2, 10 if self.target.emulated else MANY_CALLS):
            with because(f"in call {count}"):
                self._expect_again(job, first, kept.add(job.run()))
        kept.verify()

    def reactivated(self) -> None:
        job = self.job()
        job.check(first := job.run().clone())
        self.target.activate()
        with because("after activate was called again, as each set_backend does"):
            self._expect_again(job, first, job.run())

    def released(self) -> None:
        job = self.job()
        job.check(job.run())
        bound, tensors = job.bound, {**job.placed, **{f"weight.{n}": t for n, t in job.weight.tensors.items()}}
        held = {name: StorageWeakRef(tensor.untyped_storage()) for name, tensor in tensors.items()}
        if not bound:  # the contract speaks only of the weight
            held = {name: storage for name, storage in held.items() if name.startswith("weight.")}
        del job, tensors
        if not all(storage.expired() for storage in held.values()):
            gc.collect()
        for name in (name for name, storage in held.items() if not storage.expired()):
            raise Failure(f"the {'bound function' if bound else 'backend'} still holds the tensor {name}")

    def _expect_again(self, job: Job, first: Tensor, got: Tensor) -> None:
        if not same_bits(first, got):
            job.check(got)
            raise Failure("the same call gave different bits", {"expected": first, "actual": got})
