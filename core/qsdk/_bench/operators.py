"""Where one token's time goes, by operator, and so what a backend's author should write next."""

import collections
import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qsdk._dispatch.choice import COMPOSED, forget_choices, kernel_for
from qsdk._dispatch.interface import KERNELS, implements
from qsdk._dispatch.registry import registry
from qsdk._dispatch.residence import is_apart, keeper
from qsdk._dispatch.selection import current, get_backend
from qsdk._ops import usual_operator
from qsdk._ops.composed_decoder import ComposedDecoder
from qsdk._ops.decoder import bind_decoder
from qsdk._ops.operators import DEQUANTIZE
from qsdk._spec.cache import Cache
from qsdk._spec.decoder import BLOCK, Batch, Carry, Decoder, Limits, Span
from qsdk._spec.recurrent import State
from qsdk._spec.runner import Runner
from qsdk._spec.steps import Attention, DeltaRule, FeedForward, Projection, Routing, parts_of

EARLIER_TOKENS = 255
OWN, REST = "own", "the rest"
_PASSES, _SECONDS = 15, 10  # it stops at either
_KINDS = {"attention": Attention, "delta rule": DeltaRule, "feed-forward": FeedForward}
# What to write for an operator that is not the backend's own.
_METHODS = {
    "product": "gemv", "head": "gemv", "experts": "matmul_experts", "embedding": "embedding",
    "cache write": "new_cache", "attend": "new_cache", "delta rule": "new_state",
}  # fmt: skip


@dataclass
class Share:
    operator: str
    served: str  # "own", "composed", or who serves it instead
    seconds: float = 0.0
    round_trips: int = 0
    nbytes: float = 0  # of weights and cache that it must read


@torch.inference_mode()
def profile(decoder: Decoder, cache_dtype: torch.dtype) -> dict[str, Any]:
    """On the selected backend."""
    runner, step = _bound(decoder, cache_dtype)
    if isinstance(runner, ComposedDecoder):
        shares = _Watch(runner).shares(lambda: runner.forward(step.to(decoder.device)))
    else:
        shares = _left_out_in_turn(runner.decoder, cache_dtype)
    total, limit = sum(share.seconds for share in shares), bandwidth(decoder.device)
    rows = [
        {
            "operator": share.operator,
            "served": share.served,
            "share": round(share.seconds / total, 3),
            "round_trips": share.round_trips,
            "of_bandwidth": round(share.nbytes / share.seconds / limit, 4)
            if limit and share.nbytes and share.seconds
            else None,
        }
        for share in sorted(shares, key=lambda share: -share.seconds)
    ]
    facts = {"milliseconds": round(1e3 * total, 2), "gigabytes_per_second": limit and round(limit / 1e9, 1)}
    return {**facts, "operators": rows, "next": _advice(rows, isinstance(runner, ComposedDecoder))}


def _advice(rows: list[dict[str, Any]], composed: bool) -> str:
    """For the operator that has the most time to give."""

    def spare(row: dict[str, Any]) -> float:
        return row["share"] * (1 - min(1, row["of_bandwidth"] or 0))

    if spare(row := max(rows, key=spare)) < 0.1:
        return "nothing stands out: no operator could save a tenth of a token"
    name, share, trips = row["operator"], f"{row['share']:.0%} of a token", sum(row["round_trips"] for row in rows)
    if name == REST and not composed:
        return f"shorten what a pass costs apart from its steps, which is {share}"
    if row["served"] != OWN:
        method = "bind_decoder" if row["served"] == "torch" else _METHODS.get(name, "bind_decoder")
        how = COMPOSED if row["served"] == COMPOSED else f"served by {row['served']}"
        return f"write {method}: {name} is {share}, and is {how}"
    speed = f", at {row['of_bandwidth']:.1%} of the device's bandwidth" if row["of_bandwidth"] else ""
    whole = f"; or write bind_decoder, which makes one round trip of {trips}" if composed and trips > 1 else ""
    return f"make {name} faster: it is {share}{speed}{whole}"


def bandwidth(device: torch.device) -> float | None:
    """Bytes a second, in the memory that the selected backend reads its weights from."""
    if entry := keeper(device):
        return entry.backend.bandwidth() if implements(entry.backend, "bandwidth") else None
    words = torch.ones(2**25, dtype=torch.int64, device=device)
    return words.nbytes / min(_seconds(words.sum, device) for _ in range(5))


def _wait(device: torch.device) -> None:
    if entry := keeper():
        entry.backend.synchronize()
    if synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
        synchronize()


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    work()
    _wait(device)
    return time.perf_counter() - started


def _turns() -> Iterator[int]:
    deadline = time.perf_counter() + _SECONDS
    return (turn for turn in range(_PASSES) if turn < 3 or time.perf_counter() < deadline)


def _bound(decoder: Decoder, cache_dtype: torch.dtype) -> tuple[Runner, Batch]:
    """With a batch of one token, which it has run. The earlier keys are whatever a new cache holds."""
    count = EARLIER_TOKENS // BLOCK + 1
    runner = bind_decoder(
        decoder, cache_dtype, Limits(1, 1, count * BLOCK, dict.fromkeys(decoder.windows, count), True, 1)
    ).runner
    batch = Batch([Span([3], EARLIER_TOKENS, dict.fromkeys(decoder.windows, range(count)), carry=Carry(0, 0))])
    runner.run(batch)
    return runner, batch


def _weight_bytes(part: Any, top: int = 0) -> float:
    """Of a stack, a token reads only `top` experts."""
    weights = (own.weight for own in parts_of(part, Projection))
    return sum(weight.nbytes * (top / weight.shape[0] if top and len(weight.shape) == 3 else 1) for weight in weights)


def _cache_bytes(step: Attention, dtype: torch.dtype) -> int:
    return (
        2
        * min(EARLIER_TOKENS + 1, step.window or EARLIER_TOKENS + 1)
        * step.key_heads
        * step.head_size
        * dtype.itemsize
    )


def _left_out_in_turn(decoder: Decoder, cache_dtype: torch.dtype) -> list[Share]:
    """A backend's own decoder is one call. A kind of step takes as long as a pass without it is shorter."""
    variants, shares = {REST: decoder, "head": dataclasses.replace(decoder, head=None, softcap=0.0)}, list[Share]()
    shares.append(Share("head", OWN, nbytes=_weight_bytes(decoder.head)))
    for name, kind in _KINDS.items():
        if steps := [step for step in decoder.steps if isinstance(step, kind)]:
            variants[name] = dataclasses.replace(
                decoder, steps=tuple(s for s in decoder.steps if not isinstance(s, kind))
            )
            weights = sum(
                _weight_bytes(step, max((own.top for own in parts_of(step, Routing)), default=0)) for step in steps
            )
            caches = sum(_cache_bytes(step, cache_dtype) for step in steps if isinstance(step, Attention))
            shares.append(Share(name, OWN, nbytes=weights + caches))
    runs = {name: functools.partial(Runner.run, *_bound(own, cache_dtype)) for name, own in variants.items()}
    turns = [{name: _seconds(run, decoder.device) for name, run in runs.items()} for _ in _turns()]
    for share in shares:
        share.seconds = max(0.0, statistics.median(turn[REST] - turn[share.operator] for turn in turns))
    rest = statistics.median(turn[REST] for turn in turns) - sum(share.seconds for share in shares)
    return [*shares, Share(REST, OWN, max(0.0, rest), int(is_apart(decoder.device)))]


class _Watch(TorchFunctionMode):
    """Times each operator of a composed decoder. As a mode, it counts the calls of torch that wait for a device."""

    _WAITING = (Tensor.cpu, Tensor.item, Tensor.tolist, Tensor.nonzero, Tensor.__bool__, Tensor.__int__)

    def __init__(self, runner: ComposedDecoder) -> None:
        super().__init__()
        self._runner, self._shares, self._trips = runner, dict[tuple[str, str], Share](), 0
        for method, name in (("add_and_norm", "norm"), ("rotate", "rotation"), ("gate", "gate")):
            self._watch(runner, method, _fixed(name, OWN if _overrides(runner, method, ComposedDecoder) else COMPOSED))
        self._watch(runner, "_multiply", self._product)
        self._watch(runner, "_embedded", self._embedding)
        for cache in runner.caches:
            maker = _maker_of(cache, "new_cache", cache.dtype, 1)
            self._watch(cache, "write", _fixed("cache write", maker if _overrides(cache, "write", Cache) else COMPOSED))
            served = maker if _overrides(cache, "attend", Cache) else COMPOSED
            self._watch(cache, "attend", _fixed("attend", served, _cache_bytes(cache.step, cache.dtype)))
        for state in runner.states:
            served = _maker_of(state, "new_state", 1) if _overrides(state, "advance", State) else COMPOSED
            self._watch(state, "advance", _fixed("delta rule", served))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._trips += func in self._WAITING and not args[0].is_cpu
        return func(*args, **(kwargs or {}))

    def _product(self, x: Tensor, projection: Projection, chosen: Tensor | None) -> Share:
        weight, nbytes = projection.weight, _weight_bytes(projection, 0 if chosen is None else chosen.numel())
        name = "experts" if chosen is not None else "head" if projection is self._runner.decoder.head else "product"
        if isinstance(weight, Tensor):
            return Share(f"dense {name}", "torch", nbytes=nbytes)
        how = kernel_for(
            usual_operator(weight.format), weight, x.dtype, 1 if chosen is None else chosen.numel()
        ).explanation
        served = how.backend if how.backend != get_backend() else COMPOSED if how.kernel == COMPOSED else OWN
        return Share(name, served, nbytes=nbytes)

    def _embedding(self, table: Any, *_: Any) -> Share:
        own = not isinstance(table, Tensor) and kernel_for(DEQUANTIZE, table, table.dtype, 0).embedding
        return Share("embedding", "torch" if isinstance(table, Tensor) else OWN if own else COMPOSED)

    def _watch(self, owner: Any, method: str, describe: Callable[..., Share]) -> None:
        original, device = getattr(owner, method), self._runner.decoder.device

        def watched(*arguments: Any) -> Any:
            call, trips, started = describe(*arguments), self._trips, time.perf_counter()
            result = original(*arguments)
            if result is None or device.type != "cpu":  # or else it has waited for its result
                _wait(device)
            share = self._shares.setdefault((call.operator, call.served), Share(call.operator, call.served))
            share.seconds += time.perf_counter() - started
            share.nbytes += call.nbytes
            share.round_trips += max(self._trips - trips, bool(keeper()) and call.served == OWN and result is not None)
            return result

        setattr(owner, method, watched)

    @contextlib.contextmanager
    def _counting_kernels(self) -> Iterator[None]:
        """Each kernel of a backend with its own memory brings its result to the host."""
        backend = registry().find(get_backend()).backend
        kernels = [name for name in KERNELS if keeper() and implements(backend, name)]

        def counted(kernel: Callable[..., Tensor], *arguments: Any) -> Tensor:
            trips, result = self._trips, kernel(*arguments)
            self._trips = trips + 1  # one kernel may call another
            return result

        vars(backend).update({name: functools.partial(counted, getattr(backend, name)) for name in kernels})
        forget_choices()
        try:
            yield
        finally:
            for name in kernels:
                delattr(backend, name)
            forget_choices()

    def shares(self, run: Callable[[], Tensor]) -> list[Share]:
        times, device = collections.defaultdict[Any, list[float]](list), self._runner.decoder.device
        for _ in _turns():
            self._shares = {}
            rest = _seconds(run, device) - sum(share.seconds for share in self._shares.values())
            for key, share in (*self._shares.items(), ((REST, COMPOSED), Share(REST, COMPOSED, rest))):
                times[key].append(share.seconds)
        self._shares, self._trips = {}, 0
        with self, self._counting_kernels():  # apart, since counting takes time
            run().cpu()
        others = max(0, self._trips - sum(share.round_trips for share in self._shares.values()))
        counted = self._shares | {(REST, COMPOSED): Share(REST, COMPOSED, round_trips=others)}
        return [dataclasses.replace(share, seconds=statistics.median(times[key])) for key, share in counted.items()]


def _fixed(name: str, served: str, nbytes: int = 0) -> Callable[..., Share]:
    return lambda *_: Share(name, served, nbytes=nbytes)


def _overrides(instance: object, method: str, base: type) -> bool:
    return getattr(type(instance), method) is not getattr(base, method)


def _maker_of(made: Cache | State, method: str, *arguments: Any) -> str:
    """A backend that has no cache or state of its own gets that of the next for its device."""
    for entry in current().candidates(made.step.device.type):
        has_one = not entry.problem() and implements(entry.backend, method)
        if has_one and type(getattr(entry.backend, method)(made.step, *arguments)) is type(made):
            return OWN if entry.name == get_backend() else entry.name
    return OWN  # its decoder made it
