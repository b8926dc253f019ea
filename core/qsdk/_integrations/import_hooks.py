"""Joins other libraries when they are imported, before or after qsdk, without importing them."""

import functools
import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any

from qsdk._integrations.joining import join

# Their module -> the library that it is a part of, and our modules that patch it.
_INTEGRATIONS = {
    "torch.optim.swa_utils": ("torch.optim.swa_utils", ["qsdk._integrations.averaging"]),
    "transformers.quantizers.auto": ("transformers", ["qsdk._integrations.transformers.quantizer"]),
    "transformers.modeling_utils": ("transformers", ["qsdk._integrations.transformers.methods"]),
    "transformers.trainer_utils": ("transformers", ["qsdk._integrations.transformers.trainer"]),
    "peft": ("peft", ["qsdk._integrations.peft", "qsdk._migration.peft"]),
    "diffusers.quantizers.auto": ("diffusers", ["qsdk._integrations.diffusers.quantizer"]),
    "diffusers.models.modeling_utils": ("diffusers", ["qsdk._integrations.diffusers.methods"]),
    "diffusers.pipelines.pipeline_utils": ("diffusers", ["qsdk._integrations.diffusers.pipelines"]),
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _INTEGRATIONS:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_join(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    join(*_INTEGRATIONS[name])

            spec.loader.exec_module = execute_then_join  # type: ignore[method-assign]
        return spec


@functools.cache  # `importlib.reload(qsdk)` calls it again
def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for theirs in filter(sys.modules.__contains__, _INTEGRATIONS):
        join(*_INTEGRATIONS[theirs])
