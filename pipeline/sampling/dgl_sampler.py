"""DGL's neighbour sampler, one hop at a time, over our arrays."""

import torch
from torch import Tensor

from pipeline.hashing import key_of
from pipeline.sampling.block import Block
from pipeline.sampling.dgl_import import import_dgl
from pipeline.stores.adjacency import Adjacency

MAX_EDGES = 2**31 - 1  # DGL wants offsets as narrow as the indices, and wider indices would be a copy


class DglSampler:
    """Bare `sample_neighbors`, because the blocks of DGL's `NeighborSampler` do not repeat on several threads."""

    capturable = False  # DGL sizes its output on the host

    def __init__(self, adjacency: Adjacency, rank: int = 0, device: torch.device | None = None) -> None:
        """It samples on `device`. A GPU reads an `adjacency` that is in host memory through a pinned copy."""
        self._dgl, self._adjacency, self._rank = import_dgl(), adjacency, rank
        self._device = device or adjacency.indices.device
        pinned = self._device.type == "cuda" and adjacency.indices.is_cpu
        indices = adjacency.indices.clone() if pinned else adjacency.indices  # a mapped file cannot be pinned
        arrays = (adjacency.indptr.int(), indices, indices.new_empty(0))
        self._graph = self._dgl.graph(("csc", arrays), num_nodes=adjacency.nodes, idtype=torch.int32).formats("csc")
        if pinned:
            self._graph.pin_memory_()
        self._degrees = adjacency.degrees().to(self._device)

    def __call__(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        nodes, weights = nodes.to(self._device), self._adjacency.weights
        index = nodes.new_zeros(len(nodes), fanout)
        block = Block(index, self._degrees[nodes].clamp(max=fanout), None if weights is None else index.float())
        if len(nodes) and len(self._adjacency.indices):
            self._dgl.seed(key_of(int(key), self._rank) % 2**31)
            sampled = self._dgl.sampling.sample_neighbors(
                self._graph, nodes.int(), fanout, copy_ndata=False, copy_edata=weights is not None
            )
            # The edges come node by node, in the order asked, and an edge's id is its place in our arrays.
            mask = block.mask()
            index.masked_scatter_(mask, sampled.edges(order="eid")[0].long())
            if block.weights is not None and weights is not None:
                edges = sampled.edata[self._dgl.EID].long().to(weights.device)
                block.weights.masked_scatter_(mask, weights[edges].to(self._device))
        return block
