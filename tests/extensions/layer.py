"""A new aggregator, which tests/test_extending.py copies to pipeline/nn/. Its line in `AGGREGATORS` is:

"contrast": "pipeline.nn.layer_added:ContrastLayer",
"""

from pipeline.nn.layer import AveragingLayer
from pipeline.nn.linear import Linear


class ContrastLayer(AveragingLayer):
    """h'(v) = W_self h(v) + b + W_gap |h(v) - mean(h(u) for the neighbours u of v)|"""

    def __init__(self, in_feats, settings):
        super().__init__(in_feats, settings)
        self.fc_self = Linear(in_feats.src, self.out_feats)
        self.fc_gap = Linear(in_feats.src, self.out_feats, bias=False)

    def combine(self, h_dst, mean, counts):
        return self.fc_self(h_dst) + self.fc_gap((h_dst - mean).abs())

    def infer(self, h_src, h_dst, graph, fanout):
        own, mean, counts = graph.read(h_dst), graph.mean(h_src), graph.read(graph.degrees)
        return lambda rows: self.combine(own(rows), mean(rows), counts(rows))
