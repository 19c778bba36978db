"""The paper's LSTM aggregator. With --lstm-dim 0 it equals DGL's `SAGEConv` with "lstm".

Shapes: N destination nodes, S source nodes, K the fanout, H the LSTM's hidden size.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.settings import TrainSettings
from pipeline.nn.layer import FullGraph, InFeats, LazyRows, PerNeighbourLayer
from pipeline.nn.linear import Linear, linear
from pipeline.runtime.block import Block


class LstmLayer(PerNeighbourLayer):
    """h'(v) = W_self h(v) + b + W_neigh LSTM(h(u) for the neighbours u of v, in random order)

    `nn.LSTM` holds the weights but is not called, because it would multiply a node's input again for each time that the
    node was sampled.
    """

    depends_on_order = True

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__(in_feats, settings)
        self.hidden = settings.lstm_dim or in_feats.src
        self.scratch_width = 5 * self.hidden
        self.source_width = 4 * self.hidden
        self.edge_width = 19 * self.hidden
        self.lstm: Any = nn.LSTM(in_feats.src, self.hidden)
        self.fc_neigh = Linear(self.hidden, self.out_feats, bias=False)
        self.fc_self = Linear(in_feats.dst, self.out_feats)

    def aggregate(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        return self._last_states(self._input_gates(h_src), block)

    def infer_neighbours(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        """Reads a sample of the neighbours, since an LSTM cannot take a hub's in pieces or in reasonable time."""
        gates = graph.map(self._input_gates, h_src, 4 * self.hidden)
        states = graph.over_sample(self._last_states, gates, fanout, self.hidden)
        return lambda rows: self.fc_neigh(states(rows))

    def _input_gates(self, h_src: Tensor) -> Tensor:
        """Returns [S, 4H]: what each source node adds to the four gates, wherever in a sequence it comes."""
        return linear(h_src, self.lstm.weight_ih_l0, self.lstm.bias_ih_l0 + self.lstm.bias_hh_l0)

    def _last_states(self, gates: Tensor, block: Block) -> Tensor:
        """Returns [N, H]: each node's hidden state after its last neighbour.

        As in a `PackedSequence`, the longest sequences go first, so that no padding is computed.
        """
        counts, order = block.counts.sort(descending=True, stable=True)
        running = replace(block, counts=counts).mask().T  # [K, N]
        sources = block.index[order].T[running]  # every node's first neighbour, then every second, and so on
        steps = gates.index_select(0, sources).split(running.sum(1).tolist())
        state = gates.new_zeros(block.num_dst_nodes, self.hidden)
        cell = state
        ended = []
        for step in filter(len, steps):
            ended.append(state[len(step) :])
            recurrent = linear(state[: len(step)], self.lstm.weight_hh_l0, None)
            input_gate, forget_gate, candidate, output_gate = (step + recurrent).chunk(4, 1)
            cell = forget_gate.sigmoid() * cell[: len(step)] + input_gate.sigmoid() * candidate.tanh()
            state = output_gate.sigmoid() * cell.tanh()
        return torch.cat([state, *reversed(ended)]).index_select(0, order.argsort())
