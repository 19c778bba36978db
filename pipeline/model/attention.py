"""h'(v) = W_self h(v) + b + W_neigh sum(a(u, v) h(u) for the neighbours u of v)

a(u, v) is the softmax, over those neighbours, of leaky_relu(s_src . h(u) + s_dst . h(v)), as in one head of GAT.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.dense import Dense
from pipeline.model.layer import Layer
from pipeline.sampling.block import Block
from pipeline.settings import TrainSettings

_SLOPE = 0.2


class Attention(Layer):
    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__(inputs, settings)
        self.fc_score = nn.Linear(inputs, 2, bias=False)  # s_src and s_dst
        self.fc_neigh = Dense(inputs, self.outputs, bias=False)
        self.fc_self = Dense(inputs, self.outputs)

    def forward(self, h: Tensor, block: Block) -> Tensor:
        as_src, as_dst = self.fc_score(h).float().unbind(1)
        # `index_select`, because the gradient of plain indexing adds up in an order that does not repeat.
        neighbours = as_src.index_select(0, block.index.flatten()).view_as(block.index)
        logits, mask = F.leaky_relu(neighbours + as_dst[: len(block), None], _SLOPE), block.mask()
        shares = logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(1) * mask
        return self.fc_self(h[: len(block)]) + self.fc_neigh(block.sum(h, shares))

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        """One number for each edge, with which the rest is a weighted mean."""
        as_src, as_dst = sweep.map(self.fc_score, h, 2).T.contiguous()
        as_src, sources = sweep.group.concat(as_src), sweep.adjacency.indices
        weights, largest = sweep.scratch.zeros(len(sources)), torch.full_like(as_dst, -torch.inf)
        for edges, rows in sweep.edges():
            weights[edges] = F.leaky_relu(as_src.index_select(0, sources[edges]) + as_dst[rows], _SLOPE)
            largest.scatter_reduce_(0, rows, weights[edges], "amax")
        for edges, rows in sweep.edges():
            weights[edges].sub_(largest[rows]).exp_()
        own, neighbours = sweep.read(h), sweep.projected_mean(self.fc_neigh, h, weights)
        return lambda rows: self.fc_self(own(rows)) + neighbours(rows)
