"""The tasks that keep the rows of an edge table that has labels, beside its edges.

A graph merges repeated edges and drops loops, but each row is an example and gets a prediction. Kept apart, a label
also cannot become an input by accident.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from partitioning.construct.plan import BuildPlan, RelationPlan
from partitioning.construct.runs import EDGES_PER_RUN
from partitioning.construct.shuffle import BUCKET, ShuffleBlock, ShuffleFile, by_bucket, collect, scatter
from partitioning.formats.id_hashes import shard_of
from partitioning.formats.layout import edge_label_table, shard_file
from partitioning.io import Folder
from partitioning.io.tasks import StageRunner
from partitioning.tables.columns import EdgeColumns
from partitioning.tables.fragments import Batch, Fragment, read_batches
from partitioning.tables.targets import times_as_written
from partitioning.tables.times import read_times
from partitioning.tables.types import is_text
from partitioning.tables.values import NO_ID_HASHES, hash_ends, read_ids, read_labels

_BATCH_ROWS = 1 << 18
_NO_ID_HASHES = np.array(list(NO_ID_HASHES), np.uint64)


def write_edge_labels(plan: BuildPlan, relation: RelationPlan, stages: StageRunner) -> None:
    """Writes the relation's `label_shards` files, which depend on its rows alone and not on their order."""
    columns = relation.columns
    shards = relation.label_shards
    id_types = [plan.nodes[node_type].columns.id_type for node_type in relation.schema.ends]
    time_types = {fragment.type_of(columns.time) for fragment in relation.table.fragments} if columns.time else set()
    stage = plan.stage("read edge labels", relation.name)
    pieces = relation.table.split(EDGES_PER_RUN)
    with relation.source.explaining():
        tasks = [(stages.scratch, fragments, columns, id_types, time_types, shards) for fragments in pieces]
        files = stages.run(stage, _scatter_rows, tasks)
    table = edge_label_table(relation.name)
    blocks = by_bucket(stages, stage, files, shards)
    sorts = [(stages.scratch, stages.folder, shard_file(table, shard), blocks[shard]) for shard in range(shards)]
    stages.run(plan.stage("write edge labels", relation.name), _sort_rows, sorts)


def _scatter_rows(
    name: str,
    scratch: Folder,
    fragments: list[Fragment],
    columns: EdgeColumns,
    id_types: list[pa.DataType],
    time_types: set[pa.DataType],
    shards: int,
) -> list[ShuffleFile]:
    """The task that shuffles rows by their two ids. A row that lacks one is left out."""
    names = [columns.src, columns.dst, *columns.split.names, *filter(None, [columns.time, columns.label])]

    def tables() -> Iterator[pa.Table]:
        for batch in read_batches(fragments, list(dict.fromkeys(names)), _BATCH_ROWS):
            src = hash_ends(batch, columns.src)
            dst = hash_ends(batch, columns.dst)
            rows = _read_rows(batch, columns, time_types) | {BUCKET: shard_of(src + dst, shards)}
            table = pa.table(rows).filter(~np.isin(src, _NO_ID_HASHES) & ~np.isin(dst, _NO_ID_HASHES))
            for place, end in enumerate(["src", "dst"]):
                if is_text(id_types[place]):
                    table = table.set_column(place, end, table[end].cast(id_types[place]))
            yield table

    return scatter(scratch, name, tables(), shards)


def _read_rows(batch: Batch, columns: EdgeColumns, time_types: set[pa.DataType]) -> dict[str, pa.Array | np.ndarray]:
    rows = {"src": read_ids(batch, columns.src, required=False), "dst": read_ids(batch, columns.dst, required=False)}
    if columns.time and columns.time_kind:
        rows["seconds"] = read_times(batch, columns.time, columns.time_kind, required=True)
        rows["time"] = times_as_written(batch.columns[columns.time], time_types, rows["seconds"], columns.time_kind)
    if columns.split.names:
        rows["split"] = columns.split.read(batch)
    if columns.label:
        rows["labelled"] = _is_filled(batch.columns[columns.label])
    if columns.label and columns.label_type:
        rows["label"] = read_labels(batch, columns.label, columns.label_type)
    return rows


def _is_filled(cells: pa.Array) -> pa.Array:
    if is_text(cells.type):
        return pc.not_equal(cells, "").fill_null(False)
    return pc.invert(cells.is_null(nan_is_null=True))


def _sort_rows(_name: str, scratch: Folder, out: Folder, file: str, blocks: list[ShuffleBlock]) -> None:
    """The task that writes one file."""
    table = pa.table({"src": pa.array([], pa.int64())})
    if blocks:
        table = pa.concat_tables(collect(scratch, blocks), promote_options="permissive").combine_chunks()
    keys = [field.name for field in table.schema if field.name != "time" and not pa.types.is_list(field.type)]
    table = table.sort_by([(key, "ascending") for key in keys])
    with out.writing(file) as path:
        pq.write_table(table, path, compression="lz4", write_statistics=False, write_page_checksum=True)
