"""A shuffle through storage, as in MapReduce: tasks scatter rows over buckets, and others each collect one bucket.

If every file had a block for every bucket, the blocks would grow with the square of the data. So with many buckets the
rows take several passes, each of which splits a range of buckets into a few narrower ones.
"""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.io import Folder
from partitioning.io.tasks import StageRunner

ShuffleFile = dict[str, Any]  # a file, and its blocks: {range of buckets: [first byte, end byte, rows]}
ShuffleBlock = tuple[str, int, int, int]  # a file, first byte, end byte, rows
BUCKET = "bucket"
SPILL_BYTES = 48 << 20
MOST_BLOCKS = 128  # in one file
_FILES_PER_TASK = 4  # of a later pass


def _widths(buckets: int) -> list[int]:
    """Returns how many buckets a block covers in each pass. In the last it is one."""
    passes = next(count for count in itertools.count(1) if MOST_BLOCKS**count >= buckets)
    fanout = math.ceil(buckets ** (1 / passes))
    return [fanout**later for later in reversed(range(passes))]


def scatter(scratch: Folder, name: str, tables: Iterable[pa.Table], buckets: int) -> list[ShuffleFile]:
    """Writes rows grouped by their `bucket` column, in files of bounded size, and returns where the groups lie."""
    return _scatter(scratch, name, tables, _widths(buckets)[0])


def _scatter(scratch: Folder, name: str, tables: Iterable[pa.Table], width: int) -> list[ShuffleFile]:
    files: list[ShuffleFile] = []
    held: list[pa.Table] = []
    size = 0
    for table in tables:
        held.append(table)
        size += table.get_total_buffer_size()
        if size >= SPILL_BYTES:
            files.append(_write_file(scratch, f"{name}-{len(files)}", held, width))
            held = []
            size = 0
    if held:
        files.append(_write_file(scratch, f"{name}-{len(files)}", held, width))
    return files


def _write_file(scratch: Folder, name: str, held: list[pa.Table], width: int) -> ShuffleFile:
    table = pa.concat_tables(held).combine_chunks()
    held.clear()
    buckets = table[BUCKET].to_numpy() // width
    table = table if width > 1 else table.drop_columns(BUCKET)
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


def by_bucket(
    stages: StageRunner, stage: str, results: list[list[ShuffleFile]], buckets: int
) -> list[list[ShuffleBlock]]:
    """Runs any further passes on what the `scatter` tasks of `stage` returned, and returns each bucket's blocks."""
    for number, width in enumerate(_widths(buckets)[1:], 2):
        tasks = [(stages.scratch, some, width) for blocks in _grouped(results).values() for some in _batches(blocks)]
        results = stages.run(f"{stage} pass {number}", _scatter_again, tasks)
    blocks = _grouped(results)
    return [blocks[bucket] for bucket in range(buckets)]


def _grouped(results: list[list[ShuffleFile]]) -> dict[int, list[ShuffleBlock]]:
    blocks = collections.defaultdict(list)
    for spill in itertools.chain.from_iterable(results):
        for bucket, (start, stop, rows) in spill["buckets"].items():
            blocks[int(bucket)].append((spill["file"], start, stop, rows))
    return blocks


def _batches(blocks: list[ShuffleBlock]) -> list[list[ShuffleBlock]]:
    """Groups blocks into the inputs of tasks."""
    ends = np.cumsum([stop - start for _, start, stop, _ in blocks]) // (_FILES_PER_TASK * SPILL_BYTES)
    bounds = [0, *np.flatnonzero(np.diff(ends)) + 1, len(blocks)]
    return [blocks[start:stop] for start, stop in itertools.pairwise(bounds)]


def _scatter_again(name: str, scratch: Folder, blocks: list[ShuffleBlock], width: int) -> list[ShuffleFile]:
    return _scatter(scratch, name, collect(scratch, blocks), width)


def collect(scratch: Folder, blocks: list[ShuffleBlock]) -> Iterator[pa.Table]:
    """Reads the rows of one bucket."""
    for name, start, stop, _ in blocks:
        yield pa.ipc.open_stream(scratch.read(name, start, stop)).read_all()
