"""The neighbour lists that pretraining works on."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.stores import Adjacency


@dataclass(frozen=True)
class NeighbourLists:
    """The neighbours that the nodes of one end have at the other. Every node has some."""

    indptr: Tensor
    indices: Tensor
    degrees: Tensor  # float [nodes, 1]

    @classmethod
    def of(cls, edges: Adjacency, other_way: Adjacency, device: torch.device) -> "NeighbourLists":
        """Numbers the nodes that have edges from 0. So those that only held-out edges bring change no draw or sum."""
        degrees = edges.degrees()
        degrees = degrees[degrees > 0]
        new_numbers = (other_way.degrees() > 0).cumsum(0) - 1
        indptr = F.pad(degrees.cumsum(0), (1, 0))
        return cls(indptr.to(device), new_numbers[edges.indices].to(device), degrees.float()[:, None].to(device))

    def sum(self, rows: Tensor) -> Tensor:
        """Returns each node's sum of its neighbours' rows."""
        return F.embedding_bag(self.indices, rows, self.indptr[:-1], mode="sum")
