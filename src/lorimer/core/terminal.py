"""Results go to standard output. Names from users stay text: nothing in them is markup."""

import json
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table


def make_console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 200
    return made


def escape_unprintable(text: str) -> str:
    """Without control characters, which could drive a terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(escape_unprintable(str(cell)) for cell in row))
    make_console().print(table)
