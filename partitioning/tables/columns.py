"""Decides which columns of the tables play which role, and with what type, once for all their files."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.formats.times import TimeKind
from partitioning.io import InputError, TableSettings, listed, log
from partitioning.tables.cells import TOTALS
from partitioning.tables.features import FeatureColumns, feature_columns, refuse_unreadable_numbers
from partitioning.tables.finding import (
    OR_ROW_NUMBERS,
    expand_names,
    has_column,
    optional_column,
    table_with,
    time_kind,
    type_clash,
    types_of,
)
from partitioning.tables.fragments import ReadOptions, read_batches
from partitioning.tables.table import Table
from partitioning.tables.types import is_id, is_list, is_number, is_text, plain
from partitioning.tables.values import SPLIT_WORDS, as_float64

MAX_FEATURES, MAX_EDGE_FEATURES = 100_000, 4096
_MASKS = {f"{word}_mask": code for word, code in SPLIT_WORDS.items()}


class IdColumn(NamedTuple):
    """A column of ids, and the flag that names it."""

    table: Table
    name: str
    flag: str


@dataclass(frozen=True, kw_only=True)
class NodeColumns(FeatureColumns):
    """The roles and types of the columns of one node table, or of several that are joined on the id."""

    id: str
    id_type: pa.DataType
    label: str | None = None
    label_type: pa.DataType | None = None
    split: str | None = None
    masks: dict[str, int] = field(default_factory=dict)  # columns such as train_mask, each with its split
    labels_needed: bool = True  # or else those that would be refused are left out

    @property
    def names(self) -> list[str]:
        return [self.id, *self.feature_names, *filter(None, [self.label, self.split]), *self.masks]

    def within(self, table: Table) -> "NodeColumns":
        """Returns just the columns that one of the joined tables has."""
        label, split = (name if name and has_column(table, name) else None for name in (self.label, self.split))
        masks = {name: code for name, code in self.masks.items() if has_column(table, name)}
        return replace(self, **self.features_within(table), label=label, split=split, masks=masks)


@dataclass(frozen=True, kw_only=True)
class EdgeColumns(FeatureColumns):
    """The roles of the edge table's columns."""

    src: str
    dst: str
    weight: str | None
    split: str | None
    time: str | None
    time_kind: TimeKind | None  # None if the table has no rows

    @property
    def names(self) -> list[str]:
        roles = filter(None, [self.weight, self.split, self.time])
        return list(dict.fromkeys([self.src, self.dst, *roles, *self.feature_names]))


def node_read_options(settings: TableSettings) -> ReadOptions:
    """Returns what the reader of a node table must know before it has seen the columns."""
    verbatim = (settings.split_column or "split", *settings.categorical_columns)
    options = _read_options(
        (settings.id_column,), verbatim, (*(settings.feature_columns or ["features"]), *_MASKS), settings
    )
    first_id = settings.first_row_number if settings.row_number_ids else None
    return replace(options, label=settings.label_column or "label", first_id=first_id)


def edge_read_options(settings: TableSettings) -> ReadOptions:
    """Returns what the reader of the edge table must know before it has seen the columns."""
    return _read_options(
        (settings.src_column, settings.dst_column),
        tuple(filter(None, [settings.edge_split_column, *settings.edge_categorical_columns])),
        tuple(filter(None, [settings.weight_column or "weight", settings.time_column, *settings.edge_feature_columns])),
        settings,
    )


def _read_options(
    id_columns: tuple[str, ...], verbatim: tuple[str, ...], others: tuple[str, ...], of: TableSettings
) -> ReadOptions:
    return ReadOptions(id_columns, verbatim, others, header=of.header, separator=of.separator, quoting=of.quoting)


def node_columns(tables: list[Table], settings: TableSettings, task: str | None) -> NodeColumns:
    """Finds the id, features, label and split in the node tables, and refuses a missing or mistyped one."""
    for table in tables:
        if not table.rows:
            raise InputError(f"{table.url} has no rows. A graph needs at least one node.")
    if settings.row_number_ids and len({table.rows for table in tables}) > 1:
        counts = " and ".join(f"{table.url} {table.rows:,}" for table in tables)
        raise InputError(f"With --row-number-ids, node tables need the same number of rows. They have: {counts}.")
    id_type = common_id_type([IdColumn(table, settings.id_column, "--id-column") for table in tables])
    label, split = (
        optional_column(tables, settings.label_column, "label"),
        optional_column(tables, settings.split_column, "split"),
    )
    given = settings.feature_columns
    if given is None:
        given = ["features"] if optional_column(tables, None, "features") else []
    masks = {} if split or settings.split_column == "" else _masks(tables)
    roles = filter(None, [settings.id_column, label, split, *masks])
    taken = {table.fragments[0].find(name) for name in roles for table in tables}
    forced = expand_names(tables, list(settings.categorical_columns), taken)
    names = list(dict.fromkeys([*expand_names(tables, list(given), taken), *forced]))
    for name in names:
        first = table_with(tables, name).fragments[0]
        if label and first.find(name) == (first.find(label) or ""):
            raise InputError(f"Column '{label}' is both the label and a feature. Take it out of --feature-columns.")
        if not first.named and first.find(name) == first.find(settings.id_column) == "1":
            raise InputError(f"{table_with(tables, name).url}: column 1 is both the id and a feature. {OR_ROW_NUMBERS}")
    features = feature_columns(tables, names, forced, ("--feature-columns", "--categorical-columns"), MAX_FEATURES)
    kind = label_type(table_with(tables, label), label, "--label-column", task) if label else None
    if split:
        types_of(table_with(tables, split), split, "--split-column", is_text, "the words train, val and test")
    return NodeColumns(
        **vars(features),
        id=settings.id_column,
        id_type=id_type,
        label=label if kind else None,
        label_type=kind,
        split=split,
        masks=masks,
    )


def _masks(tables: list[Table]) -> dict[str, int]:
    """Finds columns such as train_mask, each with the split that it marks."""
    masks = {name: code for name, code in _MASKS.items() if any(has_column(table, name) for table in tables)}
    if len({table_with(tables, name).url for name in masks}) > 1:
        raise InputError(f"The columns {listed(list(masks))} are in different tables. Put them in one.")
    for name in masks:
        types_of(table_with(tables, name), name, "--split-column", is_number, "true or false, for one split")
    return masks


def columns_of_ends(ends: list[IdColumn], settings: TableSettings) -> NodeColumns:
    """Returns the node columns of a type with no node table, whose nodes are the ids in some `ends` of edges."""
    if named := [
        *(settings.feature_columns or []),
        *settings.categorical_columns,
        *filter(None, [settings.label_column]),
    ]:
        raise InputError(f"Column '{named[0]}' is needed, and there is no node table. Give one with --nodes.")
    if settings.row_number_ids:
        raise InputError("--row-number-ids numbers the rows of a node table, and there is none. Give --nodes.")
    if not (filled := [end for end in ends if end.table.rows]):
        raise InputError(
            f"{ends[0].table.url} has no rows, and there is no node table. A graph needs at least one node."
        )
    id_type = common_id_type(
        filled, check_spelling=len({end.table.url for end in filled}) > 1
    )  # else `edge_columns` has
    return NodeColumns(id=settings.id_column, id_type=id_type)


def end_columns(table: Table, settings: TableSettings) -> tuple[IdColumn, IdColumn]:
    """Returns the columns of an edge table's sources and destinations."""
    return IdColumn(table, settings.src_column, "--src-column"), IdColumn(table, settings.dst_column, "--dst-column")


def edge_columns(table: Table, settings: TableSettings) -> EdgeColumns:
    """Finds the ends, weight, split, time and features in the edge table, and refuses a missing or mistyped one."""
    if settings.src_column.casefold() == settings.dst_column.casefold():
        raise InputError(f"--src-column and --dst-column are both '{settings.src_column}'. Name two columns.")
    if table.rows:
        src, dst = end_columns(table, settings)
        for alike in [[src, dst]] if settings.src_type == settings.dst_type else [[src], [dst]]:
            common_id_type(alike)
        if settings.edge_split_column:
            types_of(table, settings.edge_split_column, "--edge-split-column", is_text, "the words train, val and test")
        if settings.weight_column:
            refuse_unreadable_numbers(table, settings.weight_column, "")
            types_of(table, settings.weight_column, "--weight-column", is_number, "numbers")
    time = settings.time_column or None
    taken = {
        table.fragments[0].find(name)
        for name in (settings.src_column, settings.dst_column, settings.edge_split_column, time)
        if name
    }
    given, forced = (
        expand_names([table], list(each), taken)
        for each in (settings.edge_feature_columns, settings.edge_categorical_columns)
    )
    flags = "--edge-feature-columns", "--edge-categorical-columns"
    return EdgeColumns(
        **vars(feature_columns([table], list(dict.fromkeys([*given, *forced])), forced, flags, MAX_EDGE_FEATURES)),
        src=settings.src_column,
        dst=settings.dst_column,
        weight=settings.weight_column or None,
        split=settings.edge_split_column or None,
        time=time,
        time_kind=time_kind(table, time, "--time-column") if time and table.rows else None,
    )


def common_id_type(columns: list[IdColumn], check_spelling: bool = True) -> pa.DataType:
    """Returns a type that holds the ids of all the columns."""
    types: set[pa.DataType] = set()
    for table, name, flag in columns:
        found = types_of(table, name, flag, is_id, "integers or strings")
        if len(set(map(is_text, found))) > 1:
            raise type_clash(name, found)
        types |= found.keys()
    if check_spelling:
        _check_text_ids([(table, name) for table, name, _ in columns], any(map(pa.types.is_integer, types)))
    if len(types) <= 1:
        return next(iter(types), pa.int64())
    if any(map(is_text, types)):
        return pa.large_string()
    if all(map(pa.types.is_unsigned_integer, types)):
        return max(types, key=lambda kind: kind.bit_width)
    if all(map(pa.types.is_integer, types)) and pa.uint64() not in types:
        return pa.int64()
    return pa.decimal128(38, 0)


def _check_text_ids(columns: list[tuple[Table, str]], some_are_integers: bool) -> None:
    """Refuses, or warns of, ids in text whose spelling would make one node into two."""
    found = [(table.url, name, table.stats_of(name)) for table, name in columns]
    for url, name, cells in found:
        if cells.odd and cells.mostly_numbers and re.fullmatch(TOTALS, cells.odd):
            raise InputError(f"{url} has a row of totals, {cells.odd!r} in column '{name}'. Remove it.")
        if cells.as_float and (some_are_integers or any(other.whole for _, _, other in found)):
            raise InputError(
                f"{url}: column '{name}' has the id {cells.as_float!r}, where others are plain integers. As 7.0 is not "
                "7, one node would become two. Write all ids as integers, without a .0 or an exponent."
            )
        if cells.odd and cells.numbers > 0.8 * cells.cells:
            log.warning("%s: the ids in '%s' are read as text, because one is %r.", url, name, cells.odd)
        elif cells.cells and cells.type(verbatim=False) == pa.float64():
            log.warning(
                "%s: the ids in '%s' are read as text, because one is spelt as 7.0, 007 or NA is. None is the node 7.",
                url,
                name,
            )


def label_type(table: Table, name: str, flag: str, task: str | None) -> pa.DataType | None:
    """Returns int64, string or bool, or a list of one of them, or for numbers to predict float64.

    Whole floats, which pandas makes beside a null, are int64 unless the `task` is regression.
    """

    def stored(kind: pa.DataType) -> pa.DataType | None:
        if is_list(kind):
            item = stored(plain(kind.value_type))
            return None if item is None or is_list(item) else pa.list_(item)
        if pa.types.is_boolean(kind):
            return kind
        return pa.string() if is_text(kind) else pa.int64() if is_number(kind) else None

    expected = "numbers, strings or booleans, or lists of them"
    types = types_of(table, name, flag, lambda kind: stored(kind) is not None, expected)
    if len({stored(kind) for kind in types}) > 1:
        raise type_clash(name, types)
    found = stored(next(iter(types))) if types else None
    if found == pa.int64() and (
        task == "regression" or (not all(map(pa.types.is_integer, types)) and _has_fractions(table, name))
    ):
        return pa.float64()
    return found


def _has_fractions(table: Table, name: str) -> bool:
    for batch in read_batches(table.fragments, [name], 1 << 16):
        numbers = as_float64(batch.columns[name])
        if ((numbers != numbers.round()) & ~np.isnan(numbers)).any():
            return True
    return False
