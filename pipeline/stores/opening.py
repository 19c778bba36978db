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
    worker: Worker, view: View, scaler: Scaler, sampler: str, dtype: torch.dtype, exchange: Exchange = "auto"
) -> Store:
    """A collective. The edges have the first claim on a GPU's memory, and the features the second."""
    graph, group, device = worker.graph, worker.group, worker.device
    adjacency = load_adjacency(graph, worker.held, view, worker.cache)
    rows = load_features(graph, worker.held, scaler, view, adjacency, dtype, worker.cache)
    max_degree = max(group.sizes(adjacency.max_degree()))
    on_device = fits(worker, "edges", adjacency.nbytes)
    sample: Sampler
    if sampler == "keyed":
        sample = KeyedSampler(adjacency.to(device if on_device else HOST))
    else:
        where = HOST if dgl_obstacle(device) else device
        sample = DglSampler(adjacency.to(where if on_device else HOST), group.rank, where)
    on_device = on_device and fits(worker, "features", rows.nbytes)
    table = FeatureTable(rows.to(device if on_device else HOST), device, on_host=not on_device)
    if worker.partitioned:
        return PartitionedStore(sample, table, worker.owners, max_degree, exchange)
    return ReplicatedStore(sample, table, group, max_degree)
