"""What the training loop asks of a graph. Every worker makes each call in step, even with no nodes to ask about."""

from typing import Protocol

import torch
from torch import Tensor

from pipeline.sampling.block import Block
from pipeline.stores.table import FeatureTable


class Store(Protocol):
    """Nodes are int64 tensors of graph-wide numbers. All that goes in or comes out is on `device`."""

    device: torch.device
    max_degree: int
    table: FeatureTable  # the features that this worker holds

    def share(self, nodes: Tensor) -> Tensor:
        """This worker's part of a batch that all workers know."""

    def sample(self, nodes: Tensor, fanout: int, key: Tensor) -> Block:
        """Up to `fanout` distinct neighbours of each node."""

    def gather(self, nodes: Tensor) -> Tensor:
        """The nodes' scaled features, in float32."""

    def reduce(self, block: Block) -> Tensor:
        """The mean of each node's sampled neighbours' features, in float32."""
