"""The manifests of tables and of a graph, and the part of a graph's that a model copies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from partitioning.formats.from_json import from_json
from partitioning.formats.layout import Layout
from partitioning.formats.manifest.base import Manifest
from partitioning.formats.times import Timeline, delay_in_zone
from partitioning.formats.types import (
    EdgeType,
    NodeSchema,
    NodeType,
    NodeTypeStats,
    RelationSchema,
    RelationStats,
    TextModel,
)
from partitioning.io import TableSettings


@dataclass(frozen=True, kw_only=True)
class TablesManifest(Manifest, reads="tables"):
    """Describes a public data set that was converted to a node table and an edge table."""

    kind = "tables"

    name: str
    source: str
    nodes: int
    edges: int


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The counts of one shard of a graph: a range of nodes, and the edges that lead to them."""

    nodes: int
    split: dict[str, int]
    missing_values: int
    edges: int
    cut: int  # edges whose source is in another part
    isolated: int
    max_degree: int
    edges_by_relation: dict[str, int]  # and by the reverse of one
    versions: int = 0  # the rows of its shard of versions, if it has one


@dataclass(frozen=True, kw_only=True)
class TableSchema(Manifest):
    """How the user's tables were read. A graph records it, and a model copies it from its training graph."""

    typed: bool
    node_types: Mapping[NodeType, NodeSchema]
    relations: Mapping[str, RelationSchema]
    timeline: Timeline | None = None  # if edges have times, or any feature is a timestamp
    text_model: TextModel | None = None
    # The next three repeat that for a graph made without types. A typed one has only the command's flags here.
    tables: TableSettings
    feature_widths: list[int]
    column_names: dict[str, Any] | None = None

    @property
    def layout(self) -> Layout:
        return Layout(self.typed)

    @property
    def edge_types(self) -> list[EdgeType]:
        return [edge_type for name, relation in self.relations.items() for edge_type in relation.edge_types(name)]

    @property
    def timed(self) -> bool:
        """Whether any relation has times."""
        return any(relation.tables.time_column for relation in self.relations.values())

    def delay_of(self, table: NodeSchema | RelationSchema) -> float:
        """Returns how long after its time a row of one of its tables becomes visible, for `visible_before`."""
        return delay_in_zone(table.delay, self.timeline)

    @property
    def has_history(self) -> bool:
        """Whether any rows have times of their own: edges, or the versions of nodes."""
        return self.timed or any(nodes.versioned for nodes in self.node_types.values())

    @property
    def relation_ends(self) -> dict[str, tuple[NodeType, NodeType]]:
        return {name: relation.ends for name, relation in self.relations.items()}

    def schema_fields(self) -> dict[str, Any]:
        """Returns the fields of this class alone, for a model to copy."""
        values = self.as_json(*TableSchema.__annotations__)
        return {name: from_json(kind, values[name]) for name, kind in TableSchema.__annotations__.items()}


@dataclass(frozen=True, kw_only=True)
class GraphManifest(TableSchema, reads="graph"):
    """Describes a partitioned graph. Its counts are totals over all node types and relations."""

    kind = "graph"

    node_types: Mapping[NodeType, NodeTypeStats]
    relations: Mapping[str, RelationStats]
    target_type: NodeType | None = None
    fingerprint: str
    nodes: int
    edges: int  # directed ones, so an undirected edge counts twice
    isolated: int
    missing_values: int
    max_degree: int
    features: int
    id_type: str | None  # this and the next are set only without types
    label_type: str | None
    split: dict[str, int]
    dropped: dict[str, int]  # edge rows, by reason
    lacking: dict[str, int]  # for each node table, the number of nodes that it has no row for
    inputs: dict[str, str]
    rows: dict[str, Any] | None = None  # read and skipped; not in version 1
    snapshots: dict[str, Any] | None = None  # of Delta and Iceberg tables; not in version 1
    parts: int
    method: str
    cut: float
    balance: dict[str, float]
    shards: list[Shard]  # type after type
