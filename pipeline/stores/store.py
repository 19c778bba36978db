"""The interface through which training reads a graph, so that it cannot tell one worker's copy from a shared one.

To add a store, subclass `Store` in a file of its own and name it in `STORES` in `pipeline/config/registry.py`.
"""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from partitioning.formats.graph import NodeSet
from partitioning.formats.types import EdgeType, NodeType
from partitioning.formats.versions import Versions, feature_rows
from partitioning.io import log
from pipeline import kernels
from pipeline.config.registry import STORES, resolve
from pipeline.config.sizing import cached_rows
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows, SparseTable
from pipeline.runtime.times import When
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.book import PartitionBook
from pipeline.stores.encoded import Encoder
from pipeline.stores.features import Bags, FeatureTable, RowCache, SparseFeatureTable
from pipeline.stores.node_tables import load_features, load_timestamps
from pipeline.stores.seeds import Seeds
from pipeline.stores.versions import VersionIndex
from pipeline.stores.view import View
from pipeline.stores.worker import HOST, Worker, free_memory


class Sampler(Protocol):
    """Samples neighbours from one adjacency. `pipeline.sampling.samplers` implements it."""

    adjacency: Adjacency
    capturable: bool  # it runs on a GPU and never waits for the host, so a CUDA graph can hold it
    draws_afresh: bool  # a node that is given twice gets two samples, so one call can serve several batches

    def for_walks(self) -> "Sampler":
        """Returns the sampler that takes the steps of random walks over the same edges."""

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor, when: When | None = None) -> Block:
        """Returns up to `fanout` in-edges of each node: drawn uniformly and without replacement, or as `when` says."""


NewSampler = Callable[[Adjacency, Worker, torch.device], Sampler]


@dataclass
class Store(abc.ABC):
    """The samplers and features that one worker holds, and what a `NeighborLoader` asks of them.

    Nodes are int64 tensors of graph-wide numbers, and all that goes in or comes out is on `device`. Any operation may
    be a collective, so every worker must make each call, even one that has no nodes to ask about.
    """

    partitioned: ClassVar[bool] = False  # if true, each worker holds only the nodes that it owns

    samplers: dict[EdgeType, Sampler]
    features: dict[NodeType, FeatureTable | SparseFeatureTable]  # of the types that have any
    books: dict[NodeType, PartitionBook]
    max_degrees: dict[EdgeType, int]  # over all workers
    device: torch.device
    row_caches: dict[NodeType, RowCache] = field(default_factory=dict)
    timestamps: dict[NodeType, Tensor] = field(default_factory=dict)  # of the types that have such features
    at: float | None = None  # the time of seeds that have none; None if nothing in the graph depends on time
    delays: dict[EdgeType, float] = field(default_factory=dict)  # of the edge types that have times
    # For these types, `features` and `timestamps` have a row for each version, and not for each node.
    versions: dict[NodeType, VersionIndex] = field(default_factory=dict)

    @abc.abstractmethod
    def assign(self, seeds: Seeds, places: Tensor, batch_sizes: Tensor) -> Tensor:
        """Returns the rank that trains on each of this worker's own seeds, from its place in its batch. On the host."""

    @abc.abstractmethod
    def sample(
        self,
        edge_type: EdgeType,
        nodes: Tensor,
        fanout: int,
        key: Tensor,
        assigned: bool = False,
        when: When | None = None,
    ) -> Block:
        """Returns up to `fanout` distinct in-edges of each node, drawn with the random `key`.

        `assigned` says that every worker's nodes are seeds that `assign` gave it.
        """

    def sample_compact(
        self, edge_type: EdgeType, nodes: Tensor, fanout: int, key: Tensor, assigned: bool, when: When | None
    ) -> Block:
        """Does what `sample` does, but returns a compact block in place of one that is mostly padding."""
        return self.sample(edge_type, nodes, fanout, key, assigned, when).compacted()

    @abc.abstractmethod
    def read(self, node_type: NodeType, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        """Returns the encoded features of `nodes`, and the sums of features that `bags` asks for, both in float32."""

    def for_walks(self) -> "Store":
        """Returns the store from which random walks are sampled."""
        return replace(self, samplers={edge_type: sampler.for_walks() for edge_type, sampler in self.samplers.items()})

    def feature_book(self, node_type: NodeType) -> PartitionBook:
        """Returns which worker owns which rows of a type's features."""
        return self.versions[node_type].book if node_type in self.versions else self.books[node_type]

    def find_versions(self, node_type: NodeType, nodes: Tensor, times: Tensor) -> Tensor:
        """Returns the versions that count for some nodes at some times, which broadcast against the nodes."""
        index = self.versions[node_type]
        flat_times = times.expand(nodes.shape).flatten()
        if not self.partitioned:
            return index.find(nodes.flatten(), flat_times).view_as(nodes)
        book = self.books[node_type]
        question = book.to_owners(nodes.flatten())
        question.columns.append(flat_times)
        ((rows,),) = book.exchange.request([question], lambda asked: [[index.find(*asked)]])
        return rows.view_as(nodes)

    def read_timestamps(self, node_type: NodeType, nodes: Tensor) -> Tensor:
        """Returns the timestamp features of some nodes or versions, which may have any shape."""
        table, flat = self.timestamps[node_type], nodes.flatten()
        rows = (
            self.feature_book(node_type).fetch(table, flat)
            if self.partitioned
            else table.index_select(0, flat.to(table.device))
        )
        return rows.view(*nodes.shape, table.shape[1]).to(self.device)

    def gather(self, node_type: NodeType, nodes: Tensor, block: Block | None = None) -> tuple[Rows, Rows | None]:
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
        features = cache.table.gather(rows).index_copy_(0, misses, kernels.dense(features))
        return features, None if sums is None or cached_sums is None else kernels.dense(sums) + cached_sums


def open_store(
    worker: Worker,
    view: View,
    encoders: Mapping[NodeType, Encoder],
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
    graph, shared = worker.graph, share_features_with
    held = {edge_type: worker.edges.held(edge_set, view) for edge_type, edge_set in graph.edge_sets.items()}
    max_degrees = {edge_type: max(worker.group.all_gather_int(each.max_degree())) for edge_type, each in held.items()}
    home = worker.place("edges", sum(each.nbytes for each in held.values()))
    samplers = {edge_type: new_sampler(each, worker, home) for edge_type, each in held.items()}
    features, caches = dict(shared.features if shared else {}), dict(shared.row_caches if shared else {})
    for name, nodes in graph.node_sets.items():
        encoding = encoders[name].encoding
        if not encoding.width(nodes.num_features) or (shared and not encoding.degrees):
            continue
        rows = load_features(worker, feature_rows(nodes), worker.held_shards(nodes), encoders[name], view, dtype)
        where = HOST if shared or home == HOST else worker.place("features", rows.nbytes)
        caches.pop(name, None)
        if isinstance(rows, SparseTable):  # whose rows are too short to be worth caching
            features[name] = SparseFeatureTable(rows.to(where), worker.device)
            continue
        table = FeatureTable(worker.in_huge_pages(rows) if where == HOST else rows.to(where), worker.device)
        features[name] = table
        if not shared and nodes.version_counts is None and (cache := _row_cache(worker, nodes, view, table)):
            caches[name] = cache
    timestamps = {
        name: load_timestamps(worker, feature_rows(nodes), worker.held_shards(nodes)).to(home)
        for name, nodes in graph.node_sets.items()
        if nodes.timestamp_columns
    }
    versions = {
        name: VersionIndex.load(worker, Versions.of(nodes), home)
        for name, nodes in graph.node_sets.items()
        if nodes.version_counts is not None
    }
    kind = resolve(STORES, worker.store_name)
    store: Store = kind(
        samplers,
        features,
        worker.books,
        max_degrees,
        worker.device,
        caches,
        timestamps,
        view.time(graph),
        graph.delays,
        versions,
    )
    return store


def _row_cache(worker: Worker, node_set: NodeSet, view: View, table: FeatureTable) -> RowCache | None:
    """Fills the row cache of one type, if some rows are on another worker or not on the GPU. A collective."""
    graph, rows, device = worker.graph, table.rows, worker.device
    if rows.device == device and not (worker.partitioned and worker.group.size > 1):
        return None
    memory, row_bytes = worker.memory if device == HOST else free_memory(device), rows.shape[1] * rows.element_size()
    part = node_set.num_nodes / graph.manifest.nodes  # of the budget, which is for all types together
    wanted_gb = worker.settings.row_cache_gb and part * worker.settings.row_cache_gb
    if not (
        count := min(worker.group.all_gather_int(cached_rows(node_set.num_nodes, row_bytes, part * memory, wanted_gb)))
    ):
        return None
    log.info(
        f"Each worker caches up to {count:,} of the most-read rows of features ({count * row_bytes / 1e6:,.1f} MB)."
    )
    book, first = worker.books[node_set.type], node_set.span(worker.held_shards(node_set)).start
    reads = [
        worker.edges.out_degrees(edge_set, view) for edge_set in graph.edge_sets.values() if edge_set.src is node_set
    ]
    return RowCache.fill(
        count, torch.stack(reads).sum(0), FeatureTable(rows[book.own_span.start - first :], device), book
    )
