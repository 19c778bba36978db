"""One relation as a recommender knows it at one time: who has had what, how often and how recently.

Its lists are mapped from the machine's cache, and are read a bounded number of edges at a time.

Shapes: P pairs of a node and a partner, N all destinations, H the half-lives.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import FEATURES, TIME, EdgeSet, Graph
from partitioning.formats.time_units import to_seconds
from partitioning.io import track
from pipeline import kernels
from pipeline.runtime.ragged import Ragged, entries_of_rows
from pipeline.runtime.times import converted
from pipeline.stores import HOST, Adjacency, Cache, View, release
from pipeline.stores.cache import Chunks
from pipeline.stores.cached_edges import load_both_directions

HALF_LIVES = (1 / 64, 1 / 16, 1 / 4, math.inf)  # in spans: for a year, about a week, three weeks, a quarter, for ever
RECENT = 2  # the one by which a node's partners are weighed
MIN_REPEAT_SHARE = 0.02  # of the edges. From there on, pairs are taken to recur.
MOST_PARTNERS = 256  # of a source, that count toward co-occurrence
_MOST_SOURCES = 1024  # of a destination, likewise
_LIST_LENGTH = 100
_EDGES_AT_ONCE = 1 << 18
_NODES_AT_ONCE = 1 << 13
_SAMPLED_TIMES = 1 << 16
_FAINTEST = 1e-6  # of an edge's weight, however old it is


@dataclass(frozen=True)
class Pairs:
    """The distinct partners of some nodes, each with the sums of its edges. Without times, all ages are 0."""

    partners: Ragged  # sorted, with the counts of the half-life `RECENT` as values
    counts: Tensor  # [P, H]: the edges, each of which counts half as much after a half-life
    ages: Tensor  # [P, 2]: of the first edge and the last, in spans
    repeats: Tensor  # [P]: the edges after the first, and with times those of a later time


class Interactions:
    """The edges of a relation that a view shows.

    Args:
        graph: The stored graph.
        edge_set: The relation, from its sources to its destinations.
        view: Which edges are known.
        cache: This machine's cache.
        span: The unit of ages, if a model has fixed that. By default it is twice the median age of the edges.
    """

    def __init__(self, graph: Graph, edge_set: EdgeSet, view: View, cache: Cache, span: float | None = None) -> None:
        self.edge_set = edge_set
        self.out_edges, self.in_edges = load_both_directions(graph, edge_set, view, cache)
        self._relation = graph.manifest.relations[edge_set.relation]
        self._unit = graph.manifest.timeline.unit if graph.manifest.timeline else None
        self._cache = cache
        self._now = 0.0
        self.span = span or 1.0
        if edge_set.timed and len(self.in_edges.indices):
            # Ages count from the last edge, so that a late export does not make every customer look lapsed.
            times = self.in_edges.edata[TIME]
            self._now = float(converted(to_seconds, times.max()[None], self._unit))
            ages = self._now - converted(to_seconds, times[:: math.ceil(len(times) / _SAMPLED_TIMES)], self._unit)
            self.span = span or 2 * float(ages.median()) or float(ages.max()) or 1.0
            release(times)
        self._cache_key = [edge_set.type, edge_set.fingerprint, view.cache_key(edge_set), self.span]

    def of_sources(self, nodes: Tensor) -> Pairs:
        """Returns the destinations that some sources have had. The node -1 has none."""
        return self._pairs(self.out_edges, nodes)

    def source_degrees(self, nodes: Tensor) -> Tensor:
        """Returns the number of edges of some sources, and 0 for the node -1."""
        return self.out_edges.count_visible(nodes.clamp(min=0), None) * (nodes >= 0)

    def _pairs(self, edges: Adjacency, nodes: Tensor) -> Pairs:
        known = (nodes >= 0).nonzero().flatten()
        positions, degrees = entries_of_rows(edges.indptr, nodes[known])
        rows = known.repeat_interleave(degrees)
        if self._relation.quantity_place is not None:  # a return is no purchase
            is_return = edges.edata[FEATURES][positions, self._relation.quantity_place] < 0
            positions = positions[~is_return]
            rows = rows[~is_return]
        keys, pair_of_edge = (rows << 32 | edges.indices[positions]).unique(return_inverse=True)
        ages = torch.zeros(len(positions))
        if self.edge_set.timed:
            ages = ((self._now - converted(to_seconds, edges.edata[TIME][positions], self._unit)) / self.span).float()
            ages = ages.clamp(min=0)  # a request to a server may bring later edges
        weights = (-ages[:, None] / torch.tensor(HALF_LIVES)).exp2().clamp(min=_FAINTEST)
        counts = torch.zeros(len(keys), len(HALF_LIVES)).index_add_(0, pair_of_edge, weights)
        first = torch.zeros(len(keys)).scatter_reduce_(0, pair_of_edge, ages, "amax", include_self=False)
        last = torch.zeros(len(keys)).scatter_reduce_(0, pair_of_edge, ages, "amin", include_self=False)
        repeats = counts[:, -1] - 1
        if self.edge_set.timed:
            repeats = torch.zeros(len(keys)).index_add_(0, pair_of_edge, (ages < first[pair_of_edge]).float())
        partners = Ragged.from_keys(keys, len(nodes), counts[:, RECENT].contiguous())
        return Pairs(partners, counts, torch.stack([first, last], 1), repeats)

    def _all_pairs(self, edges: Adjacency, activity: str) -> Iterator[tuple[Tensor, Pairs]]:
        """Yields all nodes of one end, some at a time, with their pairs."""
        chunks = list(chunks_by_edges(edges.degrees(), _NODES_AT_ONCE))
        for chunk in track(chunks, activity, len(chunks)):
            nodes = torch.arange(chunk.start, chunk.stop)
            yield nodes, self._pairs(edges, nodes)
            for values in (edges.indices, *edges.edata.values()):
                release(values[int(edges.indptr[chunk.start]) : int(edges.indptr[chunk.stop])])

    @cached_property
    def of_destinations(self) -> dict[str, Tensor]:
        """Each destination's "counts" [N, H] of edges, its "repeats" among those, and its distinct "sources"."""

        def build() -> Chunks:
            for nodes, pairs in self._all_pairs(self.in_edges, "popularity"):
                rows = pairs.partners.rows()
                yield {
                    "counts": torch.zeros(len(nodes), len(HALF_LIVES)).index_add_(0, rows, pairs.counts).numpy(),
                    "repeats": torch.zeros(len(nodes)).index_add_(0, rows, pairs.repeats).numpy(),
                    "sources": pairs.partners.counts().float().numpy(),
                }

        return self._cache.get(["popularity", *self._cache_key], 24 * self.in_edges.num_nodes, build)

    @cached_property
    def repeat_share(self) -> float:
        """The share of the edges, or of the rows that they were made from, that repeat an earlier pair."""
        if self._relation.undirected and not self.edge_set.timed:  # many tables list such an edge in both directions
            return 0.0
        repeats = float(self.of_destinations["repeats"].double().sum()) / max(len(self.in_edges.indices), 1)
        if self.edge_set.repeats:
            return repeats
        duplicates = self._relation.dropped["duplicate"]
        return duplicates / max(duplicates + self.edge_set.num_edges, 1)

    @cached_property
    def cooccurrence(self) -> Ragged:
        """For each destination i, the others j that are most alike in who has had them.

        Their likeness is the sum, over the sources u of both, of 1 / partners(u), divided by the square root of
        sources(i) * sources(j). That is a cosine in which a source who has had everything says little.
        """
        num_nodes = self.in_edges.num_nodes
        scales = self.of_destinations["sources"].clamp(min=1).rsqrt()

        def source_lists() -> Iterator[Ragged]:
            for _, pairs in self._all_pairs(self.out_edges, "histories"):
                kept = pairs.partners.largest(MOST_PARTNERS)
                yield replace(kept, values=scales[kept.indices] / pairs.partners.counts()[kept.rows()])

        def destination_lists() -> Iterator[Ragged]:
            everything = torch.ones(num_nodes, dtype=torch.bool)
            for nodes, pairs in self._all_pairs(self.in_edges, "co-occurrence"):
                kept = pairs.partners.largest(_MOST_SOURCES)
                factors = scales[nodes] * pairs.partners.counts() / kept.counts().clamp(min=1)
                kept = replace(kept, values=factors[kept.rows()])
                itself = Ragged(torch.arange(len(nodes) + 1), nodes, torch.ones(len(nodes)))
                values, others = kernels.on(HOST).top_of_product(kept, of_sources, itself, everything, _LIST_LENGTH)
                is_found = others >= 0
                yield Ragged.from_counts(is_found.sum(1), others[is_found], values[is_found])

        of_sources = self._cached("histories", 8 * len(self.out_edges.indices), source_lists)
        return self._cached("co-occurrence", 8 * _LIST_LENGTH * num_nodes, destination_lists)

    def _cached(self, name: str, size: int, pieces: Callable[[], Iterator[Ragged]]) -> Ragged:
        def build() -> Chunks:
            yield {"indptr": np.zeros(1, np.int64)}
            total = 0
            for piece in pieces():
                yield {
                    "indptr": (total + piece.indptr[1:]).numpy(),
                    "indices": piece.indices.int().numpy(),
                    "values": piece.values.numpy(),
                }
                total += len(piece.indices)

        return Ragged(**self._cache.get([name, *self._cache_key], size, build))


def chunks_by_edges(degrees: Tensor, most_nodes: int) -> Iterator[slice]:
    """Cuts a list of nodes into ranges with a bounded number of edges. A node with more than that is alone in one."""
    ends = degrees.cumsum(0)
    start = 0
    while start < len(degrees):
        limit = ends[start] - degrees[start] + _EDGES_AT_ONCE
        stop = min(max(int(torch.searchsorted(ends, limit, right=True)), start + 1), start + most_nodes)
        yield slice(start, stop)
        start = stop
