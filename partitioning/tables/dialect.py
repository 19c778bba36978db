"""How a text table is laid out: its separator, its header, and what stands above that.

A header that names the columns that we need settles all three. Without one we go by the first rows, and refuse where
those leave a doubt.
"""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from partitioning.errors import InputError
from partitioning.tables.headerless import has_header, other_layout
from partitioning.tables.pieces import Wanted

COMMENT = r"^\s*[#%]+ +\S"  # whereas #python, ##ing and # alone may be ids
BLANKS = ""  # as a separator: any run of them
WHOLE_LINE = "\x1f"
_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
_TITLE_ROWS, _SEPARATOR_ROWS, _ROWS = 10, 200, 5000


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: str
    width: int
    header: tuple[str, ...] | None
    above: dict[str, int]  # the lines before the first row of data, by why they are none
    doubt: str | None = None  # why the file cannot be read, unless another file of the table has the header
    first: list[str] = field(default_factory=list)  # the first row, if there is no header

    @property
    def names(self) -> list[str]:
        """A column with no name goes by its position."""
        given = self.header or ("",) * self.width
        counts = collections.Counter(given)
        return [f"{name} ({at})" if name and counts[name] > 1 else name or str(at) for at, name in enumerate(given, 1)]


class Row(NamedTuple):
    lines: range  # counted from 0
    cells: list[str]


def rows_of(lines: Iterable[str], separator: str, quoting: str, strict: bool = False) -> Iterator[Row]:
    """The rows of `lines`, each of which ends in a line break. A quoted cell may span several."""
    if len(separator) != 1 or quoting == "none":
        yield from (Row(range(at, at + 1), line.split(separator or None)) for at, line in enumerate(lines))
        return
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines, delimiter=separator, escapechar="\\" if quoting == "backslash" else None, strict=strict)
    start = 0
    for cells in reader:
        yield Row(range(start, start := reader.line_num), cells)


def find_dialect(url: str, head: str, wanted: Wanted) -> Dialect | None:
    """None for a file with no rows. `head` is its first whole lines."""
    lines = re.split(r"\r\n|\r|\n", head)
    bare = ["\n" if re.match(COMMENT, line) or not line.strip(" \t,;|") else line + "\n" for line in lines]
    if not (start := next((line.lstrip() for line in bare if line != "\n"), None)):
        return None
    if start.startswith(('{"', "[{", "<?xml")):
        raise InputError(f"{url} is JSON or XML, which is not read. Export it as Parquet or CSV.")
    separator = _separator(bare, wanted)
    rows = _trimmed(bare, separator, wanted, _ROWS)
    width = _usual_width(rows)[0]
    rows = [row for row in rows if len(row.cells) == width or not row.cells[0].startswith(("#", "%"))] or rows

    header = _naming(rows, wanted)
    if not header and (at := rows[0].lines.start - 1) >= 0:  # NumPy writes a header as a comment
        commented = [
            Row(range(at, at + 1), row.cells) for row in _trimmed([lines[at].lstrip("#% ")], separator, wanted, 1)
        ]
        header = _naming([row for row in commented if len(row.cells) == width], wanted)
    table, doubt = [row.cells for row in rows if len(row.cells) == width], None
    if not header:
        if len(rows[0].cells) != width:
            raise InputError(
                f"{url}: line {rows[0].lines.stop} has {len(rows[0].cells)} columns, and most lines have {width}. If "
                f"it is a title, remove it or start it with '# '.{uneven_advice(wanted)}"
            )
        if (found := has_header(table, wanted)) is None:
            doubt = (
                f"{url}: the first line, {table[0][:6]}, may be a header or a row. If it is a header, name its columns "
                f"with {'--src-column and --dst-column' if wanted.of_edges else '--id-column'}. If it is a row, give "
                "--header no."
            )
        header = rows[0] if found else None
    kinds = [_kind_of(line) for line in lines[: header.lines.stop if header else rows[0].lines.start]]
    if not header:
        doubt = other_layout(url, table, wanted) or doubt
        return Dialect(separator, wanted.quoting, width, None, collections.Counter(kinds), doubt, table[0])
    kinds[header.lines.start :] = ["header"] * len(header.lines)
    names = header.cells[0].lstrip("#%"), *header.cells[1:]
    return Dialect(separator, wanted.quoting, len(names), names, collections.Counter(kinds))


def uneven_advice(wanted: Wanted) -> str:
    listing = (
        " If a line has a node and all its neighbours: an adjacency list is not an edge list. Write a line an edge."
    )
    return listing if wanted.of_edges else ""


def _kind_of(line: str) -> str:
    return "empty" if not line.strip(" \t,;|") else "comment" if line.lstrip().startswith(("#", "%")) else "title"


def _trimmed(lines: list[str], separator: str, wanted: Wanted, most: int) -> list[Row]:
    rows = (Row(at, [cell.strip() for cell in cells]) for at, cells in rows_of(lines, separator, wanted.quoting))
    return list(itertools.islice((row for row in rows if any(row.cells)), most))


def _naming(rows: list[Row], wanted: Wanted) -> Row | None:
    """The first of the rows near the top that has the name of every key column."""
    keys = {key.casefold() for key in wanted.keys if not key.isdecimal()}
    for row in rows[:_TITLE_ROWS] if keys and wanted.header != "no" else ():
        if keys <= {cell.casefold() for cell in [row.cells[0].lstrip("#%"), *row.cells[1:]]}:
            return row
    return None


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """The most common number of columns, and the share of the rows that have it."""
    width, count = collections.Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]
    return width, count / len(rows)


def _separator(lines: list[str], wanted: Wanted) -> str:
    """That of a header with the names that we need. Else that which gives the most rows one number of columns."""
    if wanted.separator:
        return wanted.separator
    quoted = next(line for line in lines if line != "\n").startswith('"')
    found = {}
    for separator in (*_SEPARATORS[:-1], " ") if quoted else _SEPARATORS:  # R quotes its words, between single blanks
        rows = _trimmed(lines, separator, wanted, _SEPARATOR_ROWS)
        if header := _naming(rows, wanted):
            return separator if len(header.cells) > 1 else "," if quoted else WHOLE_LINE
        if rows and (usual := _usual_width(rows))[0] > 1:
            found[separator] = usual[1] / (1 if separator.strip(" ") else 2)  # text has blanks too
    return max(found, key=found.__getitem__, default=",")
