"""Decodes the edges that a view shows into CSC arrays in the cache, and maps those into memory."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.graph import TIME, TRAIN, Edges, EdgeSet, Graph
from partitioning.formats.types import NodeType
from partitioning.io import track
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.book import PartitionBook, held_shards
from pipeline.stores.cache import Cache, Chunks
from pipeline.stores.edge_splits import edge_splits
from pipeline.stores.view import View


def load_adjacency(
    edge_set: EdgeSet, view: View, cache: Cache, books: Mapping[NodeType, PartitionBook] | None = None
) -> Adjacency:
    """Returns a relation's edges, memory-mapped from the cache, which is filled if need be.

    Args:
        edge_set: The stored edges of one edge type.
        view: Decides which of them are visible.
        cache: This machine's cache.
        books: If given, only the edges into this worker's own nodes are loaded, and the call is a collective.
    """
    shards = held_shards(edge_set.dst, books)
    span = edge_set.dst.span(shards)
    view_key = view.cache_key(edge_set)
    cache_key = [edge_set.type, edge_set.fingerprint, span.start, span.stop, view_key]
    hides_edges = any(view_key)

    masks = None
    if hides_edges and books:
        # Which edges are visible depends on other workers' nodes. Those workers are asked before the entry is built,
        # because waiting for them while holding the cache's lock could deadlock.
        cached = cache.find(cache_key)
        workers_without_entry = books[edge_set.dst.type].group.total(cached is None)
        if cached and not workers_without_entry:
            return _from_arrays(span.start, cached)
        masks = _visibility_masks(edge_set, view, books)

    def build() -> Chunks:
        known_masks = masks
        if hides_edges and known_masks is None:
            known_masks = _visibility_masks(edge_set, view, books)
        return _csc_chunks(edge_set, shards, known_masks, as_pairs=view.pairs and edge_set.repeats)

    num_edges = sum(edge_set.shard_sizes[shards.start : shards.stop])
    size = 8 * len(span) + edge_set.bytes_per_edge * num_edges
    return _from_arrays(span.start, cache.get(cache_key, size, build))


def load_both_directions(graph: Graph, edge_set: EdgeSet, view: View, cache: Cache) -> tuple[Adjacency, Adjacency]:
    """Returns the lists of all a relation's sources, and those of all its destinations. It is no collective."""
    in_edges = load_adjacency(edge_set, view, cache)
    if edge_set.reverse:
        return load_adjacency(graph.edge_sets[edge_set.reverse], view, cache), in_edges

    def build() -> Chunks:
        destinations = torch.repeat_interleave(in_edges.degrees()).int()
        order = torch.arange(len(destinations))
        if edge_set.timed:
            order = in_edges.edata[TIME].argsort(stable=True)
        order = order[in_edges.indices[order].argsort(stable=True)]
        degrees = in_edges.indices.bincount(minlength=edge_set.src.num_nodes)
        arrays = {"indptr": F.pad(degrees.cumsum(0), (1, 0)), "indices": destinations[order]}
        arrays |= {name: values[order] for name, values in in_edges.edata.items()}
        yield {name: array.numpy() for name, array in arrays.items()}

    cache_key = ["out-edges", edge_set.type, edge_set.fingerprint, view.cache_key(edge_set)]
    return _from_arrays(0, cache.get(cache_key, in_edges.nbytes, build)), in_edges


def _from_arrays(first_node: int, arrays: dict[str, Tensor]) -> Adjacency:
    edata = {name: array for name, array in arrays.items() if name not in ("indptr", "indices")}
    return Adjacency(first_node, arrays["indptr"], arrays["indices"], edata)


def _visibility_masks(
    edge_set: EdgeSet, view: View, books: Mapping[NodeType, PartitionBook] | None
) -> list[np.ndarray]:
    """Returns a mask for each batch that `edge_set.read` yields, packed to one bit an edge."""
    return [np.packbits(batch.split == TRAIN) for batch in edge_splits(view, edge_set, books)]


def _csc_chunks(edge_set: EdgeSet, shards: range, masks: list[np.ndarray] | None, as_pairs: bool) -> Chunks:
    """Yields the arrays of an `Adjacency` in pieces, so that no more than a batch of edges is in memory.

    Args:
        edge_set: The stored edges, which are sorted by destination and then by source.
        shards: Which of its shards to read.
        masks: From `_visibility_masks`, or None if all edges are visible.
        as_pairs: Whether repeated edges become one, and the attributes are dropped.
    """
    attributes = () if as_pairs else edge_set.attributes

    def edge_arrays(edges: Edges) -> dict[str, np.ndarray]:
        return {"indices": edges.src} | {name: edges.edata[name] for name in attributes}

    yield {"indptr": np.zeros(1, np.int64), **edge_arrays(edge_set.empty())}  # every array exists, even without edges
    remaining_masks = None if masks is None else iter(masks)
    edges_so_far = 0
    for shard in track(shards, "load edges", len(shards)):
        batches: Iterable[Edges] = edge_set.read(shard)
        if remaining_masks is not None:
            batches = (_apply_mask(edges, next(remaining_masks)) for edges in batches)
        if as_pairs:
            batches = map(_distinct_pairs, _regroup_by_destination(batches))
        elif edge_set.timed:
            batches = map(Edges.in_time_order, _regroup_by_destination(batches))

        nodes = np.arange(edge_set.dst.offsets[shard], edge_set.dst.offsets[shard + 1], dtype=np.int32)
        list_ends = np.zeros(len(nodes), np.int64)
        for edges in batches:
            list_ends += np.searchsorted(edges.dst, nodes, "right")
            yield edge_arrays(edges)
        yield {"indptr": edges_so_far + list_ends}
        if len(list_ends):
            edges_so_far += int(list_ends[-1])


def _apply_mask(edges: Edges, packed_mask: np.ndarray) -> Edges:
    return edges.where(np.unpackbits(packed_mask, count=len(edges.src)).view(bool))


def _regroup_by_destination(batches: Iterable[Edges]) -> Iterator[Edges]:
    """Cuts the edges into new batches, so that no destination's edges are divided between two."""
    unfinished: list[Edges] = []
    for edges in batches:
        if not len(edges.dst):
            continue
        start_of_last_list = int(np.searchsorted(edges.dst, edges.dst[-1]))
        if start_of_last_list:
            yield Edges.joined([*unfinished, edges.where(slice(start_of_last_list))])
            unfinished = []
        unfinished.append(edges.where(slice(start_of_last_list, None)))
    if unfinished:
        yield Edges.joined(unfinished)


def _distinct_pairs(edges: Edges) -> Edges:
    """Keeps the first of any edges between the same two nodes. They are next to each other."""
    has_new_dst = np.diff(edges.dst, prepend=-1) != 0
    has_new_src = np.diff(edges.src, prepend=-1) != 0
    return edges.where(has_new_dst | has_new_src)
