"""The graph as training may see it: without the hidden nodes, and without the edges held out for validation."""

from dataclasses import dataclass

import numpy as np

from partitioning.graph import Edges
from partitioning.keys import mix

HELD_OUT_SHARE = 0.05


def pair_hashes(edges: Edges) -> np.ndarray:
    """The same for both directions of an edge, so that neither gives the other away."""
    low, high = np.minimum(edges.src, edges.dst), np.maximum(edges.src, edges.dst)
    return mix(low.astype(np.uint64) << np.uint64(32) | high.astype(np.uint64))


@dataclass(frozen=True)
class View:
    hidden: np.ndarray | None = None  # bool, for every node: the validation and test nodes
    hold_out: bool = False

    @property
    def key(self) -> list[bool]:
        """Together with a graph's fingerprint, this names the view."""
        return [self.hidden is not None, self.hold_out]

    def visible_edges(self, edges: Edges) -> Edges:
        return self._select(edges, held_out=False) if any(self.key) else edges

    def held_out_edges(self, edges: Edges) -> Edges:
        return self._select(edges, held_out=True)

    def _select(self, edges: Edges, held_out: bool) -> Edges:
        keep = np.full(len(edges.src), not held_out)
        if self.hold_out:
            keep ^= pair_hashes(edges) < np.uint64(HELD_OUT_SHARE * 2**64)
        if self.hidden is not None:
            keep &= ~(self.hidden[edges.src] | self.hidden[edges.dst])
        return edges.where(keep)
