"""Warnings about columns that can be read, but may not be meant as they are read. They go by a table's first rows."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import TableSettings, listed, log
from partitioning.tables.columns import EdgeColumns, NodeColumns
from partitioning.tables.finding import PANDAS_INDEX
from partitioning.tables.table import Table
from partitioning.tables.types import is_moment, is_number, is_vector, plain
from partitioning.tables.values import as_float64

_EDGE_ROWS = 1 << 18
_TINY_WEIGHT = np.finfo(np.float32).tiny
_SPLIT_NAME = re.compile(r"(is_?)?(train(ing)?|val(id|idation)?|test)(_?(set|masks?|idx))?|(sub)?set|fold|data_?split")
_ROLE = re.compile(r"src|dst|source|target|dest(ination)?|from|to|start|end|head|tail|node|vertex|ids?|\b[a-z]\b|\d")


def warn_about_nodes(tables: list[Table], columns: NodeColumns, settings: TableSettings) -> None:
    """Warns of numeric columns that go unused, and of a split that is ignored."""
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


def warn_about_edges(table: Table, columns: EdgeColumns, typed: bool) -> None:
    """Warns of weights that go unused or underflow, and of two kinds of node whose ids overlap."""
    if not (columns.weight or columns.feature_names) and (unused := _unused_numbers(table, columns.names)):
        log.warning(
            "The edges have no weights or features. To use %s, give --weight-column or --edge-feature-columns.",
            listed(unused, 3),
        )
    moments = [field.name for field in table.fragments[0].schema if is_moment(plain(field.type))]
    if moments and not columns.time and not columns.timestamps:
        log.warning(
            "The edges have no times, so every label sees the future. To use %s, give --time-column.",
            listed(moments, 3),
        )
    if not table.rows:
        return
    if not columns.split and table.fragments[0].find("split"):
        log.warning(
            "The column 'split' of %s is not used. To split the edges by it, give --edge-split-column.", table.url
        )
    if columns.weight:
        weights = as_float64(table.head([columns.weight], _EDGE_ROWS)[columns.weight])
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
