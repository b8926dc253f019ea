"""import-linter holds the layers, by the contracts in pyproject.toml."""

import ast
import graphlib
import importlib.util
import re

import pytest

from support import ROOT

PACKAGES = [name for name in ("qsdk_sim", "qsdk_npu", "qsdk_ipex") if importlib.util.find_spec(name)]


def test_no_module_imports_itself_by_any_route_even_inside_a_function():
    graph = pytest.importorskip("grimp").build_graph("qsdk", "qsdk_command", "qsdk_backends", *PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises, and names the cycle
    assert order.index("qsdk._spec.weight") < order.index("qsdk._dispatch.prepare")


def test_no_module_hides_an_import_from_the_graph():
    """By a name in a string, or by setting another module's variable. Two modules import by name, one reads files."""
    by_name = {"_integrations/import_hooks.py", "_migration/__init__.py", "_cli/new_backend.py"}
    for file in (core := ROOT / "core" / "qsdk").rglob("*.py"):
        nodes, inner = list(ast.walk(ast.parse(file.read_text()))), file.relative_to(core).as_posix()
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        named = [text for text in texts if re.fullmatch(r"qsdk\._[\w.]+", text) and "worker" not in text]
        assert not named or inner in by_name, inner
        imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("qsdk"))
        modules = {alias.asname or alias.name for node in imports for alias in node.names if alias.name.islower()}
        targets = (target for node in nodes if isinstance(node, ast.Assign) for target in node.targets)
        owners = {getattr(target.value, "id", None) for target in targets if isinstance(target, ast.Attribute)}
        assert not owners & modules, inner
