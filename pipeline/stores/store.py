"""The interface through which training reads a graph, so that it cannot tell a replicated one from a partitioned one.

To add a store, subclass `Store` in a file of its own and name it in `STORES` in `pipeline/config/registry.py`.
"""

import abc
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import When
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import Bags, FeatureTable, SparseFeatureTable
from pipeline.stores.row_cache import RowCache
from pipeline.stores.seeds import Seeds
from pipeline.stores.versions import VersionIndex


class Sampler(Protocol):
    """Samples neighbours from one adjacency. `pipeline.sampling.samplers` implements it."""

    adjacency: Adjacency
    capturable: bool  # it runs on a GPU and never waits for the host, so a CUDA graph can capture it
    draws_afresh: bool  # a node that is given twice gets two independent samples, so one call can serve several batches

    def for_walks(self) -> "Sampler":
        """Returns the sampler that takes the steps of random walks over the same edges."""

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor, when: When | None = None) -> Block:
        """Returns up to `fanout` in-edges of each node: drawn uniformly and without replacement, or as `when` says."""


@dataclass
class Store(abc.ABC):
    """The samplers and features that one worker holds: PyG's `GraphStore` and `FeatureStore` in one.

    Nodes are int64 tensors of graph-wide numbers, and all that goes in or comes out is on `device`. Any method may be
    a collective, so every worker must make each call, even a worker that has no nodes to ask about.

    Attributes:
        partitioned: Whether each worker holds only the nodes that it owns.
        samplers: One for each edge type, with the edges that this worker holds.
        features: A table for each node type that has features.
        books: For each node type, which worker owns which nodes.
        max_degrees: For each edge type, the largest in-degree on any worker.
        device: Where the model runs.
        row_caches: Copies of the most-read rows of features that are on another worker, or not on the GPU.
        timestamps: [nodes, columns] for each node type that has date features.
        at: The time of seeds that have none of their own, or None if nothing in the graph depends on time.
        delays: For each edge type with times, how long after its time an edge becomes visible.
        versions: For the node types whose features change over time. Their `features` and `timestamps` have a row for
            each version, and not for each node.
    """

    partitioned: ClassVar[bool] = False

    samplers: dict[EdgeType, Sampler]
    features: dict[NodeType, FeatureTable | SparseFeatureTable]
    books: dict[NodeType, PartitionBook]
    max_degrees: dict[EdgeType, int]
    device: torch.device
    row_caches: dict[NodeType, RowCache] = field(default_factory=dict)
    timestamps: dict[NodeType, Tensor] = field(default_factory=dict)
    at: float | None = None
    delays: dict[EdgeType, float] = field(default_factory=dict)
    versions: dict[NodeType, VersionIndex] = field(default_factory=dict)

    @abc.abstractmethod
    def assign(self, seeds: Seeds, positions: Tensor, batch_sizes: Tensor) -> Tensor:
        """Returns [seeds]: the rank of the worker that trains on each seed. All tensors are in host memory.

        Args:
            seeds: The seeds that this worker owns, of a whole epoch.
            positions: [seeds] Each seed's position in its global batch.
            batch_sizes: [seeds] The size of that batch.
        """

    @abc.abstractmethod
    def sample(
        self,
        edge_type: EdgeType,
        nodes: Tensor,
        fanout: int,
        key: Tensor,
        nodes_are_seeds: bool = False,
        when: When | None = None,
    ) -> Block:
        """Returns up to `fanout` distinct in-edges of each node, with their sources as graph-wide numbers.

        Args:
            edge_type: The edges to sample.
            nodes: [N] nodes of that edge type's destination type.
            fanout: The most edges that a node gets.
            key: The random key, a scalar.
            nodes_are_seeds: Whether every worker's `nodes` are seeds that `assign` gave it. That may save a request.
            when: Which edges each node may see, if nodes or edges have times.
        """

    def sample_compact(
        self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor, nodes_are_seeds: bool, when: When | None
    ) -> Block:
        """Like `sample`, but returns a compact block in place of one that is mostly padding."""
        return self.sample(edge_type, nodes, fanout, key, nodes_are_seeds=nodes_are_seeds, when=when).compacted()

    @abc.abstractmethod
    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        """Reads encoded features, in float32.

        Args:
            node_type: Which table to read.
            nodes: [N] rows of it.
            bags: M weighted sums of its rows to take as well, if any.

        Returns:
            The rows [N, width], and the sums [M, width] or None.
        """

    def for_walks(self) -> "Store":
        """Returns the store from which random walks are sampled."""
        return replace(self, samplers={edge_type: sampler.for_walks() for edge_type, sampler in self.samplers.items()})

    def feature_book(self, node_type: NodeType) -> PartitionBook:
        """Returns which worker owns which rows of a type's features."""
        if node_type in self.versions:
            return self.versions[node_type].book
        return self.books[node_type]

    def find_versions(self, node_type: NodeType, nodes: Tensor, times: Tensor) -> Tensor:
        """Returns the row of each node's last version before its time. `times` must broadcast against `nodes`."""
        index = self.versions[node_type]
        flat_nodes = nodes.flatten()
        flat_times = times.expand(nodes.shape).flatten()
        if not self.partitioned:
            return index.find(flat_nodes, flat_times).view_as(nodes)

        def serve(question: list[Tensor]) -> list[list[Tensor]]:
            wanted_nodes, wanted_times = question
            return [[index.find(wanted_nodes, wanted_times)]]

        book = self.books[node_type]
        question = book.to_owners(flat_nodes)
        question.columns.append(flat_times)
        (reply,) = book.exchange.request([question], serve)
        return reply[0].view_as(nodes)

    def read_timestamps(self, node_type: NodeType, nodes: Tensor) -> Tensor:
        """Returns [*nodes.shape, columns]: the date features of some nodes or versions."""
        table = self.timestamps[node_type]
        if self.partitioned:
            rows = self.feature_book(node_type).fetch(table, nodes.flatten())
        else:
            rows = table.index_select(0, nodes.flatten().to(table.device))
        return rows.view(*nodes.shape, table.shape[1]).to(self.device)

    def gather(self, node_type: NodeType, nodes: Tensor, block: Block | None = None) -> tuple[Rows, Rows | None]:
        """Reads features through the row cache, so that `read` is asked only for the rows that the cache lacks.

        Args:
            node_type: Which table to read.
            nodes: [N] rows of it.
            block: Sampled edges whose sources are rows of it, if their mean is wanted.

        Returns:
            The rows [N, width], and for each of the block's destinations the mean of its sources' rows, weighted by any
            edge weights. Without a block, that is None.
        """
        bags = None
        if block is not None:
            bags = Bags(block.index, kernels.mean_coefficients(block))
        cache = self.row_caches.get(node_type)
        if cache is None:
            return self.read(node_type, nodes, bags)

        cached_sums = None
        if bags is not None:
            is_cached, cache_rows = cache.find(bags.nodes)
            cached_sums = cache.table.sum(cache_rows, bags.coefficients * is_cached)
            bags = Bags(bags.nodes, bags.coefficients * ~is_cached)
        is_cached, cache_rows = cache.find(nodes)
        misses = (~is_cached).nonzero().flatten()
        missed_features, missed_sums = self.read(node_type, nodes[misses], bags)
        features = cache.table.gather(cache_rows).index_copy_(0, misses, kernels.dense(missed_features))
        if missed_sums is None or cached_sums is None:
            return features, None
        return features, kernels.dense(missed_sums) + cached_sums
