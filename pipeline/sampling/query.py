"""What a model is asked: about nodes, or about pairs of them."""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from partitioning.formats.types import EdgeType, NodeType
from pipeline.stores.seeds import PairSeeds, Seeds, concatenate


class ColdStart(NamedTuple):
    """Some destinations of an edge type lose all those edges, so that the model learns to place a new one.

    They are picked by the draws of --id-dropout, and `rate` is no higher than that. So they lose their id vectors too.
    """

    edge_type: EdgeType
    rate: float


@dataclass(frozen=True)
class Query:
    """The nodes whose embeddings a loss or a prediction needs.

    The model returns the embeddings of all `ends`, concatenated in order.

    Attributes:
        ends: One list of nodes, or two for the ends of edges. Row i of both is then one pair, and the second may have
            further rows, such as negatives. Only lists with `times` of their own get a tree of neighbours for each row.
        time: The time at which nodes without `times` are embedded. None is the time of the graph that answers.
        exclude: If an edge is being predicted, its edge type and any reverse. Each row's `excluded_edges` is then left
            out at every hop from that row, so that the answer is not among the inputs.
        cold_start: In training, which nodes are embedded as if they were new.
        seeds: In training, the seeds that the loss gets, if it needs more columns than the batch came with.
    """

    ends: tuple[Seeds, ...]
    _: KW_ONLY
    time: float | None = None
    exclude: tuple[EdgeType, ...] = ()
    cold_start: ColdStart | None = None
    seeds: Seeds | None = None

    @classmethod
    def of(cls, seeds: Seeds) -> "Query":
        """Returns the query for just the nodes of some seeds, or for both ends of some pairs."""
        if isinstance(seeds, PairSeeds):
            return cls(seeds.ends(), exclude=seeds.exclude)
        return cls((seeds.bare(),))

    def nodes_by_type(self) -> dict[NodeType, Seeds]:
        """Returns the ends by their types. Two ends of one type are joined."""
        by_type = {end.node_type: end for end in self.ends}
        if len(by_type) < len(self.ends):
            return {self.ends[0].node_type: concatenate(self.ends)}
        return by_type
