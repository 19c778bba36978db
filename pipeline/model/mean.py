"""h'(v) = W_self h(v) + b + W_neigh mean(h(u) for the neighbours u of v)"""

from torch import Tensor

from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.dense import Dense
from pipeline.model.layer import AveragingLayer
from pipeline.settings import TrainSettings


class Mean(AveragingLayer):
    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__(inputs, settings)
        self.fc_neigh = Dense(inputs, self.outputs, bias=False)
        self.fc_self = Dense(inputs, self.outputs)

    def combine(self, own: Tensor, mean: Tensor, counts: Tensor) -> Tensor:
        return self.fc_self(own) + self.fc_neigh(mean)

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        own, neighbours = sweep.read(h), sweep.projected_mean(self.fc_neigh, h)
        return lambda rows: self.fc_self(own(rows)) + neighbours(rows)
