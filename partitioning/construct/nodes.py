"""The node tasks: shuffle each table's rows to their shards by id hash, then sort, join and write each shard."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from partitioning.construct.node_rows import distinct_nodes, node_schema, read_ends, read_nodes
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
    text_column,
    unpack_remainders,
    unpack_rows,
)
from partitioning.formats.id_hashes import shard_of
from partitioning.formats.layout import version_table
from partitioning.io import Folder, handover
from partitioning.tables import values
from partitioning.tables.clock import Sketch, sketch
from partitioning.tables.columns import NodeColumns
from partitioning.tables.fragments import Fragment


def scatter_nodes(
    name: str, scratch: Folder, fragments: list[Fragment], columns: NodeColumns, shards: int
) -> list[ShuffleFile]:
    """The task that reads part of a node table, and shuffles its rows to their shards."""
    return _scatter_by_id(scratch, name, read_nodes(fragments, columns), shards)


def scatter_ends(
    name: str, scratch: Folder, fragments: list[Fragment], ends: list[str], columns: NodeColumns, shards: int
) -> list[ShuffleFile]:
    """The task that shuffles some `ends` of edges as nodes, where there is no node table."""
    return _scatter_by_id(scratch, name, read_ends(fragments, ends, columns), shards)


def _scatter_by_id(scratch: Folder, name: str, tables: Iterable[pa.Table], shards: int) -> list[ShuffleFile]:
    addressed = (table.append_column(BUCKET, [shard_of(table[ID_HASH].to_numpy(), shards)]) for table in tables)
    return scatter(scratch, name, addressed, shards)


def sort_nodes(
    _name: str,
    scratch: Folder,
    out: Folder,
    file: str,
    sources: list[tuple[NodeColumns, list[ShuffleBlock]]],
    columns: NodeColumns,
    may_repeat: bool,
) -> dict[str, Any]:
    """The task that writes one shard's nodes in the order of their id hashes, and returns their counts.

    `sources` has, for each of the type's tables, its columns and the blocks of it that belong to this shard.
    """
    if columns.time:
        ((_, blocks),) = sources
        return _sort_versions(scratch, out, file, blocks, columns)
    tables = [(own_columns, _sorted(scratch, blocks, own_columns, may_repeat)) for own_columns, blocks in sources]
    table = tables[0][1] if len(tables) == 1 else _joined(tables, columns)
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
    nodes = distinct_nodes(versions, may_repeat=True)
    _write(out, file, nodes)
    _write(out, version_table(file), with_blank_rows(versions, nodes, columns))
    return _counts(nodes) | {"versions": len(nodes) + len(versions), "version_times": sketch(versions[TIME].to_numpy())}


def _sorted(scratch: Folder, blocks: list[ShuffleBlock], columns: NodeColumns, may_repeat: bool) -> pa.Table:
    if not blocks:
        return node_schema(columns).empty_table()
    return distinct_nodes(pa.concat_tables(collect(scratch, blocks)), may_repeat)


def _joined(tables: list[tuple[NodeColumns, pa.Table]], columns: NodeColumns) -> pa.Table:
    """Returns the outer join of several node tables on the id. The columns of a table that lacks a node are missing."""
    ids = distinct_nodes(pa.concat_tables(table.select([ID_HASH, "id"]) for _, table in tables), may_repeat=True)
    id_hashes = ids[ID_HASH].to_numpy()
    joined = {ID_HASH: id_hashes, "id": ids["id"], "split": values.split_by_hash(id_hashes)}
    features = np.full((len(ids), columns.width), np.nan, np.float32)
    remainders = np.zeros_like(features)
    timestamps = np.full((len(ids), len(columns.timestamps)), np.nan)
    starts = dict(zip(columns.features, np.cumsum([0, *columns.features.values()]), strict=False))
    for own, table in tables:
        rows = pc.index_in(ids[ID_HASH], table[ID_HASH])
        present = rows.is_valid().to_numpy()
        for name in [*map(category_column, own.categories), *map(text_column, own.texts)]:
            joined[name] = table[name].take(rows)
        if own.label:
            joined["label"] = table["label"].take(rows)
        if own.split.names:
            joined["split"] = table["split"].take(rows).fill_null(UNUSED)
        if own.width:
            places = np.concatenate([starts[name] + np.arange(width) for name, width in own.features.items()])
            features[np.ix_(present, places)] = unpack_rows(table[FEATURES])
            remainders[np.ix_(present, places)] = unpack_remainders(table[REMAINDERS], own.width)
        if own.timestamps:
            places = np.array([list(columns.timestamps).index(name) for name in own.timestamps])
            timestamps[np.ix_(present, places)] = unpack_rows(table[TIMESTAMPS], "<f8")
    if columns.width:
        joined[FEATURES] = pack_rows(features)
        joined[REMAINDERS] = pack_remainders(remainders)
    if columns.timestamps:
        joined[TIMESTAMPS] = pack_rows(timestamps, "<f8")
    return pa.table(joined, schema=node_schema(columns))


def _write(out: Folder, file: str, table: pa.Table) -> None:
    table = table.combine_chunks()
    if FEATURES in table.column_names and not len(pc.list_flatten(table[REMAINDERS])):
        table = table.drop_columns(REMAINDERS)
    with out.writing(file) as path:
        pq.write_table(
            table, path, compression="lz4", use_dictionary=["split"], write_statistics=False, write_page_checksum=True
        )
    handover.offer(out.recorded(file)["sha256"], table, table.get_total_buffer_size())


def _counts(table: pa.Table) -> dict[str, Any]:
    split = table["split"].to_numpy()
    has_features = FEATURES in table.column_names
    return {
        "nodes": len(table),
        "split": {word: int((split == code).sum()) for word, code in SPLITS.items()},
        "missing_values": int(np.isnan(unpack_rows(table[FEATURES])).sum()) if has_features else 0,
        "node_dates": date_sketches(table),
    }


def date_sketches(nodes: pa.Table) -> dict[str, list[Sketch]]:
    """Returns a sketch of each date feature of some stored nodes."""
    if TIMESTAMPS not in nodes.column_names:
        return {}
    return {str(column): sketch(times) for column, times in enumerate(unpack_rows(nodes[TIMESTAMPS], "<f8").T)}
