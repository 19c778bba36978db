"""Loads the adjacency lists and degrees that one worker needs. Every method is a collective."""

from collections.abc import Mapping

import torch
from torch import Tensor

from partitioning.formats.graph import EdgeSet, Graph, NodeSet
from partitioning.formats.types import NodeType
from pipeline.runtime.process_group import ALONE
from pipeline.stores.adjacency import Adjacency, total_degrees
from pipeline.stores.book import PartitionBook
from pipeline.stores.cache import Cache
from pipeline.stores.cached_edges import load_adjacency
from pipeline.stores.view import View


class EdgeLoader:
    """A worker *owns* a range of the nodes. It *holds* those if the store is `partitioned`, and otherwise all."""

    def __init__(self, graph: Graph, books: Mapping[NodeType, PartitionBook], cache: Cache, partitioned: bool) -> None:
        self._graph = graph
        self._books = books
        self._cache = cache
        self._partitioned = partitioned
        self._loaded: dict[object, Adjacency] = {}  # kept, since opening an entry of the cache checks all of it

    def held(self, edge_set: EdgeSet, view: View) -> Adjacency:
        """Returns the in-edges of the nodes that the worker holds."""
        key = (edge_set.type, *view.cache_key(edge_set))
        if key not in self._loaded:
            books = self._books if self._partitioned else None
            self._loaded[key] = load_adjacency(edge_set, view, self._cache, books)
        return self._loaded[key]

    def held_into(self, node_set: NodeSet, view: View) -> list[Adjacency]:
        """Returns the `held` edges of every edge set that leads to a node set."""
        return [self.held(edge_set, view) for edge_set in self._graph.edges_into(node_set.type)]

    def own(self, edge_set: EdgeSet, view: View) -> Adjacency:
        """Returns the in-edges of the nodes that the worker owns."""
        return self.held(edge_set, view).slice(self._books[edge_set.dst.type].own_span)

    def out_edges(self, edge_set: EdgeSet, view: View) -> Adjacency:
        """Returns the out-edges of the sources that the worker holds."""
        if edge_set.reverse:
            return self.held(self._graph.edge_sets[edge_set.reverse], view)
        book = PartitionBook([range(edge_set.src.num_nodes)], ALONE)
        if self._partitioned:
            book = self._books[edge_set.src.type]
        return self.held(edge_set, view).transposed(book)

    def out_degrees(self, edge_set: EdgeSet, view: View) -> Tensor:
        """Returns, for each source that the worker owns, how many nodes aggregate from it."""
        if edge_set.reverse:
            return self.own(self._graph.edge_sets[edge_set.reverse], view).degrees()
        in_edges = self.own(edge_set, view)
        book = self._books[edge_set.src.type]
        degrees = torch.zeros(len(book.own_span), dtype=torch.int64)
        for sources in book.group.pad_to_longest(in_edges.source_chunks(), in_edges.indices[:0]):
            rows = book.send(sources)
            degrees.index_add_(0, rows, degrees.new_ones(len(rows)))
        return degrees

    def has_edges(self, node_set: NodeSet, view: View) -> Tensor:
        """Returns, for each node that the worker owns, whether `view` has any edge to or from it."""
        degrees = total_degrees(self.held_into(node_set, view), self._books[node_set.type].own_span)
        for edge_set in self._graph.edges_into(node_set.type):
            if not edge_set.reverse:
                degrees = degrees + self.out_degrees(edge_set, view)
        return degrees > 0
