"""The graph as training may see it: without the hidden nodes, and without the edges held out for validation."""

from dataclasses import dataclass

import numpy as np

from partitioning.graph import Edges
from partitioning.keys import mix

HELD_OUT_SHARE = 0.05


@dataclass(frozen=True)
class View:
    hidden: np.ndarray | None = None  # bool, for every node: the validation and test nodes
    id_hashes: np.ndarray | None = None  # uint32, for every node. With them, some edges are held out

    @property
    def key(self) -> list[bool | str]:
        """Together with a graph's fingerprint, this names the view."""
        return [self.hidden is not None, self.id_hashes is not None and "held out by id"]

    def pair_hashes(self, edges: Edges) -> np.ndarray:
        """A hash of each edge's two ids, so that it is held out in both directions, and in tomorrow's graph too."""
        assert self.id_hashes is not None
        src, dst = self.id_hashes[edges.src], self.id_hashes[edges.dst]
        return mix(np.minimum(src, dst).astype(np.uint64) << np.uint64(32) | np.maximum(src, dst))

    def visible_edges(self, edges: Edges) -> Edges:
        return self._select(edges, held_out=False) if any(self.key) else edges

    def held_out_edges(self, edges: Edges) -> Edges:
        return self._select(edges, held_out=True)

    def _select(self, edges: Edges, held_out: bool) -> Edges:
        keep = np.full(len(edges.src), not held_out)
        if self.id_hashes is not None:
            keep ^= self.pair_hashes(edges) < np.uint64(HELD_OUT_SHARE * 2**64)
        if self.hidden is not None:
            keep &= ~(self.hidden[edges.src] | self.hidden[edges.dst])
        return edges.where(keep)
