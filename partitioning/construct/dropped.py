"""Counts the rows of an edge table that become no edge."""

from dataclasses import dataclass

import numpy as np

from partitioning.formats.graph import WEIGHT
from partitioning.tables.values import NO_ID_HASHES

_NO_ID_HASHES = np.array(list(NO_ID_HASHES), np.uint64)
Ends = tuple[np.ndarray, np.ndarray]  # something of each edge's source, and of its destination


@dataclass
class DroppedEdges:
    """Counts of rows, by reason. An example is an end (0 for the source and 1 for the destination) and its hash."""

    unknown: int = 0  # they name a node that no node table has
    no_id: int = 0  # at one end, as a guest's order
    self_loop: int = 0
    zero_weight: int = 0
    unknown_example: list[int] | None = None
    no_id_example: list[int] | None = None

    def count(self, hashes: Ends, nodes: Ends, data: np.ndarray | None, one_type: bool) -> np.ndarray:
        """Counts some more rows, whose `nodes` are -1 where there is none. Returns a mask of those that are kept."""
        keep: np.ndarray = (nodes[0] | nodes[1]) >= 0
        if not keep.all():
            dangling = ~keep
            self._count_dangling(
                np.stack([end[dangling] for end in hashes], 1), np.stack([end[dangling] < 0 for end in nodes], 1)
            )
        if one_type:
            is_loop = keep & (hashes[0] == hashes[1])
            self.self_loop += int(np.count_nonzero(is_loop))
            keep &= ~is_loop
        if data is not None and WEIGHT in (data.dtype.names or ()):
            is_zero = keep & (data[WEIGHT] == 0)
            self.zero_weight += int(np.count_nonzero(is_zero))
            keep &= ~is_zero
        return keep

    def _count_dangling(self, hashes: np.ndarray, not_found: np.ndarray) -> None:
        """Both arguments are [rows, 2]."""
        no_id = not_found & np.isin(hashes, _NO_ID_HASHES)
        unknown = not_found & ~no_id.any(1, keepdims=True)
        self.no_id += int(no_id.any(1).sum())
        self.unknown += int(unknown.any(1).sum())
        self.no_id_example = self.no_id_example or _example(hashes, no_id)
        self.unknown_example = self.unknown_example or _example(hashes, unknown)

    def __add__(self, other: "DroppedEdges") -> "DroppedEdges":
        return DroppedEdges(
            unknown=self.unknown + other.unknown,
            no_id=self.no_id + other.no_id,
            self_loop=self.self_loop + other.self_loop,
            zero_weight=self.zero_weight + other.zero_weight,
            unknown_example=self.unknown_example or other.unknown_example,
            no_id_example=self.no_id_example or other.no_id_example,
        )

    @property
    def dangling(self) -> int:
        return self.unknown + self.no_id

    def by_reason(self) -> dict[str, int]:
        """Returns the counts as a manifest has them."""
        counts = {"dangling": self.dangling, "self_loop": self.self_loop}
        return counts | {"zero_weight": self.zero_weight} if self.zero_weight else counts


def _example(hashes: np.ndarray, chosen: np.ndarray) -> list[int] | None:
    if not chosen.any():
        return None
    row, end = np.argwhere(chosen)[0]
    return [int(end), int(hashes[row, end])]
