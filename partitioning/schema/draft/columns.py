"""Guesses the time of a table's rows, the kind of each other column, and which columns would show the future."""

import contextlib
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.time_units import unit_of
from partitioning.io import Flag, InputError
from partitioning.schema.draft.keys import KIND_WORDS, is_id
from partitioning.schema.draft.profiles import ColumnProfile, TableProfile
from partitioning.schema.sql import Session
from partitioning.tables.columns import row_time_kind
from partitioning.tables.features import NODE_FEATURES, feature_columns, holds_times
from partitioning.tables.fragments import read_batches
from partitioning.tables.times import read_times
from partitioning.tables.types import is_moment, is_number, is_text
from partitioning.tables.values import as_float64, category_names
from partitioning.tables.words import is_free_text

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "at", "epoch", "created", "day"}
_BIRTH = {"dob", "birth", "birthday", "birthdate", "born", "founded"}
_LATER = {"last", "latest", "updated", "modified", "closed", "end", "ended", "deleted", "cancelled", "canceled", "due"}
_LATER |= {"shipped", "delivered", "returned", "refunded", "churn", "churned", "expiry", "resolved", "next"}
_TOTALS = {"total", "lifetime", "ltv", "clv", "count", "cnt", "num", "n", "sum", "avg", "average", "mean", "balance"}
_TOTALS |= {"current", "active", "status", "spend", "spent", "revenue", "recency", "frequency", "since", "sold"}
_FOLLOWS_A_COUNT = 0.9  # the correlation from which a column is taken for a running total
_FEWEST_ROWS = 20
_FEW_VALUES = 100


class Guess(NamedTuple):
    """What becomes of a column: the key of the schema that lists it, or None if it is left out."""

    role: str | None
    reason: str


def _holds_dates(column: ColumnProfile) -> bool:
    cells = column.sample
    if is_moment(cells.type):
        return True
    if is_text(cells.type):
        return holds_times(cells)
    return column.lowest is not None and bool(unit_of(column.lowest) and _TIME_WORDS.intersection(column.words))


def guess_time(table: TableProfile, taken: list[ColumnProfile]) -> ColumnProfile | None:
    """Returns the column of times that every row has and that comes earliest, since later ones are its future."""
    means = {}
    for column in table.columns:
        if column in taken or not _holds_dates(column) or (_BIRTH | _LATER).intersection(column.words):
            continue
        with contextlib.suppress(InputError):  # it has a gap or a placeholder
            kind = row_time_kind(table.table, column.name, Flag("time_column"))
            batches = read_batches(table.table.fragments, [column.name], 1 << 18)
            total = sum(read_times(batch, column.name, kind, required=True).sum() for batch in batches)
            means[column] = (kind == "number", total / table.table.rows)
    return min(means, key=means.__getitem__, default=None)


def guess_feature(table: TableProfile, column: ColumnProfile, is_event: bool) -> Guess:
    """`is_event` says that a row records something that happened, and so is not kept up to date as a customer's is."""
    cells = column.sample.drop_null()
    words = set(column.words)
    if not len(cells):
        return Guess(None, "it is empty in its first rows")
    if words & _LATER or (words & _TOTALS and not is_event):
        return Guess(None, "it looks like today's total or state, which would leak the future into past rows")
    if _holds_dates(column):
        if words & _BIRTH and column.lowest is None:
            return Guess("feature-columns", "a date")
        return Guess(None, "a date that may have been filled in later, and would then leak")
    if is_text(cells.type) and is_free_text(cells):
        return Guess("text-columns", "free text")
    is_varied = column.distinct > max(_FEW_VALUES, column.filled / 2) or table.is_unique(column)
    if (is_varied and is_text(cells.type)) or (is_id(column) and (is_varied or column.distinct > 10 * _FEW_VALUES)):
        return Guess(None, f"its {column.distinct:,} values look like ids or names")
    if column.lowest is not None and (is_id(column) or words & KIND_WORDS):
        return Guess("categorical-columns", f"{column.distinct:,} numbers that look like codes")
    try:
        found = feature_columns([table.table], [column.name], [], [], NODE_FEATURES)
    except InputError as error:
        return Guess(None, str(error.without_flags()).rstrip("."))
    return Guess("feature-columns", "categories" if found.categories else "numbers")


def follows_a_count(session: Session, column: ColumnProfile, key: ColumnProfile, referring: ColumnProfile) -> bool:
    """Returns whether a number goes with how many rows refer to its own, as a count of a customer's orders does."""
    if not is_number(column.sample.type) or len(column.sample) < _FEWEST_ROWS:
        return False
    numbers = as_float64(column.sample)
    sample = pa.table({"value": category_names(key.sample), "amount": numbers})
    session.load("sample", [sample.filter(pc.is_finite(sample["amount"]))])
    query = "SELECT corr(amount, coalesce(rows, 0)) FROM sample LEFT JOIN (FROM cells WHERE number = ?) USING (value)"
    return bool(np.nan_to_num(session.value(query, referring.number) or 0) > _FOLLOWS_A_COUNT)
