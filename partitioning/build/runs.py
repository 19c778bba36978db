"""An external merge sort of edges, each packed as `dst << 32 | src`: sorted runs, then a merge for each shard.

Neither phase holds more than a fixed number of edges in memory, however many one node has.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from partitioning.formats.graph import EDGES_PER_ROW_GROUP, SPLIT, SPLITS, WEIGHT
from partitioning.io import Folder

EDGES_PER_RUN = 1 << 22
EDGES_PER_MERGE = 1 << 22
Run = dict[str, Any]  # a file, and [shard, first edge, end edge] for each shard that has edges in it
RunRange = tuple[str, int, int]  # a run's file, first edge, end edge
Packed = tuple[np.ndarray, np.ndarray | None]  # packed edges, and their attributes as a structured array
# How the attributes of repeated edges are merged. Weights add up in float64, where the order of the terms hardly ever
# shows. A pair that has a row for training is linked already, and so cannot be predicted.
_MERGED_BY: dict[str, np.ufunc] = {WEIGHT: np.add, SPLIT: np.minimum}
_STORED = {WEIGHT: pa.float32(), SPLIT: pa.int8()}
_PARQUET: dict[str, Any] = {
    "compression": "none",
    "use_dictionary": [SPLIT],
    "column_encoding": dict.fromkeys(["dst", "src"], "DELTA_BINARY_PACKED"),
    "write_statistics": False,
    "write_page_checksum": True,
}


def _joined(pieces: list[Packed]) -> Packed:
    data = [each for _, each in pieces if each is not None]
    return np.concatenate([edges for edges, _ in pieces]), np.concatenate(data) if data else None


def _sliced(packed: Packed, rows: slice) -> Packed:
    return packed[0][rows], None if packed[1] is None else packed[1][rows]


def _sorted(edges: np.ndarray, data: np.ndarray | None) -> Packed:
    if data is None:
        edges.sort()
        return edges, None
    order = np.argsort(edges)
    return edges[order], data[order]


def _distinct(edges: np.ndarray, data: np.ndarray | None) -> Packed:
    """Sorts edges, and merges repeats."""
    edges, data = _sorted(edges, data)
    new = np.concatenate([[True], edges[1:] != edges[:-1]])
    if not len(edges) or new.all():
        return edges, data
    if data is None:
        return edges.compress(new), None
    merged = data[firsts := np.flatnonzero(new)]
    for name in data.dtype.names or ():
        merged[name] = _MERGED_BY[name].reduceat(data[name], firsts)
    return edges[firsts], merged


class RunWriter:
    """Collects edges, and writes them as sorted runs. If they are `mirrored`, each is written in both directions."""

    def __init__(self, scratch: Folder, name: str, offsets: np.ndarray, mirrored: bool = False) -> None:
        self._mirrored = mirrored
        self._scratch, self._name, self._bounds = scratch, name, offsets.astype(np.int64) << 32
        self._edges = np.empty(EDGES_PER_RUN, np.int64)
        self._data: list[np.ndarray] = []
        self._filled = 0
        self._runs: list[Run] = []

    def add(self, dst: np.ndarray, src: np.ndarray, data: np.ndarray | None) -> None:
        if self._mirrored:
            dst, src = np.minimum(dst, src), np.maximum(dst, src)
        for start in range(0, len(dst), EDGES_PER_RUN):
            rows = slice(start, start + EDGES_PER_RUN)
            if self._filled + len(dst[rows]) > EDGES_PER_RUN:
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
        edges, data = _distinct(self._edges[: self._filled], np.concatenate(self._data) if self._data else None)
        self._write(edges, data)
        if self._mirrored:
            ends = edges.view(np.int32)
            ends[::2], ends[1::2] = ends[1::2], ends[::2].copy()
            self._write(*_sorted(edges, data))
        self._filled, self._data = 0, []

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


def _merged(scratch: Folder, of_shard: list[RunRange], dtype: np.dtype) -> Iterator[Packed]:
    """Merges runs in rounds. Each round takes, from all runs, the edges that no unread edge can come before."""
    per_run = max(EDGES_PER_MERGE // max(len(of_shard), 1), 1024)
    unread = {name: range(start, stop) for name, start, stop in of_shard}
    held: dict[str, Packed] = {}
    while unread or held:
        for name, rest in list(unread.items()):
            if (have := len(held[name][0]) if name in held else 0) <= per_run // 2:
                rows = rest[: per_run - have]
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
        yield _distinct(*taken)


def _in_row_groups(rounds: Iterator[Packed]) -> Iterator[Packed]:
    """Regroups edges into equal row groups, so that a file's bytes do not depend on how the work was divided."""
    rest: Packed | None = None
    for packed in rounds:
        rest = packed if rest is None else _joined([rest, packed])
        while len(rest[0]) >= EDGES_PER_ROW_GROUP:
            yield _sliced(rest, slice(EDGES_PER_ROW_GROUP))
            rest = _sliced(rest, slice(EDGES_PER_ROW_GROUP, None))
    if rest is not None and len(rest[0]):
        yield rest


class EdgeShard(NamedTuple):
    """One file of edges that is to be written."""

    file: str
    ranges: list[RunRange]
    attributes: np.dtype
    part: range  # the nodes of the sources' type that are in this shard's part


def merge_edges(_name: str, scratch: Folder, out: Folder, nodes: range, shards: dict[str, EdgeShard]) -> dict[str, Any]:
    """The task that writes the in-edges of one shard's `nodes`, a file for each relation, and returns their counts."""
    degrees, cut = np.zeros(len(nodes), np.int64), 0
    firsts = np.arange(nodes.start, nodes.stop + 1, dtype=np.int64) << 32
    splits = {name: np.zeros(len(SPLITS), np.int64) for name in shards}
    for name, shard in shards.items():
        fields = [("dst", pa.int32()), ("src", pa.int32())] + [
            (each, _STORED[each]) for each in shard.attributes.names or ()
        ]
        schema = pa.schema([pa.field(*each, nullable=False) for each in fields])
        with out.writing(shard.file) as path, pq.ParquetWriter(path, schema, **_PARQUET) as writer:
            for edges, data in _in_row_groups(_merged(scratch, shard.ranges, shard.attributes)):
                src, edata = edges.astype(np.int32), {} if data is None else _stored_columns(data)
                columns = [(edges >> 32).astype(np.int32), src, *edata.values()]
                writer.write_table(pa.table(columns, schema=schema), EDGES_PER_ROW_GROUP)
                degrees += np.diff(np.searchsorted(edges, firsts))
                cut += int(np.count_nonzero((src < shard.part.start) | (src >= shard.part.stop)))
                splits[name] += np.bincount(edata[SPLIT], minlength=len(SPLITS)) if SPLIT in edata else [len(src), 0, 0]
    return {
        "edges": int(degrees.sum()),
        "cut": cut,
        "isolated": int((degrees == 0).sum()),
        "max_degree": int(degrees.max(initial=0)),
        "edges_by_relation": {name: int(counts.sum()) for name, counts in splits.items()},
        "edge_splits": {name: counts.tolist() for name, counts in splits.items()},
    }


def _stored_columns(data: np.ndarray) -> dict[str, np.ndarray]:
    columns = {name: np.ascontiguousarray(data[name]) for name in data.dtype.names or ()}
    if WEIGHT in columns:
        columns[WEIGHT] = columns[WEIGHT].clip(max=np.finfo(np.float32).max).astype(np.float32)
    return columns
