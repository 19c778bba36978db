"""How far apart embeddings lie: their mean squared distance from their centre, from 0 for one point up to 1."""

import torch
from torch import Tensor

from partitioning.progress import log
from pipeline.group import Group

COLLAPSED = 0.001


class Spread:
    def __init__(self, dim: int, device: torch.device) -> None:
        self._sums = torch.zeros(dim + 2, dtype=torch.float64, device=device)  # the vectors, their squares, and 1

    def add(self, z: Tensor) -> None:
        self._sums[:-2] += z.sum(0)
        self._sums[-2] += torch.linalg.vector_norm(z, dim=1).square().sum()
        self._sums[-1] += len(z)

    def total(self, group: Group, collapsed: float = COLLAPSED) -> float:
        """A collective, which warns of a spread below `collapsed`."""
        sums = group.sum_(self._sums.cpu().clone())
        spread = max(float(sums[-2] / sums[-1] - (sums[:-2] / sums[-1]).square().sum()), 0.0)
        if spread < collapsed and sums[-1] > 1:
            log.warning(
                "The embeddings have collapsed toward one point (their spread is %.2g, where 1 is the most). Check "
                "that the features differ between nodes, or lower --learning-rate.",
                spread,
            )
        return spread
