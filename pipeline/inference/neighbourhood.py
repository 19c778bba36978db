"""Exact embeddings of a few nodes, from the small graph of all that they depend on."""

import numpy as np
import torch
from torch import Tensor

from partitioning.graph import Edges, Graph
from pipeline.inference.exact import scratch_for
from pipeline.inference.sweep import Sweep
from pipeline.model.saved import Model
from pipeline.stores.adjacency import Adjacency
from pipeline.stores.owners import Owners
from pipeline.stores.placement import HOST
from pipeline.worker import Worker


def infer_some(worker: Worker, model: Model, wanted: np.ndarray) -> Tensor:
    """For a worker that is alone. `wanted` is sorted."""
    graph, network, encoding = worker.graph, model.network.to(worker.device), model.scaler.encoding
    nodes = wanted
    for _ in network.stack:
        edges = _in_edges(graph, nodes)
        nodes = np.union1d(nodes, edges.src)
    # The outermost nodes keep no edges. Their outputs are then wrong, and no wanted node reads those.
    indptr = torch.from_numpy(np.searchsorted(edges.dst, np.append(nodes, graph.nodes)))
    weights = None if edges.weight is None else torch.from_numpy(edges.weight)
    adjacency = Adjacency(0, indptr, torch.from_numpy(np.searchsorted(nodes, edges.src)).int(), weights)
    scratch = scratch_for(worker, HOST)
    features, filled = scratch.zeros(len(nodes), len(model.scaler.mean)), 0
    for shard, rows in graph.by_shard(nodes):
        degrees = _degrees(graph, shard) if encoding.degrees else None
        features[filled : filled + len(rows)] = model.scaler(encoding.reader(graph, shard, degrees)(rows))
        filled += len(rows)

    def keys() -> Tensor:
        return torch.tensor(graph.take(nodes, "key").to_numpy().view(np.int64))

    sweep = Sweep(adjacency, Owners([range(len(nodes))], worker.group), keys, scratch, worker.device)
    embeddings, chosen = network.infer(features, sweep), torch.from_numpy(np.isin(nodes, wanted))
    return torch.cat([embeddings(rows)[chosen[rows]] for rows in sweep.chunks(network.dim) if chosen[rows].any()])


def _in_edges(graph: Graph, nodes: np.ndarray) -> Edges:
    found = [Edges(np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.float32) if graph.weighted else None)]
    for shard, rows in graph.by_shard(nodes):
        found += [edges.where(np.isin(edges.dst, rows + graph.offsets[shard])) for edges in graph.read_edges(shard)]
    dst, src, weights = zip(*found, strict=True)
    return Edges(np.concatenate(dst), np.concatenate(src), np.concatenate(weights) if graph.weighted else None)


def _degrees(graph: Graph, shard: int) -> Tensor:
    span = graph.span(range(shard, shard + 1))
    counts = (np.bincount(edges.dst - span.start, minlength=len(span)) for edges in graph.read_edges(shard))
    return torch.from_numpy(sum(counts, np.zeros(len(span), np.int64)))
