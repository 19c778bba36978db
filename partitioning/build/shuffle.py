"""A shuffle through storage, as in MapReduce: tasks scatter rows over buckets, and others each collect one bucket."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.io import Folder

ShuffleFile = dict[str, Any]  # a file, and its buckets: {bucket: [first byte, end byte, rows]}
ShuffleBlock = tuple[str, int, int, int]  # a file, first byte, end byte, rows
BUCKET = "bucket"
SPILL_BYTES = 48 << 20


def scatter(scratch: Folder, name: str, tables: Iterable[pa.Table]) -> list[ShuffleFile]:
    """Writes rows grouped by their `bucket` column, in files of bounded size, and returns where each bucket lies."""
    files: list[ShuffleFile] = []
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        held.append(table)
        if (size := size + table.get_total_buffer_size()) >= SPILL_BYTES:
            files.append(_write_file(scratch, f"{name}-{len(files)}", held))
            held, size = [], 0
    if held:
        files.append(_write_file(scratch, f"{name}-{len(files)}", held))
    return files


def _write_file(scratch: Folder, name: str, held: list[pa.Table]) -> ShuffleFile:
    table = pa.concat_tables(held).combine_chunks()
    held.clear()
    buckets = table[BUCKET].to_numpy()
    table = table.drop_columns(BUCKET)
    order = np.argsort(buckets, kind="stable")
    filled, starts = np.unique(buckets[order], return_index=True)
    places = {}
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with scratch.writing(name) as path, pa.OSFile(str(path), "wb") as file:
        for bucket, rows in zip(filled, np.split(order, starts[1:]), strict=False):
            start = file.tell()
            with pa.ipc.new_stream(file, table.schema, options=options) as writer:
                writer.write_table(table.take(rows))
            places[str(bucket)] = [start, file.tell(), len(rows)]
    return {"file": name, "buckets": places}


def by_bucket(results: list[list[ShuffleFile]], buckets: int) -> list[list[ShuffleBlock]]:
    """Regroups what all `scatter` tasks returned into the byte ranges of each bucket."""
    blocks: list[list[ShuffleBlock]] = [[] for _ in range(buckets)]
    for files in results:
        for spill in files:
            for bucket, (start, stop, rows) in spill["buckets"].items():
                blocks[int(bucket)].append((spill["file"], start, stop, rows))
    return blocks


def collect(scratch: Folder, blocks: list[ShuffleBlock]) -> Iterator[pa.Table]:
    """Reads the rows of one bucket."""
    for name, start, stop, _ in blocks:
        yield pa.ipc.open_stream(scratch.read(name, start, stop)).read_all()
