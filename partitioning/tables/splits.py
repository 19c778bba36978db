"""Finds the columns that say which rows are for training, validation and test, and reads them."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph import TEST, TRAIN, UNUSED, VAL
from partitioning.io import Flag, InputError, listed, log
from partitioning.tables.finding import has_column, table_with, types_of
from partitioning.tables.fragments import Batch, read_batches
from partitioning.tables.table import Table
from partitioning.tables.types import is_number, is_text
from partitioning.tables.values import as_float64, category_names, split_by_hash

FLAG_WORDS = dict.fromkeys(["1", "true", "t", "yes", "y"], 1) | dict.fromkeys(["0", "false", "f", "no", "n", ""], 0)
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validate", "validation", "eval", "evaluation"], VAL),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], TEST),
}
MASKS = {f"{word}_mask": code for word, code in SPLIT_WORDS.items()}
SAMPLED_ROWS = 1000
_FLAG_NAME = re.compile(
    r"(?:is|in|for)?(train(?:ing)?|val(?:id|idation)?|test(?:ing)?|holdout|heldout)"
    r"(?:set|mask|flag|idx|split|data|sample|node|edge|row)?s?[0-9]*"
)
_MAY_MEAN_ELSE = {"val", "valid", "isvalid"}  # a value, or a valid address
_MOST_WORDS = 10  # in a column of splits


@dataclass(frozen=True)
class SplitColumns:
    """A table's split: one column of `words` such as train, or `flags` such as is_test, each with its split."""

    words: str | None = None
    flags: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [self.words] if self.words else list(self.flags)

    def within(self, table: Table) -> Self:
        """Returns these columns if one of the joined tables has them, and otherwise none."""
        return self if self.names and has_column(table, self.names[0]) else type(self)()

    def read(self, batch: Batch, id_hashes: np.ndarray | None = None) -> np.ndarray:
        """Returns each row's split. With `id_hashes`, flags that mark no validation rows leave some to the hash."""
        if self.words:
            return _read_words(batch, self.words)
        split = _read_masks(batch, self.flags)
        marked = set(self.flags.values())
        if TRAIN in marked and self.flags.keys() <= MASKS.keys():  # as PyG and DGL mean them: the rest is unused
            return split
        if TRAIN not in marked:
            split[split == UNUSED] = TRAIN
        elif marked == {TRAIN}:
            split[split == UNUSED] = TEST
        if VAL not in marked and id_hashes is not None:
            split[(split == TRAIN) & (split_by_hash(id_hashes) == VAL)] = VAL
        return split


def _as_words(column: pa.Array) -> pa.Array:
    """Returns the values of a column as text in lower case, and "" for null."""
    return pc.utf8_lower(pc.utf8_trim_whitespace(category_names(column).fill_null("")))


def _read_words(batch: Batch, name: str) -> np.ndarray:
    """Returns each row's split, from a column of words such as train."""
    words = _as_words(batch.columns[name])
    positions = pc.index_in(words, pa.array([*SPLIT_WORDS, ""]))
    if positions.null_count:
        row = pc.index(positions.is_null(), True).as_py()
        raise batch.refuse(
            row, f"column '{name}' holds {words[row].as_py()!r}. Use train, val or test, or null for none of them."
        )
    codes: np.ndarray = np.array([*SPLIT_WORDS.values(), UNUSED], np.int8)[positions.to_numpy()]
    return codes


def _read_masks(batch: Batch, masks: dict[str, int]) -> np.ndarray:
    """Returns each row's split, from columns such as train_mask, as PyG and DGL keep it."""
    flags = np.nan_to_num(np.stack([_flag_values(batch.columns[name]) for name in masks], 1))
    is_bad = ~np.isin(flags, (0, 1)).all(axis=1) | (flags.sum(axis=1) > 1)
    if is_bad.any():
        row = int(is_bad.argmax())
        found = ", ".join(f"{name} is {value:g}" for name, value in zip(masks, flags[row], strict=True))
        raise batch.refuse(
            row, f"{found}. A mask is 0 or 1, and a node is in at most one. ", Flag("split_column"), " '' ignores them."
        )
    codes = np.array(list(masks.values()))[flags.argmax(axis=1)]
    return np.where(flags.any(axis=1), codes, UNUSED).astype(np.int8)


def _flag_values(column: pa.Array) -> np.ndarray:
    if is_text(column.type):
        column = pa.array(list(FLAG_WORDS.values())).take(pc.index_in(_as_words(column), pa.array(list(FLAG_WORDS))))
    return as_float64(column)


def split_of_flag(name: str) -> int | None:
    """Returns the split that a column with a name such as is_test or train_mask marks."""
    match = _FLAG_NAME.fullmatch(_letters(name))
    if not match:
        return None
    return SPLIT_WORDS.get(match[1], TEST)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def has_split_words(cells: pa.Array) -> bool:
    """Returns whether a column is text, and has a word such as train."""
    return is_text(cells.type) and bool(pc.is_in(_as_words(cells), pa.array(list(SPLIT_WORDS))).true_count)


def find_split(
    tables: list[Table], given: str | None, flag: Flag, taken: Collection[str], can_be_named: bool = True
) -> SplitColumns:
    """Returns the column that is `given`, or else those that hold a split and are not `taken` for other roles.

    To ignore a column such as is_test would be to train on the rows that the user keeps for testing. Messages name
    `flag`, and offer it as the way out if the split `can_be_named` with it.
    """
    if given is not None:
        return _named(tables, given, flag) if given else SplitColumns()
    flags = {name: code for name, code in MASKS.items() if any(has_column(table, name) for table in tables)}
    for name in flags:
        types_of(table_with(tables, name), name, flag, is_number, "true or false, for one split")
    found = SplitColumns(flags=flags) if flags else _by_content(tables, flag if can_be_named else None, taken)
    if len({table_with(tables, name).url for name in found.names}) > 1:
        raise InputError(f"The columns {listed(found.names)} are in different tables. Put them in one.")
    if found.names:
        url = table_with(tables, found.names[0]).url
        way_out = f" {flag} '' ignores it." if can_be_named else ""
        log.info("The split of %s is read from %s.%s", url, listed(found.names), way_out)
    return found


def _named(tables: list[Table], name: str, flag: Flag) -> SplitColumns:
    table = table_with(tables, name)
    code = split_of_flag(table.fragments[0].find(name) or name)
    if code is not None and has_column(table, name) and _values(table, name) <= FLAG_WORDS.keys():
        return SplitColumns(flags={name: code})
    types_of(table, name, flag, is_text, "the words train, val and test")
    return SplitColumns(words=name)


def _by_content(tables: list[Table], flag: Flag | None, taken: Collection[str]) -> SplitColumns:
    words = []
    flags = {}
    for table in tables:
        fragment = table.fragments[0]
        used = {fragment.find(name) for name in taken}
        free = [name for name in fragment.readable_names if name not in used]
        words += _columns_of_words(table, free)
        for name in free:
            code = split_of_flag(name)
            if code is not None and _is_flag(table, name, code):
                flags[name] = code
    if {_letters(name) for name in flags} <= _MAY_MEAN_ELSE:
        flags = {}
    if len(words) > 1 or (not words and len(set(flags.values())) < len(flags)):
        way_out = ("Choose one with ", flag, ", or ignore all with ", flag, " ''.") if flag else ("Keep one.",)
        raise InputError(
            f"{tables[0].url} has several columns that hold a split: {listed(words or list(flags), 5)}. ", *way_out
        )
    return SplitColumns(words=words[0]) if words else SplitColumns(flags=flags)


def _columns_of_words(table: Table, names: list[str]) -> list[str]:
    """Lists those of the columns `names` that hold two or three of train, val and test."""
    first_rows = table.head(list(filter(table.fragments[0].holds_text, names)), SAMPLED_ROWS)
    found = []
    for name, cells in first_rows.items():
        if has_split_words(cells):
            splits = {SPLIT_WORDS[word] for word in _values(table, name) if word in SPLIT_WORDS}
            if len(splits) > 1:
                found.append(name)
    return found


def _is_flag(table: Table, name: str, code: int) -> bool:
    """Returns whether a column that would mark the split `code` is true or false, and holds out some rows."""
    kind = table.fragments[0].type_of(name)
    if not is_number(kind) and not is_text(kind):
        return False
    values = _values(table, name)
    if not values <= FLAG_WORDS.keys():
        return False
    flags = {FLAG_WORDS[word] for word in values}
    return 0 in flags if code == TRAIN else 1 in flags


def _values(table: Table, name: str) -> set[str]:
    """Returns a column's distinct values in lower case, or enough of them to show that it is no split."""
    values: set[str] = set()
    fragments = [fragment for fragment in table.fragments if fragment.find(name)]
    for batch in read_batches(fragments, [name], 1 << 18):
        values.update(_as_words(pc.unique(batch.columns[name])).to_pylist())
        if len(values) > _MOST_WORDS:
            break
    return values
