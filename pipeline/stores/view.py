"""Views of a graph: what training may not see. A view holds no data, since each node's and edge's columns decide."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from partitioning.formats.graph import ID_HASH, SPLIT, TEST, TIME, TRAIN, UNUSED, VAL, Edges, EdgeSet, Graph, NodeSet
from partitioning.formats.id_hashes import mix
from partitioning.formats.types import NodeType
from pipeline.stores.book import PartitionBook, held_shards


class JudgedEdges(NamedTuple):
    """Some edges, and what a view makes of each."""

    edges: Edges
    split: np.ndarray  # TRAIN if it is visible, VAL or TEST if it is held out, and UNUSED if it is hidden otherwise
    hashes: np.ndarray  # of an edge's two ids: the same in both directions, and in tomorrow's graph
    src_hashes: np.ndarray  # 32 bits of its source's id hash


@dataclass(frozen=True)
class View:
    """Which nodes and edges are visible. `View()` shows all but the edges that the user has marked val or test."""

    inductive: NodeType | None = None  # the validation and test nodes of this type are hidden, with their edges
    holds_out: str | None = None  # a relation that is predicted; unless the user has, some of its edges are held out
    fraction: float = 0.05  # of those edges, for validation and test together
    all_splits: bool = False
    held_from: tuple[float, float] | None = None  # if that relation has times: when validation and test begin
    before: float | None = None  # timed edges from this time on are hidden
    at: float | None = None  # what nodes without a time of their own are asked about; None is after everything
    pairs: bool = False  # a pair's repeated edges show as one, without attributes, so that lists are sorted by source

    def time(self, graph: Graph) -> float | None:
        """Returns the time that is asked about, or None if nothing in the graph depends on one."""
        timeline = graph.manifest.timeline
        return None if not timeline else timeline.end if self.at is None else self.at

    def cache_key(self, edge_set: EdgeSet) -> list[object]:
        """Returns a JSON value that identifies the view of one edge set. Nothing in it is true if all edges show."""
        nodes = self.inductive in (edge_set.src.type, edge_set.dst.type) and self.inductive
        times = (
            edge_set.timed
            and (self.held_from or self.before is not None)
            and (self.holds_out, self.held_from, self.before)
        )
        marked = bool(edge_set.split) and not self.all_splits
        return [nodes, marked, self.held_out_by_id(edge_set), times, self.pairs and edge_set.repeats]

    def held_out_by_id(self, edge_set: EdgeSet) -> float:
        """Returns the fraction of a set's training edges that are held out by the hashes of their ids."""
        has_none = edge_set.relation == self.holds_out and not (edge_set.split or {}).get("val")
        return self.fraction * (has_none and not edge_set.timed)

    def hidden(self, node_set: NodeSet, shards: range | int) -> np.ndarray:
        """Returns a boolean for each node of some shards."""
        shards = range(shards, shards + 1) if isinstance(shards, int) else shards
        if node_set.type != self.inductive:
            return np.zeros(len(node_set.span(shards)), bool)
        return np.isin(node_set.read_column("split", shards).to_numpy(), [VAL, TEST])

    def judge_edges(self, edge_set: EdgeSet, books: Mapping[NodeType, PartitionBook] | None) -> Iterator[JudgedEdges]:
        """Streams all edges, or with `books` those into the worker's own nodes. With books this is a collective."""
        book, shards = books and books[edge_set.src.type], held_shards(edge_set.dst, books)
        of_dst, first = self._tags(edge_set.dst, shards), edge_set.dst.span(shards).start
        of_src = of_dst if edge_set.src is edge_set.dst else self._tags(edge_set.src, held_shards(edge_set.src, books))
        batches, nothing = (edges for shard in shards for edges in edge_set.read(shard)), edge_set.empty()
        limit, has_test = np.uint64(self.held_out_by_id(edge_set) * 2**64), (edge_set.split or {}).get("test")
        for edges in book.group.in_step(batches, nothing) if book else batches:
            src = book.fetch(torch.from_numpy(of_src), torch.tensor(edges.src)).numpy() if book else of_src[edges.src]
            dst = of_dst[edges.dst - first]
            hashes = mix((np.minimum(src, dst) >> 1 << 32 | np.maximum(src, dst) >> 1).view(np.uint64))
            split = edges.edata[SPLIT].copy() if edge_set.split and not self.all_splits else np.zeros(len(src), np.int8)
            held = np.flatnonzero((hashes < limit) & (split == TRAIN))
            split[held] = VAL if has_test else np.where(hashes[held] % 2, TEST, VAL)
            if edge_set.timed and self.held_from and edge_set.relation == self.holds_out:
                split = np.where(split == TRAIN, np.searchsorted(self.held_from, edges.edata[TIME], "right"), split)
            if edge_set.timed and self.before is not None:
                split[(split == TRAIN) & (edges.edata[TIME] >= self.before)] = UNUSED
            split[(src | dst) & 1 == 1] = UNUSED
            if edges is not nothing:
                yield JudgedEdges(edges, split, hashes, src >> 1)

    def _tags(self, node_set: NodeSet, shards: range) -> np.ndarray:
        """Returns for each node 32 bits of its id hash, and below them whether it is hidden."""
        tags: np.ndarray = node_set.read_column(ID_HASH, shards).to_numpy().astype(np.uint32).astype(np.int64) << 1
        return tags | self.hidden(node_set, shards)


WHOLE_GRAPH = View(all_splits=True)
