"""Takes all the batches through a model together, one layer at a time, knowing nothing of its structure.

Each batch has a thread, only so that it can wait in the middle of `forward`. No two ever run at once.
"""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Generator, Hashable, Mapping, Sequence
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qsdk._calibration.batches import Batch

Key = TypeVar("Key", bound=Hashable)
Call = tuple[Tensor, ...]  # a layer's input and, for a stack, the experts that were chosen


class _Abandoned(BaseException):
    """Unwinds a `forward` whose result is not needed."""


class _Runner(threading.Thread):
    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__(daemon=True)
        self.place: Any = None  # the key of the layer that it waits at
        self.call: Call = ()
        chosen = contextvars.copy_context()  # it holds the backend of a `use_backend`
        self._work = lambda: chosen.run(batch.run, model)
        self._may_go_on: SimpleQueue[bool] = SimpleQueue()
        self._stopped: SimpleQueue[BaseException | None] = SimpleQueue()

    def run(self) -> None:
        try:
            self._wait()
            with torch.no_grad():
                self._work()
        except BaseException as error:
            self._stopped.put(error)
        else:
            self._stopped.put(None)

    def _wait(self) -> None:
        if not self._may_go_on.get():
            raise _Abandoned

    def pause(self, place: Hashable, call: Call) -> None:
        self.place, self.call = place, call
        self._stopped.put(None)
        self._wait()

    def advance(self) -> None:
        """Returns when it pauses or ends."""
        self.place, self.call = None, ()
        self._may_go_on.put(True)
        if error := self._stopped.get():
            raise error

    def abandon(self) -> None:
        self._may_go_on.put(False)
        self.join()


def lockstep(
    model: nn.Module, batches: Sequence[Batch], layers: Mapping[Key, Sequence[nn.Module]]
) -> Generator[tuple[Key, list[Call]], None, None]:
    """Gives each key once, with the first call that each batch is about to make of its modules.

    A key with no modules comes first, and one that no batch reaches comes last.
    """
    yield from ((key, []) for key, modules in layers.items() if not modules)
    waiting = {key: index for index, (key, modules) in enumerate(layers.items()) if modules}
    runners = [_Runner(model, batch) for batch in batches]

    def arrive(key: Key, _: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        runner = threading.current_thread()
        if key in waiting and isinstance(runner, _Runner):
            runner.pause(key, (*arguments, *options.values())[:2])

    with contextlib.ExitStack() as stack:
        for key in waiting:
            for module in layers[key]:
                stack.enter_context(module.register_forward_pre_hook(functools.partial(arrive, key), with_kwargs=True))
        for runner in runners:
            runner.start()
            stack.callback(runner.abandon)
        here = runners
        while waiting:
            for runner in here:
                runner.advance()
            if not (places := [runner.place for runner in runners if runner.place is not None]):
                break
            key = min(places, key=waiting.__getitem__)  # where batches part ways, the earliest goes first
            here = [runner for runner in runners if runner.place == key]
            del waiting[key]
            yield key, [runner.call for runner in here]
    yield from ((key, []) for key in waiting)
