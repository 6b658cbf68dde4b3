"""This module prints results. Text from users is printed as it is, and never read as markup."""

import json
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

# rich is imported only when it is used, because `lorimer --help` imports this module.
if TYPE_CHECKING:
    from rich.console import Console


def make_console(stderr: bool = False) -> "Console":
    from rich.console import Console

    class LogConsole(Console):
        def on_broken_pipe(self) -> None:
            """Go on in silence, where rich would exit. Ctrl-C ends a `tee` before the trainer has saved."""
            self.quiet = True

    console_class = LogConsole if stderr else Console
    console = console_class(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    return console


def escape_unprintable(text: str) -> str:
    """Escape control characters, which could otherwise send commands to the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(escape_unprintable(str(cell)) for cell in row))
    make_console().print(table)
