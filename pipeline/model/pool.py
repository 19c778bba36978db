"""h'(v) = W_self h(v) + b + W_neigh max(relu(W_pool h(u) + b_pool) for the neighbours u of v)"""

from torch import Tensor

from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.dense import Dense
from pipeline.model.layer import Layer
from pipeline.sampling.block import Block
from pipeline.settings import TrainSettings


class Pool(Layer):
    """The maximum and ReLU commute, so only the maxima go through ReLU."""

    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__(inputs, settings)
        self.working_width = 2 * inputs
        self.fc_pool = Dense(inputs, inputs)
        self.fc_neigh = Dense(inputs, self.outputs, bias=False)
        self.fc_self = Dense(inputs, self.outputs)

    def forward(self, h: Tensor, block: Block) -> Tensor:
        return self.fc_self(h[: len(block)]) + self.fc_neigh(block.max(self.fc_pool(h)).relu())

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        own, pooled = sweep.read(h), sweep.relu_max(sweep.map(self.fc_pool, h, self.inputs))
        return lambda rows: self.fc_self(own(rows)) + self.fc_neigh(pooled(rows))
