"""The layout of a text file, and what it means for a line."""

import csv
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from partitioning.io import InputError

COMMENT = r"^\s*[#%]+ +\S"  # whereas #python, ##ing and # alone may be ids
BLANKS = ""  # as a separator: any run of them
WHOLE_LINE = "\x1f"  # a separator that no file has


@dataclass(frozen=True)
class Dialect:
    """The layout of one text file. It has `width` columns, and `header` is None if it has no names for them."""

    separator: str
    quoting: str
    width: int
    header: tuple[str, ...] | None
    above: dict[str, int]  # the lines before the first row of data, by their kind
    doubt: InputError | None = None  # why the file cannot be read, unless another file of the table has the header
    first_row: list[str] = field(default_factory=list)  # if there is no header
    not_comments: list[str] = field(default_factory=list)  # first cells that look like one, but are quoted data

    @property
    def names(self) -> list[str]:
        """The columns' names, made unique. A column without one is named by its position."""
        given = self.header or ("",) * self.width
        counts = Counter(given)
        return [
            f"{name} ({position})" if name and counts[name] > 1 else name or str(position)
            for position, name in enumerate(given, 1)
        ]


def has_quotes(separator: str, quoting: str) -> bool:
    return len(separator) == 1 and quoting != "none"


def csv_reader(lines: Iterable[str], separator: str, quoting: str, strict: bool = False) -> Any:
    """Returns Python's reader of `lines`. A quoted cell may span several."""
    csv.field_size_limit(2**31 - 1)
    return csv.reader(lines, delimiter=separator, escapechar="\\" if quoting == "backslash" else None, strict=strict)


def kind_of_line(line: str) -> str:
    """Returns what a line is that is no row of the table: "empty", "comment" or else "title"."""
    content = line.strip(" \t,;|\n")
    if not content:
        return "empty"
    return "comment" if content.startswith(("#", "%")) else "title"
