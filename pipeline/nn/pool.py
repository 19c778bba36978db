"""The paper's pooling aggregators: by maximum, which equals DGL's `SAGEConv` with "pool", and by mean."""

from typing import Any

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.nn.layer import FullGraph, InFeats, LazyRows, PerNeighbourLayer
from pipeline.nn.linear import Linear, linear
from pipeline.runtime.block import Block

_NODES_AT_ONCE = 64  # few enough that their neighbours' rows stay in the CPU's cache


class MaxPoolLayer(PerNeighbourLayer):
    """h'(v) = W_self h(v) + b + W_neigh max(relu(W_pool h(u) + b_pool) for the neighbours u of v)

    The maximum and ReLU commute, so only the maxima go through ReLU.
    """

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__(in_feats, settings)
        self.scratch_width = 2 * in_feats.src
        self.source_width = 2 * in_feats.src
        self.fc_pool = Linear(in_feats.src, in_feats.src)
        self.fc_neigh = Linear(in_feats.src, self.out_feats, bias=False)
        self.fc_self = Linear(in_feats.dst, self.out_feats)

    def aggregate(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        if h_src.is_cpu and not h_src.requires_grad:
            pooled = _MaxOfLinear.apply(h_src, self.fc_pool.weight, self.fc_pool.bias, block)
        else:
            pooled, _ = block.max(self.fc_pool(h_src))
        return pooled.relu()

    def infer_neighbours(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        pooled = graph.relu_max(graph.map(self.fc_pool, h_src, self.in_feats.src))
        return lambda rows: self.fc_neigh(pooled(rows))


class MeanPoolLayer(PerNeighbourLayer):
    """h'(v) = W_self h(v) + b + W_neigh mean(relu(W_pool h(u) + b_pool) for the neighbours u of v)"""

    takes_edge_weights = True

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__(in_feats, settings)
        self.source_width = 6 * self.out_feats
        self.fc_pool = Linear(in_feats.src, self.out_feats)
        self.fc_neigh = Linear(self.out_feats, self.out_feats, bias=False)
        self.fc_self = Linear(in_feats.dst, self.out_feats)

    def _message(self, h_src: Tensor) -> Tensor:
        return self.fc_pool(h_src).relu()

    def aggregate(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        return block.sum(self._message(h_src), kernels.mean_coefficients(block))

    def infer_neighbours(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        pooled = graph.mean(graph.map(self._message, h_src, self.out_feats))
        return lambda rows: self.fc_neigh(pooled(rows))


class _MaxOfLinear(torch.autograd.Function):
    """`block.max(linear(h_src))` for an input that needs no gradient, such as the first layer's.

    Only the argmax of each column contributes to the weight's gradient, so the backward pass reads no other row.
    """

    @staticmethod
    def forward(ctx: Any, h_src: Tensor, weight: Tensor, bias: Tensor, block: Block) -> Tensor:
        largest, argmax = kernels.on(h_src.device).max_rows(
            linear(h_src, weight.detach(), bias), block.index, block.counts
        )
        ctx.save_for_backward(h_src, argmax, block.counts)
        return largest

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:
        h_src, argmax, counts = ctx.saved_tensors
        gradient = gradient * (counts > 0)[:, None]
        grad_weight = gradient.new_zeros(gradient.shape[1], h_src.shape[1])
        for index, coefficients in zip(argmax.split(_NODES_AT_ONCE), gradient.split(_NODES_AT_ONCE), strict=True):
            grad_weight += kernels.on(h_src.device).sum_rows(h_src, index.t(), coefficients.t())
        return None, grad_weight, gradient.sum(0), None
