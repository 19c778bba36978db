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
from partitioning.formats.layout import edge_sample_file
from partitioning.formats.nights import Night
from partitioning.formats.times import visible_before
from partitioning.io import Folder

_NODES = 4096  # in the sample
_SOURCES = 32  # of each node, at most
_SHARDS = 8  # that are read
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
        write_part(folder, edge_sample_file(relation), pa.table(columns))

    @classmethod
    def read(cls, night: Night | None, relation: str) -> Self | None:
        """Returns a night's sample, if it has one."""
        if not night or edge_sample_file(relation) not in night.manifest.contents:
            return None
        table = night.read(edge_sample_file(relation))
        sources = table["sources"].combine_chunks()
        return cls(
            nodes=table["node"].to_numpy(),
            degrees=table["degree"].to_numpy(),
            complete_to=table["complete_to"].to_numpy(),
            rows=sources.value_parent_indices().to_numpy(),
            sources=sources.flatten().to_numpy(),
        )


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
    tonight, sources = _sample(edge_set, at)
    tonight.write(out, edge_set.relation)
    likeness, likeness_error = _likeness(edge_set, tonight.rows, sources)
    before = EdgeSample.read(last, edge_set.relation)
    if before is None:
        return EdgeFindings(likeness, likeness_error)
    _, ours, theirs = np.intersect1d(tonight.nodes, before.nodes, assume_unique=True, return_indices=True)
    turnover = _turnover(tonight, ours, before, theirs)
    degree_change = _degree_change(tonight.degrees[ours], before.degrees[theirs])
    return EdgeFindings(likeness, likeness_error, turnover, degree_change)


def _sample(edge_set: EdgeSet, at: float | None) -> tuple[EdgeSample, np.ndarray]:
    """Returns tonight's sample, and the node number of each of its edges' sources."""
    dst_shards = range(min(_SHARDS, len(edge_set.dst.shards)))
    src_shards = range(min(_SHARDS, len(edge_set.src.shards)))
    nodes = edge_set.dst.read_column(ID_HASH, dst_shards).to_numpy()[:_NODES]
    src_hashes = edge_set.src.read_column(ID_HASH, src_shards).to_numpy()

    degrees = np.zeros(len(nodes), np.int64)
    pairs = np.empty(0, np.int64)  # the destination is in the upper 32 bits, and the source in the lower
    shards = [shard for shard in dst_shards if edge_set.dst.offsets[shard] < len(nodes)]
    for edges in edges_before(edge_set, shards, at):
        degrees += np.diff(np.searchsorted(edges.dst, np.arange(len(nodes) + 1, dtype=np.int32)))
        inside = np.flatnonzero((edges.dst < len(nodes)) & (edges.src < len(src_hashes)))
        pairs = np.append(pairs, edges.dst[inside].astype(np.int64) << 32 | edges.src[inside])
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]  # they come sorted, so repeats are side by side
        first_of_destination = np.searchsorted(pairs, pairs >> 32 << 32)
        pairs = pairs[np.arange(len(pairs)) - first_of_destination < _SOURCES]
    rows = pairs >> 32
    sources = pairs & (2**32 - 1)

    has_all_sources = len(src_hashes) == edge_set.src.num_nodes
    complete_to = np.full(len(nodes), _ALL if has_all_sources else src_hashes.max(initial=0), np.uint64)
    full_rows = np.flatnonzero(np.bincount(rows, minlength=len(nodes)) == _SOURCES)
    last_edges = np.searchsorted(rows, full_rows, "right") - 1
    complete_to[full_rows] = src_hashes[sources[last_edges]]
    return EdgeSample(nodes, degrees, complete_to, rows, src_hashes[sources]), sources


def _turnover(tonight: EdgeSample, ours: np.ndarray, before: EdgeSample, theirs: np.ndarray) -> float | None:
    """Returns the share of the smaller sample's edges that the other lacks.

    `ours` and `theirs` are the rows of the nodes that both samples have.
    """
    limits = np.minimum(tonight.complete_to[ours], before.complete_to[theirs])
    now = _edge_hashes(tonight, ours, limits)
    then = _edge_hashes(before, theirs, limits)
    fewer = min(len(now), len(then))
    if fewer < _FEWEST:
        return None
    return 1 - len(np.intersect1d(now, then)) / fewer


def _edge_hashes(sample: EdgeSample, rows: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Returns a hash of each edge into some rows, up to each row's limit on the hashes of its sources."""
    limit_of_row = np.zeros(len(sample.nodes), np.uint64)
    limit_of_row[rows] = limits
    hashes: np.ndarray = mix(sample.nodes[sample.rows]) + sample.sources
    return hashes[sample.sources <= limit_of_row[sample.rows]]


def _degree_change(now: np.ndarray, then: np.ndarray) -> float | None:
    """Returns the share of the smaller graph's edges that the larger has no room for. Growth or loss alone gives 0."""
    if max(now.sum(), then.sum()) < _FEWEST:
        return None
    fewer = min(now.sum(), then.sum())
    if not fewer:
        return 1.0
    return float(1 - np.minimum(now, then).sum() / fewer)


def _likeness(edge_set: EdgeSet, dst: np.ndarray, src: np.ndarray) -> tuple[float | None, float]:
    """Returns the mean cosine between the standardised features of the edges' two ends, and its standard error."""
    width = edge_set.dst.num_features
    if edge_set.src is not edge_set.dst or not width or len(dst) < _FEWEST:
        return None, 0.0
    kept = np.argsort(src, kind="stable")[: max(_VALUES_AT_ONCE // width, _FEWEST)]
    dst = dst[kept]
    src = src[kept]
    nodes, places = np.unique(np.concatenate([dst, src]), return_inverse=True)
    x = np.arcsinh(np.nan_to_num(edge_set.dst.take_features(nodes)))
    share_nonzero = (x != 0).mean(0).clip(min=1e-9)
    x = (x - x.mean(0)) / (np.sqrt(x.var(0) / share_nonzero) + 1e-30)
    x /= np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-30)
    dst_places, src_places = np.split(places, 2)
    cosines = np.einsum("ij,ij->i", x[dst_places], x[src_places])
    independent_edges = min(len(np.unique(dst)), len(np.unique(src)))  # those that share a node are not
    return float(cosines.mean()), float(cosines.std() / np.sqrt(independent_edges))
