"""The tables that a graph is to be made from, found and checked."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from partitioning.construct import metis, propagation
from partitioning.construct.attributes import MAX_EDGE_VECTOR, MAX_EDGE_WORDS, MAX_LIST
from partitioning.formats.graph import MAX_NODES, edge_columns_dtype, fewer_if_wide
from partitioning.formats.layout import Layout
from partitioning.formats.manifest import TableSchema
from partitioning.formats.times import TimeKind, common_kind
from partitioning.formats.types import NodeSchema, NodeType, RelationSchema, TextModel, known_name
from partitioning.io import Folder, InputError, PartitionSettings, fingerprint, redacted
from partitioning.schema.added import ExtendedTable
from partitioning.schema.opened import OpenDatabase
from partitioning.schema.schema import Schema, Source
from partitioning.tables import columns as roles
from partitioning.tables.checks import check_weights, warn_about_edges, warn_about_nodes, warn_of_unused_times
from partitioning.tables.features import TextLookup
from partitioning.tables.files import TableFile, changed_mid_job
from partitioning.tables.finding import has_column
from partitioning.tables.fragments import ReadOptions
from partitioning.tables.listing import list_files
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
_LABEL_ROWS_PER_SHARD = 1 << 20
_BYTES_BESIDE_FEATURES = 64
_BYTES_OF_TEXT = 1024  # a guess
_EDGE_ROWS_PER_NODE = 4  # a guess, where there is no node table


@dataclass(frozen=True)
class InputTables:
    """The files of a schema's tables, as they were when they were listed. Both dicts are by a table's URL."""

    schema: Schema
    files: dict[str, list[TableFile]]
    frames: dict[str, pa.Table] = field(default_factory=dict)  # tables in memory, whose URL is only a name
    extended: dict[str, ExtendedTable] = field(default_factory=dict)  # those of a schema's `tables`, by name

    @classmethod
    def find(cls, schema: Schema) -> Self:
        files: dict[str, list[TableFile]] = {}
        for source in (*schema.nodes.values(), *schema.edges.values()):
            with source.explaining():
                files |= {url: list_files(url) for url in source.urls}
        return cls(schema, files)

    def with_database(self, earlier: TableSchema | None) -> Self:
        """Prepares the tables of a schema's `tables`, each of which may serve a node type and several relations."""
        database = self.schema.database
        if not database:
            return self
        categories = {name: list(entry.settings.categorical_columns) for name, entry in database.tables.items()}
        if earlier:
            for name, source in self.schema.nodes.items():
                categories[str(source.table)] += earlier.node_types[name].tables.categorical_columns
            for name, source in self.schema.edges.items():
                categories[str(source.table)] += earlier.relations[name].categorical_columns
        for source in (*self.schema.nodes.values(), *self.schema.edges.values()):  # a night has the model's flags
            database = database.with_reading(str(source.table), source.settings)
        opened = OpenDatabase(database, self.files, categories, has_local_times(earlier))
        entries = [entry for entry in database.tables.values() if entry.url]
        return replace(self, extended={entry.name: ExtendedTable(opened, entry) for entry in entries})

    def planned(self, source: Source) -> Table | None:
        """Returns the table of a source that comes from a schema's `tables`."""
        return self.extended[source.table].planned() if source.table in self.extended else None

    def open(self, url: str, options: ReadOptions, pinned: dict[str, str] | None) -> Table:
        if url in self.frames:
            return Table.in_memory(url, self.frames[url], options, pinned)
        return Table.open(url, self.files[url], options, pinned)

    def versions(self) -> dict[str, str]:
        """Returns a fingerprint of the node tables and one of the edge tables, which change when any file does."""
        versions = {}
        for name, sources in {"node table": self.schema.nodes, "edge table": self.schema.edges}.items():
            urls = [url for source in sources.values() for url in source.urls]
            versions[name] = fingerprint([file.identity for url in urls for file in self.files[url]])
        if self.schema.keys:
            versions["schema"] = fingerprint(self.schema.keys)
        return versions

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
            if f"{out}/".startswith(f"{url}/") or f"{url}/".startswith(
                (f"{out}/nodes/", f"{out}/edges/", f"{out}/labels/")
            ):
                raise InputError(f"The output {out} and the table {url} lie one in the other. Give another output.")

    def check_unchanged(self) -> None:
        """Refuses tables that have gained, lost or changed a file since they were listed."""
        for url, files in self.files.items():
            if files[0].snapshot_entry:  # of Delta or Iceberg: it stays as it is, whatever is committed after it
                continue
            changed = set(files) ^ set(list_files(url))
            if changed:
                raise changed_mid_job(min(file.url for file in changed))


@dataclass(frozen=True)
class RelationPlan:
    """The opened table of one relation."""

    name: str
    source: Source
    table: Table
    columns: roles.EdgeColumns

    @classmethod
    def of(cls, name: str, inputs: InputTables, earlier: TableSchema | None, task: str | None) -> Self:
        source = inputs.schema.edges[name]
        (url,) = source.urls
        pinned = earlier.relations[name].column_names if earlier else None
        trained = trained_edge_features(earlier, name) if earlier else None
        planned = inputs.planned(source)
        with source.explaining():
            options = replace(roles.edge_read_options(source.settings, trained), local_times=has_local_times(earlier))
            table = planned or inputs.open(url, options, pinned)
            if not earlier and not source.where:
                source = _with_text_of_no_node(source, table, inputs)
            columns = roles.edge_columns(table, source.settings, trained, task)
            check_weights(table, columns)
        if not earlier and not source.table:  # the flags are the model's by then, and `tables` take none
            has_nodes = any(nodes.urls for nodes in inputs.schema.nodes.values())
            warn_about_edges(table, columns, inputs.schema.typed, has_nodes)
        elif not earlier and not source.static and not source.is_shortcut:
            warn_of_unused_times(table, columns, "time-column: ")
        if columns.split.names:
            source = replace(source, settings=replace(source.settings, edge_split_column=columns.split.names[0]))
        settings = source.settings
        if not earlier and columns.label and settings.src_type == settings.dst_type and not settings.directed:
            source = replace(source, settings=replace(settings, both_directions=True))  # who rated whom matters
        return cls(name, source, table, columns)

    @property
    def label_shards(self) -> int:
        """The number of files that keep its rows, which it has only with --edge-label-column."""
        if not self.source.settings.edge_label_column:
            return 0
        return math.ceil(self.table.rows / _LABEL_ROWS_PER_SHARD)

    def label_stats(self, dangling: int) -> dict[str, Any]:
        """Returns the fields of `RelationStats` about those rows, given how many name no node."""
        if not self.label_shards:
            return {}
        kind = self.columns.label_type
        rows = self.table.rows - dangling
        return {"label_type": str(kind) if kind else None, "label_rows": rows, "label_shards": self.label_shards}

    @cached_property
    def schema(self) -> RelationSchema:
        slots = {name: MAX_LIST if name in self.columns.lists else 1 for name in self.columns.categories}
        slots |= dict.fromkeys(self.columns.texts, MAX_EDGE_WORDS)
        return RelationSchema(
            tables=replace(self.source.settings, edge_text_columns=self.columns.texts + self.columns.encoded),
            column_names=self.table.fragments[0].pinned,
            feature_columns=self.columns.features,
            categorical_columns=slots,
            timestamp_columns=list(self.columns.timestamps),
            static=self.source.static,
            entry=self.source.table,
            plain_codes=self.columns.plain_codes,
        )

    def ends_of(self, node_type: NodeType) -> list[roles.IdColumn]:
        """Returns those of its two columns that have ids of one type."""
        ends = roles.end_columns(self.table, self.source.settings)
        return [end for end, its_type in zip(ends, self.schema.ends, strict=True) if its_type == node_type]


def _with_text_of_no_node(source: Source, edges: Table, inputs: InputTables) -> Source:
    """Gives the table of --edges those of --text-columns that it has, and that no table of --nodes has."""
    settings = source.settings
    moved = [name for name in settings.text_columns if has_column(edges, name)]
    for url in dict.fromkeys(url for nodes in inputs.schema.nodes.values() for url in nodes.urls):
        if moved:
            nodes = inputs.open(url, roles.node_read_options(settings), None)
            moved = [name for name in moved if not has_column(nodes, name)]
    of_nodes = [name for name in settings.text_columns if name not in moved]
    settings = replace(settings, text_columns=of_nodes, edge_text_columns=[*settings.edge_text_columns, *moved])
    return replace(source, settings=settings)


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
        source = inputs.schema.nodes[name]
        relations = [relation for relation in relations if relation.ends_of(name)]
        if not earlier and not source.where:  # the one relation has taken its own of --text-columns
            of_nodes = relations[0].source.settings.text_columns
            source = replace(source, settings=replace(source.settings, text_columns=of_nodes))
        pinned = itertools.chain(earlier.node_types[name].column_names if earlier else [], itertools.repeat(None))
        settings = source.settings
        trained = trained_node_features(earlier, name) if earlier else None
        input_labels = input_label_type(earlier, name)
        if input_labels:
            task = "regression" if input_labels == pa.float64() else "classification"
        planned = inputs.planned(source)
        with source.explaining():
            options = replace(roles.node_read_options(settings, trained), local_times=has_local_times(earlier))
            if input_labels == pa.string():
                options = replace(options, verbatim=(*options.verbatim, options.label))
            tables = [planned or inputs.open(url, options, next(pinned)) for url in source.urls]
            if tables:
                columns = roles.node_columns(tables, settings, task, trained)
            else:
                ends = [end for relation in relations for end in relation.ends_of(name)]
                columns = roles.columns_of_ends(ends, settings)
        if not earlier:
            warn_about_nodes([] if source.table else tables, columns, settings)
        elif not input_labels:
            columns = replace(columns, labels_needed=False)
        elif tables and settings.label_column and can_be_read_as(columns.label_type, input_labels):
            columns = replace(columns, label=settings.label_column, label_type=input_labels)
        return cls(name, source, tables, columns, relations)

    @cached_property
    def schema(self) -> NodeSchema:
        columns = self.columns
        tables = replace(
            self.source.settings,
            label_column=columns.label,
            feature_columns=[*columns.features, *columns.timestamps],
            categorical_columns=columns.categories,
            text_columns=columns.texts + columns.encoded,
            split_column=columns.split.words or self.source.settings.split_column,
        )
        return NodeSchema(
            tables=tables,
            feature_widths=list(columns.features.values()),
            timestamp_columns=list(columns.timestamps),
            plain_codes=columns.plain_codes,
            column_names=[table.fragments[0].pinned for table in self.tables],
            static=self.source.static,
            entry=self.source.table,
        )

    @property
    def where(self) -> str:
        """The tables that its ids come from."""
        return " with ".join(self.source.urls or [relation.table.url for relation in self.relations])

    @property
    def row_bytes(self) -> int:
        """An estimate of one node's size in memory."""
        columns = self.columns
        of_strings = _BYTES_BESIDE_FEATURES * (1 + len(columns.categories)) + _BYTES_OF_TEXT * len(columns.texts)
        return 4 * columns.width + of_strings

    def shards(self, parts: int) -> int:
        """Returns the number of shards: a multiple of --parts that is large enough for each shard to be small."""
        edge_rows = sum(relation.table.rows for relation in self.relations)
        nodes = max((table.rows for table in self.tables), default=edge_rows / _EDGE_ROWS_PER_NODE)
        for_edges = sum(
            relation.table.rows / fewer_if_wide(EDGE_ROWS_PER_SHARD, edge_columns_dtype(relation.schema))
            for relation in self.relations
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
    text_model: TextModel | None = None

    @classmethod
    def of(cls, inputs: InputTables, settings: PartitionSettings, earlier: TableSchema | None = None) -> Self:
        """Opens and checks the tables.

        If they are to be embedded by an `earlier` model, columns keep the positions and kinds that they had for it.
        """
        if settings.target_type:
            known_name(settings.target_type, list(inputs.schema.nodes), "--target-type", "the schema")
        inputs = inputs.with_database(earlier)
        relations = [RelationPlan.of(name, inputs, earlier, settings.task) for name in inputs.schema.edges]
        nodes = {name: NodePlan.of(name, inputs, relations, earlier, settings.task) for name in inputs.schema.nodes}
        plan = cls(inputs, settings, nodes, relations, earlier)
        plan.check_size({name: max((table.rows for table in nodes[name].tables), default=0) for name in nodes})
        plan.time_kind()
        return plan.with_text_model(earlier.text_model) if earlier and earlier.text_model else plan

    def with_text_model(self, model: TextModel) -> Self:
        """Returns a plan in which text columns are numeric. It can be built once it is `with_text_vectors`."""
        edge_width = min(model.width, MAX_EDGE_VECTOR)
        return replace(self, text_model=model)._with_columns(
            lambda columns: columns.with_text_as_vectors(model.width),
            lambda columns: columns.with_text_as_vectors(edge_width),
        )

    def with_text_vectors(self, lookup: TextLookup) -> Self:
        return self._with_columns(
            lambda columns: replace(columns, text_vectors=lookup), lambda columns: replace(columns, text_vectors=lookup)
        )

    def _with_columns(
        self,
        of_nodes: Callable[[roles.NodeColumns], roles.NodeColumns],
        of_edges: Callable[[roles.EdgeColumns], roles.EdgeColumns],
    ) -> Self:
        """Returns a plan whose tables' columns are what two functions make of them."""
        relations = {
            relation.name: replace(relation, columns=of_edges(relation.columns)) for relation in self.relations
        }
        nodes = {}
        for name, plan in self.nodes.items():
            own_relations = [relations[relation.name] for relation in plan.relations]
            nodes[name] = replace(plan, columns=of_nodes(plan.columns), relations=own_relations)
        return replace(self, nodes=nodes, relations=list(relations.values()))

    def with_added_columns(self, out: Folder) -> Self:
        """Writes, under `out`, the columns that a schema's `tables` lack, and returns the plan that reads them."""
        tables: dict[str | None, Table] = {name: table.written(out) for name, table in self.inputs.extended.items()}
        relations = {
            plan.name: replace(plan, table=tables.get(plan.source.table, plan.table)) for plan in self.relations
        }
        nodes = {}
        for name, plan in self.nodes.items():
            own = [tables.get(plan.source.table, table) for table in plan.tables]
            nodes[name] = replace(plan, tables=own, relations=[relations[relation.name] for relation in plan.relations])
        return replace(self, nodes=nodes, relations=list(relations.values()))

    def time_kind(self) -> TimeKind | None:
        """Returns the kind of the edges' times and the timestamp features, or refuses a mix that cannot be compared."""
        kinds = {f"column '{name}' of {table.url}": kind for table, name, kind in self._time_columns()}
        for relation in self.relations:
            for name, kind in relation.columns.timestamps.items():
                kinds[f"column '{name}' of {relation.table.url}"] = kind
        for nodes in self.nodes.values():
            for name, kind in nodes.columns.timestamps.items():
                kinds[f"column '{name}' of {nodes.where}"] = kind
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

    @property
    def layout(self) -> Layout:
        return Layout(self.typed)

    def stage(self, stage: str, name: str) -> str:
        """Returns the name of a stage for one node type or relation."""
        return f"{stage} of {name}" if self.typed else stage

    @property
    def rows(self) -> dict[str, Any]:
        """The number of rows that are read, and of those that are skipped, by reason."""
        node_tables = [table for nodes in self.nodes.values() for table in nodes.tables]
        edge_tables = [relation.table for relation in self.relations]
        return {
            name: {
                "read": sum(table.rows for table in tables),
                "skipped": dict(sum((Counter(table.skipped) for table in tables), Counter[str]())),
            }
            for name, tables in {"nodes": node_tables, "edges": edge_tables}.items()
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
