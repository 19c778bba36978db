"""h'(v) = W mean(h(u) for v itself and its neighbours u) + b

With edge weights, the neighbours share their part of that mean by weight.
"""

import torch
from torch import Tensor, nn

from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.dense import Dense
from pipeline.model.layer import AveragingLayer
from pipeline.settings import TrainSettings


class Gcn(AveragingLayer):
    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__(inputs, settings)
        self.fc_neigh = Dense(inputs, self.outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(self.outputs))

    def combine(self, own: Tensor, mean: Tensor, counts: Tensor) -> Tensor:
        return self.fc_neigh(_together(own, mean, counts)) + self.bias

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        narrows = self.outputs < self.inputs
        table = sweep.map(self.fc_neigh, h, self.outputs) if narrows else h
        own, mean, counts = sweep.read(table), sweep.mean(table), sweep.read(sweep.degrees)
        if narrows:
            return lambda rows: _together(own(rows), mean(rows), counts(rows)) + self.bias
        return lambda rows: self.combine(own(rows), mean(rows), counts(rows))


def _together(own: Tensor, mean: Tensor, counts: Tensor) -> Tensor:
    return torch.lerp(mean.float(), own.float(), 1 / (counts[:, None] + 1))
