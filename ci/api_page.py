"""Writes docs/api.md from the public names' signatures and docstrings. With --check, fails if it is out of date."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
MODULES = ("qsdk", "qsdk.nn", "qsdk.distributed", "qsdk.backend", "qsdk.testing")
OPENING = """# API reference

Every public name, with its signature and docstring. `python ci/api_page.py` writes this page,
so change the docstrings and not it. The commands list their options under `--help`.
"""


def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def signature(name: str, function: ast.FunctionDef) -> str:
    if any(ast.unparse(decorator).endswith("property") for decorator in function.decorator_list):
        return f"{name}: {ast.unparse(function.returns) if function.returns else 'Any'}"
    arguments = re.sub(r"^(self|cls)\b(, /)?(, )?", "", ast.unparse(function.args))
    returns = f" -> {ast.unparse(function.returns)}" if function.returns and function.name != "__init__" else ""
    return "\n".join(textwrap.wrap(f"{name}({arguments}){returns}", 116, subsequent_indent="    "))


def with_links(text: str) -> str:
    return re.sub(r"docs/([\w/-]+\.md)", r"[\1](\1)", text)


def prose(node: Any) -> str:
    """A line such as `dtype: of the result` describes an argument, and becomes an item of a list."""
    text = re.sub(r"^(\w+(?:, \w+)*): ", r"- `\1`: ", ast.get_docstring(node) or "", flags=re.MULTILINE)
    return with_links(text)


def fields(kind: type) -> list[str]:
    """As the source has them, with their comments."""
    lines = textwrap.dedent(inspect.getsource(kind)).splitlines()
    nodes = (node for node in definition(kind).body if isinstance(node, ast.AnnAssign))
    shown = (node for node in nodes if not ast.unparse(node.target).startswith("_"))
    return [re.sub(r"\s+# (type|noqa).*", "", line) for n in shown for line in lines[n.lineno - 1 : n.end_lineno]]


def of_class(name: str, kind: type) -> Iterator[str]:
    node = definition(kind)
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
    start = next((signature(name, each) for each in methods if each.name == "__init__"), f"class {name}")
    yield "\n".join(["```python", start, *fields(kind), "```"])
    yield prose(node)
    yield from (prose(each) for each in methods if each.name == "__init__")
    for method in (each for each in methods if not each.name.startswith("_") and ast.get_docstring(each)):
        yield f"```python\n{signature(f'{name}.{method.name}', method)}\n```"
        yield prose(method)


def of_module(module: Any) -> Iterator[str]:
    yield f"## {module.__name__}"
    yield with_links(module.__doc__)
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    defined = {n: t for n, t in things.items() if inspect.isclass(t) or inspect.isfunction(t)}
    if others := [f"`{name}`" for name, thing in things.items() if name not in defined and not inspect.ismodule(thing)]:
        yield f"It also has {', '.join(others)}, which [the guide](writing-a-backend.md) explains."
    for name, thing in defined.items():
        if not ast.get_docstring(node := definition(thing)):
            sys.exit(f"{module.__name__}.{name} has no docstring")
        yield f"### {module.__name__}.{name}"
        yield from (
            of_class(name, thing)
            if inspect.isclass(thing)
            else (f"```python\n{signature(name, node)}\n```", prose(node))
        )


def main(*arguments: str) -> None:
    parts = (part for name in MODULES for part in of_module(importlib.import_module(name)) if part)
    page = "\n".join([OPENING, *(f"{part}\n" for part in parts)])
    if "--check" not in arguments:
        PAGE.write_text(page, encoding="utf-8")
    elif PAGE.read_text(encoding="utf-8") != page:
        sys.exit("the API reference is out of date; run python ci/api_page.py")


if __name__ == "__main__":
    main(*sys.argv[1:])
