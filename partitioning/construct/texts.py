"""Finds the distinct texts that a --text-model must encode. Once it has, the tables are read with those vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.construct.plan import BuildPlan
from partitioning.formats.id_hashes import hash_ids
from partitioning.io import Folder
from partitioning.io.tasks import StageRunner
from partitioning.tables.features import FeatureColumns
from partitioning.tables.finding import has_column
from partitioning.tables.fragments import Fragment, read_batches
from partitioning.tables.table import Table
from partitioning.tables.values import read_text

TEXTS_PER_FILE = 8192  # each file is one task of a worker
_ROWS_PER_TASK = 1 << 20
_BATCH_ROWS = 1 << 15


def find_texts(plan: BuildPlan, stages: StageRunner) -> list[str]:
    """Writes the texts of all tables to files in the stages' scratch folder, and returns the names of those."""
    tables: list[tuple[Table, FeatureColumns]] = []
    tables += [(table, nodes.columns) for nodes in plan.nodes.values() for table in nodes.tables]
    tables += [(relation.table, relation.columns) for relation in plan.relations]
    tasks = []
    for table, columns in tables:
        for name in columns.encoded:
            if has_column(table, name):
                tasks += [(stages.scratch, fragments, name) for fragments in table.split(_ROWS_PER_TASK)]
    return [name for names in stages.run("find texts", _write_texts, tasks) for name in names]


def read_texts(scratch: Folder, name: str) -> pa.Array:
    """Reads one of the files of `find_texts`."""
    return pa.ipc.open_stream(scratch.read(name)).read_all()[0].combine_chunks()


def _write_texts(task: str, scratch: Folder, fragments: list[Fragment], column: str) -> list[str]:
    """The task that writes each distinct text of some rows once, in the order of those rows."""
    names: list[str] = []
    seen = np.empty(0, np.uint64)
    waiting = pa.array([], pa.large_string())

    def write(texts: pa.Array) -> None:
        table = pa.table({"text": texts})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        names.append(f"{task}-{len(names):05}.arrow")
        scratch.write(names[-1], sink.getvalue())

    for batch in read_batches(fragments, [column], _BATCH_ROWS):
        texts = pc.unique(read_text(batch, column).drop_null())
        hashes = hash_ids(texts)
        is_new = ~np.isin(hashes, seen)
        seen = np.concatenate([seen, hashes[is_new]])
        waiting = pa.concat_arrays([waiting, texts.filter(pa.array(is_new))])
        while len(waiting) >= TEXTS_PER_FILE:
            write(waiting[:TEXTS_PER_FILE])
            waiting = waiting[TEXTS_PER_FILE:]
    if len(waiting):
        write(waiting)
    return names
