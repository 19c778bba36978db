"""The interface through which training reads a graph, so that it cannot tell one worker's copy from a shared one.

To add a store, subclass `Store` in a file of its own and name it in `STORES` in `pipeline/settings.py`.
"""

import abc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from partitioning.formats.graph import EdgeType, NodeType
from partitioning.io import log
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.settings import STORES, resolve
from pipeline.sizing import cached_rows
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import Bags, FeatureTable, RowCache, out_degrees
from pipeline.stores.view import View
from pipeline.stores.worker import HOST, Encoder, Worker, free_memory


@dataclass(frozen=True)
class Seeds:
    """The nodes that mini-batches start from, all of one type, each with what its task needs of it, such as a label."""

    node_type: NodeType
    nodes: Tensor  # int64
    data: dict[str, Tensor] = field(default_factory=dict)  # each has a row for each node

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: slice | Tensor) -> "Seeds":
        return self.map(lambda column: column[rows])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Seeds":
        """Applies `function` to the nodes, and to each tensor of their data."""
        return Seeds(self.node_type, function(self.nodes), {name: function(rows) for name, rows in self.data.items()})

    def to(self, device: torch.device) -> "Seeds":
        return self.map(lambda column: column.to(device))


class Sampler(Protocol):
    """Samples neighbours from one adjacency. `pipeline.sampling.samplers` implements it."""

    capturable: bool  # it runs on a GPU and never waits for the host, so a CUDA graph can hold it

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        """Returns up to `fanout` in-edges of each node, drawn uniformly and without replacement."""


NewSampler = Callable[[Adjacency, Worker, torch.device], Sampler]


@dataclass
class Store(abc.ABC):
    """The samplers and features that one worker holds, and what a `NeighborLoader` asks of them.

    Nodes are int64 tensors of graph-wide numbers, and all that goes in or comes out is on `device`. Any operation may
    be a collective, so every worker must make each call, even one that has no nodes to ask about.
    """

    partitioned: ClassVar[bool] = False  # if true, each worker holds only the nodes that it owns

    samplers: dict[EdgeType, Sampler]
    features: dict[NodeType, FeatureTable]
    books: dict[NodeType, PartitionBook]
    max_degree: int  # over all workers
    device: torch.device
    row_caches: dict[NodeType, RowCache] = field(default_factory=dict)

    @abc.abstractmethod
    def assign(self, seeds: Seeds, places: Tensor, batch_sizes: Tensor) -> Tensor:
        """Returns the rank that trains on each of this worker's own seeds, from its place in its batch. On the host."""

    @abc.abstractmethod
    def sample(self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor, assigned: bool = False) -> Block:
        """Returns up to `fanout` distinct in-edges of each node, drawn with the random `key`.

        `assigned` says that every worker's nodes are seeds that `assign` gave it.
        """

    @abc.abstractmethod
    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Tensor, Tensor | None]:
        """Returns the encoded features of `nodes`, and the sums of features that `bags` asks for, both in float32."""

    def gather(self, node_type: NodeType, nodes: Tensor, block: Block | None = None) -> tuple[Tensor, Tensor | None]:
        """Returns the features of `nodes`, and for each node of a block from `sample` the mean of its sources'.

        The mean honours edge weights. Only the rows that the row cache lacks are read.
        """
        bags = Bags(block.index, kernels.mean_coefficients(block)) if block else None
        if not (cache := self.row_caches.get(node_type)):
            return self.read(node_type, nodes, bags)
        cached_sums = None
        if bags:
            hits, rows = cache.find(bags.nodes)
            cached_sums = cache.table.sum(rows, bags.coefficients * hits)
            bags = Bags(bags.nodes, bags.coefficients * ~hits)
        hits, rows = cache.find(nodes)
        misses = (~hits).nonzero().flatten()
        features, sums = self.read(node_type, nodes[misses], bags)
        features = cache.table.gather(rows).index_copy_(0, misses, features)
        return features, None if sums is None or cached_sums is None else sums + cached_sums


def open_store(
    worker: Worker,
    view: View,
    encoder: Encoder,
    new_sampler: NewSampler,
    dtype: torch.dtype,
    share_features_with: Store | None = None,
) -> Store:
    """Loads what a worker holds of `view`, into the kind of store that the worker chose. A collective.

    The edges have the first claim on a GPU's memory, and the features the second. `new_sampler` is told where the edges
    may live.

    `share_features_with` is an open store of another view, whose features are used again. If they include degrees,
    which differ by view, this store loads its own and keeps them in host memory.
    """
    nodes, edges = worker.graph.nodes, worker.graph.edges
    adjacency = worker.load_adjacency(edges, view)
    max_degree = max(worker.group.all_gather_int(adjacency.max_degree()))
    home = worker.place("edges", adjacency.nbytes)
    samplers = {edges.type: new_sampler(adjacency, worker, home)}
    if share_features_with and not encoder.encoding.degrees:
        features, caches = share_features_with.features, share_features_with.row_caches
    else:
        rows = worker.load_features(nodes, worker.held_shards(nodes), encoder, view, adjacency, dtype)
        home = HOST if share_features_with or home == HOST else worker.place("features", rows.nbytes)
        table = FeatureTable(worker.in_huge_pages(rows) if home == HOST else rows.to(home), worker.device)
        features, caches = {nodes.type: table}, {} if share_features_with else _row_caches(worker, adjacency, table)
    kind = resolve(STORES, worker.store_name)
    store: Store = kind(samplers, features, worker.books, max_degree, worker.device, caches)
    return store


def _row_caches(worker: Worker, held: Adjacency, table: FeatureTable) -> dict[NodeType, RowCache]:
    """Fills the row cache, if some rows are on another worker or not on the GPU. A collective."""
    node_set, rows, device = worker.graph.nodes, table.rows, worker.device
    if rows.device == device and not (worker.partitioned and worker.group.size > 1):
        return {}
    memory, row_bytes = worker.memory if device == HOST else free_memory(device), rows.shape[1] * rows.element_size()
    count = cached_rows(node_set.num_nodes, row_bytes, memory, worker.settings.row_cache_gb)
    if not (count := min(worker.group.all_gather_int(count))):
        return {}
    log.info(
        f"Each worker caches up to {count:,} of the most-read rows of features ({count * row_bytes / 1e6:,.1f} MB)."
    )
    span = (book := worker.books[node_set.type]).own_span
    reads = out_degrees(held.slice(span), book, worker.graph.manifest.tables.directed)
    cache = RowCache.fill(count, reads, FeatureTable(rows[span.start - held.first :], device), book)
    return {node_set.type: cache} if cache else {}
