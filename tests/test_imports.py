"""import-linter holds the layers, by the contracts in pyproject.toml."""

import graphlib
import importlib.util

import pytest

PACKAGES = [name for name in ("qsdk_sim", "qsdk_npu", "qsdk_ipex") if importlib.util.find_spec(name)]


def test_no_module_imports_itself_by_any_route_even_inside_a_function():
    graph = pytest.importorskip("grimp").build_graph("qsdk", "qsdk_backends", *PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises, and names the cycle
    assert order.index("qsdk._spec.weight") < order.index("qsdk._dispatch.prepare")
