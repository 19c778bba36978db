"""The node tasks: scatter rows to their shards by key, then sort and write each shard."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.build.shuffle import BUCKET, Slice, Spill, collect, scatter
from partitioning.build.tasks import digest
from partitioning.errors import InputError
from partitioning.graph import SPLITS, pack_rows, shard_file, unpack_rows
from partitioning.keys import keys_of, shard_of
from partitioning.storage import Folder
from partitioning.tables.columns import NodeColumns
from partitioning.tables.parquet import Piece
from partitioning.tables.values import read_features, read_ids, read_labels, read_split, split_by_hash

_BATCH_VALUES = 1 << 21


def node_schema(columns: NodeColumns) -> pa.Schema:
    fields = [("key", pa.uint64()), ("id", columns.id_type), ("split", pa.int8())]
    if columns.width:
        fields.append(("features", pa.binary(4 * columns.width)))
    if columns.label:
        fields.append(("label", columns.label_type))
    return pa.schema(fields)


def scatter_nodes(name: str, scratch: Folder, pieces: list[Piece], columns: NodeColumns, shards: int) -> list[Spill]:
    def tables() -> Iterator[pa.Table]:
        for piece in pieces:
            for batch in piece.batches(columns.names, _BATCH_VALUES // (columns.width + 16)):
                ids = read_ids(batch, columns.id).cast(columns.id_type)
                keys = keys_of(ids)
                values = [keys, ids, read_split(batch, columns.split) if columns.split else split_by_hash(keys)]
                if columns.width:
                    values.append(pack_rows(read_features(batch, columns.features, ids)))
                if columns.label:
                    values.append(read_labels(batch, columns.label, columns.label_type))
                table = pa.table(values, schema=node_schema(columns))
                origin = pa.DictionaryArray.from_arrays(np.zeros(len(ids), np.int32), [batch.url])
                yield table.append_column("file", origin).append_column(BUCKET, [shard_of(keys, shards)])

    return scatter(scratch, name, tables())


def sort_nodes(
    _name: str, scratch: Folder, out: Folder, shard: int, slices: list[Slice], schema: pa.Schema
) -> dict[str, Any]:
    """Writes one shard's nodes in key order, and returns their counts."""
    if not slices:
        return write_nodes(out, shard, schema.empty_table())
    table = pa.concat_tables(collect(scratch, slices))
    table = table.take(np.argsort(table["key"].to_numpy(), kind="stable"))
    _refuse_repeats(table)
    return write_nodes(out, shard, table.select(schema.names))


def write_nodes(out: Folder, shard: int, table: pa.Table) -> dict[str, Any]:
    table = table.combine_chunks()
    with out.writing(shard_file("nodes", shard)) as path:
        pq.write_table(
            table, path, compression="lz4", use_dictionary=["split"], write_statistics=False, write_page_checksum=True
        )
        file_digest = digest(path)
    split = table["split"].to_numpy()
    has_features = "features" in table.column_names
    return {
        "nodes": len(table),
        "nodes_digest": file_digest,
        "split": {word: int((split == code).sum()) for word, code in SPLITS.items()},
        "missing_values": int(np.isnan(unpack_rows(table["features"])).sum()) if has_features else 0,
    }


def _refuse_repeats(table: pa.Table) -> None:
    keys = table["key"].to_numpy()
    repeats = np.flatnonzero(keys[1:] == keys[:-1])
    if not len(repeats):
        return
    first, second = table.select(["id", "file"]).slice(repeats[0], 2).to_pylist()
    where = " and ".join(sorted({first["file"], second["file"]}))
    if first["id"] == second["id"]:
        raise InputError(f"Node id {first['id']!r} is repeated in {where}. Keep one row for each id.")
    raise InputError(f"Node ids {first['id']!r} and {second['id']!r} in {where} share a 64-bit hash. Rename one.")
