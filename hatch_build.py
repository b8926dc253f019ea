"""Compiles the cpu backend into the wheel. Without a compiler the install goes on, and records why."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeLibraryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        package = Path(self.root, "backends", "qsdk_backends", "cpu")
        recipe = runpy.run_path(str(package / "build.py"))  # importing the package would need torch
        editable = version == "editable"
        self._scratch = tempfile.TemporaryDirectory()
        folder = package if editable else Path(self._scratch.name)
        library, failure = folder / recipe["LIBRARY_NAME"], folder / recipe["FAILURE_NAME"]
        library.unlink(missing_ok=True)
        failure.unlink(missing_ok=True)
        try:
            product = recipe["build"](library)
        except recipe["BuildError"] as error:
            product = failure
            failure.write_text(str(error), encoding="utf-8")
            self.app.display_warning(
                f"qsdk: the cpu backend was not built ({error}). "
                "Everything still works, on the much slower reference backend."
            )
        if not editable:
            build_data["force_include"][str(product)] = f"qsdk_backends/cpu/{product.name}"
            if product == library:  # it links neither Python nor torch, so only the platform matters
                platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
