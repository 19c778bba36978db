"""Guesses each table's key, and the columns that refer to one: by their names, and by their values."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from partitioning.schema.draft.profiles import ColumnProfile, TableProfile, words_of
from partitioning.schema.entries import as_name
from partitioning.schema.sql import Session
from partitioning.tables.checks import GOODS, PEOPLE

ID_WORDS = {"id", "key", "uuid", "guid", "code", "no", "nr", "number", "sku", "ref", "pk", "fk"}
KIND_WORDS = {"status", "type", "category", "kind", "state", "class", "level", "reason", "zip", "postal", "code"}
_MEASURES = {
    "quantity",
    "qty",
    "amount",
    "price",
    "cost",
    "count",
    "total",
    "age",
    "point",
    "position",
    "rank",
    "score",
}
_MEASURES |= {"rating", "year", "month", "day", "hour", "week", "duration", "weight", "size", "round", "num"}
_TO_ITSELF = {"parent", "manager", "boss", "referrer", "supervisor"}
_FEWEST_VALUES = 10  # fewer lie among any table's keys by chance
_SPARSE = 0.2  # integer keys that fill less of their range than this are not met by chance


class Key(NamedTuple):
    column: ColumnProfile
    reason: str


@dataclass(frozen=True)
class Reference:
    """A column that holds the keys of `target`. That has no table if the keys are only named by others."""

    column: ColumnProfile
    target: str
    reason: str
    dangling: float = 0  # the share of the table's rows whose value is no key there


class _Overlap(NamedTuple):
    """How many of a column's distinct values are keys of some table, and in how many rows."""

    values: int
    rows: int


def _stem(column: ColumnProfile) -> str:
    """Returns what a column's name says that it identifies: `customer` for CustomerID, and nothing for `id`."""
    words = column.words
    stem = "".join(words[:-1] if words and words[-1] in ID_WORDS else words)
    return stem.removesuffix("id") if len(words) == 1 and stem.removesuffix("id") in PEOPLE | GOODS else stem


def _names_table(column: ColumnProfile, table: TableProfile) -> bool:
    """Is true of customer, CustomerID and paying_customer_id for customers, and of order_id for shop_orders."""
    stem = _stem(column)
    words = words_of(table.name)
    if not stem or not words:
        return False
    named = column.words[:-1] if is_id(column) else column.words
    return stem in ("".join(words), words[-1]) or named[-len(words) :] == words


def is_id(column: ColumnProfile) -> bool:
    return bool(ID_WORDS.intersection(column.words[-1:])) or _stem(column) != "".join(column.words)


def _is_amount(column: ColumnProfile) -> bool:
    """Is true of integers such as total_orders or items, which name a table and only count its rows."""
    is_plural = bool(column.words) and not column.name.casefold().endswith(column.words[-1])
    return column.lowest is not None and not is_id(column) and (is_plural or bool(_MEASURES.intersection(column.words)))


def guess_key(table: TableProfile, tables: list[TableProfile]) -> Key | None:
    unique = [column for column in table.columns if table.is_unique(column) and not _is_amount(column)]
    for column in unique:
        if column.words == ["id"] or _names_table(column, table):
            return Key(column, "it is unique, and its name says so")
    for column in unique:
        if is_id(column):
            return Key(column, "it is unique, and is named like an id")
    elsewhere = [column.words for other in tables if other is not table for column in other.columns]
    for column in unique:
        if column is table.columns[0]:
            return Key(column, "it is unique, and comes first")
        if column.lowest is None and column.words in elsewhere:
            return Key(column, "it is unique, and another table has a column of that name")
    return None


def guess_references(
    session: Session, tables: list[TableProfile], keys: dict[TableProfile, Key]
) -> dict[TableProfile, list[Reference]]:
    """Returns each table's references. A column with the keys of several tables refers to the likeliest."""
    numbers = [key.column.number for key in keys.values()]
    query = """SELECT own.number, keys.number, count(*), sum(own.rows) FROM cells own
        JOIN (SELECT * FROM cells WHERE list_contains(?::INTEGER[], number)) keys USING (value) GROUP BY ALL"""
    overlaps = {(own, key): _Overlap(values, rows) for own, key, values, rows in session.run(query, numbers)}
    found: dict[TableProfile, list[Reference]] = {table: [] for table in tables}
    for table in tables:
        for column in itertools.filterfalse(_is_amount, table.columns):
            ranked = []
            for target, key in keys.items():
                overlap = overlaps.get((column.number, key.column.number))
                if overlap and column is not key.column:
                    ranked += _ranked(table, column, target, keys, overlap)
            if ranked:
                found[table].append(max(ranked, key=lambda pair: pair[0])[1])
            elif _names_things(column, keys.get(table)):
                found[table].append(_to_no_table(column, tables))
    return found


def _ranked(
    table: TableProfile, column: ColumnProfile, target: TableProfile, keys: dict[TableProfile, Key], overlap: _Overlap
) -> list[tuple[tuple[int, float], Reference]]:
    """Returns the reference from `column` to `target` with its rank, or nothing if there seems to be none."""
    key = keys[target].column
    share = overlap.rows / column.filled
    names_it = _names_table(column, target) or (target is table and bool(_TO_ITSELF.intersection(column.words)))
    same_name = column.words == key.words and column.words != ["id"]
    if table in keys and column is keys[table].column:  # of two tables with one key, the lesser refers to the other
        is_lesser = (table.table.rows, target.name) < (target.table.rows, table.name)
        if _names_table(column, table) or not (names_it or (same_name and is_lesser)):
            return []
    if (names_it or same_name) and share >= 0.5:
        rank = 1 + names_it
        reason = f"by its name, and {math.floor(100 * share)}% of its values are keys there"
    elif share >= 0.99 and _is_no_chance(table, column, key):
        rank = 0
        reason = f"by its values alone: {math.floor(100 * share)}% are keys there. Check it"
    else:
        return []
    dangling = (column.filled - overlap.rows) / table.table.rows
    return [((rank, overlap.values / key.distinct), Reference(column, target.name, reason, dangling))]


def _is_no_chance(table: TableProfile, column: ColumnProfile, key: ColumnProfile) -> bool:
    """Small integers lie among the keys 1 to n whatever they mean. So they must span those, and be no measure."""
    if key.lowest is None or key.highest is None or column.lowest is None or column.highest is None:
        return column.distinct >= min(_FEWEST_VALUES, key.distinct)
    if column.distinct < _FEWEST_VALUES or KIND_WORDS.intersection(column.words):
        return False
    span = key.highest - key.lowest + 1
    if key.distinct < _SPARSE * span:
        return True
    spans_them = column.highest - column.lowest >= 0.9 * (span - 1) and column.lowest >= key.lowest
    names_another = is_id(column) and _stem(column) in PEOPLE | GOODS and column.distinct < key.distinct / 2
    return spans_them and not table.is_unique(column) and not names_another


def _names_things(column: ColumnProfile, key: Key | None) -> bool:
    """Returns whether a column has the ids of something that has no table, such as customers."""
    if (key and column is key.column) or column.distinct < _FEWEST_VALUES or column.distinct == column.filled:
        return False
    if _stem(column) in PEOPLE | GOODS or column.words == ["sku"]:
        return True
    is_kind = bool(KIND_WORDS.intersection(column.words))
    return len(column.words) > 1 and column.words[-1] in ("id", "uuid", "key") and not is_kind


def _to_no_table(column: ColumnProfile, tables: list[TableProfile]) -> Reference:
    """from_user_id and to_user_id both refer to users."""
    things = [word for word in column.words if word in PEOPLE | GOODS]
    name = as_name(f"{things[-1] if things else _stem(column)}s")
    while name.casefold() in (table.name.casefold() for table in tables):
        name += "_ids"
    return Reference(column, name, f"it is named like an id, and its {column.distinct:,} values repeat")
