"""Views of a graph: what training may not see. A view holds no data, since each node's own columns decide."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from partitioning.formats.graph import ID_HASH, TEST, VAL, Edges, EdgeSet, NodeSet
from partitioning.formats.id_hashes import mix
from pipeline.stores.book import PartitionBook

HELD_OUT_FRACTION = 0.05


class JudgedEdges(NamedTuple):
    """Some edges, and what a view makes of each. One that touches a hidden node is neither visible nor held out."""

    edges: Edges
    visible: np.ndarray
    held_out: np.ndarray
    hashes: np.ndarray  # of an edge's two ids: the same in both directions, and in tomorrow's graph


@dataclass(frozen=True)
class View:
    """Which nodes and edges are visible. `View()` shows all."""

    inductive: bool = False  # the validation and test nodes are hidden, with their edges
    holds_out: bool = False  # some edges are held out for link prediction

    @property
    def hides_edges(self) -> bool:
        return self.inductive or self.holds_out

    @property
    def cache_key(self) -> list[bool | str]:
        """A JSON value that, with the graph's fingerprint, identifies the view."""
        return [self.inductive, self.holds_out and "held out by id"]

    def hidden(self, node_set: NodeSet, shards: range | int) -> np.ndarray:
        """Returns a boolean for each node of some shards."""
        shards = range(shards, shards + 1) if isinstance(shards, int) else shards
        if not self.inductive:
            return np.zeros(len(node_set.span(shards)), bool)
        return np.isin(node_set.read_column("split", shards).to_numpy(), [VAL, TEST])

    def judge_edges(self, edge_set: EdgeSet, shards: range, book: PartitionBook | None) -> Iterator[JudgedEdges]:
        """Streams the edges of all shards, or of a worker's own in `book`. With a book this is a collective."""
        node_set, first = edge_set.dst, edge_set.dst.span(shards).start
        # A node's tag has 32 bits of its id hash, and below them whether it is hidden.
        tags = node_set.read_column(ID_HASH, shards).to_numpy().astype(np.uint32).astype(np.int64) << 1
        tags |= self.hidden(node_set, shards)
        batches = (edges for shard in shards for edges in edge_set.read(shard))
        nothing = edge_set.empty()
        for edges in book.group.in_step(batches, nothing) if book else batches:
            src = book.fetch(torch.from_numpy(tags), torch.tensor(edges.src)).numpy() if book else tags[edges.src]
            dst = tags[edges.dst - first]
            hashes = mix((np.minimum(src, dst) >> 1 << 32 | np.maximum(src, dst) >> 1).view(np.uint64))
            shown, held = (src | dst) & 1 == 0, (hashes < np.uint64(HELD_OUT_FRACTION * 2**64)) & self.holds_out
            if edges is not nothing:
                yield JudgedEdges(edges, shown & ~held, shown & held, hashes)
