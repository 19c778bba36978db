"""Our sampler. A node's sample is a pure function of the key and the node: the same on any device, store and worker."""

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.sampling.block import Block
from pipeline.stores.adjacency import Adjacency


class KeyedSampler:
    def __init__(self, adjacency: Adjacency) -> None:
        self._adjacency, self.capturable = adjacency, adjacency.indices.is_cuda

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        graph = self._adjacency
        device = graph.indices.device
        if not len(graph.indices):
            index = torch.zeros(len(nodes), fanout, dtype=torch.int64, device=device)
            return Block(index, index.new_zeros(len(nodes)), None if graph.weights is None else index.float())
        lists = graph.first, graph.indptr, graph.indices, graph.weights
        return Block(*kernels.on(device).sample(nodes.to(device), fanout, key.to(device), *lists))
