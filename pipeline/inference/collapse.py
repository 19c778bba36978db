"""Notices embeddings that have collapsed toward one point."""

import torch
from torch import Tensor

from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import log
from pipeline.runtime.process_group import ProcessGroup

MIN_SPREAD = 0.001  # embeddings that lie closer together than this are reported as collapsed


class Spread:
    """The mean squared distance of unit vectors from their centre, from 0 if all are equal up to 1."""

    def __init__(self, dim: int, device: torch.device) -> None:
        self._sums = torch.zeros(dim + 2, dtype=torch.float64, device=device)  # the vectors, their squares, and 1

    def add(self, embeddings: Tensor) -> None:
        """Counts in some [nodes, dim] embeddings."""
        self._sums[:-2] += embeddings.sum(0)
        self._sums[-2] += torch.linalg.vector_norm(embeddings, dim=1).square().sum()
        self._sums[-1] += len(embeddings)

    def total(self, group: ProcessGroup, min_spread: float, node_type: NodeType) -> float:
        """Returns the spread over all workers, and warns if it is below `min_spread`. A collective."""
        sums = group.all_reduce(self._sums.cpu().clone())
        means = sums / sums[-1].clamp(min=1)
        spread = max(float(means[-2] - means[:-2].square().sum()), 0.0)
        if spread < min_spread and sums[-1] > 1:
            log.warning(
                "The %s have collapsed toward one point (their spread is %.2g, where 1 is the most). Check that the "
                "features differ between nodes, or lower --learning-rate.",
                "embeddings" if node_type == NODE_TYPE else f"embeddings of {node_type}",
                spread,
            )
        return spread
