"""Layers as a user would write them for DGL."""

import torch
from torch import nn


class Mixer(nn.Module):
    """It has a message function of its own, dropout, buffers, and a parameter that is not trained."""

    def __init__(self, inputs, outputs, dropout=0.0):
        super().__init__()
        self.edge, self.own = nn.Linear(2 * inputs, outputs), nn.LazyLinear(outputs)
        self.norm, self.drop = nn.BatchNorm1d(outputs), nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.tensor(0.5), requires_grad=False)

    def forward(self, block, features):
        import dgl.function

        with block.local_scope():
            block.srcdata["h"], block.dstdata["h"] = features
            block.update_all(self.message, dgl.function.mean("m", "out"))
            return self.norm(self.own(self.drop(features[1])) + self.gain * block.dstdata["out"])

    def message(self, edges):
        return {"m": self.edge(torch.cat([edges.src["h"], edges.dst["h"]], 1)).tanh()}


class TooWide(nn.Linear):
    def forward(self, block, features):
        return super().forward(features[1]).repeat(1, 2)
