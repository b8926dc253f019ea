"""Joins other libraries when they are imported, before or after qsdk, without importing them."""

import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import warnings
from types import ModuleType
from typing import Any

_QUANTIZER, _PEFT = "qsdk._integrations.transformers.quantizer", "qsdk._integrations.peft"
# their module -> ours, which joins it when it is imported
_INTEGRATIONS = {
    "torch.optim.swa_utils": "qsdk._integrations.averaging",
    "transformers.quantizers.auto": _QUANTIZER,
    "transformers.modeling_utils": "qsdk._integrations.transformers.methods",
    "transformers.trainer_utils": "qsdk._integrations.transformers.trainer",
    "peft": _PEFT,
    "diffusers.quantizers.auto": "qsdk._integrations.diffusers.quantizer",
    "diffusers.models.modeling_utils": "qsdk._integrations.diffusers.methods",
    "diffusers.pipelines.pipeline_utils": "qsdk._integrations.diffusers.pipelines",
}
# Pickles from the first release name these modules.
_MOVED = {"qsdk._models.hf_quantizer": _QUANTIZER, "qsdk._models.lora": _PEFT}


def _join(theirs: str) -> None:
    try:
        importlib.import_module(_INTEGRATIONS[theirs])
    except Exception as error:  # a version that we do not fit must not break its own import
        warnings.warn(f"qsdk cannot work with this version of {theirs.split('.')[0]}: {error!r}", stacklevel=2)


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_MOVED[module.__name__])

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _INTEGRATIONS:
            return importlib.machinery.ModuleSpec(name, self) if name in _MOVED else None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_join(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve other modules too
                    _join(name)

            spec.loader.exec_module = execute_then_join  # type: ignore[method-assign]
        return spec


@functools.cache  # `importlib.reload(qsdk)` calls it again
def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for theirs in filter(sys.modules.__contains__, _INTEGRATIONS):
        _join(theirs)
