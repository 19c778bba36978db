"""Which columns of the tables play which role, and of what type, decided once for all files."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from partitioning.errors import InputError
from partitioning.progress import log
from partitioning.settings import TableSettings
from partitioning.tables.cells import Contents
from partitioning.tables.pieces import Piece, Wanted
from partitioning.tables.table import Table
from partitioning.tables.types import is_id, is_list, is_number, is_text, is_vector, plain
from partitioning.tables.values import vector_lengths

MAX_FEATURES = 100_000
_PANDAS_INDEX = {"index", "__index_level_0__"}


@dataclass(frozen=True)
class NodeColumns:
    """Those of one node table, or of all of them joined."""

    id: str
    id_type: pa.DataType
    features: dict[str, int]  # name: width
    categories: list[str]
    label: str | None
    label_type: pa.DataType | None
    split: str | None

    @property
    def width(self) -> int:
        return sum(self.features.values())

    @property
    def names(self) -> list[str]:
        return [self.id, *self.features, *self.categories, *filter(None, [self.label, self.split])]

    def within(self, table: Table) -> "NodeColumns":
        features = {name: width for name, width in self.features.items() if _has(table, name)}
        label, split = (name if name and _has(table, name) else None for name in (self.label, self.split))
        categories = [name for name in self.categories if _has(table, name)]
        return NodeColumns(self.id, self.id_type, features, categories, label, self.label_type, split)


@dataclass(frozen=True)
class EdgeColumns:
    src: str
    dst: str
    weight: str | None

    @property
    def names(self) -> list[str]:
        return [self.src, self.dst, *filter(None, [self.weight])]


def wanted_of_nodes(settings: TableSettings) -> Wanted:
    verbatim = (settings.split_column or "split", *settings.categorical_columns)
    others = (settings.label_column or "label", *(settings.feature_columns or ["features"]))
    return Wanted((settings.id_column,), verbatim, others, settings.header)


def wanted_of_edges(settings: TableSettings) -> Wanted:
    return Wanted(
        (settings.src_column, settings.dst_column), (), (settings.weight_column or "weight",), settings.header
    )


def node_columns(tables: list[Table], settings: TableSettings) -> NodeColumns:
    for table in tables:
        if not table.rows:
            raise InputError(f"{table.url} has no rows. A graph needs at least one node.")
    id_type = _id_type([(table, settings.id_column, "--id-column") for table in tables])
    label, split = _optional(tables, settings.label_column, "label"), _optional(tables, settings.split_column, "split")
    given = settings.feature_columns
    if given is None:
        given = ["features"] if _optional(tables, None, "features") else []
    taken = {table.pieces[0].find(name) for table in tables for name in (settings.id_column, label, split) if name}
    forced = _expanded(tables, list(settings.categorical_columns), taken)
    features, categories = {}, []
    for name in dict.fromkeys([*_expanded(tables, list(given), taken), *forced]):
        table = _home(tables, name)
        if label and table.pieces[0].find(name) == (table.pieces[0].find(label) or ""):
            raise InputError(f"Column '{label}' is both the label and a feature. Take it out of --feature-columns.")
        if width := _feature_width(table, name, name in forced):
            features[name] = width
        else:
            categories.append(name)
    if sum(features.values()) > MAX_FEATURES:
        raise InputError(
            f"{tables[0].url} has {sum(features.values()):,} features a node, and the limit is {MAX_FEATURES:,}. "
            "Reduce them first."
        )
    label_type = _label_type(_home(tables, label), label) if label else None
    if split:
        _types(_home(tables, split), split, "--split-column", is_text, "the words train, val and test")
    return NodeColumns(
        settings.id_column, id_type, features, categories, label if label_type else None, label_type, split
    )


def columns_of_ends(edges: Table, settings: TableSettings) -> NodeColumns:
    """Those of a graph with no node table, whose nodes are the ends of its edges."""
    if named := [
        *(settings.feature_columns or []),
        *settings.categorical_columns,
        *filter(None, [settings.label_column]),
    ]:
        raise InputError(f"Column '{named[0]}' is needed, and there is no node table. Give one with --nodes.")
    if not edges.rows:
        raise InputError(f"{edges.url} has no rows, and there is no node table. A graph needs at least one node.")
    ends = [(edges, settings.src_column, "--src-column"), (edges, settings.dst_column, "--dst-column")]
    return NodeColumns(settings.id_column, _id_type(ends), {}, [], None, None, None)


def edge_columns(table: Table, settings: TableSettings) -> EdgeColumns:
    if settings.src_column.casefold() == settings.dst_column.casefold():
        raise InputError(f"--src-column and --dst-column are both '{settings.src_column}'. Name two columns.")
    if table.rows:
        _id_type([(table, settings.src_column, "--src-column"), (table, settings.dst_column, "--dst-column")])
        if settings.weight_column:
            _refuse_spoilt(table, settings.weight_column, "")
            _types(table, settings.weight_column, "--weight-column", is_number, "numbers")
    return EdgeColumns(settings.src_column, settings.dst_column, settings.weight_column or None)


def unused_numbers(table: Table, columns: NodeColumns | EdgeColumns) -> list[str]:
    """Columns that could have been features or weights, and are not."""
    piece = table.pieces[0]
    used = {piece.find(name) for name in columns.names} | _PANDAS_INDEX
    kinds = {field.name: plain(field.type) for field in piece.schema if field.name not in used}
    found = [name for name, kind in kinds.items() if is_number(kind) or is_vector(kind)]
    return [f"column {name}" if name.isdecimal() else name for name in found]


def listed(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def _expanded(tables: list[Table], given: list[str], taken: set[str | None]) -> list[str]:
    """With 2-5 as those positions, and a pattern such as f* as its matches, in an order that no file can change."""
    names = []
    for name in given:
        matches = [name]
        if not any(_has(table, name) for table in tables):
            if span := re.fullmatch(r"([0-9]{1,6})-([0-9]{1,6})", name):
                matches = [tables[0].pieces[0].find(str(at)) or str(at) for at in range(int(span[1]), int(span[2]) + 1)]
            elif "*" in name:
                free = {column for table in tables for column in table.pieces[0].schema.names} - taken
                free -= _PANDAS_INDEX
                matches = [column for column in free if fnmatch.fnmatchcase(column.casefold(), name.casefold())]
                matches.sort(key=lambda column: re.sub("[0-9]+", lambda n: n[0].zfill(20), column.casefold()))
        names += matches or [name]
    return names


def _home(tables: list[Table], name: str) -> Table:
    """The node table that has a column, or if none does, the one to complain about."""
    homes = [table for table in tables if _has(table, name)] or tables[:1]
    if len(homes) > 1:
        raise InputError(
            f"Column '{name}' is in both {homes[0].url} and {homes[1].url}, which are joined on the id. Rename one, or "
            "if they are shards of one table, give --nodes once, as a folder or a glob."
        )
    return homes[0]


def _has(table: Table, name: str) -> bool:
    return any(piece.find(name) for piece in table.pieces)


def _optional(tables: list[Table], given: str | None, default: str) -> str | None:
    if given is None:
        return default if any(_has(table, default) for table in tables) else None
    return given or None


def _types(
    table: Table, name: str, flag: str, fits: Callable[[pa.DataType], bool], wanted: str
) -> dict[pa.DataType, Piece]:
    """The types that a column has across the files, each with a file that has it. All-null files say nothing."""
    found: dict[pa.DataType, Piece] = {}
    for piece in table.pieces:
        there = piece.find(name)
        if there is None:
            raise InputError(
                f"{piece.file.url} has no column '{name}'. It has: {listed(piece.schema.names)}. "
                f"Name the right one with {flag}."
            )
        kind = plain(piece.schema.field(there).type)
        if pa.types.is_null(kind):
            continue
        if not fits(kind):
            raise InputError(
                f"{piece.file.url}: column '{name}' is {kind}, and must hold {wanted}. "
                f"Convert it, or name another with {flag}."
            )
        found.setdefault(kind, piece)
    return found


def _clash(name: str, types: dict[pa.DataType, Piece]) -> InputError:
    where = " and ".join(f"{kind} in {piece.file.url}" for kind, piece in types.items())
    return InputError(f"Column '{name}' is {where}. Write all files of the table with one type.")


def _id_type(columns: list[tuple[Table, str, str]]) -> pa.DataType:
    """One that holds the ids of all the columns, each given by its table, name and flag."""
    types: set[pa.DataType] = set()
    for table, name, flag in columns:
        found = _types(table, name, flag, is_id, "integers or strings")
        if len(set(map(is_text, found))) > 1:
            raise _clash(name, found)
        _question_text_ids(table, name)
        types |= found.keys()
    if len(types) <= 1:
        return next(iter(types), pa.int64())
    if any(map(is_text, types)):
        return pa.large_string()
    if all(map(pa.types.is_unsigned_integer, types)):
        return max(types, key=lambda kind: kind.bit_width)
    if all(map(pa.types.is_integer, types)) and pa.uint64() not in types:
        return pa.int64()
    return pa.decimal128(38, 0)


def _question_text_ids(table: Table, name: str) -> None:
    cells = table.contents_of(name)
    if cells.odd and cells.spoilt and re.fullmatch(r"(grand |sub)?(totals?|sum):?", cells.odd, re.IGNORECASE):
        raise InputError(f"{table.url} has a row of totals, {cells.odd!r} in column '{name}'. Remove it.")
    if cells.odd and cells.numbers > 0.8 * cells.cells:
        log.warning("%s: the ids in '%s' are read as text, because one is %r.", table.url, name, cells.odd)
    elif cells.type(verbatim=False) == pa.float64():
        log.warning("%s: the ids in '%s' are read as text, because some are spelt as 7.0 or 007 is.", table.url, name)


def _refuse_spoilt(table: Table, name: str, or_else: str) -> None:
    if (cells := table.contents_of(name)).spoilt:
        raise InputError(
            f"{table.url}: column '{name}' is mostly numbers, but {cells.odd!r} is not one that can be read. Write "
            f"numbers as 1234.5, and leave a missing one empty{or_else}."
        )


def _feature_width(table: Table, name: str, categorical: bool) -> int:
    """0 for a categorical column."""
    if categorical:
        _types(table, name, "--categorical-columns", lambda kind: is_id(kind) or kind == pa.bool_(), "text or integers")
        return 0

    def family(kind: pa.DataType) -> int | None:
        return next((at for at, fits in enumerate([is_text, is_number, is_vector]) if fits(kind)), None)

    _refuse_spoilt(table, name, "; or name it in --categorical-columns")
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
    for piece in table.pieces:
        for batch in piece.batches([name], 64):
            if len(present := batch.columns[name].drop_null()):
                if not (width := int(vector_lengths(present)[0].as_py())):
                    raise batch.refuse(0, f"column '{name}' holds an empty list. Give every node the same features.")
                return width
    raise InputError(f"{table.url}: column '{name}' is null in every row. Fill it, or name other --feature-columns.")


def _refuse_numbers_as_text(table: Table, name: str) -> None:
    batch = next(table.pieces[0].batches([name], 1000))
    cells = Contents().of(batch.columns[name].cast(pa.string()))
    if cells.cells and (cells.spoilt or {pa.float64(), pa.list_(pa.float64())} & set(cells.types)):
        raise InputError(
            f"{batch.url}: column '{name}' is text that looks like numbers. Convert it, or if its values are names, "
            "give it as --categorical-columns."
        )


def _label_type(table: Table, name: str) -> pa.DataType | None:
    """int64, string or bool, or a list of one of them. Whole floats, as pandas makes of a null, count as integers."""

    def stored(kind: pa.DataType) -> pa.DataType | None:
        if is_list(kind):
            item = stored(plain(kind.value_type))
            return None if item is None or is_list(item) else pa.list_(item)
        if pa.types.is_boolean(kind):
            return kind
        return pa.string() if is_text(kind) else pa.int64() if is_number(kind) else None

    wanted = "integers, strings or booleans, or lists of them"
    types = _types(table, name, "--label-column", lambda kind: stored(kind) is not None, wanted)
    if len({stored(kind) for kind in types}) > 1:
        raise _clash(name, types)
    return stored(next(iter(types))) if types else None
