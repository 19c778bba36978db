"""The node tasks: shuffle each table's rows to their shards by id hash, then sort, join and write each shard."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from partitioning.construct.clock import sketch
from partitioning.construct.shuffle import BUCKET, ShuffleBlock, ShuffleFile, collect, scatter
from partitioning.construct.versions import in_time_order, with_blank_rows
from partitioning.formats.graph import (
    FEATURES,
    ID_HASH,
    REMAINDERS,
    SPLITS,
    TIME,
    TIMESTAMPS,
    UNUSED,
    category_column,
    pack_remainders,
    pack_rows,
    unpack_remainders,
    unpack_rows,
    version_table,
)
from partitioning.formats.id_hashes import hash_ids, shard_of
from partitioning.io import Folder, InputError, handover
from partitioning.tables import values
from partitioning.tables.columns import NodeColumns
from partitioning.tables.fragments import Batch, Fragment, Origin, read_batches
from partitioning.tables.times import read_times, read_timestamps

_BATCH_VALUES = 1 << 21
_LARGE = 1 << 16  # above this, float32 has steps of a hundredth or more


def node_schema(columns: NodeColumns) -> pa.Schema:
    """Returns the Arrow schema of a node shard."""
    fields = [(ID_HASH, pa.uint64()), ("id", columns.id_type), ("split", pa.int8())]
    if columns.width:
        fields += [(FEATURES, pa.binary(4 * columns.width)), (REMAINDERS, pack_remainders(np.empty((0, 0))).type)]
    fields += [
        (category_column(name), pa.list_(pa.string()) if name in columns.lists else pa.string())
        for name in columns.categories
    ]
    if columns.timestamps:
        fields.append((TIMESTAMPS, pa.binary(8 * len(columns.timestamps))))
    if columns.label:
        fields.append(("label", columns.label_type))
    if columns.time:
        fields.append((TIME, pa.float64()))
    return pa.schema(fields)


def _addressed(arrays: list[Any], columns: NodeColumns, origins: list[Origin], shards: int) -> pa.Table:
    """Returns nodes as a table, with the file that they came from and the shard that each goes to."""
    numbers = np.repeat(np.arange(len(origins), dtype=np.int32), [origin.rows for origin in origins])
    files = pa.DictionaryArray.from_arrays(numbers, [origin.url for origin in origins])
    table = pa.table(arrays, schema=node_schema(columns))
    return table.append_column("file", files).append_column(BUCKET, [shard_of(arrays[0], shards)])


def scatter_nodes(
    name: str, scratch: Folder, fragments: list[Fragment], columns: NodeColumns, shards: int
) -> list[ShuffleFile]:
    """The task that reads part of a node table, and shuffles its rows to their shards."""

    def tables() -> Iterator[pa.Table]:
        for batch in read_batches(fragments, columns.names, _BATCH_VALUES // (columns.width + 16)):
            ids = values.read_ids(batch, columns.id).cast(columns.id_type)
            hashes = hash_ids(ids)
            arrays = [hashes, ids, _split(batch, columns, hashes)]
            if columns.width:
                arrays += _features(batch, columns, ids)
            arrays += [
                values.read_category(batch, column, column in columns.lists, columns.plain_codes)
                for column in columns.categories
            ]
            if columns.timestamps:
                arrays.append(pack_rows(read_timestamps(batch, columns.timestamps), "<f8"))
            if columns.label:
                arrays.append(_labels(batch, columns.label, columns))
            if columns.time and columns.time_kind:
                arrays.append(read_times(batch, columns.time, columns.time_kind, required=True))
            yield _addressed(arrays, columns, batch.origins, shards)

    return scatter(scratch, name, tables(), shards)


def _features(batch: Batch, columns: NodeColumns, ids: pa.Array) -> list[pa.Array]:
    """Returns the numeric features in float32, and what that loses of large ones, such as epoch milliseconds."""
    features, remainders = values.read_features(batch, columns.features, ids), np.empty((len(ids), 0))
    if features.size and max(np.fmax.reduce(features, None), -np.fmin.reduce(features, None)) > _LARGE:
        remainders = np.where(
            np.abs(features) > _LARGE, values.read_features(batch, columns.features, ids, np.float64) - features, 0
        )
    return [pack_rows(features), pack_remainders(remainders)]


def _split(batch: Batch, columns: NodeColumns, hashes: np.ndarray) -> np.ndarray:
    return columns.split.read(batch, hashes) if columns.split.names else values.split_by_hash(hashes)


def _labels(batch: Batch, name: str, columns: NodeColumns) -> pa.Array:
    try:
        return values.read_labels(batch, name, columns.label_type)
    except InputError:
        if columns.labels_needed:
            raise
        return pa.nulls(len(batch.columns[name]), columns.label_type)


def scatter_ends(
    name: str, scratch: Folder, fragments: list[Fragment], ends: list[str], columns: NodeColumns, shards: int
) -> list[ShuffleFile]:
    """The task that shuffles some `ends` of edges as nodes, where there is no node table. A node comes many times."""

    def tables() -> Iterator[pa.Table]:
        for batch in read_batches(fragments, ends, _BATCH_VALUES):
            both = [values.read_ids(batch, end, required=False).cast(columns.id_type) for end in batch.columns]
            ids = values.without_missing_ids(pc.unique(pa.chunked_array(both)))
            arrays = [hashes := hash_ids(ids), ids, values.split_by_hash(hashes)]
            yield _addressed(arrays, columns, [batch.origins[0]._replace(rows=len(ids))], shards)  # no error names it

    return scatter(scratch, name, tables(), shards)


def sort_nodes(
    _name: str,
    scratch: Folder,
    out: Folder,
    file: str,
    sources: list[tuple[NodeColumns, list[ShuffleBlock]]],
    columns: NodeColumns,
    may_repeat: bool,
) -> dict[str, Any]:
    """The task that writes one shard's nodes in the order of their id hashes, and returns their counts."""
    if columns.time:
        return _sort_versions(scratch, out, file, sources[0][1], columns)
    tables = [_sorted(scratch, blocks, own, may_repeat) for own, blocks in sources]
    table = tables[0] if len(tables) == 1 else _joined(tables, [own for own, _ in sources], columns)
    table = table.select(node_schema(columns).names)
    _write(out, file, table)
    return _counts(table)


def _sort_versions(
    scratch: Folder, out: Folder, file: str, blocks: list[ShuffleBlock], columns: NodeColumns
) -> dict[str, Any]:
    """Writes each node's last version as the shard's nodes, and all versions beside them."""
    schema = node_schema(columns)
    versions = in_time_order(pa.concat_tables(collect(scratch, blocks)), columns) if blocks else schema.empty_table()
    versions = versions.select(schema.names)
    nodes = _distinct(versions, may_repeat=True)
    _write(out, file, nodes)
    _write(out, version_table(file), with_blank_rows(versions, nodes, columns))
    return _counts(nodes) | {"versions": len(nodes) + len(versions), "version_times": sketch(versions[TIME].to_numpy())}


def _sorted(scratch: Folder, blocks: list[ShuffleBlock], columns: NodeColumns, may_repeat: bool) -> pa.Table:
    if not blocks:
        return node_schema(columns).empty_table()
    return _distinct(pa.concat_tables(collect(scratch, blocks)), may_repeat)


def _distinct(table: pa.Table, may_repeat: bool) -> pa.Table:
    """Sorts nodes by id hash. Of a repeated id the last row is kept if it `may_repeat`, and otherwise it is refused."""
    table = table.take(np.argsort(table[ID_HASH].to_numpy(), kind="stable"))
    hashes = table[ID_HASH].to_numpy()
    repeats = np.flatnonzero(hashes[1:] == hashes[:-1])
    if not len(repeats):
        return table
    same = pc.equal(table["id"].take(repeats), table["id"].take(repeats + 1)).to_numpy()
    if not same.all():
        first, second = table["id"].slice(repeats[same.argmin()], 2).to_pylist()
        raise InputError(f"Node ids {first!r} and {second!r} share a 64-bit hash. Rename one.")
    if not may_repeat:
        where = " and ".join(sorted(set(table["file"].slice(repeats[0], 2).to_pylist())))
        raise InputError(
            f"Node id {table['id'][repeats[0]].as_py()!r} is repeated in {where}. Keep one row for each id. If the "
            "rows are versions, give --node-time-column. If that column is no id, see --id-column and --row-number-ids."
        )
    return table.take(np.delete(np.arange(len(table)), repeats))


def _joined(tables: list[pa.Table], owns: list[NodeColumns], columns: NodeColumns) -> pa.Table:
    """Returns the outer join of several node tables on the id. The columns of a table that lacks a node are missing."""
    ids = _distinct(pa.concat_tables(table.select([ID_HASH, "id"]) for table in tables), may_repeat=True)
    hashes = ids[ID_HASH].to_numpy()
    joined = {ID_HASH: hashes, "id": ids["id"], "split": values.split_by_hash(hashes)}
    features = np.full((len(ids), columns.width), np.nan, np.float32)
    remainders, timestamps = np.zeros_like(features), np.full((len(ids), len(columns.timestamps)), np.nan)
    starts = dict(zip(columns.features, np.cumsum([0, *columns.features.values()]), strict=False))
    for table, own in zip(tables, owns, strict=True):
        rows = pc.index_in(ids[ID_HASH], table[ID_HASH])
        present = rows.is_valid().to_numpy()
        for name in [*map(category_column, own.categories), *["label"] * bool(own.label)]:
            joined[name] = table[name].take(rows)
        if own.split.names:
            joined["split"] = table["split"].take(rows).fill_null(UNUSED)
        if own.width:
            places = np.concatenate([starts[name] + np.arange(width) for name, width in own.features.items()])
            features[np.ix_(present, places)] = unpack_rows(table[FEATURES])
            remainders[np.ix_(present, places)] = unpack_remainders(table[REMAINDERS], own.width)
        if own.timestamps:
            places = np.array([list(columns.timestamps).index(name) for name in own.timestamps])
            timestamps[np.ix_(present, places)] = unpack_rows(table[TIMESTAMPS], "<f8")
    joined |= {FEATURES: pack_rows(features), REMAINDERS: pack_remainders(remainders)} if columns.width else {}
    joined |= {TIMESTAMPS: pack_rows(timestamps, "<f8")} if columns.timestamps else {}
    return pa.table(joined, schema=node_schema(columns))


def _write(out: Folder, file: str, table: pa.Table) -> None:
    table, has_features = table.combine_chunks(), FEATURES in table.column_names
    if has_features and not len(pc.list_flatten(table[REMAINDERS])):
        table = table.drop_columns(REMAINDERS)
    with out.writing(file) as path:
        pq.write_table(
            table, path, compression="lz4", use_dictionary=["split"], write_statistics=False, write_page_checksum=True
        )
    handover.offer(out.recorded(file)["sha256"], table, table.get_total_buffer_size())


def _counts(table: pa.Table) -> dict[str, Any]:
    split = table["split"].to_numpy()
    has_features = FEATURES in table.column_names
    dates = unpack_rows(table[TIMESTAMPS], "<f8").T if TIMESTAMPS in table.column_names else np.empty(0)
    return {
        "nodes": len(table),
        "split": {word: int((split == code).sum()) for word, code in SPLITS.items()},
        "missing_values": int(np.isnan(unpack_rows(table[FEATURES])).sum()) if has_features else 0,
        "node_dates": {str(column): sketch(times) for column, times in enumerate(dates)},
    }
