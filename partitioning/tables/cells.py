"""Infers the type of a column of text from all of its cells, and converts the cells to it."""

import bisect
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n")  # among numbers, and in lower case
TOTALS = r"(?i)(grand |sub)?(totals?|totale|totaal|total g.n.ral|sum|summe|gesamt(ergebnis|summe)?):?"
_MISSING = pa.array([*MISSING, ""])
_WHOLE, _AS_FLOAT = r"^-?[0-9]+$", r"^-?[0-9]+(\.0+|(\.[0-9]+)?[eE]\+[0-9]+)$"
_CODE = r"(^|[\[{,\s])(0[0-9]+|[0-9]+[eE][0-9]+)($|[\]},\s])"  # as a name, it is not that number
_LIKE_A_NUMBER = r"^[-+(]?[$€£]?\s?[0-9][0-9.,'\s]*([eE][-+]?[0-9]+)?\s?[%€)]?$"
_LIST, _WORDS = pa.list_(pa.float64()), pa.list_(pa.string())
_TYPES = (pa.int64(), pa.float64(), pa.bool_(), _LIST, _WORDS)  # the first that fits every cell is the column's
_TRIED_FIRST = 8  # cells, since Arrow goes on after a cast has failed and words an error for each


def convert(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts text to `kind`, with words such as NA as null. Raises ArrowInvalid if a cell is not of that type."""
    if kind == pa.string():
        return cells
    try:
        return _lists(cells, kind) if pa.types.is_list(kind) else cells.cast(kind)
    except pa.ArrowInvalid:
        cells = pc.if_else(is_missing_word(cells), None, cells)
        if pa.types.is_integer(kind):
            cells = without_point_zero(cells)
        return _lists(cells, kind) if pa.types.is_list(kind) else cells.cast(kind)


def is_missing_word(cells: pa.Array) -> pa.Array:
    """Returns which cells of text are a word such as NA or NULL."""
    return pc.is_in(pc.ascii_lower(cells), _MISSING)


def without_point_zero(cells: pa.Array) -> pa.Array:
    """Spells 5003.0 as 5003. Beside an empty cell, pandas writes every integer so."""
    if not pc.any(pc.match_substring(cells, ".0")).as_py():
        return cells
    return pc.replace_substring_regex(cells, r"^(0|-?[1-9][0-9]*)\.0+$", r"\1")


def like_numbers(cells: pa.Array) -> pa.Array:
    """Returns which cells a person would take for a number, such as 12,5 or $3."""
    return pc.match_substring_regex(cells, _LIKE_A_NUMBER)


def first_unfit(cells: pa.Array, kind: pa.DataType) -> int:
    """Returns the position of the first cell that `convert` refuses. Arrow does not say which it is."""
    return bisect.bisect_left(range(len(cells)), True, key=lambda last: not _fits(cells[: last + 1], kind))


def _lists(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    if not pc.all(pc.match_substring_regex(cells, r"(?s)^[\[{].*[\]}]$"), min_count=0).as_py():
        raise pa.ArrowInvalid("not a list")
    inner = pc.utf8_trim(cells, "[]{} ")
    empty = pc.equal(inner, "")
    between = r"[,\s]+" if kind == _LIST else r"""['"]?\s*,\s*['"]?|['"]\s+['"]"""
    items = pc.split_pattern_regex(inner if kind == _LIST else pc.utf8_trim(inner, "'\""), between)
    return pc.if_else(empty, pa.scalar([], _WORDS), items).cast(kind)


@dataclass(frozen=True)
class CellStats:
    """What has been seen in a column of text. The statistics of several batches or files can be added."""

    types: tuple[pa.DataType, ...] = _TYPES  # that every cell fits
    cells: int = 0
    numbers: int = 0  # cells that a person would take for one
    odd: str | None = None  # a cell that we cannot read as one
    whole: str | None = None  # a cell of digits alone
    as_float: str | None = None  # a whole number that is spelt as 7.0 or 1e+05 is
    code: str | None = None  # a cell with a number that is spelt as 007 or 1E3 is
    integral: bool = True  # every cell is spelt as 7 or 7.0 is, or is a word such as NA

    def of(self, cells: pa.Array, spellings: bool = True) -> "CellStats":
        """Returns these statistics with more cells counted.

        Odd `spellings` are slow to find, and matter only for ids and labels.
        """
        cells = cells.drop_null()
        if pa.int64() in self.types and _plain_integers(cells):
            few = pa.bool_() in self.types and _fits(cells, pa.bool_())
            return self + CellStats(
                _TYPES[: 2 + few] if len(cells) else _TYPES,
                len(cells),
                len(cells),
                whole=cells[0].as_py() if len(cells) else None,
            )
        spelt = [_first_match(cells, pattern) if spellings else None for pattern in (_WHOLE, _AS_FLOAT, _CODE)]
        types = tuple(kind for kind in self.types if kind != pa.int64() and _fits(cells, kind))
        whole, as_float, code = spelt
        if types:
            numbers = len(cells) if pa.float64() in types else 0
            integral = spellings and pa.float64() in types and _are_integral(cells)
            return self + CellStats(types, len(cells), numbers, None, whole, as_float, code, integral)
        numbers = like_numbers(cells).true_count
        words = cells.filter(pc.invert(pc.match_substring_regex(cells, r"^[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$")))
        words = words.filter(pc.invert(is_missing_word(words)))
        odd = words[0].as_py() if len(words) else None
        return self + CellStats((), len(cells), numbers, odd, whole, as_float, code, integral=False)

    def __add__(self, other: "CellStats") -> "CellStats":
        types = tuple(kind for kind in self.types if kind in other.types)
        examples = {name: getattr(self, name) or getattr(other, name) for name in ("odd", "whole", "as_float", "code")}
        integral = self.integral and other.integral
        return CellStats(types, self.cells + other.cells, self.numbers + other.numbers, integral=integral, **examples)

    def type(self, verbatim: bool = False, label: bool = False, category: bool = False) -> pa.DataType:
        """Returns the first type that fits every cell.

        A `verbatim` column is of integers if all its cells are spelt as 7 or 7.0 is, and otherwise stays text. A
        `category` is of plain integers, of lists, or else text. In a `label`, 01 is not the class 1.
        """
        if not verbatim and not category:
            types = [kind for kind in self.types if not (label and self.code and kind in (pa.float64(), _LIST))]
            return next(iter(types), pa.string())
        are_integers = self.integral and (verbatim if self.as_float else self.whole)
        if pa.int64() in self.types or are_integers:
            return pa.int64()
        return _WORDS if category and _WORDS in self.types else pa.string()

    @property
    def mostly_numbers(self) -> bool:
        """Whether more than half of the cells look like numbers, while some cell cannot be read as one."""
        return self.odd is not None and self.numbers > self.cells / 2


def _first_match(cells: pa.Array, pattern: str) -> str | None:
    found = cells.filter(pc.match_substring_regex(cells, pattern))
    return str(found[0]) if len(found) else None


def _are_integral(cells: pa.Array) -> bool:
    return _plain_integers(without_point_zero(cells.filter(pc.invert(is_missing_word(cells)))))


def _plain_integers(cells: pa.Array) -> bool:
    try:
        cells[:_TRIED_FIRST].cast(pa.int64())
        return bool(cells.cast(pa.int64()).cast(pa.string()).equals(cells))
    except pa.ArrowInvalid:
        return False


def converted_if_possible(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Returns what `convert` does, or None if a cell is not of that type."""
    try:
        convert(cells[:_TRIED_FIRST], kind)
        return convert(cells, kind)
    except pa.ArrowInvalid:
        return None


def _fits(cells: pa.Array, kind: pa.DataType) -> bool:
    return converted_if_possible(cells, kind) is not None
