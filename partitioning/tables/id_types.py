"""Finds the one type that holds the ids of several columns, and catches spellings that would make one node two."""

import re
from typing import NamedTuple

import pyarrow as pa

from partitioning.io import Flag, InputError, log
from partitioning.tables.cells import TOTALS
from partitioning.tables.finding import type_clash, types_of
from partitioning.tables.table import Table
from partitioning.tables.types import is_id, is_text, may_be_id


class IdColumn(NamedTuple):
    """A column of ids, and the flag that names it."""

    table: Table
    name: str
    flag: Flag


def common_id_type(columns: list[IdColumn], check_spelling: bool = True) -> pa.DataType:
    """Returns a type that holds the ids of all the columns."""
    types: set[pa.DataType] = set()
    for table, name, flag in columns:
        found = types_of(table, name, flag, may_be_id, "integers or strings")
        if len(set(map(is_text, found))) > 1:
            raise type_clash(name, found)
        types |= {kind if is_id(kind) else pa.int64() for kind in found}
    if check_spelling:
        _check_text_ids(columns, some_are_integers=any(map(pa.types.is_integer, types)))
    if len(types) <= 1:
        return next(iter(types), pa.int64())
    if any(map(is_text, types)):
        return pa.large_string()
    if all(map(pa.types.is_unsigned_integer, types)):
        return max(types, key=lambda kind: kind.bit_width)
    if all(map(pa.types.is_integer, types)) and pa.uint64() not in types:
        return pa.int64()
    return pa.decimal128(38, 0)


def _check_text_ids(columns: list[IdColumn], some_are_integers: bool) -> None:
    """Refuses, or warns of, ids in text whose spelling would make one node into two."""
    all_stats = [column.table.stats_of(column.name) for column in columns]
    has_plain_integers = some_are_integers or any(stats.whole for stats in all_stats)
    for (table, name, _), stats in zip(columns, all_stats, strict=True):
        where = f"{table.url}: column '{name}'"
        if stats.type(verbatim=True) == pa.int64():
            if stats.as_float:
                integer = stats.as_float.partition(".")[0]
                log.info(
                    "%s has ids such as %r. They were read as integers, such as %s.", where, stats.as_float, integer
                )
            continue
        if stats.odd and stats.mostly_numbers and re.fullmatch(TOTALS, stats.odd):
            raise InputError(f"{table.url} has a row of totals, {stats.odd!r} in column '{name}'. Remove it.")
        if stats.as_float and has_plain_integers:
            raise InputError(
                f"{where} has the id {stats.as_float!r}, where others are plain integers. The ids would be read as "
                "text, and one node would become two. Write all ids as integers, without a .0 or an exponent."
            )
        if stats.odd and stats.numbers > 0.8 * stats.cells:
            log.warning("%s has the id %r among numbers, so all its ids are read as text.", where, stats.odd)
        elif stats.cells and stats.type(verbatim=False) == pa.float64():
            example = stats.code or stats.as_float
            found = f"ids such as {example!r}" if example else "ids that are not plain integers"
            log.warning("%s has %s, so all its ids are read as text. '007' and '7' are then two nodes.", where, found)
