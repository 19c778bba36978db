"""Our sampler. A node's sample is a pure function of the key and the node: the same on any device, store and worker."""

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.sampling.block import Block
from pipeline.stores.adjacency import Adjacency


class KeyedSampler:
    def __init__(self, adjacency: Adjacency) -> None:
        self._adjacency = adjacency

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        graph = self._adjacency
        device = graph.indices.device
        nodes = nodes.to(device)
        rows = nodes - graph.first if graph.first else nodes
        starts = graph.indptr[rows]
        degrees = graph.indptr[1:][rows] - starts
        counts = degrees.clamp(max=fanout)
        if not len(graph.indices):
            index = torch.zeros(len(nodes), fanout, dtype=torch.int64, device=device)
            return Block(index, counts, None if graph.weights is None else index.float())
        picks = kernels.on(device).pick(nodes, degrees, fanout, key.to(device))
        edges = (starts[:, None] + picks).clamp_(max=len(graph.indices) - 1)
        return Block(
            graph.indices.take(edges).long(), counts, None if graph.weights is None else graph.weights.take(edges)
        )
