"""h'(v) = W_self h(v) + b + W_neigh LSTM(h(u) for the neighbours u of v, in random order)

Shapes: as in `layer`, with K the fanout and H the LSTM's hidden size.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.dense import Dense, linear
from pipeline.model.layer import Layer
from pipeline.sampling.block import Block
from pipeline.settings import TrainSettings


class Lstm(Layer):
    """`nn.LSTM` holds the weights, but would multiply a node's input again for each time that it was sampled."""

    reads_in_order = True

    def __init__(self, inputs: int, settings: TrainSettings) -> None:
        super().__init__(inputs, settings)
        self.hidden = settings.lstm_dim or inputs
        self.working_width = 5 * self.hidden
        self.lstm: Any = nn.LSTM(inputs, self.hidden)
        self.fc_neigh = Dense(self.hidden, self.outputs, bias=False)
        self.fc_self = Dense(inputs, self.outputs)

    def forward(self, h: Tensor, block: Block) -> Tensor:
        return self.fc_self(h[: len(block)]) + self.fc_neigh(self._read(self._gates(h), block))

    def infer(self, h: Tensor, sweep: Sweep, fanout: int) -> Rows:
        """Over a sample, since an LSTM cannot take a hub's neighbours in pieces or in reasonable time."""
        gates = sweep.map(self._gates, h, 4 * self.hidden)
        own, read = sweep.read(h), sweep.over_sample(self._read, gates, fanout, self.hidden)
        return lambda rows: self.fc_self(own(rows)) + self.fc_neigh(read(rows))

    def _gates(self, h: Tensor) -> Tensor:
        """[S, 4H]: what each row adds to the gates, wherever in a sequence it comes."""
        return linear(h, self.lstm.weight_ih_l0, self.lstm.bias_ih_l0 + self.lstm.bias_hh_l0)

    def _read(self, gates: Tensor, block: Block) -> Tensor:
        """[N, H]: the last state of each node. The longest sequences go first, so that no padding is computed."""
        counts, order = block.counts.sort(descending=True, stable=True)
        running = replace(block, counts=counts).mask().T  # [K, N]
        steps = gates.index_select(0, block.index[order].T[running]).split(running.sum(1).tolist())
        state = cell = gates.new_zeros(len(block), self.hidden)
        ended = []
        for step in filter(len, steps):
            ended.append(state[len(step) :])
            recurrent = linear(state[: len(step)], self.lstm.weight_hh_l0, None)
            admit, keep, new, emit = (step + recurrent).chunk(4, 1)
            cell = keep.sigmoid() * cell[: len(step)] + admit.sigmoid() * new.tanh()
            state = emit.sigmoid() * cell.tanh()
        return torch.cat([state, *reversed(ended)]).index_select(0, order.argsort())
