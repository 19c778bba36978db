"""Which columns of the tables play which role, and of what type, decided once for all files."""

from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.errors import InputError
from partitioning.settings import TableSettings
from partitioning.tables.parquet import Piece, Table
from partitioning.tables.types import is_list, is_number, is_text, plain

MAX_FEATURES = 100_000


@dataclass(frozen=True)
class NodeColumns:
    id: str
    id_type: pa.DataType
    features: dict[str, int]  # name: width
    label: str | None
    label_type: pa.DataType | None
    split: str | None

    @property
    def width(self) -> int:
        return sum(self.features.values())

    @property
    def names(self) -> list[str]:
        return [self.id, *self.features, *filter(None, [self.label, self.split])]


@dataclass(frozen=True)
class EdgeColumns:
    src: str
    dst: str
    weight: str | None

    @property
    def names(self) -> list[str]:
        return [self.src, self.dst, *filter(None, [self.weight])]


def node_columns(table: Table, settings: TableSettings) -> NodeColumns:
    if not table.rows:
        raise InputError(f"{table.url} has no rows. A graph needs at least one node.")
    id_type = _id_type(table, settings.id_column, "--id-column")
    names = settings.feature_columns
    if names is None:
        names = ["features"] if _has(table, "features") else []
    features = {name: _feature_width(table, name) for name in names}
    if sum(features.values()) > MAX_FEATURES:
        raise InputError(
            f"{table.url} has {sum(features.values()):,} features a node, and the limit is {MAX_FEATURES:,}. "
            "Reduce them first."
        )
    label = _optional(table, settings.label_column, "label")
    label_type = _label_type(table, label) if label else None
    if label in features:
        raise InputError(f"Column '{label}' is both the label and a feature. Take it out of --feature-columns.")
    split = _optional(table, settings.split_column, "split")
    if split:
        _types(table, split, "--split-column", is_text, "the words train, val and test")
    return NodeColumns(settings.id_column, id_type, features, label if label_type else None, label_type, split)


def edge_columns(table: Table, settings: TableSettings) -> EdgeColumns:
    if settings.src_column.casefold() == settings.dst_column.casefold():
        raise InputError(f"--src-column and --dst-column are both '{settings.src_column}'. Name two columns.")
    if table.rows:
        _id_type(table, settings.src_column, "--src-column")
        _id_type(table, settings.dst_column, "--dst-column")
        if settings.weight_column:
            _types(table, settings.weight_column, "--weight-column", is_number, "numbers")
    return EdgeColumns(settings.src_column, settings.dst_column, settings.weight_column or None)


def unused_numbers(table: Table, columns: NodeColumns) -> list[str]:
    """Columns that could have been features and are not."""
    piece = table.pieces[0]
    used = {piece.find(name) for name in columns.names}
    return [field.name for field in piece.schema if field.name not in used and _is_feature(plain(field.type))]


def _has(table: Table, name: str) -> bool:
    return any(piece.find(name) for piece in table.pieces)


def _optional(table: Table, given: str | None, default: str) -> str | None:
    if given is None:
        return default if _has(table, default) else None
    return given or None


def _types(
    table: Table, name: str, flag: str, fits: Callable[[pa.DataType], bool], wanted: str
) -> dict[pa.DataType, Piece]:
    """The types that a column has across the files, each with a file that has it. All-null files say nothing."""
    found: dict[pa.DataType, Piece] = {}
    for piece in table.pieces:
        there = piece.find(name)
        if there is None:
            listed = ", ".join(piece.schema.names[:20]) + (", ..." if len(piece.schema) > 20 else "")
            raise InputError(
                f"{piece.file.url} has no column '{name}'. It has: {listed}. Name the right one with {flag}."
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


def _id_type(table: Table, name: str, flag: str) -> pa.DataType:
    def fits(kind: pa.DataType) -> bool:
        return pa.types.is_integer(kind) or is_text(kind) or (pa.types.is_decimal(kind) and kind.scale == 0)

    types = _types(table, name, flag, fits, "integers or strings")
    if len(types) <= 1:
        return next(iter(types), pa.int64())
    if all(map(is_text, types)):
        return pa.large_string()
    if all(map(pa.types.is_unsigned_integer, types)):
        return max(types, key=lambda kind: kind.bit_width)
    if all(map(pa.types.is_integer, types)) and pa.uint64() not in types:
        return pa.int64()
    if not any(map(is_text, types)):
        return pa.decimal128(38, 0)
    raise _clash(name, types)


def _is_feature(kind: pa.DataType) -> bool:
    return is_number(kind.value_type if is_list(kind) else kind)


def _feature_width(table: Table, name: str) -> int:
    types = _types(table, name, "--feature-columns", _is_feature, "numbers or lists of numbers")
    if not any(map(is_list, types)):
        return 1
    if not all(map(is_list, types)):
        raise _clash(name, types)
    for piece in table.pieces:
        for batch in piece.batches([name], 64):
            if batch.columns[name].null_count < len(batch.columns[name]):
                width: int = pc.list_value_length(batch.columns[name].drop_null())[0].as_py()
                if not width:
                    raise batch.refuse(0, f"column '{name}' holds an empty list. Give every node the same features.")
                return width
    raise InputError(f"{table.url}: column '{name}' is null in every row. Fill it, or name other --feature-columns.")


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
