"""Mutants of the Triton kernels, for the interpreter. A site becomes `changed if M(n) else original`."""

import ast
import builtins
import copy
import random
from collections.abc import Iterator
from pathlib import Path

from sites import Site, Switches

_PAIRS = [(ast.Add, ast.Sub), (ast.FloorDiv, ast.Mod), (ast.LShift, ast.RShift), (ast.BitAnd, ast.BitOr)]
_PAIRS += [(ast.Lt, ast.LtE), (ast.Gt, ast.GtE), (ast.Eq, ast.NotEq)]  # type: ignore[list-item]
SWAPS = {ast.Mult: ast.Add, ast.Div: ast.Mult, **dict(_PAIRS), **{second: first for first, second in _PAIRS}}
NAMES = {"minimum": "maximum", "maximum": "minimum", "int64": "int16", "float32": "float16"}


def _changed(node: ast.AST) -> ast.AST | None:
    new = copy.deepcopy(node)
    match new:
        case ast.BinOp() if type(new.op) in SWAPS:
            new.op = SWAPS[type(new.op)]()
        case ast.Compare(ops=[op]) if type(op) in SWAPS:
            new.ops = [SWAPS[type(op)]()]
        case ast.Constant(value=int() | float()) if not isinstance(new.value, bool):
            new.value += 1
        case ast.Attribute(value=ast.Name("tl")) if new.attr in NAMES:
            new.attr = NAMES[new.attr]
        case ast.AugAssign():
            return ast.Pass()
        case _:
            return None
    return new


def _nodes(tree: ast.Module) -> Iterator[ast.AST]:
    for function in tree.body:
        if isinstance(function, ast.FunctionDef) and "triton.jit" in "".join(map(ast.unparse, function.decorator_list)):
            yield from (node for statement in function.body for node in ast.walk(statement) if _changed(node))


class _Switching(ast.NodeTransformer):
    def __init__(self, numbers: dict[ast.AST, int]) -> None:
        self.numbers = numbers

    def visit(self, node: ast.AST) -> ast.AST:
        if node not in self.numbers:
            return self.generic_visit(node)
        test, changed = ast.parse(f"M({self.numbers[node]})", mode="eval").body, _changed(node)
        if isinstance(node, ast.stmt):
            return ast.If(test, [changed], [self.generic_visit(node)])
        return ast.IfExp(test, changed, self.generic_visit(node))


def mutate(backends: Path, count: int, pick: random.Random) -> tuple[list[Site], Switches]:
    """Changes the copy of qsdk_backends in `backends`."""
    files = sorted((backends / "_triton").glob("*.py"))
    trees = {file: ast.parse(file.read_text()) for file in files}
    found = [(file, node) for file, tree in trees.items() for node in _nodes(tree)]
    drawn, sites = pick.sample(found, min(count, len(found))), []
    for number, (file, node) in enumerate(drawn):
        line = file.read_text().splitlines()[node.lineno - 1]
        changed = "left out" if isinstance(node, ast.stmt) else ast.unparse(_changed(node))
        rest = line[node.end_col_offset :] if node.end_lineno == node.lineno else ""
        sites.append(Site(number, file.name, node.lineno, f"{line[: node.col_offset]}«{changed}»{rest}".strip()))
    switching = _Switching({node: number for number, (_, node) in enumerate(drawn)})
    for file, tree in trees.items():
        file.write_text(ast.unparse(ast.fix_missing_locations(switching.visit(tree))))

    on, reached = set(), set()

    def is_on(number: int) -> bool:
        reached.add(number)
        return number in on

    def take_reached() -> list[int]:
        return [reached.pop() for _ in range(len(reached))]

    builtins.M = is_on
    return sites, Switches(on.add, take_reached)
