"""Builds the store that a worker trains from."""

import torch

from pipeline.sampling.dgl_sampler import DglSampler
from pipeline.sampling.keyed import KeyedSampler
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.features import Scaler, load_features
from pipeline.stores.replicated import ReplicatedStore
from pipeline.stores.store import Store
from pipeline.stores.view import View
from pipeline.worker import Worker


def open_store(worker: Worker, view: View, scaler: Scaler, sampler: str, dtype: torch.dtype) -> Store:
    graph, group, device = worker.graph, worker.group, worker.device
    adjacency = load_adjacency(graph, worker.held, view, worker.cache)
    table = load_features(graph, worker.held, scaler, view, adjacency, dtype, worker.cache).to(device)
    sample = DglSampler(adjacency, group.rank) if sampler == "dgl" else KeyedSampler(adjacency.to(device))
    return ReplicatedStore(sample, table, group, device, max(group.sizes(adjacency.max_degree())))
