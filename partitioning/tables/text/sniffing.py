"""Finds the layout of a text file: its separator, its header, and the lines above that.

A header that names the id columns settles all three. Without one, the first rows decide, and a doubt is refused.
"""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from partitioning.io import InputError
from partitioning.tables.files import TableFile
from partitioning.tables.fragments import ReadOptions
from partitioning.tables.text.dialect import BLANKS, COMMENT, WHOLE_LINE, Dialect, csv_reader, has_quotes, kind_of_line
from partitioning.tables.text.doubts import edge_list_doubt, has_header, header_doubt, uneven_advice
from partitioning.tables.text.rows import NOT_TEXT, opened

_HEAD_BYTES = 4 << 20
_TITLE_ROWS = 10  # among which a header is looked for
_WIDTH_ROWS = 200  # that show the number of columns
_GUESS_ROWS = 5000  # that show whether the first is a header, if no name does
_NO_CONTENT = re.compile(rf"{COMMENT}|[ \t,;|]*$")


class _Row(NamedTuple):
    lines: range  # that it spans, counted from 0
    cells: list[str]


def read_dialect(file: TableFile, options: ReadOptions) -> Dialect | None:
    """Finds a file's layout from its first megabytes. Returns None if it has no rows."""
    with opened(file.url) as stream:
        head = stream.read(_HEAD_BYTES)
    if b"\0" in head:
        raise InputError(f"{file.url} {NOT_TEXT}")
    lines = io.TextIOWrapper(io.BytesIO(head), "utf-8-sig", "replace").readlines()
    if len(head) == _HEAD_BYTES:
        lines = lines[:-1] or lines  # the last is cut off
    first_line = next(itertools.filterfalse(_NO_CONTENT.match, lines), "").lstrip()
    if not first_line:
        return None
    if first_line.startswith("%%MatrixMarket"):
        return _matrix_market(file.url, lines)
    if first_line.startswith(('{"', "[{", "<?xml")):
        raise InputError(f"{file.url} is JSON or XML, which is not read. Export it as Parquet or CSV.")
    separator = options.separator or _separator(lines, options, starts_quoted=first_line.startswith('"'))
    header = _named_header(lines, separator, options)
    return _with_header(lines, header, separator, options) if header else _guessed(file.url, lines, separator, options)


def share_header(dialects: dict[TableFile, Dialect]) -> dict[TableFile, Dialect]:
    """Gives files without a header that of their table, since one that was cut into files may have it only once."""
    headers = {dialect.header: file for file, dialect in dialects.items() if dialect.header}
    if not headers:
        return dialects
    header, *other_headers = headers
    shared = dict(dialects)
    for file, dialect in dialects.items():
        if dialect.header:
            continue
        if other_headers or len(header) != dialect.width:
            raise InputError(
                f"{file.url} has no header, and cannot take that of {headers[header].url}. Give all files of the "
                "table a header, or the same columns."
            )
        shared[file] = replace(dialect, header=header, doubt=None)
    return shared


def _matrix_market(url: str, lines: list[str]) -> Dialect:
    """Returns the layout of a Matrix Market file: comments, a line of sizes, and then an entry on each line."""
    banner = lines[0].split()
    comments = next((number for number, line in enumerate(lines) if kind_of_line(line) == "title"), 0)
    sizes = lines[comments].split()
    if "coordinate" not in banner or len(sizes) != 3 or sizes[0] != sizes[1]:
        raise InputError(
            f"{url} is a Matrix Market file whose matrix is dense or not square (its size line is {sizes}). Write "
            "it as an edge list, with different ids for rows and columns."
        )
    width = {"pattern": 2, "complex": 4}.get("".join(banner[3:4]), 3)
    return Dialect(BLANKS, "none", width, header=None, above={"comment": comments, "header": 1})


def _parsed(lines: list[str], separator: str, quoting: str) -> Iterator[_Row]:
    content = ("\n" if _NO_CONTENT.match(line) else line for line in lines)
    if not has_quotes(separator, quoting):
        yield from (
            _Row(range(number, number + 1), line.split(separator or None)) for number, line in enumerate(content)
        )
        return
    reader = csv_reader(content, separator, quoting)
    start = 0
    for cells in reader:
        yield _Row(range(start, reader.line_num), cells)
        start = reader.line_num


def _first_rows(lines: list[str], separator: str, options: ReadOptions, most: int) -> list[_Row]:
    """Parses up to `most` rows that are not empty, without the blanks around their cells."""
    rows = (_Row(row.lines, list(map(str.strip, row.cells))) for row in _parsed(lines, separator, options.quoting))
    return list(itertools.islice((row for row in rows if any(row.cells)), most))


def _usual_width(rows: list[_Row]) -> int:
    widths = Counter(len(row.cells) for row in reversed(rows))  # in a tie, the lower row is less likely a title
    return max(widths, key=widths.__getitem__, default=0)


def _without_comments(rows: list[_Row]) -> list[_Row]:
    """Drops the rows that start as #python does, and have another number of columns than most."""
    width = _usual_width(rows)
    return [row for row in rows if len(row.cells) == width or not row.cells[0].startswith(("#", "%"))]


def _column_names(header: _Row) -> tuple[str, ...]:
    return header.cells[0].lstrip("#%"), *header.cells[1:]


def _row_with_id_columns(rows: list[_Row], options: ReadOptions) -> _Row | None:
    """Returns the first row near the top that has the name of every id column."""
    needed = {name.casefold() for name in options.id_columns if not name.isdecimal()}
    if not needed or options.header == "no":
        return None
    return next((row for row in rows[:_TITLE_ROWS] if needed <= set(map(str.casefold, _column_names(row)))), None)


def _separator(lines: list[str], options: ReadOptions, starts_quoted: bool) -> str:
    """Returns the separator under which a header names the id columns, or else that which makes the rows most even."""
    blank = " " if starts_quoted else BLANKS  # R quotes its words, between single blanks
    candidates = ("\t", ";", "|", ",", blank)
    for separator in candidates:
        header = _row_with_id_columns(_first_rows(lines, separator, options, _TITLE_ROWS), options)
        if header:
            return separator if len(header.cells) > 1 else WHOLE_LINE
    evenness = {}
    for separator in candidates:
        rows = _first_rows(lines, separator, options, _WIDTH_ROWS)
        width = _usual_width(rows)
        if width > 1:
            share = sum(len(row.cells) == width for row in rows) / len(rows)
            evenness[separator] = share / 2 if separator == blank else share  # text has blanks too
    return max(evenness, key=evenness.__getitem__, default=",")


def _named_header(lines: list[str], separator: str, options: ReadOptions) -> _Row | None:
    """Returns the row that names the id columns. It may be a comment just above the rows, as NumPy writes it."""
    rows = _without_comments(_first_rows(lines, separator, options, _WIDTH_ROWS))
    header = _row_with_id_columns(rows, options)
    if header or not rows or not rows[0].lines.start:
        return header
    above = rows[0].lines.start - 1
    uncommented = _first_rows(["\n"] * above + [lines[above].lstrip("#% ")], separator, options, 1)
    return _row_with_id_columns([row for row in uncommented if len(row.cells) == _usual_width(rows)], options)


def _with_header(lines: list[str], header: _Row, separator: str, options: ReadOptions) -> Dialect:
    above = Counter(map(kind_of_line, lines[: header.lines.start]))
    above["header"] = len(header.lines)
    return Dialect(separator, options.quoting, len(header.cells), _column_names(header), above)


def _guessed(url: str, lines: list[str], separator: str, options: ReadOptions) -> Dialect | None:
    """Returns the layout of a file in which no line names the id columns."""
    rows = _without_comments(_first_rows(lines, separator, options, _GUESS_ROWS))
    if not rows:
        return None
    width = _usual_width(rows)
    if len(rows[0].cells) != width:
        raise InputError(
            f"{url}: line {rows[0].lines.stop} has {len(rows[0].cells)} columns, and most lines have {width}. If it "
            "is a title, remove it or start it with '# '.",
            advice=uneven_advice(options),
        )
    table = [row.cells for row in rows if len(row.cells) == width]
    first_is_header = has_header(table, options)
    if first_is_header:
        return _with_header(lines, rows[0], separator, options)
    doubt = edge_list_doubt(url, table, options)
    if not doubt and first_is_header is None:
        doubt = header_doubt(url, table[0], options)
    above = Counter(map(kind_of_line, lines[: rows[0].lines.start]))
    return Dialect(separator, options.quoting, width, header=None, above=above, doubt=doubt, first_row=table[0])
