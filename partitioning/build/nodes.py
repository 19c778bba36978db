"""The node tasks: scatter each table's rows to their shards by key, then sort, join and write each shard."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from partitioning.build.shuffle import BUCKET, Slice, Spill, collect, scatter
from partitioning.errors import InputError
from partitioning.graph import SPLITS, UNUSED, category_column, pack_rows, shard_file, unpack_rows
from partitioning.keys import keys_of, shard_of
from partitioning.storage import Folder
from partitioning.tables.columns import EdgeColumns, NodeColumns
from partitioning.tables.pieces import Batch, Piece
from partitioning.tables.values import (
    read_category,
    read_features,
    read_ids,
    read_labels,
    read_masks,
    read_split,
    refuse_missing_ends,
    split_by_hash,
)

_BATCH_VALUES = 1 << 21


def node_schema(columns: NodeColumns) -> pa.Schema:
    fields = [("key", pa.uint64()), ("id", columns.id_type), ("split", pa.int8())]
    if columns.width:
        fields.append(("features", pa.binary(4 * columns.width)))
    fields += [(category_column(name), pa.string()) for name in columns.categories]
    if columns.label:
        fields.append(("label", columns.label_type))
    return pa.schema(fields)


def _addressed(values: list[Any], columns: NodeColumns, url: str, shards: int) -> pa.Table:
    origin = pa.DictionaryArray.from_arrays(np.zeros(len(values[0]), np.int32), [url])
    table = pa.table(values, schema=node_schema(columns))
    return table.append_column("file", origin).append_column(BUCKET, [shard_of(values[0], shards)])


def scatter_nodes(name: str, scratch: Folder, pieces: list[Piece], columns: NodeColumns, shards: int) -> list[Spill]:
    def tables() -> Iterator[pa.Table]:
        for piece in pieces:
            for batch in piece.batches(columns.names, _BATCH_VALUES // (columns.width + 16)):
                ids = read_ids(batch, columns.id).cast(columns.id_type)
                keys = keys_of(ids)
                values = [keys, ids, _split(batch, columns, keys)]
                if columns.width:
                    values.append(pack_rows(read_features(batch, columns.features, ids)))
                values += [read_category(batch, category) for category in columns.categories]
                if columns.label:
                    values.append(_labels(batch, columns.label, columns))
                yield _addressed(values, columns, batch.url, shards)

    return scatter(scratch, name, tables())


def _split(batch: Batch, columns: NodeColumns, keys: np.ndarray) -> np.ndarray:
    if columns.masks:
        return read_masks(batch, columns.masks)
    return read_split(batch, columns.split) if columns.split else split_by_hash(keys)


def _labels(batch: Batch, name: str, columns: NodeColumns) -> pa.Array:
    try:
        return read_labels(batch, name, columns.label_type)
    except InputError:
        if columns.labels_needed:
            raise
        return pa.nulls(len(batch.columns[name]), columns.label_type)


def scatter_ends(
    name: str, scratch: Folder, pieces: list[Piece], ends: EdgeColumns, columns: NodeColumns, shards: int
) -> list[Spill]:
    """The nodes of a graph that has only edges. Each comes many times."""

    def tables() -> Iterator[pa.Table]:
        for piece in pieces:
            for batch in piece.batches([ends.src, ends.dst], _BATCH_VALUES):
                both = {end: read_ids(batch, end) for end in batch.columns}
                for end, ids in both.items():
                    refuse_missing_ends(batch, end, ids)
                ids = pc.unique(pa.chunked_array([ids.cast(columns.id_type) for ids in both.values()]))
                yield _addressed([keys := keys_of(ids), ids, split_by_hash(keys)], columns, batch.url, shards)

    return scatter(scratch, name, tables())


def sort_nodes(
    _name: str,
    scratch: Folder,
    out: Folder,
    shard: int,
    sources: list[tuple[NodeColumns, list[Slice]]],
    columns: NodeColumns,
    may_repeat: bool,
) -> dict[str, Any]:
    """Writes one shard's nodes in key order, from its slices of each table, and returns their counts."""
    tables = [_sorted(scratch, slices, own, may_repeat) for own, slices in sources]
    table = tables[0] if len(tables) == 1 else _joined(tables, [own for own, _ in sources], columns)
    return _write(out, shard, table.select(node_schema(columns).names))


def _sorted(scratch: Folder, slices: list[Slice], columns: NodeColumns, may_repeat: bool) -> pa.Table:
    if not slices:
        return node_schema(columns).empty_table()
    return _distinct(pa.concat_tables(collect(scratch, slices)), may_repeat)


def _distinct(table: pa.Table, may_repeat: bool) -> pa.Table:
    table = table.take(np.argsort(table["key"].to_numpy(), kind="stable"))
    keys = table["key"].to_numpy()
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    if not len(repeats):
        return table
    same = pc.equal(table["id"].take(repeats), table["id"].take(repeats + 1)).to_numpy()
    if not same.all():
        first, second = table["id"].slice(repeats[same.argmin()], 2).to_pylist()
        raise InputError(f"Node ids {first!r} and {second!r} share a 64-bit hash. Rename one.")
    if not may_repeat:
        where = " and ".join(sorted(set(table["file"].slice(repeats[0], 2).to_pylist())))
        raise InputError(
            f"Node id {table['id'][repeats[0]].as_py()!r} is repeated in {where}. Keep one row for each id, or if "
            "that column is no id, see --id-column and --row-number-ids."
        )
    return table.take(np.delete(np.arange(len(table)), repeats))


def _joined(tables: list[pa.Table], owns: list[NodeColumns], columns: NodeColumns) -> pa.Table:
    """Every id of any table. What a table lacks is missing."""
    ids = _distinct(pa.concat_tables(table.select(["key", "id"]) for table in tables), may_repeat=True)
    keys = ids["key"].to_numpy()
    joined = {"key": keys, "id": ids["id"], "split": split_by_hash(keys)}
    features = np.full((len(ids), columns.width), np.nan, np.float32)
    starts = dict(zip(columns.features, np.cumsum([0, *columns.features.values()]), strict=False))
    for table, own in zip(tables, owns, strict=True):
        rows = pc.index_in(ids["key"], table["key"])
        for name in [*map(category_column, own.categories), *["label"] * bool(own.label)]:
            joined[name] = table[name].take(rows)
        if own.split or own.masks:
            joined["split"] = table["split"].take(rows).fill_null(UNUSED)
        if own.width:
            places = np.concatenate([starts[name] + np.arange(width) for name, width in own.features.items()])
            features[np.ix_(rows.is_valid().to_numpy(), places)] = unpack_rows(table["features"])
    return pa.table(joined | ({"features": pack_rows(features)} if columns.width else {}), schema=node_schema(columns))


def _write(out: Folder, shard: int, table: pa.Table) -> dict[str, Any]:
    table = table.combine_chunks()
    with out.writing(shard_file("nodes", shard)) as path:
        pq.write_table(
            table, path, compression="lz4", use_dictionary=["split"], write_statistics=False, write_page_checksum=True
        )
    split = table["split"].to_numpy()
    has_features = "features" in table.column_names
    return {
        "nodes": len(table),
        "split": {word: int((split == code).sum()) for word, code in SPLITS.items()},
        "missing_values": int(np.isnan(unpack_rows(table["features"])).sum()) if has_features else 0,
    }
