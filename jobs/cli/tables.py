"""Tables of text, for a command's printed result."""

import io
from collections.abc import Collection, Iterable, Sequence

from jobs.common import printable

_WIDTH = 100_000  # so that no cell is ever wrapped or cut: a path or an id must stay whole, to be copied


def text_table(rows: Iterable[Sequence[str]], header: Sequence[str] = (), right: Collection[int] = ()) -> str:
    """Returns the lines of a table without borders. Cells are shown as they are, and never read as markup.

    Args:
        rows: The cells.
        header: Any titles of the columns.
        right: The positions of the columns that are aligned to the right, from 0.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, pad_edge=False)
    for row in [header, *rows] if header else rows:
        table.add_row(*(Text(printable(cell, kept="")) for cell in row))
    for position, column in enumerate(table.columns):
        column.justify = "right" if position in right else "left"
    output = io.StringIO()
    Console(file=output, width=_WIDTH, color_system=None, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
