"""An aggregator that weighs neighbours by attention, as one head of a graph attention network (GAT) does."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.settings import TrainSettings
from pipeline.nn.layer import FullGraph, InFeats, LazyRows, PerNeighbourLayer
from pipeline.nn.linear import Linear
from pipeline.runtime.block import Block


class AttentionLayer(PerNeighbourLayer):
    """h'(v) = W_self h(v) + b + W_neigh sum(a(u, v) h(u) for the neighbours u of v)

    a(u, v) is the softmax, over those neighbours, of leaky_relu(s_src . h(u) + s_dst . h(v)).
    """

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__(in_feats, settings)
        self.source_width = 4
        self.edge_width = 32
        self.fc_score = nn.Linear(in_feats.src, 2, bias=False)  # s_src and s_dst
        self.fc_score_dst = nn.Linear(in_feats.dst, 2, bias=False) if in_feats.dst != in_feats.src else None
        self.fc_neigh = Linear(in_feats.src, self.out_feats, bias=False)
        self.fc_self = Linear(in_feats.dst, self.out_feats)

    def _score_dst(self, h_dst: Tensor) -> Tensor:
        scores: Tensor = (self.fc_score_dst or self.fc_score)(h_dst)
        return scores

    def aggregate(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        src_scores = self.fc_score(h_src).float()[:, 0]
        dst_scores = block.select(self._score_dst(h_dst)).float()[:, 1:]
        # `index_select`, because the gradient of plain indexing adds up in an order that does not repeat.
        neighbour_scores = src_scores.index_select(0, block.index.flatten()).view_as(block.index)
        logits = _logit(neighbour_scores, dst_scores)
        mask = block.mask()
        attention = logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(1) * mask
        return block.sum(h_src, attention)

    def infer_neighbours(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        src = graph.map(self.fc_score, h_src, 2)
        dst = src if h_dst is h_src else graph.map(self._score_dst, h_dst, 2)
        attention = graph.edge_exp(_logit, src[:, 0].contiguous(), dst[:, 1].contiguous())
        return graph.linear_of_mean(self.fc_neigh, h_src, attention)


def _logit(src_scores: Tensor, dst_scores: Tensor) -> Tensor:
    return F.leaky_relu(src_scores + dst_scores, 0.2)
