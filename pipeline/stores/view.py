"""Views of a graph: what training may not see. A view holds no data, since each node's and edge's columns decide."""

from dataclasses import dataclass

import numpy as np

from partitioning.formats.graph import TEST, VAL, EdgeSet, Graph, NodeSet
from partitioning.formats.types import NodeType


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


WHOLE_GRAPH = View(all_splits=True)
