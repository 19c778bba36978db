"""The paper's convolutional aggregator, which equals DGL's `SAGEConv` with "gcn"."""

import torch
from torch import Tensor, nn

from partitioning.io.errors import InputError
from pipeline.config.settings import TrainSettings
from pipeline.nn.layer import AveragingLayer, FullGraph, InFeats, LazyRows
from pipeline.nn.linear import Linear
from pipeline.runtime.sparse import Rows


class GcnLayer(AveragingLayer):
    """h'(v) = W mean(h(u) for v itself and its neighbours u) + b

    With edge weights, the neighbours divide their part of that mean by weight.
    """

    takes_sparse_rows = True

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__(in_feats, settings)
        if in_feats.src != in_feats.dst:
            raise InputError(
                f"--aggregator gcn averages a node with its neighbours, so all types need inputs of one width, and two "
                f"have {in_feats.src} and {in_feats.dst}. Use another aggregator, such as mean."
            )
        self.fc_neigh = Linear(in_feats.src, self.out_feats, bias=False)
        self.bias = nn.Parameter(torch.zeros(self.out_feats))

    def combine(self, h_dst: Rows, mean: Rows, counts: Tensor) -> Tensor:
        if isinstance(h_dst, Tensor) and isinstance(mean, Tensor):
            return self.fc_neigh(_mean_with_self(h_dst, mean, counts)) + self.bias
        return _mean_with_self(self.fc_neigh(h_dst), self.fc_neigh(mean), counts) + self.bias  # sparse rows stay so

    def infer(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        counts = graph.read(graph.degrees)
        if self.out_feats >= self.in_feats.src:
            own = graph.read(h_dst)
            mean = graph.mean(h_src)
            return lambda rows: self.combine(own(rows), mean(rows), counts(rows))
        # The map is linear, so applying it first gives the same, and sends narrower rows along the edges.
        src = graph.map(self.fc_neigh, h_src, self.out_feats)
        dst = src if h_dst is h_src else graph.map(self.fc_neigh, h_dst, self.out_feats)
        own = graph.read(dst)
        mean = graph.mean(src)
        return lambda rows: _mean_with_self(own(rows), mean(rows), counts(rows)) + self.bias


def _mean_with_self(h_dst: Tensor, mean: Tensor, counts: Tensor) -> Tensor:
    return torch.lerp(mean.float(), h_dst.float(), 1 / (counts[:, None] + 1))
