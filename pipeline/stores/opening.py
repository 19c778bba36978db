"""Opens a store: loads a worker's edges and features, and decides which of them live on its GPU."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from partitioning.formats.graph import NodeSet
from partitioning.formats.types import EdgeType, NodeType
from partitioning.formats.versions import Versions, feature_rows
from partitioning.io import log
from pipeline.config.registry import STORES, resolve
from pipeline.config.sizing import cached_rows
from pipeline.runtime.sparse import SparseTable
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.encoded import Encoder
from pipeline.stores.features import FeatureTable, SparseFeatureTable
from pipeline.stores.node_tables import load_features, load_timestamps
from pipeline.stores.row_cache import RowCache
from pipeline.stores.store import Sampler, Store
from pipeline.stores.versions import VersionIndex
from pipeline.stores.view import View
from pipeline.stores.worker import HOST, Worker, free_memory

NewSampler = Callable[[Adjacency, Worker, torch.device], Sampler]
"""Builds the sampler of one edge type, given the device on which its edges may be kept."""


def open_store(
    worker: Worker,
    view: View,
    encoders: Mapping[NodeType, Encoder],
    new_sampler: NewSampler,
    dtype: torch.dtype,
    share_features_with: Store | None = None,
) -> Store:
    """Loads what a worker holds of the graph, into the kind of store that the worker has chosen. A collective.

    The edges have the first claim on a GPU's memory, and the features the second.

    Args:
        worker: This process's part in the job.
        view: Which nodes and edges are visible.
        encoders: For each node type, what turns its columns into the model's input.
        new_sampler: Builds the sampler of each edge type.
        dtype: How dense features are stored: float16 or float32.
        share_features_with: An open store of another view, whose features are used again. Those that include degrees
            differ by view, so this store loads its own and keeps them in host memory.
    """
    graph = worker.graph
    adjacencies = {edge_type: worker.edges.held(edge_set, view) for edge_type, edge_set in graph.edge_sets.items()}
    max_degrees = _max_degrees(worker, adjacencies)
    edge_device = worker.place("edges", sum(adjacency.nbytes for adjacency in adjacencies.values()))
    samplers = {edge_type: new_sampler(adjacency, worker, edge_device) for edge_type, adjacency in adjacencies.items()}

    if share_features_with is None:
        features, row_caches = _open_features(worker, view, encoders, dtype, may_use_device=edge_device != HOST)
    else:
        features, row_caches = _share_features(worker, view, encoders, dtype, share_features_with)

    store_class = resolve(STORES, worker.store_name)
    store: Store = store_class(
        samplers=samplers,
        features=features,
        books=worker.books,
        max_degrees=max_degrees,
        device=worker.device,
        row_caches=row_caches,
        timestamps=_open_timestamps(worker, edge_device),
        at=view.time(graph),
        delays=graph.delays,
        versions=_open_versions(worker, edge_device),
    )
    return store


def _max_degrees(worker: Worker, adjacencies: Mapping[EdgeType, Adjacency]) -> dict[EdgeType, int]:
    """Returns each edge type's largest in-degree on any worker."""
    return {
        edge_type: max(worker.group.all_gather_int(adjacency.max_degree()))
        for edge_type, adjacency in adjacencies.items()
    }


def _open_features(
    worker: Worker, view: View, encoders: Mapping[NodeType, Encoder], dtype: torch.dtype, may_use_device: bool
) -> tuple[dict[NodeType, FeatureTable | SparseFeatureTable], dict[NodeType, RowCache]]:
    """Returns a table for each node type that has features, and the row caches of those that gain from one."""
    tables = {}
    row_caches = {}
    for node_type, node_set in worker.graph.node_sets.items():
        if not encoders[node_type].encoding.width(node_set.num_features):
            continue
        table = _open_feature_table(worker, node_set, view, encoders[node_type], dtype, may_use_device)
        tables[node_type] = table
        # Sparse rows are too short to be worth caching, and nothing says which versions will be read most.
        if not isinstance(table, SparseFeatureTable) and node_set.version_counts is None:
            row_cache = _fill_row_cache(worker, node_set, view, table)
            if row_cache is not None:
                row_caches[node_type] = row_cache
    return tables, row_caches


def _share_features(
    worker: Worker, view: View, encoders: Mapping[NodeType, Encoder], dtype: torch.dtype, other: Store
) -> tuple[dict[NodeType, FeatureTable | SparseFeatureTable], dict[NodeType, RowCache]]:
    """Returns the tables and row caches of another store, but with the degrees of `view`."""
    tables = dict(other.features)
    row_caches = dict(other.row_caches)
    for node_type, node_set in worker.graph.node_sets.items():
        encoder = encoders[node_type]
        if encoder.encoding.degrees:
            tables[node_type] = _open_feature_table(worker, node_set, view, encoder, dtype, may_use_device=False)
            row_caches.pop(node_type, None)
    return tables, row_caches


def _open_feature_table(
    worker: Worker, node_set: NodeSet, view: View, encoder: Encoder, dtype: torch.dtype, may_use_device: bool
) -> FeatureTable | SparseFeatureTable:
    rows = load_features(worker, feature_rows(node_set), worker.held_shards(node_set), encoder, view, dtype)
    table_device = worker.place("features", rows.nbytes) if may_use_device else HOST
    if isinstance(rows, SparseTable):
        return SparseFeatureTable(rows.to(table_device), worker.device)
    if table_device == HOST:
        return FeatureTable(worker.in_huge_pages(rows), worker.device)
    return FeatureTable(rows.to(table_device), worker.device)


def _fill_row_cache(worker: Worker, node_set: NodeSet, view: View, table: FeatureTable) -> RowCache | None:
    """Returns the row cache of one node type, if some of its rows are on another worker or not on the GPU."""
    has_remote_rows = worker.partitioned and worker.group.size > 1
    if table.rows.device == worker.device and not has_remote_rows:
        return None
    row_bytes = table.rows.shape[1] * table.rows.element_size()
    capacity = _row_cache_capacity(worker, node_set, row_bytes)
    if not capacity:
        return None
    megabytes = capacity * row_bytes / 1e6
    log.info(f"Each worker caches up to {capacity:,} of the most-read rows of features ({megabytes:,.1f} MB).")

    # The more nodes aggregate from a node, the more often it is sampled.
    out_edge_sets = [edge_set for edge_set in worker.graph.edge_sets.values() if edge_set.src is node_set]
    out_degrees = torch.stack([worker.edges.out_degrees(edge_set, view) for edge_set in out_edge_sets]).sum(0)
    book = worker.books[node_set.type]
    first_held = node_set.span(worker.held_shards(node_set)).start
    own_rows = table.rows[book.own_span.start - first_held :]
    return RowCache.fill(capacity, out_degrees, FeatureTable(own_rows, worker.device), book)


def _row_cache_capacity(worker: Worker, node_set: NodeSet, row_bytes: int) -> int:
    """Returns how many rows of one node type every worker has room for. The types share the budget by their sizes."""
    share = node_set.num_nodes / worker.graph.manifest.nodes
    memory = worker.memory if worker.device == HOST else free_memory(worker.device)
    wanted_gb = worker.settings.row_cache_gb
    if wanted_gb is not None:
        wanted_gb *= share
    capacity = cached_rows(node_set.num_nodes, row_bytes, share * memory, wanted_gb)
    return min(worker.group.all_gather_int(capacity))


def _open_timestamps(worker: Worker, device: torch.device) -> dict[NodeType, Tensor]:
    return {
        node_type: load_timestamps(worker, feature_rows(node_set), worker.held_shards(node_set)).to(device)
        for node_type, node_set in worker.graph.node_sets.items()
        if node_set.timestamp_columns
    }


def _open_versions(worker: Worker, device: torch.device) -> dict[NodeType, VersionIndex]:
    return {
        node_type: VersionIndex.load(worker, Versions.of(node_set), device)
        for node_type, node_set in worker.graph.node_sets.items()
        if node_set.version_counts is not None
    }
