"""Reads the user's node tables into the columns that a shard stores. The rows are in no order yet."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph import (
    FEATURES,
    ID_HASH,
    REMAINDERS,
    TIME,
    TIMESTAMPS,
    category_column,
    pack_remainders,
    pack_rows,
    text_column,
)
from partitioning.formats.id_hashes import hash_ids
from partitioning.io import Flag, InputError
from partitioning.tables import values
from partitioning.tables.columns import NodeColumns
from partitioning.tables.fragments import Batch, Fragment, Origin, read_batches
from partitioning.tables.times import read_times, read_timestamps

_BATCH_VALUES = 1 << 21
_LARGE = 1 << 16  # above this, float32 has steps of a hundredth or more
_REMAINDERS_TYPE = pack_remainders(np.empty((0, 0))).type


def node_schema(columns: NodeColumns) -> pa.Schema:
    """Returns the Arrow schema of a node shard."""
    fields = [(ID_HASH, pa.uint64()), ("id", columns.id_type), ("split", pa.int8())]
    if columns.width:
        fields += [(FEATURES, pa.binary(4 * columns.width)), (REMAINDERS, _REMAINDERS_TYPE)]
    for name in columns.categories:
        fields.append((category_column(name), pa.list_(pa.string()) if name in columns.lists else pa.string()))
    for name in columns.texts:
        fields.append((text_column(name), pa.large_string()))
    if columns.timestamps:
        fields.append((TIMESTAMPS, pa.binary(8 * len(columns.timestamps))))
    if columns.label:
        fields.append(("label", columns.label_type))
    if columns.time:
        fields.append((TIME, pa.float64()))
    return pa.schema(fields)


def read_nodes(fragments: list[Fragment], columns: NodeColumns) -> Iterator[pa.Table]:
    """Yields part of a node table in its `node_schema`, with one more column: the `file` that each row is from."""
    for batch in read_batches(
        fragments, columns.names, _BATCH_VALUES // (columns.width + 16 + 64 * len(columns.texts))
    ):
        ids = values.read_ids(batch, columns.id).cast(columns.id_type)
        id_hashes = hash_ids(ids)
        split = columns.split.read(batch, id_hashes) if columns.split.names else values.split_by_hash(id_hashes)
        arrays = [id_hashes, ids, split]
        if columns.width:
            arrays += _features(columns.with_vectors(batch), columns, ids)
        for name in columns.categories:
            arrays.append(values.read_category(batch, name, name in columns.lists, columns.plain_codes))
        for name in columns.texts:
            arrays.append(values.read_text(batch, name))
        if columns.timestamps:
            arrays.append(pack_rows(read_timestamps(batch, columns.timestamps), "<f8"))
        if columns.label:
            arrays.append(_labels(batch, columns.label, columns))
        if columns.time and columns.time_kind:
            arrays.append(read_times(batch, columns.time, columns.time_kind, required=True))
        yield _table(arrays, columns, batch.origins)


def read_ends(fragments: list[Fragment], ends: list[str], columns: NodeColumns) -> Iterator[pa.Table]:
    """Does the same where there is no node table, for the ids in some `ends` of edges. A node may come many times."""
    for batch in read_batches(fragments, ends, _BATCH_VALUES):
        id_columns = [values.read_ids(batch, end, required=False).cast(columns.id_type) for end in batch.columns]
        ids = values.without_missing_ids(pc.unique(pa.chunked_array(id_columns)))
        id_hashes = hash_ids(ids)
        origin = batch.origins[0]._replace(rows=len(ids))  # no error names it
        yield _table([id_hashes, ids, values.split_by_hash(id_hashes)], columns, [origin])


def distinct_nodes(table: pa.Table, may_repeat: bool) -> pa.Table:
    """Sorts nodes by id hash. Of a repeated id the last row is kept if it `may_repeat`, and otherwise it is refused."""
    if len(table) == 1:
        return table
    table = table.take(np.argsort(table[ID_HASH].to_numpy(), kind="stable"))
    id_hashes = table[ID_HASH].to_numpy()
    repeats = np.flatnonzero(id_hashes[1:] == id_hashes[:-1])
    if not len(repeats):
        return table
    is_same_id = pc.equal(table["id"].take(repeats), table["id"].take(repeats + 1)).to_numpy()
    if not is_same_id.all():
        first, second = table["id"].slice(repeats[is_same_id.argmin()], 2).to_pylist()
        raise InputError(f"Node ids {first!r} and {second!r} share a 64-bit hash. Rename one.")
    if not may_repeat:
        where = " and ".join(sorted(set(table["file"].slice(repeats[0], 2).to_pylist())))
        raise InputError(
            f"Node id {table['id'][repeats[0]].as_py()!r} is repeated in {where}. Keep one row for each id. If the "
            "rows are versions, give ",
            Flag("node_time_column"),
            ". If that column is not an id, see ",
            Flag("id_column"),
            " and ",
            Flag("row_number_ids"),
            ".",
        )
    return table.take(np.delete(np.arange(len(table)), repeats))


def _table(arrays: list[Any], columns: NodeColumns, origins: list[Origin]) -> pa.Table:
    file_numbers = np.repeat(np.arange(len(origins), dtype=np.int32), [origin.rows for origin in origins])
    files = pa.DictionaryArray.from_arrays(file_numbers, [origin.url for origin in origins])
    return pa.table(arrays, schema=node_schema(columns)).append_column("file", files)


def _features(batch: Batch, columns: NodeColumns, ids: pa.Array) -> list[pa.Array]:
    """Returns the numeric features in float32, and what that loses of large ones, such as epoch milliseconds."""
    features = values.read_features(batch, columns.features, ids)
    remainders = np.empty((len(ids), 0))
    if features.size and max(np.fmax.reduce(features, None), -np.fmin.reduce(features, None)) > _LARGE:
        exact = values.read_features(batch, columns.features, ids, np.float64)
        remainders = np.where(np.abs(features) > _LARGE, exact - features, 0)
    return [pack_rows(features), pack_remainders(remainders)]


def _labels(batch: Batch, name: str, columns: NodeColumns) -> pa.Array:
    try:
        return values.read_labels(batch, name, columns.label_type)
    except InputError:
        if columns.labels_needed:
            raise
        return pa.nulls(len(batch.columns[name]), columns.label_type)
