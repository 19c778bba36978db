"""Finds a column in the files of a table, and the types that it has there."""

import fnmatch
import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.times import TimeKind, common_kind
from partitioning.io import Flag, InputError, listed
from partitioning.tables.cells import is_missing_word
from partitioning.tables.fragments import Fragment
from partitioning.tables.table import Table, natural_order
from partitioning.tables.times import kind_of_text, kind_of_type
from partitioning.tables.types import is_text, plain

OR_ROW_NUMBERS = " If the table has no ids, and edges name rows by their numbers, give ", Flag("row_number_ids"), "."
PANDAS_INDEX = {"index", "__index_level_0__"}


def expand_names(tables: list[Table], given: list[str], taken: set[str | None]) -> list[str]:
    """Expands a range such as 2-5 and a pattern such as f* into column names, in an order that no file can change."""
    names = []
    for name in given:
        is_a_column = any(has_column(table, name) for table in tables)
        matches = [] if is_a_column else _matches(tables, name, taken)
        names += matches or [name]
    return names


def _matches(tables: list[Table], pattern: str, taken: set[str | None]) -> list[str]:
    span = re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})", pattern)
    if span:
        positions = map(str, range(int(span[1]), int(span[2]) + 1))
        return [tables[0].fragments[0].find(position) or position for position in positions]
    if "*" not in pattern:
        return []
    free = {column for table in tables for column in table.fragments[0].schema.names} - taken - PANDAS_INDEX
    return sorted(
        (name for name in free if fnmatch.fnmatchcase(name.casefold(), pattern.casefold())), key=natural_order
    )


def table_with(tables: list[Table], name: str) -> Table:
    """Returns the node table that has a column. If none has it, returns the first, for the error to name."""
    homes = [table for table in tables if has_column(table, name)] or tables[:1]
    if len(homes) > 1:
        raise InputError(
            f"Column '{name}' is in both {homes[0].url} and {homes[1].url}, which are joined on the id. Rename one, or "
            "if they are shards of one table, give ",
            Flag("nodes"),
            " once, as a folder or a glob.",
        )
    return homes[0]


def has_column(table: Table, name: str) -> bool:
    return any(fragment.find(name) for fragment in table.fragments)


def optional_column(tables: list[Table], given: str | None, default: str) -> str | None:
    """Resolves a flag such as --label-column: if it is not given, the `default` column counts where there is one."""
    if given is None:
        return default if any(has_column(table, default) for table in tables) else None
    return given or None


def types_of(
    table: Table, name: str, flag: Flag, fits: Callable[[pa.DataType], bool], expected: str
) -> dict[pa.DataType, Fragment]:
    """Returns the types that a column has across the files, each with a file that has it.

    A file in which the column is all null is passed over.

    Args:
        flag: The setting that names the column, for messages.
        fits: Whether a type is allowed. A file with another, or without the column, is refused.
        expected: The allowed types in words.
    """
    found: dict[pa.DataType, Fragment] = {}
    for fragment in table.fragments:
        own_name = fragment.find(name)
        if own_name is None:
            raise InputError(
                f"{fragment.file.url} has no column '{fragment.pinned.get(name, name)}'. It has: "
                f"{listed(fragment.schema.names)}.",
                *(" Name the right one with ", flag, "."),
                *(OR_ROW_NUMBERS if flag == Flag("id_column") else ()),
            )
        kind = plain(fragment.schema.field(own_name).type)
        if pa.types.is_null(kind):
            continue
        if not fits(kind):
            raise InputError(
                f"{fragment.file.url}: column '{name}' is {kind}, and must hold {expected}.",
                *(" Convert it, or name another with ", flag, "."),
            )
        found.setdefault(kind, fragment)
    return found


def type_clash(name: str, types: dict[pa.DataType, Fragment]) -> InputError:
    where = " and ".join(f"{kind} in {fragment.file.url}" for kind, fragment in types.items())
    return InputError(f"Column '{name}' is {where}. Write all files of the table with one type.")


def first_values(fragments: list[Fragment], name: str, count: int) -> pa.Array:
    """Returns up to `count` of a column's first values, without nulls and without words such as NULL."""
    for fragment in fragments:
        for batch in fragment.batches([name], 1 << 12):
            values = batch.columns[name]
            is_missing = values.is_null(nan_is_null=True)
            if is_text(values.type):
                words = pc.utf8_trim_whitespace(values.cast(pa.string()))
                is_missing = pc.or_(is_missing_word(words), pc.is_in(words, pa.array([None, "NaT"])))
            if is_missing.false_count:
                return values.filter(pc.invert(is_missing))[:count]
    return pa.array([], pa.string())


def _may_be_time(kind: pa.DataType) -> bool:
    return is_text(kind) or kind_of_type(kind) is not None


def time_kind(table: Table, name: str, flag: Flag) -> TimeKind:
    """Returns the kind of a column of times, and refuses one that holds none, or several kinds."""
    kinds: dict[str, TimeKind] = {}
    for stored, fragment in types_of(table, name, flag, _may_be_time, "timestamps, dates or numbers").items():
        kind = kind_of_type(stored)
        if not kind:
            alike = [other for other in table.fragments if other.type_of(name) == stored]
            cells = first_values(alike, name, 1)
            if not len(cells):
                continue
            kind = kind_of_text(cells)
        if not kind:
            raise InputError(
                f"{fragment.file.url}: column '{name}' holds {cells[0].as_py()!r}, which is not a time in ISO 8601.",
                *(" Write times as 2026-01-31 14:05:00, or name another column with ", flag, "."),
            )
        kinds[f"column '{name}' of {fragment.file.url}"] = kind
    if not kinds:
        raise InputError(f"{table.url}: the time in column '{name}' is missing in every row. Fill it.")
    return common_kind(kinds)
