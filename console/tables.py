"""Tables of plain strings, which the terminal and the web page both show."""

from collections.abc import Sequence
from dataclasses import dataclass

import rich.table

from ..errors import visible
from ..runtime.diagnostics.bench.metrics import Spread
from .escaping import plain_console


@dataclass(frozen=True)
class Table:
    heads: Sequence[str]
    rows: Sequence[Sequence[str]]


def ratio(spread: Spread) -> str:
    if spread.answers == 1:
        return f"{spread.value:.2f}x (1 answer)"
    return f"{spread.value:.2f}x ({spread.low:.2f} to {spread.high:.2f}, {spread.answers} answers)"


def print_table(table: Table, whole_lines: bool = False) -> None:
    """Prints a table. With `whole_lines`, no cell is folded to fit a terminal, so each can be copied."""
    console = plain_console(whole_lines=whole_lines)
    shown = rich.table.Table(box=None, pad_edge=False)
    for head in table.heads:
        shown.add_column(visible(head), overflow="fold")
    for row in table.rows:
        shown.add_row(*map(visible, row))
    console.print(shown)
    console.print()
