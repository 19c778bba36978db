"""Infers the type of a column of text from all of its cells, and converts the cells to it."""

import bisect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MISSING = ("na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n")  # among numbers, and in lower case
TOTALS = r"(?i)(grand |sub)?(totals?|totale|totaal|total g.n.ral|sum|summe|gesamt(ergebnis|summe)?):?"
NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_MISSING = pa.array([*MISSING, ""])
_PLAIN_NUMBER = r"^[-+]?[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?$"
# Some locales put a no-break space or an apostrophe between thousands, or before the unit.
_LIKE_A_NUMBER = r"^[-+(]?[$€£]?[\s\pZ]?[0-9][0-9.,'\x{2019}\s\pZ]*([eE][-+]?[0-9]+)?[\s\pZ]?[%€)]?$"
_SPELLINGS = {  # that `CellStats` keeps an example of
    "whole": r"^-?[0-9]+$",
    "as_float": r"^-?[0-9]+(\.0+|(\.[0-9]+)?[eE]\+[0-9]+)$",
    "code": r"(^|[\[{,\s])(0[0-9]+|[0-9]+[eE][0-9]+)($|[\]},\s])",
}
_NUMBERS = pa.list_(pa.float64())
_WORDS = pa.list_(pa.string())
_TYPES = (pa.int64(), pa.float64(), pa.bool_(), _NUMBERS, _WORDS)  # the first that fits every cell is the column's
_TRIED_FIRST = 8  # cells, since Arrow goes on after a cast has failed and words an error for each


def convert(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts text to `kind`, with words such as NA as null. Raises ArrowInvalid if a cell is not of that type."""
    if kind == pa.string():
        return cells
    try:
        return _cast(cells, kind)
    except pa.ArrowInvalid:
        cells = pc.if_else(is_missing_word(cells), None, cells)
        return _cast(without_point_zero(cells) if pa.types.is_integer(kind) else cells, kind)


def converted_if_possible(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Returns what `convert` does, or None if a cell is not of that type."""
    try:
        convert(cells[:_TRIED_FIRST], kind)
        return convert(cells, kind)
    except pa.ArrowInvalid:
        return None


def _fits(cells: pa.Array, kind: pa.DataType) -> bool:
    return converted_if_possible(cells, kind) is not None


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


def first_unfit(cells: pa.Array, converter: Callable[[pa.Array], object]) -> int:
    """Returns the position of the first cell for which `converter` raises ArrowInvalid, which does not say."""

    def fails_by(position: int) -> bool:
        try:
            converter(cells[: position + 1])
        except pa.ArrowInvalid:
            return True
        return False

    return bisect.bisect_left(range(len(cells)), True, key=fails_by)


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts as Arrow does, and also reads lists as pandas, NumPy, DuckDB and Postgres print them."""
    if not pa.types.is_list(kind):
        return cells.cast(kind)
    if pc.match_substring_regex(cells, r"(?s)^[\[{].*[\]}]$").false_count:
        raise pa.ArrowInvalid("not a list")
    inner = pc.utf8_trim(cells, "[]{} ")
    if kind == _NUMBERS:
        items = pc.split_pattern_regex(inner, r"[,\s]+")
    else:
        items = pc.split_pattern_regex(pc.utf8_trim(inner, "'\""), r"""['"]?\s*,\s*['"]?|['"]\s+['"]""")
    return pc.if_else(pc.equal(inner, ""), pa.scalar([], _WORDS), items).cast(kind)


@dataclass(frozen=True)
class CellStats:
    """What has been seen in a column of text. The statistics of several batches or files can be added."""

    types: tuple[pa.DataType, ...] = _TYPES  # that every cell fits
    cells: int = 0
    numbers: int = 0  # cells that a person would take for one
    odd: str | None = None  # a cell that we cannot read as a number
    whole: str | None = None  # a cell of digits alone, such as '7'
    as_float: str | None = None  # a whole number such as '7.0' or '1e+05'
    code: str | None = None  # a cell such as '007' or '1E3', which as a name is not that number
    integral: bool = True  # every cell is like '7' or '7.0', or is a word such as NA

    @classmethod
    def of(cls, cells: pa.Array) -> "CellStats":
        return cls().counting(cells.cast(pa.string()))

    def counting(self, cells: pa.Array, spellings: bool = True) -> "CellStats":
        """Returns these statistics with more cells counted.

        Odd `spellings` are slow to find, and matter only for ids, labels and categories.
        """
        cells = cells.drop_null()
        if not len(cells):
            return self
        if pa.int64() in self.types and _are_plain_integers(cells):
            types = [pa.int64(), pa.float64()]
            if pa.bool_() in self.types and _fits(cells, pa.bool_()):
                types.append(pa.bool_())
            return self + CellStats(tuple(types), cells=len(cells), numbers=len(cells), whole=cells[0].as_py())

        types = [kind for kind in self.types if kind != pa.int64() and _fits(cells, kind)]
        more = CellStats(tuple(types), cells=len(cells), integral=False)
        if spellings:
            examples = {name: _first(cells, pc.match_substring_regex(cells, form)) for name, form in _SPELLINGS.items()}
            more = replace(more, **examples)
        if pa.float64() in types:
            more = replace(more, numbers=len(cells), integral=spellings and _are_integral(cells))
        elif not types:
            more = replace(more, numbers=like_numbers(cells).true_count, odd=self.odd or _first_odd(cells))
        return self + more

    def __add__(self, other: "CellStats") -> "CellStats":
        return CellStats(
            types=tuple(kind for kind in self.types if kind in other.types),
            cells=self.cells + other.cells,
            numbers=self.numbers + other.numbers,
            integral=self.integral and other.integral,
            **{name: getattr(self, name) or getattr(other, name) for name in ("odd", *_SPELLINGS)},
        )

    def type(self, verbatim: bool = False, label: bool = False, category: bool = False) -> pa.DataType:
        """Returns the first type that fits every cell, or else text.

        Args:
            verbatim: The column holds ids. They are integers only if all are like '7' or '7.0'.
            label: The column holds labels, of which '01' is not the class 1.
            category: The column holds categories. They are plain integers, lists of words, or else text.
        """
        if not verbatim and not category:
            ruled_out = (pa.float64(), _NUMBERS) if label and self.code else ()
            return next((kind for kind in self.types if kind not in ruled_out), pa.string())
        has_integers = verbatim if self.as_float else bool(self.whole)
        if pa.int64() in self.types or (self.integral and has_integers):
            return pa.int64()
        return _WORDS if category and _WORDS in self.types else pa.string()

    @property
    def mostly_numbers(self) -> bool:
        """Whether more than half of the cells look like numbers, while some cell cannot be read as one."""
        return self.odd is not None and self.numbers > self.cells / 2


def _first(cells: pa.Array, mask: pa.Array) -> Any:
    """Returns the first cell where `mask` is true, or None."""
    return cells[pc.index(mask, True).as_py()].as_py() if mask.true_count else None


def _first_odd(cells: pa.Array) -> str | None:
    """Returns the first cell that is neither a number nor a word such as NA. In most text it is among the first few."""
    for part in cells[:_TRIED_FIRST], cells:
        is_readable = pc.or_(pc.match_substring_regex(part, _PLAIN_NUMBER), is_missing_word(part))
        if is_readable.false_count:
            return str(_first(part, pc.invert(is_readable)))
    return None


def _are_integral(cells: pa.Array) -> bool:
    return _are_plain_integers(without_point_zero(cells.filter(pc.invert(is_missing_word(cells)))))


def _are_plain_integers(cells: pa.Array) -> bool:
    try:
        cells[:_TRIED_FIRST].cast(pa.int64())
        return bool(cells.cast(pa.int64()).cast(pa.string()).equals(cells))
    except pa.ArrowInvalid:
        return False
