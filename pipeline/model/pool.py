"""h'(v) = W_self h(v) + b + W_neigh max(relu(W_pool h(u) + b_pool) for the neighbours u of v)"""

from typing import Any

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.dense import Dense, linear
from pipeline.model.layer import Layer
from pipeline.sampling.block import Block
from pipeline.settings import TrainSettings

_NODES_AT_ONCE = 128  # whose neighbours' rows stay in the CPU's cache


class Pool(Layer):
    """The maximum and ReLU commute, so only the maxima go through ReLU."""

    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__(inputs, settings)
        self.working_width = 2 * inputs
        self.fc_pool = Dense(inputs, inputs)
        self.fc_neigh = Dense(inputs, self.outputs, bias=False)
        self.fc_self = Dense(inputs, self.outputs)

    def forward(self, h: Tensor, block: Block) -> Tensor:
        if h.is_cpu and not h.requires_grad:
            pooled = _MaxOfDense.apply(h, self.fc_pool.weight, self.fc_pool.bias, block)
        else:
            pooled, _ = block.max(self.fc_pool(h))
        return self.fc_self(h[: len(block)]) + self.fc_neigh(pooled.relu())

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        own, pooled = sweep.read(h), sweep.relu_max(sweep.map(self.fc_pool, h, self.inputs))
        return lambda rows: self.fc_self(own(rows)) + self.fc_neigh(pooled(rows))


class _MaxOfDense(torch.autograd.Function):
    """For rows that need no gradient. Only the winner of each column moves the weights, so the others are not read."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor, block: Block) -> Tensor:
        largest, winners = block.max(linear(rows, weight, bias))
        context.save_for_backward(rows, winners, block.counts)
        return largest

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:
        rows, winners, counts = context.saved_tensors
        gradient = gradient * (counts > 0)[:, None]
        of_weight = gradient.new_zeros(gradient.shape[1], rows.shape[1])
        for index, shares in zip(winners.split(_NODES_AT_ONCE), gradient.split(_NODES_AT_ONCE), strict=True):
            of_weight += kernels.on(rows.device).sum_rows(rows, index.t(), shares.t())
        return None, of_weight, gradient.sum(0), None
