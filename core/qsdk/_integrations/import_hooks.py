"""Joins other libraries when they are imported, before or after qsdk, without importing them.

At first that only enters qsdk in their registries of quantizers. Their functions are patched from the first time that
the process makes a quantized model.
"""

import functools
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from qsdk._first_use import on_first_use
from qsdk._integrations.joining import join

# A module -> the library that it is a part of, and our module that follows it.
_AT_ONCE = {
    "transformers.quantizers.auto": ("transformers", "qsdk._integrations.transformers.quantizer"),
    "diffusers.quantizers.auto": ("diffusers", "qsdk._integrations.diffusers.quantizer"),
    "qsdk._integrations.peft": ("peft", "qsdk._migration.peft"),
}
_PATCHES = {
    "torch.optim.swa_utils": ("torch.optim.swa_utils", "qsdk._integrations.averaging"),
    "transformers.modeling_utils": ("transformers", "qsdk._integrations.transformers.methods"),
    "transformers.trainer_utils": ("transformers", "qsdk._integrations.transformers.trainer"),
    "peft": ("peft", "qsdk._integrations.peft"),
    "diffusers.models.modeling_utils": ("diffusers", "qsdk._integrations.diffusers.methods"),
    "diffusers.pipelines.pipeline_utils": ("diffusers", "qsdk._integrations.diffusers.pipelines"),
}


def _follow(name: str) -> None:
    if name in _AT_ONCE:
        join(*_AT_ONCE[name])
    else:
        on_first_use(functools.partial(join, *_PATCHES[name]))


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _AT_ONCE and name not in _PATCHES:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_join(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    _follow(name)

            spec.loader.exec_module = execute_then_join  # type: ignore[method-assign]
        return spec


@functools.cache  # `importlib.reload(qsdk)` calls it again
def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for theirs in filter(sys.modules.__contains__, _AT_ONCE | _PATCHES):
        _follow(theirs)
