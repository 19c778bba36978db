"""Refuses a stray quotation mark with Python's strict reader. Arrow would read on, and lose rows or characters."""

import csv
import io
import itertools
import re

from partitioning.io import Flag, InputError
from partitioning.tables.text.dialect import Dialect, csv_reader, has_quotes
from partitioning.tables.text.rows import opened

_BLOCK_SIZE = 1 << 18
_OTHER_QUOTING = (
    *(" If quotation marks are ordinary characters there, as in most TSV, give ", Flag("quoting"), " none."),
    *(" If a backslash escapes them, as Spark writes, give ", Flag("quoting"), " backslash."),
)


def uses_quotes(url: str, dialect: Dialect) -> bool:
    if not has_quotes(dialect.separator, dialect.quoting):
        return False
    with opened(url) as stream:
        return any(b'"' in block for block in iter(lambda: stream.read(_BLOCK_SIZE), b""))


def check_quotes(url: str, dialect: Dialect) -> None:
    lines_above = sum(dialect.above.values())
    lines_read = lines_above
    with opened(url) as stream:
        text = io.TextIOWrapper(stream, "utf-8-sig", "replace")
        blocks = iter(lambda: text.read(_BLOCK_SIZE) + text.readline(), "")  # faster than asking for each line
        lines = itertools.islice(itertools.chain.from_iterable(map(io.StringIO, blocks)), lines_above, None)
        reader = csv_reader(lines, dialect.separator, dialect.quoting, strict=True)
        try:
            for cells in reader:
                last_line = lines_above + reader.line_num
                if last_line > lines_read + 1 and dialect.quoting == "auto" and _has_swallowed_rows(cells, dialect):
                    raise InputError(
                        f"{url}: the quotation mark on line {lines_read + 1} opens a cell that runs to line "
                        f"{last_line}, over what look like rows.",
                        *_OTHER_QUOTING,
                        *(" If it is one cell, give ", Flag("quoting"), " csv."),
                    )
                lines_read = last_line
        except csv.Error:
            raise InputError(
                f"{url}: a quotation mark on line {lines_read + 1} is never closed, or not at the end of its cell.",
                *_OTHER_QUOTING,
            ) from None


def quoted_like_comments(url: str, dialect: Dialect) -> list[str]:
    """Returns the quoted first cells, such as "# 1 fan", that start as a comment does and have data beside them."""
    separator = re.escape(dialect.separator)
    pattern = re.compile(rf'\n"([#%]+ +(?:[^"\n]|"")+)"{separator}+[^{separator}\s]'.encode())
    found = set()
    with opened(url) as stream:
        for block in iter(lambda: stream.read(_BLOCK_SIZE) + stream.readline(), b""):
            found.update(pattern.findall(b"\n" + block))
    return sorted(cell.decode(errors="replace").replace('""', '"').strip() for cell in found)


def _has_swallowed_rows(cells: list[str], dialect: Dialect) -> bool:
    """Returns whether a cell has, for each of its line breaks, as many separators as a row."""
    separator = re.escape(dialect.separator) + "(?! )"  # whereas prose has a blank after a comma
    return any(
        0 < len(re.findall("\n+", cell)) * (dialect.width - 1) == len(re.findall(separator, cell)) for cell in cells
    )
