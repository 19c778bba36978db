"""A shuffle through storage: each task scatters its rows over buckets, and another collects one bucket from all."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.storage import Folder

Spill = dict[str, Any]  # a file, and its buckets: {bucket: [first byte, end byte, rows]}
Slice = tuple[str, int, int, int]  # a file, first byte, end byte, rows
BUCKET = "bucket"
SPILL_BYTES = 48 << 20


def scatter(scratch: Folder, name: str, tables: Iterable[pa.Table]) -> list[Spill]:
    """Writes rows grouped by their `bucket` column, in files of bounded size."""
    spills: list[Spill] = []
    held: list[pa.Table] = []
    for table in tables:
        held.append(table)
        if sum(table.nbytes for table in held) >= SPILL_BYTES:
            spills.append(_spill(scratch, f"{name}-{len(spills)}", held))
            held = []
    if held:
        spills.append(_spill(scratch, f"{name}-{len(spills)}", held))
    return spills


def _spill(scratch: Folder, name: str, held: list[pa.Table]) -> Spill:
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


def by_bucket(results: list[list[Spill]], buckets: int) -> list[list[Slice]]:
    slices: list[list[Slice]] = [[] for _ in range(buckets)]
    for spills in results:
        for spill in spills:
            for bucket, (start, stop, rows) in spill["buckets"].items():
                slices[int(bucket)].append((spill["file"], start, stop, rows))
    return slices


def collect(scratch: Folder, slices: list[Slice]) -> Iterator[pa.Table]:
    for name, start, stop, _ in slices:
        yield pa.ipc.open_stream(scratch.read(name, start, stop)).read_all()
