"""The tables that a graph is to be made from, found and checked."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from partitioning.construct import metis, propagation
from partitioning.construct.attributes import MAX_LIST
from partitioning.formats.graph import MAX_NODES, edge_columns_dtype, fewer_if_wide
from partitioning.formats.manifest import TableSchema
from partitioning.formats.times import TimeKind, common_kind
from partitioning.formats.types import NodeType, RelationSchema, known_name
from partitioning.io import Folder, InputError, PartitionSettings, fingerprint, redacted
from partitioning.tables import columns as roles
from partitioning.tables.checks import check_weights, warn_about_edges, warn_about_nodes
from partitioning.tables.files import TableFile, changed_mid_job
from partitioning.tables.listing import list_files
from partitioning.tables.schema import Schema, Source
from partitioning.tables.table import Table
from partitioning.tables.trained import (
    can_be_read_as,
    has_local_times,
    input_label_type,
    trained_edge_features,
    trained_node_features,
)
from partitioning.tables.zones import zone_of

SHARD_BYTES = 24 << 20
EDGE_ROWS_PER_SHARD = 1 << 22
_BYTES_BESIDE_FEATURES = 64
_EDGE_ROWS_PER_NODE = 4  # a guess, where there is no node table


@dataclass(frozen=True)
class InputTables:
    """The files of a schema's tables, as they were when they were listed."""

    schema: Schema
    files: dict[str, list[TableFile]]

    @classmethod
    def find(cls, schema: Schema) -> Self:
        files: dict[str, list[TableFile]] = {}
        for source in (*schema.nodes.values(), *schema.edges.values()):
            with source.explaining():
                files |= {url: list_files(url) for url in source.urls}
        return cls(schema, files)

    def versions(self) -> dict[str, str]:
        """Returns a fingerprint of the node tables and one of the edge tables, which change when any file does."""
        versions = {
            name: fingerprint(
                [file.identity for each in sources.values() for url in each.urls for file in self.files[url]]
            )
            for name, sources in {"node table": self.schema.nodes, "edge table": self.schema.edges}.items()
        }
        return versions | ({"schema": fingerprint(keys)} if (keys := self.schema.keys) else {})

    def snapshots(self) -> dict[str, dict[str, Any]]:
        """Returns which snapshot is read of each Delta or Iceberg table."""
        return {
            redacted(url): files[0].snapshot_entry.snapshot
            for url, files in self.files.items()
            if files[0].snapshot_entry
        }

    def refuse_overlap(self, out: Folder) -> None:
        """Refuses an output that lies in a table's folder, or the other way round."""
        for url in self.files:
            if f"{out}/".startswith(f"{url}/") or f"{url}/".startswith((f"{out}/nodes/", f"{out}/edges/")):
                raise InputError(f"The output {out} and the table {url} lie one in the other. Give another output.")

    def check_unchanged(self) -> None:
        """Refuses tables that have gained, lost or changed a file since they were listed."""
        for url, files in self.files.items():
            # A snapshot of Delta or Iceberg stays as it is, whatever is committed after it.
            if not files[0].snapshot_entry and (changed := set(files) ^ set(list_files(url))):
                raise changed_mid_job(min(file.url for file in changed))


@dataclass(frozen=True)
class RelationPlan:
    """The opened table of one relation."""

    name: str
    source: Source
    table: Table
    columns: roles.EdgeColumns

    @classmethod
    def of(cls, name: str, inputs: InputTables, earlier: TableSchema | None) -> Self:
        source = inputs.schema.edges[name]
        (url,) = source.urls
        pinned = earlier.relations[name].column_names if earlier else None
        trained = trained_edge_features(earlier, name) if earlier else None
        with source.explaining():
            options = replace(roles.edge_read_options(source.settings, trained), local_times=has_local_times(earlier))
            table = Table.open(url, inputs.files[url], options, pinned)
            columns = roles.edge_columns(table, source.settings, trained)
            check_weights(table, columns)
        if not earlier:  # the flags are the model's by then
            has_nodes = any(nodes.urls for nodes in inputs.schema.nodes.values())
            warn_about_edges(table, columns, inputs.schema.typed, has_nodes)
        if columns.split.names:
            source = replace(source, settings=replace(source.settings, edge_split_column=columns.split.names[0]))
        return cls(name, source, table, columns)

    @property
    def schema(self) -> RelationSchema:
        return RelationSchema(
            tables=self.source.settings,
            column_names=self.table.fragments[0].pinned,
            feature_columns=self.columns.features,
            categorical_columns={
                name: MAX_LIST if name in self.columns.lists else 1 for name in self.columns.categories
            },
            timestamp_columns=list(self.columns.timestamps),
            static=self.source.static,
            plain_codes=self.columns.plain_codes,
        )

    def ends_of(self, node_type: NodeType) -> list[roles.IdColumn]:
        """Returns those of its two columns that have ids of one type."""
        ends = roles.end_columns(self.table, self.source.settings)
        return [end for end, its_type in zip(ends, self.schema.ends, strict=True) if its_type == node_type]


@dataclass(frozen=True)
class NodePlan:
    """The opened tables of one node type, and the `relations` that lead to or from it."""

    type: NodeType
    source: Source
    tables: list[Table]
    columns: roles.NodeColumns
    relations: list[RelationPlan]

    @classmethod
    def of(
        cls,
        name: NodeType,
        inputs: InputTables,
        relations: list[RelationPlan],
        earlier: TableSchema | None,
        task: str | None,
    ) -> Self:
        source, relations = inputs.schema.nodes[name], [each for each in relations if each.ends_of(name)]
        pinned = itertools.chain(earlier.node_types[name].column_names if earlier else [], itertools.repeat(None))
        settings = source.settings
        trained = trained_node_features(earlier, name) if earlier else None
        input_labels = input_label_type(earlier, name)
        if input_labels:
            task = "regression" if input_labels == pa.float64() else "classification"
        with source.explaining():
            options = replace(roles.node_read_options(settings, trained), local_times=has_local_times(earlier))
            if input_labels == pa.string():
                options = replace(options, verbatim=(*options.verbatim, options.label))
            tables = [Table.open(url, inputs.files[url], options, next(pinned)) for url in source.urls]
            ends = [end for relation in relations for end in relation.ends_of(name)]
            columns = (
                roles.node_columns(tables, settings, task, trained) if tables else roles.columns_of_ends(ends, settings)
            )
        if not earlier:
            warn_about_nodes(tables, columns, settings)
        elif not input_labels:
            columns = replace(columns, labels_needed=False)
        elif tables and settings.label_column and can_be_read_as(columns.label_type, input_labels):
            columns = replace(columns, label=settings.label_column, label_type=input_labels)
        return cls(name, source, tables, columns, relations)

    @property
    def where(self) -> str:
        """The tables that its ids come from."""
        return " with ".join(self.source.urls or [relation.table.url for relation in self.relations])

    @property
    def row_bytes(self) -> int:
        """An estimate of one node's size in memory."""
        return 4 * self.columns.width + _BYTES_BESIDE_FEATURES * (1 + len(self.columns.categories))

    def shards(self, parts: int) -> int:
        """Returns the number of shards: a multiple of --parts that is large enough for each shard to be small."""
        edge_rows = sum(relation.table.rows for relation in self.relations)
        nodes = max((table.rows for table in self.tables), default=edge_rows / _EDGE_ROWS_PER_NODE)
        for_edges = sum(
            each.table.rows / fewer_if_wide(EDGE_ROWS_PER_SHARD, edge_columns_dtype(each.schema))
            for each in self.relations
        )
        return parts * math.ceil(max(nodes * self.row_bytes / SHARD_BYTES, for_edges) / parts)


@dataclass(frozen=True)
class BuildPlan:
    """Opened tables, with the roles of their columns checked. That reads Parquet's footers, and all of any text."""

    inputs: InputTables
    settings: PartitionSettings
    nodes: dict[NodeType, NodePlan]
    relations: list[RelationPlan]
    earlier: TableSchema | None = None  # of the model that is to embed it

    @classmethod
    def of(cls, inputs: InputTables, settings: PartitionSettings, earlier: TableSchema | None = None) -> Self:
        """Opens and checks the tables.

        If they are to be embedded by an `earlier` model, columns keep the positions and kinds that they had for it.
        """
        if settings.target_type:
            known_name(settings.target_type, list(inputs.schema.nodes), "--target-type", "the schema")
        relations = [RelationPlan.of(name, inputs, earlier) for name in inputs.schema.edges]
        nodes = {name: NodePlan.of(name, inputs, relations, earlier, settings.task) for name in inputs.schema.nodes}
        plan = cls(inputs, settings, nodes, relations, earlier)
        plan.check_size({name: max((table.rows for table in each.tables), default=0) for name, each in nodes.items()})
        plan.time_kind()
        return plan

    def time_kind(self) -> TimeKind | None:
        """Returns the kind of the edges' times and the timestamp features, or refuses a mix that cannot be compared."""
        kinds = {f"column '{name}' of {table.url}": kind for table, name, kind in self._time_columns()}
        kinds |= {
            f"column '{name}' of {each.table.url}": kind
            for each in self.relations
            for name, kind in each.columns.timestamps.items()
        }
        kinds |= {
            f"column '{name}' of {each.where}": kind
            for each in self.nodes.values()
            for name, kind in each.columns.timestamps.items()
        }
        return common_kind(kinds) if kinds else None

    def time_zone(self) -> str | None:
        """Returns the zone that the rows' times are written in, if that is not UTC. A model's own stays."""
        trained = self.earlier.timeline if self.earlier else None
        if trained and trained.kind == "zoned":
            return trained.zone
        zones = (zone_of(table, name) for table, name, kind in self._time_columns() if kind == "zoned")
        return next(filter(None, zones), None)

    def _time_columns(self) -> Iterator[tuple[Table, str, TimeKind]]:
        """Yields the columns that give edges, or versions of nodes, their times."""
        for relation in self.relations:
            if relation.columns.time and relation.columns.time_kind:
                yield relation.table, relation.columns.time, relation.columns.time_kind
        for nodes in self.nodes.values():
            if nodes.columns.time and nodes.columns.time_kind:
                yield nodes.tables[0], nodes.columns.time, nodes.columns.time_kind

    @property
    def typed(self) -> bool:
        return self.inputs.schema.typed

    def stage(self, stage: str, name: str) -> str:
        """Returns the name of a stage for one node type or relation."""
        return f"{stage} of {name}" if self.typed else stage

    @property
    def rows(self) -> dict[str, Any]:
        """The number of rows that are read, and of those that are skipped, by reason."""
        of_nodes = [table for each in self.nodes.values() for table in each.tables]
        return {
            name: {
                "read": sum(table.rows for table in tables),
                "skipped": dict(sum((Counter(table.skipped) for table in tables), Counter[str]())),
            }
            for name, tables in {"nodes": of_nodes, "edges": [each.table for each in self.relations]}.items()
        }

    def check_size(self, nodes: dict[NodeType, int]) -> None:
        """Refuses so many nodes of each type, if the format or --method cannot take them."""
        for name, count in nodes.items():
            if count > MAX_NODES:
                raise InputError(f"{self.nodes[name].where} has {count:,} nodes, and the limit is {MAX_NODES:,}.")
        if self.settings.method != "hash" and sum(nodes.values()) > MAX_NODES:
            raise InputError(f"--method {self.settings.method} takes up to {MAX_NODES:,} nodes in all. Use hash.")
        if self.settings.method == "metis":
            metis.check_possible(sum(nodes.values()), self.rows["edges"]["read"])
        elif self.settings.method == "propagation":
            propagation.check_possible(self.settings.parts)
