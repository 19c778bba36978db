"""What is known of a graph before it is partitioned, so that a job can be planned and refused before any work."""

from dataclasses import dataclass

from partitioning.construct.plan import BuildPlan, NodePlan, RelationPlan
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import GraphManifest, Shard
from partitioning.formats.times import Timeline, common_kind, start_of_today
from partitioning.formats.types import NodeTypeStats, RelationStats
from partitioning.io import Folder, TableSettings, redacted

_SPLIT_SHARES = {"train": 0.8, "val": 0.1, "test": 0.1}
_EDGE_ROWS_PER_NODE = 4  # a guess, where there is no node table


class GraphOutline(Graph):
    """The graph that some opened tables will become in `folder`. It has no files to read.

    Its types, relations, columns and kind of times are exact. Its counts are estimates, from the tables' rows.
    """

    def __init__(self, folder: Folder, plan: BuildPlan) -> None:
        super().__init__(folder, outline_manifest(plan))


@dataclass(frozen=True)
class _UnreadTimes(Timeline):
    """Times of which only the kind is known. They accept whatever some range of that kind would."""

    @property
    def unit(self) -> str:
        return "epoch seconds"

    def check_comparable(self, ours: str, other: Timeline, theirs: str) -> None:
        common_kind({ours: self.kind, theirs: other.kind})


def outline_manifest(plan: BuildPlan) -> GraphManifest:
    """Returns the manifest of a `GraphOutline`."""
    node_types = {name: _node_stats(nodes, plan.settings.parts) for name, nodes in plan.nodes.items()}
    relations = {relation.name: _relation_stats(relation) for relation in plan.relations}
    shards = []
    for name, nodes in node_types.items():
        edges_into = {
            edge_type[1]: relation.edges
            for relation_name, relation in relations.items()
            for edge_type in relation.edge_types(relation_name)
            if edge_type[2] == name
        }
        shards += [_shard(number, nodes, edges_into) for number in range(nodes.shards)]
    num_nodes = sum(nodes.nodes for nodes in node_types.values())
    time_kind = plan.time_kind()
    today = start_of_today()
    return GraphManifest(
        typed=plan.typed,
        node_types=node_types,
        relations=relations,
        timeline=_UnreadTimes(time_kind, today, today, plan.time_zone()) if time_kind else None,
        text_model=plan.text_model,
        target_type=plan.settings.target_type,
        tables=plan.settings.subset(TableSettings),
        feature_widths=[],
        id_type=None,
        label_type=None,
        fingerprint="",
        nodes=num_nodes,
        edges=sum(shard.edges for shard in shards),
        isolated=0,
        missing_values=0,
        max_degree=0,
        features=sum(nodes.columns.width for nodes in plan.nodes.values()),
        split=_split(num_nodes),
        dropped={},
        lacking={},
        inputs={},
        parts=plan.settings.parts,
        method=plan.settings.method,
        cut=1 - 1 / plan.settings.parts,
        balance={},
        shards=shards,
    )


def _node_stats(nodes: NodePlan, parts: int) -> NodeTypeStats:
    columns = nodes.columns
    edge_rows = sum(relation.table.rows for relation in nodes.relations)
    num_nodes = max((table.rows for table in nodes.tables), default=edge_rows // _EDGE_ROWS_PER_NODE)
    num_nodes = max(num_nodes, 1)
    return NodeTypeStats(
        **vars(nodes.schema),
        nodes=num_nodes,
        id_type=str(columns.id_type),
        label_type=str(columns.label_type) if columns.label else None,
        split=_split(num_nodes),
        isolated=0,
        shards=max(nodes.shards(parts), parts),
        inputs=redacted(nodes.where),
    )


def _relation_stats(relation: RelationPlan) -> RelationStats:
    schema = relation.schema
    num_edges = 2 * relation.table.rows if schema.undirected else relation.table.rows
    return RelationStats(
        **vars(schema),
        edges=num_edges,
        split=_split(num_edges),
        dropped={},
        inputs=redacted(relation.table.url),
        **relation.label_stats(0),
    )


def _shard(number: int, nodes: NodeTypeStats, edges_into: dict[str, int]) -> Shard:
    """Returns an even share of the nodes of one type, and of the edges that lead to them."""

    def share(count: int) -> int:
        return len(range(number, count, nodes.shards))

    edges = {relation: share(count) for relation, count in edges_into.items()}
    return Shard(
        nodes=share(nodes.nodes),
        split=_split(share(nodes.nodes)),
        missing_values=0,
        edges=sum(edges.values()),
        cut=0,
        isolated=0,
        max_degree=0,
        edges_by_relation=edges,
    )


def _split(count: int) -> dict[str, int]:
    return {name: round(share * count) for name, share in _SPLIT_SHARES.items()}
