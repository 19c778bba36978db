"""Warnings about columns that can be read, but may not be meant as they are read. They go by a table's first rows."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import TableSettings, listed, log
from partitioning.tables.columns import PANDAS_INDEX, EdgeColumns, NodeColumns
from partitioning.tables.table import Table
from partitioning.tables.types import is_list, is_number, is_vector, plain

_EDGE_ROWS, _VALUES = 1 << 18, 1 << 20
_TINY_WEIGHT = np.finfo(np.float32).tiny
_SPLIT_NAME = re.compile(r"(is_?)?(train(ing)?|val(id|idation)?|test)(_?(set|masks?|idx))?|(sub)?set|fold|data_?split")
_ROLE = re.compile(r"src|dst|source|target|dest(ination)?|from|to|start|end|head|tail|node|vertex|ids?|\b[a-z]\b|\d")


def warn_about_nodes(tables: list[Table], columns: NodeColumns, settings: TableSettings) -> None:
    """Warns of numeric columns that go unused, of a split that is ignored, and of features too fine for float32."""
    if unused := [name for table in tables for name in _unused_numbers(table, columns.names)]:
        log.warning("Numeric columns that are not used as features: %s. See --feature-columns.", listed(unused))
    names = [name for table in tables for name in table.fragments[0].schema.names if name not in columns.names]
    splits = [name for name in names if _SPLIT_NAME.fullmatch(name.casefold())]
    if splits and not (columns.split or columns.masks) and settings.split_column is None:
        log.warning(
            "The split is by a hash of the id, not by %s. For that, give --split-column, or name the columns "
            "train_mask, val_mask and test_mask.",
            listed(splits, 3),
        )
    if blurred := [name for table in tables for name in _imprecise_features(table, columns.within(table))]:
        log.warning(
            "Features are stored as float32, which cannot tell the values of %s apart: they are large and close "
            "together, as times are. Subtract a constant from them.",
            listed(blurred, 5),
        )


def warn_about_edges(table: Table, columns: EdgeColumns, typed: bool) -> None:
    """Warns of weights that go unused or underflow, and of two kinds of node whose ids overlap."""
    if not columns.weight and (unused := _unused_numbers(table, columns.names)):
        log.warning("The edges have no weights. To use %s as theirs, give --weight-column.", listed(unused, 3))
    if not table.rows:
        return
    if not columns.split and table.fragments[0].find("split"):
        log.warning(
            "The column 'split' of %s is not used. To split the edges by it, give --edge-split-column.", table.url
        )
    if columns.weight:
        weights = _as_float64(table.head([columns.weight], _EDGE_ROWS)[columns.weight])
        if len(tiny := weights[(weights > 0) & (weights < _TINY_WEIGHT)]):
            log.warning("Weights in '%s' as small as %g count as 0 in float32. Scale them up.", columns.weight, tiny[0])
    src, dst = (table.fragments[0].find(end) or end for end in (columns.src, columns.dst))
    if not typed and _seem_two_kinds(src, dst):
        ends = [pc.unique(ids.cast(pa.string())) for ids in table.head([columns.src, columns.dst], _EDGE_ROWS).values()]
        if both := pc.is_in(*ends).true_count:
            log.warning(
                f"%s{both:,} ids are in both '%s' and '%s', and each of them is one node. If those are two kinds of "
                "thing, they merge: name the kinds with --src-type and --dst-type.",
                "At least " * (table.rows > min(_EDGE_ROWS, table.fragments[0].rows)),
                src,
                dst,
            )


def _seem_two_kinds(src: str, dst: str) -> bool:
    """Guesses from two column names: true for user_id and item_id, false for from and to, or follower and followed."""
    stems = [re.sub(r"\W", "", _ROLE.sub("", name.casefold().replace("_", " "))) for name in (src, dst)]
    return all(stems) and stems[0][:3] != stems[1][:3] and stems[0][-4:] != stems[1][-4:]


def _unused_numbers(table: Table, names: list[str]) -> list[str]:
    """Lists the columns that could have been features or weights, and are not among `names`."""
    fragment = table.fragments[0]
    used = {fragment.find(name) for name in names} | PANDAS_INDEX
    kinds = {field.name: plain(field.type) for field in fragment.schema if field.name not in used}
    found = [name for name, kind in kinds.items() if is_number(kind) or is_vector(kind)]
    return [f"column {name}" if name.isdecimal() else name for name in found]


def _imprecise_features(table: Table, columns: NodeColumns) -> list[str]:
    """Lists the features in which float32's steps are so coarse that many different values become one."""
    if not columns.features:
        return []
    found = []
    for name, column in table.head(list(columns.features), max(_VALUES // columns.width, 2)).items():
        column, width = column.drop_null(), columns.features[name]
        column = column.flatten() if is_list(column.type) else column
        if is_number(plain(column.type)) and column.type != pa.float32() and len(column) and not len(column) % width:
            values = np.sort(_as_float64(column).reshape(-1, width), axis=0)
            with np.errstate(all="ignore"):
                given, kept = ((np.diff(each, axis=0) > 0).sum(0) for each in (values, values.astype(np.float32)))
                narrow = np.fmax.reduce(np.abs(values)) > 1000 * (np.fmax.reduce(values) - values[0])
            found += [name] * bool((narrow & (kept < 0.9 * given)).any())
    return found


def _as_float64(column: pa.Array) -> np.ndarray:
    values: np.ndarray = column.cast(plain(column.type)).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values
