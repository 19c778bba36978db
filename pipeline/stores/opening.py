"""Builds the store that a worker trains from."""

import torch

from pipeline.sampling.block import Sampler
from pipeline.sampling.choice import dgl_obstacle
from pipeline.sampling.dgl_sampler import DglSampler
from pipeline.sampling.keyed import KeyedSampler
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.features import Scaler, load_features
from pipeline.stores.partitioned import Exchange, PartitionedStore
from pipeline.stores.placement import HOST, fits
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.store import Store
from pipeline.stores.table import FeatureTable
from pipeline.stores.view import View
from pipeline.worker import Worker


def open_store(
    worker: Worker,
    view: View,
    scaler: Scaler,
    sampler: str,
    dtype: torch.dtype,
    exchange: Exchange = "auto",
    beside: Store | None = None,
) -> Store:
    """A collective. The edges have the first claim on a GPU's memory, and the features the second.

    `beside` is an open store of another view. The features never go on the device a second time: the two stores share
    them, or where they hold degrees, which differ by view, this store's stay in host memory.
    """
    graph, group, device = worker.graph, worker.group, worker.device
    adjacency = load_adjacency(graph, worker.held, view, worker.cache)
    max_degree = max(group.sizes(adjacency.max_degree()))
    on_device = fits(worker, "edges", adjacency.nbytes)
    sample: Sampler
    if sampler == "keyed":
        sample = KeyedSampler(adjacency.to(device if on_device else HOST))
    else:
        where = HOST if dgl_obstacle(device) else device
        sample = DglSampler(adjacency.to(where if on_device else HOST), group.rank, where)
    if beside and not scaler.encoding.degrees:
        table = beside.table
    else:
        rows = load_features(graph, worker.held, scaler, view, adjacency, dtype, worker.cache)
        on_device = on_device and not beside and fits(worker, "features", rows.nbytes)
        table = FeatureTable(rows.to(device if on_device else HOST), device)
    if worker.partitioned:
        return PartitionedStore(sample, table, worker.owners, max_degree, exchange)
    return ReplicatedStore(sample, table, group, max_degree)
