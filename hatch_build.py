"""Compiles the cpu backend into the wheel.

An install builds for the processor that it runs on. If that fails it goes on, and records why. With QSDK_BUILD_FOR
set to a wheel's tag, the build is a release's: for every processor of that system, and whole or not at all.
"""

import os
import runpy
import tempfile
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class NativeLibraryHook(BuildHookInterface):
    @property
    def _package(self) -> Path:
        return Path(self.root, "backends", "qsdk_backends", "cpu")

    @cached_property
    def _recipe(self) -> Any:
        return SimpleNamespace(**runpy.run_path(str(self._package / "build.py")))  # an import would need torch

    @property
    def _release(self) -> str:
        tag = os.environ.get("QSDK_BUILD_FOR", "").strip()
        if tag and tag not in self._recipe.RELEASES:
            raise ValueError(f"QSDK_BUILD_FOR={tag} is none of {', '.join(self._recipe.RELEASES)}")
        return tag

    def dependencies(self) -> list[str]:
        return [self._recipe.ZIG] if self._release or not self._recipe.own_compiler() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        editable = version == "editable"
        self._scratch = tempfile.TemporaryDirectory()
        folder = self._package if editable else Path(self._scratch.name)
        product = self._for_release(folder) if self._release else self._for_here(folder, editable)
        if editable:
            return
        build_data["force_include"][str(product)] = f"qsdk_backends/cpu/{product.name}"
        if product.name != self._recipe.FAILURE_NAME:  # it links neither Python nor torch, so only the system matters
            own = next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
            build_data.update(pure_python=False, tag=f"py3-none-{self._release or own}")

    def _for_release(self, folder: Path) -> Path:
        recipe, target = self._recipe, self._recipe.RELEASES[self._release]
        return recipe.build(folder / target.library_name, isas=target.isas, compiler=recipe.zig(target))

    def _for_here(self, folder: Path, editable: bool) -> Path:
        """Only the best instruction set, but for a developer, whose tests go through all that can run."""
        recipe = self._recipe
        library, failure = folder / recipe.LIBRARY_NAME, folder / recipe.FAILURE_NAME
        library.unlink(missing_ok=True)
        failure.unlink(missing_ok=True)
        try:
            compiler = recipe.find_compiler()
            return recipe.build(library, only=recipe.for_install(compiler, only_best=not editable), compiler=compiler)
        except recipe.BuildError as error:
            failure.write_text(str(error), encoding="utf-8")
            self.app.display_warning(
                f"qsdk: the cpu backend was not built ({error}). "
                "Everything still works, on the much slower reference backend."
            )
            return failure

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
