"""Decides which columns of the tables play which role, and with what type, once for all their files."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import InputError, TableSettings, listed, log
from partitioning.tables.cells import TOTALS, CellStats
from partitioning.tables.fragments import Fragment, ReadOptions
from partitioning.tables.table import Table, natural_order
from partitioning.tables.types import is_id, is_list, is_number, is_text, is_vector, plain
from partitioning.tables.values import SPLIT_WORDS, vector_lengths

MAX_FEATURES = 100_000
_MASKS = {f"{word}_mask": code for word, code in SPLIT_WORDS.items()}
_OR_ROW_NUMBERS = "If the table has no ids, and edges name rows by their numbers, give --row-number-ids."
_NUMBERS_IN_A_ROW = r"^([\w.]*[\[({])?[\[({\s]*N([\s,;|\[\]]+(N|\.\.\.))+([\])}].*)?$".replace(
    "N", r"[-+]?[0-9]*\.?[0-9]+\.?([eE][-+]?[0-9]+)?"
)
PANDAS_INDEX = {"index", "__index_level_0__"}


class IdColumn(NamedTuple):
    """A column of ids, and the flag that names it."""

    table: Table
    name: str
    flag: str


@dataclass(frozen=True)
class NodeColumns:
    """The roles and types of the columns of one node table, or of several that are joined on the id."""

    id: str
    id_type: pa.DataType
    features: dict[str, int]  # name: width
    categories: list[str]
    label: str | None
    label_type: pa.DataType | None
    split: str | None
    masks: dict[str, int] = field(default_factory=dict)  # columns such as train_mask, each with its split
    labels_needed: bool = True  # or else those that would be refused are left out

    @property
    def width(self) -> int:
        return sum(self.features.values())

    @property
    def names(self) -> list[str]:
        return [self.id, *self.features, *self.categories, *filter(None, [self.label, self.split]), *self.masks]

    def within(self, table: Table) -> "NodeColumns":
        """Returns just the columns that one of the joined tables has."""
        features = {name: width for name, width in self.features.items() if _has(table, name)}
        label, split = (name if name and _has(table, name) else None for name in (self.label, self.split))
        categories = [name for name in self.categories if _has(table, name)]
        masks = {name: code for name, code in self.masks.items() if _has(table, name)}
        return replace(self, features=features, categories=categories, label=label, split=split, masks=masks)


@dataclass(frozen=True)
class EdgeColumns:
    """The roles of the edge table's columns."""

    src: str
    dst: str
    weight: str | None
    split: str | None

    @property
    def names(self) -> list[str]:
        return [self.src, self.dst, *filter(None, [self.weight, self.split])]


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
        tuple(filter(None, [settings.edge_split_column])),
        (settings.weight_column or "weight",),
        settings,
    )


def _read_options(
    id_columns: tuple[str, ...], verbatim: tuple[str, ...], others: tuple[str, ...], of: TableSettings
) -> ReadOptions:
    return ReadOptions(id_columns, verbatim, others, header=of.header, separator=of.separator, quoting=of.quoting)


def node_columns(tables: list[Table], settings: TableSettings) -> NodeColumns:
    """Finds the id, features, label and split in the node tables, and refuses a missing or mistyped one."""
    for table in tables:
        if not table.rows:
            raise InputError(f"{table.url} has no rows. A graph needs at least one node.")
    if settings.row_number_ids and len({table.rows for table in tables}) > 1:
        counts = " and ".join(f"{table.url} {table.rows:,}" for table in tables)
        raise InputError(f"With --row-number-ids, node tables need the same number of rows. They have: {counts}.")
    id_type = _id_type([IdColumn(table, settings.id_column, "--id-column") for table in tables])
    label, split = _optional(tables, settings.label_column, "label"), _optional(tables, settings.split_column, "split")
    given = settings.feature_columns
    if given is None:
        given = ["features"] if _optional(tables, None, "features") else []
    masks = {} if split or settings.split_column == "" else _masks(tables)
    roles = filter(None, [settings.id_column, label, split, *masks])
    taken = {table.fragments[0].find(name) for name in roles for table in tables}
    forced = _expanded(tables, list(settings.categorical_columns), taken)
    features, categories = {}, []
    for name in dict.fromkeys([*_expanded(tables, list(given), taken), *forced]):
        table = _table_with(tables, name)
        if label and table.fragments[0].find(name) == (table.fragments[0].find(label) or ""):
            raise InputError(f"Column '{label}' is both the label and a feature. Take it out of --feature-columns.")
        if (
            not table.fragments[0].named
            and table.fragments[0].find(name) == table.fragments[0].find(settings.id_column) == "1"
        ):
            raise InputError(f"{table.url}: column 1 is both the id and a feature. {_OR_ROW_NUMBERS}")
        if width := _feature_width(table, name, name in forced):
            features[name] = width
        else:
            categories.append(name)
    if sum(features.values()) > MAX_FEATURES:
        raise InputError(
            f"{tables[0].url} has {sum(features.values()):,} features a node, and the limit is {MAX_FEATURES:,}. "
            "Reduce them first."
        )
    label_type = _label_type(_table_with(tables, label), label) if label else None
    if split:
        _types(_table_with(tables, split), split, "--split-column", is_text, "the words train, val and test")
    return NodeColumns(
        settings.id_column, id_type, features, categories, label if label_type else None, label_type, split, masks
    )


def _masks(tables: list[Table]) -> dict[str, int]:
    """Finds columns such as train_mask, each with the split that it marks."""
    masks = {name: code for name, code in _MASKS.items() if any(_has(table, name) for table in tables)}
    if len({_table_with(tables, name).url for name in masks}) > 1:
        raise InputError(f"The columns {listed(list(masks))} are in different tables. Put them in one.")
    for name in masks:
        _types(_table_with(tables, name), name, "--split-column", is_number, "true or false, for one split")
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
    id_type = _id_type(filled, check_spelling=len({end.table.url for end in filled}) > 1)  # else `edge_columns` has
    return NodeColumns(settings.id_column, id_type, {}, [], None, None, None)


def end_columns(table: Table, settings: TableSettings) -> tuple[IdColumn, IdColumn]:
    """Returns the columns of an edge table's sources and destinations."""
    return IdColumn(table, settings.src_column, "--src-column"), IdColumn(table, settings.dst_column, "--dst-column")


def edge_columns(table: Table, settings: TableSettings) -> EdgeColumns:
    """Finds the source, destination, weight and split in the edge table, and refuses a missing or mistyped one."""
    if settings.src_column.casefold() == settings.dst_column.casefold():
        raise InputError(f"--src-column and --dst-column are both '{settings.src_column}'. Name two columns.")
    if table.rows:
        src, dst = end_columns(table, settings)
        for alike in [[src, dst]] if settings.src_type == settings.dst_type else [[src], [dst]]:
            _id_type(alike)
        if settings.edge_split_column:
            _types(table, settings.edge_split_column, "--edge-split-column", is_text, "the words train, val and test")
        if settings.weight_column:
            _refuse_unreadable_numbers(table, settings.weight_column, "")
            _types(table, settings.weight_column, "--weight-column", is_number, "numbers")
    return EdgeColumns(
        settings.src_column, settings.dst_column, settings.weight_column or None, settings.edge_split_column or None
    )


def _expanded(tables: list[Table], given: list[str], taken: set[str | None]) -> list[str]:
    """Expands a range such as 2-5 and a pattern such as f* into column names, in an order that no file can change."""
    names = []
    for name in given:
        matches = [name]
        if not any(_has(table, name) for table in tables):
            if span := re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})", name):
                matches = [
                    tables[0].fragments[0].find(str(at)) or str(at) for at in range(int(span[1]), int(span[2]) + 1)
                ]
            elif "*" in name:
                free = {column for table in tables for column in table.fragments[0].schema.names} - taken
                free -= PANDAS_INDEX
                matches = [column for column in free if fnmatch.fnmatchcase(column.casefold(), name.casefold())]
                matches.sort(key=natural_order)
        names += matches or [name]
    return names


def _table_with(tables: list[Table], name: str) -> Table:
    """Returns the node table that has a column. If none has it, returns the first, for the error to name."""
    homes = [table for table in tables if _has(table, name)] or tables[:1]
    if len(homes) > 1:
        raise InputError(
            f"Column '{name}' is in both {homes[0].url} and {homes[1].url}, which are joined on the id. Rename one, or "
            "if they are shards of one table, give --nodes once, as a folder or a glob."
        )
    return homes[0]


def _has(table: Table, name: str) -> bool:
    return any(fragment.find(name) for fragment in table.fragments)


def _optional(tables: list[Table], given: str | None, default: str) -> str | None:
    """Resolves a flag such as --label-column: if it is not given, the `default` column counts where there is one."""
    if given is None:
        return default if any(_has(table, default) for table in tables) else None
    return given or None


def _types(
    table: Table, name: str, flag: str, fits: Callable[[pa.DataType], bool], expected: str
) -> dict[pa.DataType, Fragment]:
    """Returns the types that a column has across the files, each with a file that has it.

    Refuses a file that lacks the column or has a type that `fits` rejects. A file in which it is all null is passed
    over.
    """
    found: dict[pa.DataType, Fragment] = {}
    for fragment in table.fragments:
        there = fragment.find(name)
        if there is None:
            raise InputError(
                f"{fragment.file.url} has no column '{fragment.pinned.get(name, name)}'. It has: "
                f"{listed(fragment.schema.names)}. Name the right one with {flag}."
                + f" {_OR_ROW_NUMBERS}"
                * (flag == "--id-column")
            )
        kind = plain(fragment.schema.field(there).type)
        if pa.types.is_null(kind):
            continue
        if not fits(kind):
            raise InputError(
                f"{fragment.file.url}: column '{name}' is {kind}, and must hold {expected}. "
                f"Convert it, or name another with {flag}."
            )
        found.setdefault(kind, fragment)
    return found


def _clash(name: str, types: dict[pa.DataType, Fragment]) -> InputError:
    where = " and ".join(f"{kind} in {fragment.file.url}" for kind, fragment in types.items())
    return InputError(f"Column '{name}' is {where}. Write all files of the table with one type.")


def _id_type(columns: list[IdColumn], check_spelling: bool = True) -> pa.DataType:
    """Returns a type that holds the ids of all the columns."""
    types: set[pa.DataType] = set()
    for table, name, flag in columns:
        found = _types(table, name, flag, is_id, "integers or strings")
        if len(set(map(is_text, found))) > 1:
            raise _clash(name, found)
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


def _refuse_unreadable_numbers(table: Table, name: str, or_else: str) -> None:
    if (cells := table.stats_of(name)).mostly_numbers:
        raise InputError(
            f"{table.url}: column '{name}' is mostly numbers, but {cells.odd!r} is not one that can be read. Write "
            f"numbers as 1234.5, several as [0.1, 0.2, 0.3], and leave a missing one empty{or_else}."
        )


def _feature_width(table: Table, name: str, categorical: bool) -> int:
    """Returns the number of values in a feature column, or 0 if it is categorical."""
    if categorical:
        _types(table, name, "--categorical-columns", lambda kind: is_id(kind) or kind == pa.bool_(), "text or integers")
        return 0

    def family(kind: pa.DataType) -> int | None:
        return next((at for at, fits in enumerate([is_text, is_number, is_vector]) if fits(kind)), None)

    _refuse_unreadable_numbers(table, name, "; or name it in --categorical-columns")
    types = _types(
        table, name, "--feature-columns", lambda kind: family(kind) is not None, "numbers, lists of them or text"
    )
    if len(set(map(family, types))) > 1:
        raise _clash(name, types)
    if any(map(is_text, types)):
        _refuse_numbers_as_text(table, name)
        return 0
    if not any(map(is_vector, types)):
        return 1
    for fragment in table.fragments:
        for batch in fragment.batches([name], 64):
            if len(present := batch.columns[name].drop_null()):
                if not (width := int(vector_lengths(present)[0].as_py())):
                    raise batch.refuse(0, f"column '{name}' holds an empty list. Give every node the same features.")
                return width
    raise InputError(f"{table.url}: column '{name}' is null in every row. Fill it, or name other --feature-columns.")


def _refuse_numbers_as_text(table: Table, name: str) -> None:
    """Refuses a text column that holds numbers, which would otherwise become categories in silence."""
    texts = table.head([name], 1000)[name].cast(pa.string()).drop_null()
    cells, or_names = CellStats().of(texts), "or if its values are names, give it as --categorical-columns."
    if cells.cells and (cells.mostly_numbers or {pa.float64(), pa.list_(pa.float64())} & set(cells.types)):
        raise InputError(f"{table.url}: column '{name}' is text that looks like numbers. Convert it, {or_names}")
    if len(vectors := texts.filter(pc.match_substring_regex(texts, "(?s)" + _NUMBERS_IN_A_ROW))) > len(texts) / 2:
        raise InputError(
            f"{table.url}: column '{name}' has several numbers in a cell, as in {str(vectors[0])[:40]!r}. Write a "
            f"whole list, as [0.1, 0.2, 0.3], {or_names}"
        )


def _label_type(table: Table, name: str) -> pa.DataType | None:
    """Returns int64, string or bool, or a list of one of them.

    Whole floats, which pandas makes beside a null, are int64.
    """

    def stored(kind: pa.DataType) -> pa.DataType | None:
        if is_list(kind):
            item = stored(plain(kind.value_type))
            return None if item is None or is_list(item) else pa.list_(item)
        if pa.types.is_boolean(kind):
            return kind
        return pa.string() if is_text(kind) else pa.int64() if is_number(kind) else None

    expected = "integers, strings or booleans, or lists of them"
    types = _types(table, name, "--label-column", lambda kind: stored(kind) is not None, expected)
    if len({stored(kind) for kind in types}) > 1:
        raise _clash(name, types)
    return stored(next(iter(types))) if types else None
