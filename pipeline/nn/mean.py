"""The mean aggregator, which equals DGL's and PyG's `SAGEConv` with "mean"."""

from torch import Tensor

from pipeline.config.settings import TrainSettings
from pipeline.nn.aggregation import Neighbours, Terms
from pipeline.nn.layer import AdditiveLayer, AveragingLayer, FullGraph, InFeats, LazyRows
from pipeline.nn.linear import Linear
from pipeline.runtime.sparse import Rows


class MeanLayer(AveragingLayer, AdditiveLayer):
    """h'(v) = W_self h(v) + b + W_neigh mean(h(u) for the neighbours u of v)

    Training calls `gather`, which takes the means, and then `add_to`. That only lists the two linear terms, so that
    `Terms.total` can compute those of all edge types in one fused matrix multiplication. Layer-wise inference calls
    `infer_neighbours`, and a server calls `combine`. `forward` is the plain reference, which only tests call. It is
    training's path that tests compare with DGL and PyG.
    """

    takes_sparse_rows = True

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__(in_feats, settings)
        self.fc_neigh = Linear(in_feats.src, self.out_feats, bias=False)
        self.fc_self = Linear(in_feats.dst, self.out_feats)

    def combine(self, h_dst: Rows, mean: Rows, counts: Tensor) -> Tensor:
        out: Tensor = self.fc_self(h_dst) + self.fc_neigh(mean)
        return out

    def add_to(self, terms: Terms, h_dst: Rows, neighbours: Neighbours) -> None:
        terms.add_linear(self.fc_self, h_dst)
        terms.add_linear(self.fc_neigh, neighbours.rows, neighbours.block.dst_rows)

    def infer_neighbours(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        return graph.linear_of_mean(self.fc_neigh, h_src)
