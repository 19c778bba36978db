"""How a text table is laid out, from its first lines: separator, header, and what stands above that."""

import collections
import csv
import re
from dataclasses import dataclass

from partitioning.errors import InputError
from partitioning.progress import log
from partitioning.tables.pieces import Wanted

COMMENT = r"^\s*[#%](\s|[#%]|$)"  # whereas #python may be an id
BLANKS = " "
_SEPARATORS = ("\t", ";", "|", ",", BLANKS)
_ONE_COLUMN = "\x1f"
_LINES, _TITLE_LINES = 200, 10
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_HEADER_WORDS = re.compile(r"(src|dst|source|target|from|to|node|id|.+[_. ]id)[_ ]?\d?", re.IGNORECASE)


@dataclass(frozen=True)
class Dialect:
    separator: str
    skipped: int  # lines before the first row of data
    header: tuple[str, ...] | None
    width: int

    @property
    def names(self) -> list[str]:
        """A column with no name goes by its position."""
        given = self.header or ("",) * self.width
        counts = collections.Counter(given)
        return [f"{name} ({at})" if name and counts[name] > 1 else name or str(at) for at, name in enumerate(given, 1)]


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = line.split() if separator == BLANKS else next(csv.reader([line], delimiter=separator))
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def find_dialect(url: str, head: str, wanted: Wanted) -> Dialect | None:
    """None for a file with no rows. `head` is its first whole lines."""
    numbered = enumerate(re.split(r"\r\n|\r|\n", head))
    lines = [(at, line) for at, line in numbered if line.strip(" \t,;|") and not re.match(COMMENT, line)][:_LINES]
    if not lines:
        return None
    if lines[0][1].lstrip().startswith(('{"', "[{")):
        raise InputError(f"{url} is JSON, which is not read. Export it as Parquet or CSV.")
    separator, width = _separator([line for _, line in lines], wanted)
    rows = [(at, _cells(line, separator)) for at, line in lines]
    rows = [(at, cells) for at, cells in rows if len(cells) == width or not cells[0].startswith(("#", "%"))]
    keys = {key.casefold() for key in wanted.keys if not key.isdecimal()}
    for number, (at, cells) in enumerate(rows[:_TITLE_LINES] if keys and wanted.header != "no" else ()):
        cells = [cells[0].lstrip("#%"), *cells[1:]]
        if keys <= {cell.casefold() for cell in cells}:
            if number:
                log.warning("%s: the header is line %d, and what stands above it is passed over.", url, at + 1)
            return Dialect(separator, at + 1, tuple(cells), len(cells))
    at, first = rows[0]
    if len(first) != width:
        raise InputError(
            f"{url}: line {at + 1} has {len(first)} columns, and most lines have {width}. If it is a title, "
            "remove it or start it with '# '."
        )
    if wanted.header == "yes" or (wanted.header == "auto" and _is_header(first, [row for _, row in rows[1:]], wanted)):
        return Dialect(separator, at + 1, tuple(first), width)
    as_pandas = separator == "," and first == [str(column) for column in range(width)]  # its names for bare columns
    if wanted.header == "auto" and (as_pandas or not any(map(_NUMBER.fullmatch, first))):
        log.warning("%s is read as having no header, and %s as its first row. See --header.", url, first[:4])
    return Dialect(separator, at, None, width)


def _separator(lines: list[str], wanted: Wanted) -> tuple[str, int]:
    """That which gives the most lines one number of columns."""
    if len(wanted.keys) == 1 and lines[0].strip(' "').casefold() == wanted.keys[0].casefold():
        return ("," if lines[0].startswith('"') else _ONE_COLUMN), 1
    found = []
    for separator in _SEPARATORS:
        widths = collections.Counter(len(_cells(line, separator)) for line in reversed(lines))
        if (common := widths.most_common(1)[0])[0] > 1:
            found.append((common[1] / (2 if separator == BLANKS else 1), separator, common[0]))  # text has blanks too
    return max(found, key=lambda each: each[0])[1:] if found else (",", 1)


def _is_header(first: list[str], rows: list[list[str]], wanted: Wanted) -> bool:
    if any(cell.casefold() in wanted.names and not cell.isdecimal() for cell in first):
        return True
    for at, cell in enumerate(first):
        below = [row[at] for row in rows if len(row) == len(first) and row[at]]
        is_word = cell and not _NUMBER.fullmatch(cell) and cell.casefold() not in ("na", "nan", "null", "n/a")
        if is_word and below and all(map(_NUMBER.fullmatch, below)):
            return True
    return all(map(_HEADER_WORDS.fullmatch, first[:2])) and not any(
        map(_HEADER_WORDS.fullmatch, rows[0] if rows else [])
    )
