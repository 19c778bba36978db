"""Blocks of similar sources, each of which shares its negatives.

Most of a source's softmax lies on what similar sources have had. So a block draws from its own edges, which gives a far
better gradient than as many draws from all destinations would.

Shapes: G blocks, B the sources of one, S its negatives.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.runtime.ragged import entries_of_rows
from pipeline.training.pretraining.lists import NeighbourLists

_SOURCES_PER_BLOCK = 256
_CLUSTERS = 256
_NEAR_NEGATIVES = 720  # from the block's own edges
_RANDOM_NEGATIVES = 304  # by the square root of popularity


class Blocks:
    """Groups the sources by the nearest of some random ones.

    Attributes:
        sources: [G, B], padded with source 0.
        degrees: [G, B, 1] of those, with 0 for padding.
    """

    def __init__(
        self, z_src: Tensor, of_src: NeighbourLists, of_dst: NeighbourLists, generator: torch.Generator
    ) -> None:
        self._generator = generator
        centres = z_src[torch.randint(len(z_src), (_CLUSTERS,), generator=generator).to(z_src.device)]
        order = (z_src @ centres.T).argmax(1).argsort(stable=True)
        size = min(_SOURCES_PER_BLOCK, len(order))
        num_blocks = math.ceil(len(order) / size)
        padding = (0, num_blocks * size - len(order))
        self.sources = F.pad(order, padding).view(num_blocks, size)
        self.degrees = F.pad(of_src.degrees[order, 0], padding).view(num_blocks, size, 1)

        entries, counts = entries_of_rows(of_src.indptr, order)
        block_of_edge = (torch.arange(len(order), device=order.device) // size).repeat_interleave(counts)
        self._edges = (block_of_edge << 32 | of_src.indices[entries]).sort().values
        self._numbers = torch.arange(num_blocks, device=order.device)[:, None]
        self._first_edges = torch.searchsorted(self._edges, self._numbers << 32)
        self._num_edges = torch.searchsorted(self._edges, (self._numbers + 1) << 32) - self._first_edges
        weights = of_dst.degrees[:, 0].double().sqrt()
        self._chances = weights / weights.sum()

    def draw(self) -> tuple[Tensor, Tensor]:
        """Returns negatives [G, S], and what is added to their logits to undo their chances of being drawn."""
        near = self._edges[self._first_edges + (self._evenly_spaced(_NEAR_NEGATIVES) * self._num_edges).long()]
        random = torch.searchsorted(self._chances.cumsum(0), self._evenly_spaced(_RANDOM_NEGATIVES))
        negatives = torch.cat([near.int().long(), random.clamp_(max=len(self._chances) - 1)], 1)
        keys = self._numbers << 32 | negatives
        num_edges = torch.searchsorted(self._edges, keys, right=True) - torch.searchsorted(self._edges, keys)
        expected = _NEAR_NEGATIVES * num_edges / self._num_edges + _RANDOM_NEGATIVES * self._chances[negatives]
        return negatives, -expected.log().float()

    def _evenly_spaced(self, count: int) -> Tensor:
        """Returns [G, count] in [0, 1), from a random offset for each block."""
        offsets = torch.rand(len(self.sources), 1, generator=self._generator).double()
        return ((torch.arange(count) + offsets) / count).to(self.sources.device)
