"""Printing that the commands share. Text from files and plugins is never read as markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from qsdk._errors import plain

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")]


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(name), overflow="fold") for name in columns), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 400).print(table)
