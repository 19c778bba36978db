"""Views of a graph: what training may not see. A view holds no data, since each node's and edge's columns decide."""

from dataclasses import dataclass

import numpy as np

from partitioning.formats.graph import TEST, VAL, EdgeSet, Graph, NodeSet
from partitioning.formats.types import NodeType


@dataclass(frozen=True)
class View:
    """Which nodes and edges are visible. `View()` shows all but the edges that the user has marked val or test.

    Attributes:
        inductive: The validation and test nodes of this type are hidden, with their edges.
        holds_out: The relation that is predicted. Unless the user has marked validation edges, some are held out.
        fraction: The share of that relation's edges that are held out, for validation and test together.
        all_splits: The edges that the user has marked val or test are visible too.
        held_from: If the predicted relation has times, when its validation edges begin, and when its test edges do.
        before: Edges from this time on are hidden.
        at: The time of nodes that have none of their own. None is the end of the graph.
        pairs: Repeated edges between two nodes show as one, without attributes. Lists are then sorted by source.
    """

    inductive: NodeType | None = None
    holds_out: str | None = None
    fraction: float = 0.05
    all_splits: bool = False
    held_from: tuple[float, float] | None = None
    before: float | None = None
    at: float | None = None
    pairs: bool = False

    def time(self, graph: Graph) -> float | None:
        """Returns the time that is asked about, or None if nothing in the graph depends on one."""
        timeline = graph.manifest.timeline
        if not timeline:
            return None
        return timeline.end if self.at is None else self.at

    def cache_key(self, edge_set: EdgeSet) -> list[object]:
        """Returns a JSON value that identifies the view of one edge set. If all edges show, every item is falsy."""
        hidden_type: object = False
        if self.inductive in (edge_set.src.type, edge_set.dst.type):
            hidden_type = self.inductive
        time_limits: object = False
        if edge_set.timed and (self.held_from or self.before is not None):
            time_limits = (self.holds_out, self.held_from, self.before)
        hides_marked_edges = bool(edge_set.split) and not self.all_splits
        merges_repeats = self.pairs and edge_set.repeats
        return [hidden_type, hides_marked_edges, self.held_out_by_id(edge_set), time_limits, merges_repeats]

    def held_out_by_id(self, edge_set: EdgeSet) -> float:
        """Returns the fraction of a set's training edges that are held out by the hashes of their ids."""
        has_marked_validation = bool(edge_set.split and edge_set.split.get("val"))
        if edge_set.relation != self.holds_out or has_marked_validation or edge_set.timed:
            return 0.0
        return self.fraction

    def hidden(self, node_set: NodeSet, shards: range | int) -> np.ndarray:
        """Returns, for each node of some shards, whether it is hidden."""
        if isinstance(shards, int):
            shards = range(shards, shards + 1)
        if node_set.type != self.inductive:
            return np.zeros(len(node_set.span(shards)), bool)
        return np.isin(node_set.read_column("split", shards).to_numpy(), [VAL, TEST])


WHOLE_GRAPH = View(all_splits=True)
