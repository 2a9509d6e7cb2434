"""Aligns the cells of a report in columns."""

from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text


def aligned(rows: Sequence[Sequence[str]], left: int = 1, indent: int = 0) -> str:
    """Makes plain text, in which the first `left` columns are flush left and the others right."""
    columns = range(max(map(len, rows)))
    table = Table.grid(*(Column(justify="left" if n < left else "right") for n in columns))
    table.padding = (0, 1)
    table.collapse_padding = False
    for row in rows:
        table.add_row(*map(Text, row))
    # A narrow terminal must not cut a figure short.
    console = Console(width=10_000, color_system=None)
    with console.capture() as capture:
        console.print(Padding.indent(table, indent))
    return "\n".join(map(str.rstrip, capture.get().splitlines()))
