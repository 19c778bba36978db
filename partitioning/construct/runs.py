"""An external merge sort of edges, each packed as `dst << 32 | src`: sorted runs, then a merge for each shard.

Neither phase holds more than a fixed number of edges in memory, however many one node has. Repeats are merged, unless
they are events, which have a `TIE`. Those of one pair are then held together, and sorted by that.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from partitioning.construct.attributes import stored_columns
from partitioning.formats.graph import EDGES_PER_ROW_GROUP, SPLIT, SPLITS, TIE, TIME, TIMESTAMPS, WEIGHT, fewer_if_wide
from partitioning.io import Folder, handover
from partitioning.tables.clock import Sketch, sketch

EDGES_PER_RUN = 1 << 22
EDGES_PER_MERGE = 1 << 22
Run = dict[str, Any]  # a file, and [shard, first edge, end edge] for each shard that has edges in it
RunRange = tuple[str, int, int]  # a run's file, first edge, end edge
Packed = tuple[np.ndarray, np.ndarray | None]  # packed edges, and their attributes as a structured array
# How the attributes of repeated edges are merged. Weights add up in float64, where the order of the terms hardly ever
# shows. A pair that has a row for training is linked already, and so cannot be predicted.
_MERGED_BY: dict[str, np.ufunc] = {WEIGHT: np.add, SPLIT: np.minimum}
_PARQUET: dict[str, Any] = {
    "compression": "none",
    "use_dictionary": [SPLIT],
    "column_encoding": dict.fromkeys(["dst", "src"], "DELTA_BINARY_PACKED"),
    "write_statistics": False,
    "write_page_checksum": True,
}


def _joined(pieces: list[Packed]) -> Packed:
    data = [records for _, records in pieces if records is not None]
    return np.concatenate([edges for edges, _ in pieces]), np.concatenate(data) if data else None


def _sliced(packed: Packed, rows: slice) -> Packed:
    return packed[0][rows], None if packed[1] is None else packed[1][rows]


def _sorted(edges: np.ndarray, data: np.ndarray | None) -> Packed:
    if data is None:
        edges.sort()
        return edges, None
    order = np.argsort(edges)
    if _are_events(data.dtype):
        same = np.diff(edges[order]) == 0
        places = np.flatnonzero(np.append(same, False) | np.append(False, same))
        tied = order[places]
        keys = [data[name][tied] for name in (SPLIT, TIE) if name in (data.dtype.names or ())]
        order[places] = tied[np.lexsort((*keys, edges[tied]))]
    return edges[order], data[order]


def _are_events(dtype: np.dtype) -> bool:
    return TIE in (dtype.names or ())


def sort_and_merge(edges: np.ndarray, data: np.ndarray | None) -> Packed:
    """Sorts packed edges with their records, and merges repeats unless they are events. It may overwrite `edges`."""
    edges, data = _sorted(edges, data)
    new = np.concatenate([[True], edges[1:] != edges[:-1]])
    if not len(edges) or new.all() or (data is not None and _are_events(data.dtype)):
        return edges, data
    if data is None:
        return edges.compress(new), None
    firsts = np.flatnonzero(new)
    merged = data[firsts]
    for name in data.dtype.names or ():
        merged[name] = _MERGED_BY[name].reduceat(data[name], firsts)
    return edges[firsts], merged


class RunWriter:
    """Collects edges, and writes them as sorted runs. If they are `mirrored`, each is written in both directions."""

    def __init__(self, scratch: Folder, name: str, offsets: np.ndarray, mirrored: bool = False) -> None:
        self._mirrored = mirrored
        self._scratch = scratch
        self._name = name
        self._bounds = offsets.astype(np.int64) << 32
        self._edges = np.empty(EDGES_PER_RUN, np.int64)
        self._data: list[np.ndarray] = []
        self._filled = 0
        self._runs: list[Run] = []

    def add(self, dst: np.ndarray, src: np.ndarray, data: np.ndarray | None) -> None:
        if self._mirrored:
            lower = np.minimum(dst, src)
            src = np.maximum(dst, src)
            dst = lower
        most = EDGES_PER_RUN if data is None else fewer_if_wide(EDGES_PER_RUN, data.dtype)
        for start in range(0, len(dst), most):
            rows = slice(start, start + most)
            if self._filled + len(dst[rows]) > most:
                self._flush()
            place = self._edges[self._filled : self._filled + len(dst[rows])]
            np.left_shift(dst[rows], 32, out=place, dtype=np.int64)
            place |= src[rows]
            self._filled += len(place)
            if data is not None:
                self._data.append(data[rows])

    def finish(self) -> list[Run]:
        """Writes the last run, and returns all of them."""
        if self._filled:
            self._flush()
        return self._runs

    def _flush(self) -> None:
        edges, data = sort_and_merge(self._edges[: self._filled], np.concatenate(self._data) if self._data else None)
        self._write(edges, data)
        if self._mirrored:
            ends = edges.view(np.int32)
            sources = ends[::2].copy()
            ends[::2] = ends[1::2]
            ends[1::2] = sources
            self._write(*_sorted(edges, data))
        self._filled = 0
        self._data = []

    def _write(self, edges: np.ndarray, data: np.ndarray | None) -> None:
        name = f"{self._name}-{len(self._runs)}"
        self._scratch.write(name, edges)
        if data is not None:
            self._scratch.write(f"{name}.data", data)
        starts = np.searchsorted(edges, self._bounds)
        shards = np.flatnonzero(np.diff(starts))
        self._runs.append({"file": name, "ranges": np.stack([shards, starts[shards], starts[shards + 1]], 1).tolist()})


def ranges_by_shard(runs: list[Run], shards: int) -> list[list[RunRange]]:
    """Returns, for each shard, the ranges of the runs that belong to it."""
    ranges: list[list[RunRange]] = [[] for _ in range(shards)]
    for run in runs:
        for shard, start, stop in run["ranges"]:
            ranges[shard].append((run["file"], start, stop))
    return ranges


def _read(scratch: Folder, name: str, rows: range, dtype: np.dtype) -> np.ndarray:
    return np.frombuffer(scratch.read(name, dtype.itemsize * rows.start, dtype.itemsize * rows.stop), dtype)


def _to_the_end_of_a_pair(scratch: Folder, name: str, rows: range, rest: range) -> range:
    """Extends the first `rows` of the `rest` of a run, so that they end with all the edges of their last pair."""
    while len(rows) < len(rest):
        ahead = _read(scratch, name, rest[len(rows) - 1 :][:1024], np.dtype(np.int64))
        rows = rest[: len(rows) + int((ahead[1:] == ahead[0]).sum())]
        if ahead[-1] != ahead[0]:
            break
    return rows


def _merged(scratch: Folder, of_shard: list[RunRange], dtype: np.dtype) -> Iterator[Packed]:
    """Merges runs in rounds. Each round takes, from all runs, the edges that no unread edge can come before."""
    per_run = max(fewer_if_wide(EDGES_PER_MERGE, dtype) // max(len(of_shard), 1), 1024)
    unread = {name: range(start, stop) for name, start, stop in of_shard}
    held: dict[str, Packed] = {}
    while unread or held:
        for name, rest in list(unread.items()):
            have = len(held[name][0]) if name in held else 0
            if have <= per_run // 2:
                rows = rest[: per_run - have]
                rows = _to_the_end_of_a_pair(scratch, name, rows, rest) if _are_events(dtype) else rows
                data = _read(scratch, f"{name}.data", rows, dtype) if dtype.names else None
                more = _read(scratch, name, rows, np.dtype(np.int64)), data
                held[name] = _joined([held[name], more]) if have else more
                unread[name] = rest[len(more[0]) :]
                if not unread[name]:
                    del unread[name]
        safe = min((held[name][0][-1] for name in unread), default=np.iinfo(np.int64).max)
        cuts = {name: int(np.searchsorted(edges, safe, "right")) for name, (edges, _) in held.items()}
        taken = _joined([_sliced(held[name], slice(cut)) for name, cut in cuts.items()])
        held = {name: _sliced(held[name], slice(cut, None)) for name, cut in cuts.items() if cut < len(held[name][0])}
        yield sort_and_merge(*taken)


def _in_row_groups(rounds: Iterator[Packed], size: int) -> Iterator[Packed]:
    """Regroups edges into equal row groups, so that a file's bytes do not depend on how the work was divided."""
    rest: Packed | None = None
    for packed in rounds:
        rest = packed if rest is None else _joined([rest, packed])
        while len(rest[0]) >= size:
            yield _sliced(rest, slice(size))
            rest = _sliced(rest, slice(size, None))
    if rest is not None and len(rest[0]):
        yield rest


class EdgeShard(NamedTuple):
    """One file of edges that is to be written."""

    file: str
    ranges: list[RunRange]
    attributes: np.dtype
    part: range  # the nodes of the sources' type that are in this shard's part


@contextlib.contextmanager
def _writing_edges(out: Folder, shard: EdgeShard) -> Iterator[Callable[[list[Any]], None]]:
    """Yields a function that writes the columns of one row group. All of them are handed over, if there is room."""
    attributes = [(name, column.type) for name, column in stored_columns(np.empty(0, shard.attributes)).items()]
    fields = [("dst", pa.int32()), ("src", pa.int32()), *attributes]
    schema = pa.schema([pa.field(name, kind, nullable=False) for name, kind in fields])
    most_bytes = (8 + shard.attributes.itemsize) * sum(stop - start for _, start, stop in shard.ranges)
    keeps = handover.has_room(most_bytes)
    kept: list[pa.RecordBatch] = []

    def write(columns: list[Any]) -> None:
        batch = pa.record_batch(columns, schema=schema)
        writer.write_batch(batch, len(batch))
        if keeps:
            kept.append(batch.set_column(0, "dst", pc.run_end_encode(batch["dst"])))

    with out.writing(shard.file) as path, pq.ParquetWriter(path, schema, **_PARQUET) as writer:
        yield write
    if kept:
        handover.offer(out.recorded(shard.file)["sha256"], kept, sum(batch.nbytes for batch in kept))


def merge_edges(_name: str, scratch: Folder, out: Folder, nodes: range, shards: dict[str, EdgeShard]) -> dict[str, Any]:
    """The task that writes the in-edges of one shard's `nodes`, a file for each relation, and returns their counts."""
    degrees = np.zeros(len(nodes), np.int64)
    cut = 0
    firsts = np.arange(nodes.start, nodes.stop + 1, dtype=np.int64) << 32
    splits = {name: np.zeros(len(SPLITS), np.int64) for name in shards}
    times: dict[str, list[Sketch]] = {}
    dates: dict[str, list[Sketch]] = {}
    for name, shard in shards.items():
        with _writing_edges(out, shard) as write:
            size = fewer_if_wide(EDGES_PER_ROW_GROUP, shard.attributes)
            for edges, data in _in_row_groups(_merged(scratch, shard.ranges, shard.attributes), size):
                edata = {} if data is None else stored_columns(data)
                src = edges.astype(np.int32)
                dst = edges.view(np.int32)[1::2].copy()
                write([dst, src, *edata.values()])
                degrees += np.diff(np.searchsorted(edges, firsts))
                cut += int(np.count_nonzero((src < shard.part.start) | (src >= shard.part.stop)))
                splits[name] += np.bincount(edata[SPLIT], minlength=len(SPLITS)) if SPLIT in edata else [len(src), 0, 0]
                if data is not None and TIME in edata:
                    times.setdefault(name, []).extend(sketch(data[TIME]))
                if data is not None and TIMESTAMPS in edata:
                    for column, values in enumerate(data[TIMESTAMPS].T):
                        dates.setdefault(f"{name} {column}", []).extend(sketch(values))
    return {
        "edges": int(degrees.sum()),
        "cut": cut,
        "isolated": int((degrees == 0).sum()),
        "max_degree": int(degrees.max(initial=0)),
        "edges_by_relation": {name: int(counts.sum()) for name, counts in splits.items()},
        "edge_splits": {name: counts.tolist() for name, counts in splits.items()},
        "edge_times": times,
        "edge_dates": dates,
    }
