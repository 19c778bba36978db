"""Finds the layout of a text table: its separator, its header, and the lines above that.

A header that names the id columns settles all three. Without one, the first rows decide, and a doubt is refused.
"""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from partitioning.io import InputError
from partitioning.tables.cells import MISSING
from partitioning.tables.fragments import ReadOptions

COMMENT = r"^\s*[#%]+ +\S"  # whereas #python, ##ing and # alone may be ids
BLANKS = ""  # as a separator: any run of them
WHOLE_LINE = "\x1f"
_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
_TITLE_ROWS, _SEPARATOR_ROWS, _ROWS = 10, 200, 5000


@dataclass(frozen=True)
class Dialect:
    """The layout of one text file. It has `width` columns, and `header` is None if it has no names for them."""

    separator: str
    quoting: str
    width: int
    header: tuple[str, ...] | None
    above: dict[str, int]  # the lines before the first row of data, by why they are none
    doubt: str | None = None  # why the file cannot be read, unless another file of the table has the header
    first: list[str] = field(default_factory=list)  # the first row, if there is no header

    @property
    def names(self) -> list[str]:
        """The columns' names, made unique. A column without one is named by its position."""
        given = self.header or ("",) * self.width
        counts = collections.Counter(given)
        return [f"{name} ({at})" if name and counts[name] > 1 else name or str(at) for at, name in enumerate(given, 1)]


class Row(NamedTuple):
    """One parsed row, with the lines that it spans."""

    lines: range  # counted from 0
    cells: list[str]


def csv_reader(lines: Iterable[str], separator: str, quoting: str, strict: bool = False) -> Any:
    """Returns Python's reader of `lines`, each of which ends in a line break. A quoted cell may span several."""
    csv.field_size_limit(2**31 - 1)
    return csv.reader(lines, delimiter=separator, escapechar="\\" if quoting == "backslash" else None, strict=strict)


def _rows_of(lines: Iterable[str], separator: str, quoting: str) -> Iterator[Row]:
    if len(separator) != 1 or quoting == "none":
        yield from (Row(range(at, at + 1), line.split(separator or None)) for at, line in enumerate(lines))
        return
    reader, start = csv_reader(lines, separator, quoting), 0
    for cells in reader:
        yield Row(range(start, start := reader.line_num), cells)


def find_dialect(url: str, head: str, options: ReadOptions) -> Dialect | None:
    """Finds a file's layout from `head`, its first whole lines. Returns None for a file with no rows."""
    lines, is_comment = head.replace("\r\n", "\n").replace("\r", "\n").split("\n"), re.compile(COMMENT).match
    bare = ["\n" if is_comment(line) or not line.strip(" \t,;|") else line + "\n" for line in lines]
    if not (start := next((line.lstrip() for line in bare if line != "\n"), None)):
        return None
    if start.startswith(('{"', "[{", "<?xml")):
        raise InputError(f"{url} is JSON or XML, which is not read. Export it as Parquet or CSV.")
    separator = _separator(bare, options)
    rows = _trimmed(bare, separator, options, _SEPARATOR_ROWS)
    if not _header_row(rows, options):  # a guess needs more to go by
        rows = _trimmed(bare, separator, options, _ROWS)
    width = _usual_width(rows)[0]
    rows = [row for row in rows if len(row.cells) == width or not row.cells[0].startswith(("#", "%"))] or rows

    header = _header_row(rows, options)
    if not header and (at := rows[0].lines.start - 1) >= 0:  # NumPy writes a header as a comment
        commented = [
            Row(range(at, at + 1), row.cells) for row in _trimmed([lines[at].lstrip("#% ")], separator, options, 1)
        ]
        header = _header_row([row for row in commented if len(row.cells) == width], options)
    table, doubt = [row.cells for row in rows if len(row.cells) == width], None
    if not header:
        if len(rows[0].cells) != width:
            raise InputError(
                f"{url}: line {rows[0].lines.stop} has {len(rows[0].cells)} columns, and most lines have {width}. If "
                f"it is a title, remove it or start it with '# '.{uneven_advice(options)}"
            )
        if (found := has_header(table, options)) is None:
            doubt = (
                f"{url}: the first line, {table[0][:6]}, may be a header or a row. If it is a header, name its columns "
                f"with {'--src-column and --dst-column' if options.of_edges else '--id-column'}. If it is a row, give "
                "--header no."
            )
        header = rows[0] if found else None
    kinds = [_kind_of(line) for line in lines[: header.lines.stop if header else rows[0].lines.start]]
    if not header:
        doubt = other_layout(url, table, options) or doubt
        return Dialect(separator, options.quoting, width, None, collections.Counter(kinds), doubt, table[0])
    kinds[header.lines.start :] = ["header"] * len(header.lines)
    names = header.cells[0].lstrip("#%"), *header.cells[1:]
    return Dialect(separator, options.quoting, len(names), names, collections.Counter(kinds))


def uneven_advice(options: ReadOptions) -> str:
    """Returns a hint for the error about rows of unequal length, if they are in an edge table."""
    listing = (
        " If a line has a node and all its neighbours: an adjacency list is not an edge list. Write a line an edge."
    )
    return listing if options.of_edges else ""


def _kind_of(line: str) -> str:
    return "empty" if not line.strip(" \t,;|") else "comment" if line.lstrip().startswith(("#", "%")) else "title"


def _trimmed(lines: list[str], separator: str, options: ReadOptions, most: int) -> list[Row]:
    """Parses up to `most` rows that are not empty, without the blanks around their cells."""
    rows = (Row(at, [cell.strip() for cell in cells]) for at, cells in _rows_of(lines, separator, options.quoting))
    return list(itertools.islice((row for row in rows if any(row.cells)), most))


def _header_row(rows: list[Row], options: ReadOptions) -> Row | None:
    """Returns the first row near the top that has the name of every id column."""
    needed = {name.casefold() for name in options.id_columns if not name.isdecimal()}
    for row in rows[:_TITLE_ROWS] if needed and options.header != "no" else ():
        if needed <= {cell.casefold() for cell in [row.cells[0].lstrip("#%"), *row.cells[1:]]}:
            return row
    return None


def _usual_width(rows: list[Row]) -> tuple[int, float]:
    """Returns the most common number of columns, and the fraction of the rows that have it."""
    width, count = collections.Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0]
    return width, count / len(rows)


def _separator(lines: list[str], options: ReadOptions) -> str:
    """Returns the separator under which a header names the id columns, or else that which makes the rows most even."""
    if options.separator:
        return options.separator
    quoted = next(line for line in lines if line != "\n").startswith('"')
    separators = (*_SEPARATORS[:-1], " ") if quoted else _SEPARATORS  # R quotes its words, between single blanks
    for separator in separators:
        if header := _header_row(_trimmed(lines, separator, options, _TITLE_ROWS), options):
            return separator if len(header.cells) > 1 else "," if quoted else WHOLE_LINE
    found = {}
    for separator in separators:
        rows = _trimmed(lines, separator, options, _SEPARATOR_ROWS)
        if rows and (usual := _usual_width(rows))[0] > 1:
            found[separator] = usual[1] / (1 if separator.strip(" ") else 2)  # text has blanks too
    return max(found, key=found.__getitem__, default=",")


NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_HEADER_WORDS = re.compile(r"(src|dst|source|target|from|to|node|id|.+[_. ]id)[_ ]?\d?", re.IGNORECASE)
_ENOUGH_ROWS = 10  # for a pattern in them to be no accident

Rows = list[list[str]]


def has_header(rows: Rows, options: ReadOptions) -> bool | None:
    """Guesses whether the first row is a header, when it does not name the id columns.

    None means that nothing shows it.
    """
    if options.header != "auto":
        return options.header == "yes"
    first, below = rows[0], [row for row in rows[1:] if row != rows[0]]
    columns = [{row[at] for row in below} - {""} for at in range(len(first))]
    words = [cell if cell.casefold() not in MISSING and not NUMBER.fullmatch(cell) else "" for cell in first]
    if any(word.casefold() in options.names for word in words):
        return True
    if any(word and column and all(map(NUMBER.fullmatch, column)) for word, column in zip(words, columns, strict=True)):
        return True
    if all(map(_HEADER_WORDS.fullmatch, first[:2])) and not any(
        map(_HEADER_WORDS.fullmatch, below[0] if below else [])
    ):
        return True
    recurs = any(word in column for word in words for column in columns)
    if recurs or not below or any(map(NUMBER.fullmatch, first)) or _is_like(first[0], columns[0]):
        return False
    return None


def _is_like(cell: str, others: set[str]) -> bool:
    """Returns whether a cell looks like the `others`: an address, a code of their length, or alike but for digits."""
    if re.search("[/@]", cell) or (len(cell) >= 8 and {len(other) for other in others} == {len(cell)}):
        return True
    return re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in others}


def other_layout(url: str, rows: Rows, options: ReadOptions) -> str | None:
    """Returns a refusal if an edge table without a header plainly does not have an edge from column 1 to column 2."""
    if not options.of_edges:
        return None
    columns = [set(column) for column in zip(*rows, strict=True)]
    doubled = len(columns) > 2 and columns[1] == {""}
    if len(columns) == 1 or doubled:
        between = None if doubled else re.search(r"[^\w.]+", rows[0][0])
        example = f" {between[0]!r}" if between else ", which may have several characters"
        return f"{url} has no second column that can be found. If its separator is unusual, give --separator{example}."
    if options.id_columns != ("src", "dst") or len(columns) < 3 or len(rows) < _ENOUGH_ROWS:
        return None
    is_sign = len(columns[1]) == 1 and not re.search(r"\w", rows[0][1])
    shared = [len(column & columns[0]) / len(column) for column in columns]
    if is_sign or (not shared[1] and shared[2] > 0.2 and not NUMBER.fullmatch(rows[-1][2])):
        return (
            f"{url}: in rows such as {rows[0][:3]}, column 2 seems to be a relation and column 3 a node. Say where an "
            "edge starts and ends, as with --src-column 1 --dst-column 3."
        )
    if len(columns) > 3 and len(columns[0]) == len(rows) and min(shared) > 0.5 < min(map(len, columns)) / len(rows):
        return (
            f"{url} seems to have a node and all its neighbours on a line, and an adjacency list is not an edge list. "
            "Write a line an edge, or if it has that, give --src-column 1 --dst-column 2."
        )
    return None
