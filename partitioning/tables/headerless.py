"""What the first rows of a text table show, when no line has the names of the columns that we need."""

import re

from partitioning.tables.cells import MISSING
from partitioning.tables.pieces import Wanted

NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_HEADER_WORDS = re.compile(r"(src|dst|source|target|from|to|node|id|.+[_. ]id)[_ ]?\d?", re.IGNORECASE)
_ENOUGH_ROWS = 10  # for a pattern in them to be no accident

Rows = list[list[str]]


def has_header(rows: Rows, wanted: Wanted) -> bool | None:
    """Whether the first row is a header, or None if nothing shows it."""
    if wanted.header != "auto":
        return wanted.header == "yes"
    first, below = rows[0], [row for row in rows[1:] if row != rows[0]]
    columns = [{row[at] for row in below} - {""} for at in range(len(first))]
    words = [cell if cell.casefold() not in MISSING and not NUMBER.fullmatch(cell) else "" for cell in first]
    if any(word.casefold() in wanted.names for word in words):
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
    """Whether it is made as they are: an address, a code of their length, or one that differs only in its digits."""
    if re.search("[/@]", cell) or (len(cell) >= 8 and {len(other) for other in others} == {len(cell)}):
        return True
    return re.sub(r"\d+", "0", cell) in {re.sub(r"\d+", "0", other) for other in others}


def other_layout(url: str, rows: Rows, wanted: Wanted) -> str | None:
    """A refusal, if these rows are plainly not what a table with no header is read as: an edge from column 1 to 2."""
    if not wanted.of_edges:
        return None
    columns = [set(column) for column in zip(*rows, strict=True)]
    doubled = len(columns) > 2 and columns[1] == {""}
    if len(columns) == 1 or doubled:
        between = None if doubled else re.search(r"[^\w.]+", rows[0][0])
        example = f" {between[0]!r}" if between else ", which may have several characters"
        return f"{url} has no second column that can be found. If its separator is unusual, give --separator{example}."
    if wanted.keys != ("src", "dst") or len(columns) < 3 or len(rows) < _ENOUGH_ROWS:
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
