"""Gives one model a `generate` whose greedy and sampled decoding run on qsdk's decoder. No class is changed."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from qsdk._compat.transformers import TOKEN_LOOP
from qsdk._integrations.transformers.stock import Reading, is_of_a_family


class Generate:
    """It calls transformers' `generate`, on a stand-in for the model whose class differs only in its token loop."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.last_refusal: str | None = None  # why the last call took the model's own code
        self.reading: Reading | None = None
        functools.update_wrapper(self, type(model).generate.__get__(model))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.last_refusal = "it was not greedy or sampled decoding"
        kind: Any = type(self.model)
        stand_in: Any = object.__new__(_with_our_loop(kind))
        stand_in.__dict__ = vars(self.model)  # the same dict, so either sees what is done to the other
        return kind.generate(stand_in, *arguments, **options)

    def read(self) -> Reading:
        if not ((reading := self.reading) and reading.holds_for(self.model)):
            self.reading = reading = None  # which frees what it held
            self.reading = reading = Reading(self.model)
        return reading

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a `Generate` of its own."""
        state = {name: value for name, value in self.model.__getstate__().items() if name not in _ATTRIBUTES}
        return blank_model, (type(self.model),), state


_ATTRIBUTES = ("generate", "__reduce_ex__")


def blank_model(kind: type) -> Any:
    """Pickles name this."""
    model: Any = object.__new__(kind)
    _attach(model)
    return model


def _attach(model: Any) -> None:
    generate = Generate(model)
    vars(model).update(generate=generate, __reduce_ex__=generate.reduce)


@functools.cache
def _with_our_loop(kind: type) -> type:
    from qsdk._integrations.transformers.token_loop import token_loop  # it imports transformers

    def loop(stand_in: Any, *arguments: Any, **options: Any) -> Any:
        if not (generate := generate_of(stand_in)):  # another thread has just taken it away
            return getattr(kind, TOKEN_LOOP)(stand_in, *arguments, **options)
        return token_loop(generate, *arguments, **options)

    return type(kind.__name__, (kind,), {TOKEN_LOOP: loop, "__module__": kind.__module__})


def generate_of(model: nn.Module) -> Generate | None:
    found = vars(model).get("generate")
    return found if isinstance(found, Generate) else None


def generating_models(model: nn.Module) -> dict[str, Any]:
    """Those within it that may have a decoder of ours."""
    return {name: module for name, module in model.named_modules() if is_of_a_family(module)}


def set_fusing(model: nn.Module, enabled: bool) -> None:
    """A `generate` that somebody else has put on the model stays."""
    for own in generating_models(model).values():
        if enabled and "generate" not in vars(own):
            _attach(own)
        elif not enabled and generate_of(own):
            for name in _ATTRIBUTES:
                del vars(own)[name]


def forget_readings(model: nn.Module) -> None:
    """One keeps its weights alive until the next call finds that they were replaced."""
    for generate in filter(None, map(generate_of, model.modules())):
        generate.reading = None


@contextlib.contextmanager
def fusing(model: nn.Module) -> Iterator[None]:
    """For a while, if it is not fused already."""
    was = generate_of(model) is not None
    set_fusing(model, True)
    try:
        yield
    finally:
        set_fusing(model, was)
