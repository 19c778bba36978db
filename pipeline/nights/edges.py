"""Compares tonight's edges with last night's, through a sample that both nights draw alike.

A night's nodes are in the order of their id hashes. So the first nodes, each with its first sources, are a random
sample that stays the same while the graph does, and is read from the first few shards alone.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from partitioning.formats.embeddings import write_part
from partitioning.formats.findings import EdgeFindings
from partitioning.formats.graph import ID_HASH, TIME, Edges, EdgeSet
from partitioning.formats.id_hashes import mix
from partitioning.formats.nights import EDGE_SAMPLE, Night
from partitioning.formats.times import visible_before
from partitioning.io import Folder

_NODES, _SOURCES, _SHARDS = 4096, 32, 8
_FEWEST = 30  # edges, below which a sample says nothing
_VALUES_AT_ONCE = 1 << 23
_ALL = np.iinfo(np.uint64).max


@dataclass(frozen=True)
class EdgeSample:
    """Some destinations, by their sorted id hashes, with the id hashes of their first distinct sources."""

    nodes: np.ndarray
    degrees: np.ndarray
    complete_to: np.ndarray  # for each, the hash up to which all its sources are here
    rows: np.ndarray  # for each edge, its destination's row
    sources: np.ndarray

    def write(self, folder: Folder, relation: str) -> None:
        sources = pa.ListArray.from_arrays(np.searchsorted(self.rows, np.arange(len(self.nodes) + 1)), self.sources)
        columns = {"node": self.nodes, "degree": self.degrees, "complete_to": self.complete_to, "sources": sources}
        write_part(folder, _file(relation), pa.table(columns))

    @classmethod
    def read(cls, night: Night | None, relation: str) -> Self | None:
        """Returns a night's sample, if it has one."""
        if not night or _file(relation) not in night.manifest.contents:
            return None
        *of_nodes, sources = (column.combine_chunks() for column in night.read(_file(relation)).columns)
        return cls(*(each.to_numpy() for each in (*of_nodes, sources.value_parent_indices(), sources.flatten())))


def _file(relation: str) -> str:
    return f"{EDGE_SAMPLE}/{relation}.parquet"


def edges_before(edge_set: EdgeSet, shards: Iterable[int], at: float | None) -> Iterator[Edges]:
    """Streams the edges of some shards, without any that are not yet visible `at` a time."""
    for shard in shards:
        for edges in edge_set.read(shard):
            if edge_set.timed and at is not None:
                yield edges.where(edges.edata[TIME] < visible_before(at, edge_set.delay))
            else:
                yield edges


def inspect_edges(edge_set: EdgeSet, at: float | None, out: Folder, last: Night | None) -> EdgeFindings:
    """Writes tonight's sample of a relation's edges before `at`, and returns how it differs from that of `last`."""
    near = [range(min(_SHARDS, len(each.shards))) for each in (edge_set.dst, edge_set.src)]
    nodes = edge_set.dst.read_column(ID_HASH, near[0]).to_numpy()[:_NODES]
    hashes = edge_set.src.read_column(ID_HASH, near[1]).to_numpy()
    degrees, pairs = np.zeros(len(nodes), np.int64), np.empty(0, np.int64)
    shards = [shard for shard in near[0] if edge_set.dst.offsets[shard] < len(nodes)]
    for edges in edges_before(edge_set, shards, at):
        degrees += np.diff(np.searchsorted(edges.dst, np.arange(len(nodes) + 1, dtype=np.int32)))
        near_edges = np.flatnonzero((edges.dst < len(nodes)) & (edges.src < len(hashes)))
        pairs = np.append(pairs, edges.dst[near_edges].astype(np.int64) << 32 | edges.src[near_edges])
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]  # they come sorted, so repeats are side by side
        pairs = pairs[np.arange(len(pairs)) - np.searchsorted(pairs, pairs >> 32 << 32) < _SOURCES]
    rows, src = pairs >> 32, pairs & (2**32 - 1)
    complete_to = np.full(
        len(nodes), _ALL if len(hashes) == edge_set.src.num_nodes else hashes.max(initial=0), np.uint64
    )
    full = np.flatnonzero(np.bincount(rows, minlength=len(nodes)) == _SOURCES)
    complete_to[full] = hashes[src[np.searchsorted(rows, full, "right") - 1]]
    (tonight := EdgeSample(nodes, degrees, complete_to, rows, hashes[src])).write(out, edge_set.relation)
    before = EdgeSample.read(last, edge_set.relation)
    return EdgeFindings(*_likeness(edge_set, rows, src), *(_changes(tonight, before) if before else (None, None)))


def _changes(tonight: EdgeSample, before: EdgeSample) -> tuple[float | None, float | None]:
    """Returns the turnover and the change of degrees, among the nodes that both samples have."""
    _, ours, theirs = np.intersect1d(tonight.nodes, before.nodes, assume_unique=True, return_indices=True)
    limits, edges = np.minimum(tonight.complete_to[ours], before.complete_to[theirs]), []
    for sample, common in ((tonight, ours), (before, theirs)):
        limit_of = np.zeros(len(sample.nodes), np.uint64)
        limit_of[common] = limits
        edges.append((mix(sample.nodes[sample.rows]) + sample.sources)[sample.sources <= limit_of[sample.rows]])
    turnover = 1 - len(np.intersect1d(*edges)) / fewer if (fewer := min(map(len, edges))) >= _FEWEST else None
    now, then = tonight.degrees[ours], before.degrees[theirs]
    if max(now.sum(), then.sum()) < _FEWEST:
        return turnover, None
    # Of the smaller graph's edges, those that the larger has no room for. So mere growth or loss changes nothing.
    return turnover, float(1 - np.minimum(now, then).sum() / fewer) if (fewer := min(now.sum(), then.sum())) else 1.0


def _likeness(edge_set: EdgeSet, dst: np.ndarray, src: np.ndarray) -> tuple[float | None, float]:
    """Returns the mean cosine between the standardised features of the edges' two ends, and its standard error."""
    width = edge_set.dst.num_features
    if edge_set.src is not edge_set.dst or not width or len(dst) < _FEWEST:
        return None, 0.0
    kept = np.argsort(src, kind="stable")[: max(_VALUES_AT_ONCE // width, _FEWEST)]
    nodes, places = np.unique(np.concatenate([dst[kept], src[kept]]), return_inverse=True)
    x = np.arcsinh(np.nan_to_num(edge_set.dst.take_features(nodes)))
    x = (x - x.mean(0)) / (np.sqrt(x.var(0) / (x != 0).mean(0).clip(min=1e-9)) + 1e-30)
    x /= np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-30)
    cosines = np.einsum("ij,ij->i", *(x[ends] for ends in np.split(places, 2)))
    # Edges that share a node are not independent.
    return float(cosines.mean()), float(cosines.std() / np.sqrt(min(len(np.unique(each[kept])) for each in (dst, src))))
