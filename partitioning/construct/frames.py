"""Reads data frames for a trained model, in memory, by the same code and with the same refusals as files."""

import collections
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.construct.dangling import check_dropped
from partitioning.construct.describe_times import describe_times
from partitioning.construct.dropped import DroppedEdges
from partitioning.construct.edges import HashedEdges, read_edges
from partitioning.construct.frame_plans import FramePlans
from partitioning.construct.node_rows import distinct_nodes, node_schema, read_ends, read_nodes
from partitioning.construct.nodes import date_sketches
from partitioning.construct.overlay import GraphRows, is_among
from partitioning.construct.plan import BuildPlan, InputTables, NodePlan, RelationPlan
from partitioning.construct.versions import in_time_order, with_blank_rows
from partitioning.formats.graph import ID_HASH, TIME, TIMESTAMPS
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.lookup import GraphLookup
from partitioning.formats.manifest import ModelManifest, TableSchema
from partitioning.formats.types import NodeType
from partitioning.io import InputError, PartitionSettings, TableSettings, log
from partitioning.schema.schema import Schema, Source
from partitioning.tables.clock import sketch
from partitioning.tables.columns import NodeColumns, common_id_type
from partitioning.tables.features import TextLookup
from partitioning.tables.ids import ids_in_frame
from partitioning.tables.types import TEXT_IDS, is_text, marked

_ONE_PART = PartitionSettings(parts=1)
_GIVE_A_ZONE = "The graph has timestamps there, so give a time of day and a time zone."


class ReadFrames(NamedTuple):
    """What was read of some frames."""

    rows: GraphRows
    id_hashes: dict[NodeType, np.ndarray]  # of each node frame's rows in their order, or else of the edges' ends


def read_frames(
    model: ModelManifest,
    nodes: Mapping[NodeType, pa.Table],
    edges: Mapping[str, pa.Table],
    stored: GraphLookup | None,
    encode: TextLookup | None = None,
    plans: FramePlans | None = None,
) -> ReadFrames:
    """Reads frames as the model's tables were read. An edge that names an unknown node is refused.

    Args:
        model: Its columns keep the kinds that they had in training.
        nodes: By node type. A type that had no node table gets the ends of the edges too.
        edges: By relation.
        stored: A graph that the rows are to be laid over. They then have its columns, and may name its nodes.
        encode: Runs the model's text model, if it has one.
        plans: Those of earlier calls with the same model and graph.
    """
    tables = stored.graph.manifest if stored else model
    frames = _frames_with_rows(tables, nodes, edges, stored)
    known = plans.find(frames) if plans else None
    plan = known[0] if known else BuildPlan.of(_input_tables(model, tables, frames, stored), _ONE_PART, model)
    _refuse_bare_dates(plan, tables)
    if encode:
        plan = plan.with_text_vectors(encode)
    id_hashes = {}
    node_rows = {}
    for node_type, node_plan in plan.nodes.items():
        had_table = bool(tables.node_types[node_type].column_names)
        id_hashes[node_type], node_rows[node_type] = _read_nodes(node_plan, had_table)
    edge_rows = {relation.name: _read_edges(plan, relation, node_rows, stored) for relation in plan.relations}
    schema = known[1] if known else _describe(plan, tables, node_rows, edge_rows)
    if plans and not known:
        plans.keep(plan, schema, model)
    return ReadFrames(GraphRows(schema, node_rows, edge_rows), id_hashes)


def frame_label(tables: TableSchema, argument: str, name: str) -> str:
    """Returns what messages call a frame."""
    return f"{argument}.{name}" if tables.typed else argument


def _frames_with_rows(
    tables: TableSchema, nodes: Mapping[NodeType, pa.Table], edges: Mapping[str, pa.Table], stored: GraphLookup | None
) -> dict[str, pa.Table]:
    """Returns the frames that are to be read, by their `frame_label`."""
    frames = {}
    for name, frame in edges.items():
        relation = tables.relations[name]
        src_type, dst_type = relation.ends
        kept = _with_stored_spelling(frame, relation.tables.src_column, src_type, stored)
        kept = _with_stored_spelling(kept, relation.tables.dst_column, dst_type, stored)
        kept = _with_both_ends(kept, relation.tables)
        if len(kept):
            frames[frame_label(tables, "edges", name)] = kept
    for node_type, frame in nodes.items():
        if len(frame) or not stored:
            column = tables.node_types[node_type].tables.id_column
            frames[frame_label(tables, "nodes", node_type)] = _with_stored_spelling(frame, column, node_type, stored)
    return frames


def _with_stored_spelling(frame: pa.Table, column: str, node_type: NodeType, stored: GraphLookup | None) -> pa.Table:
    """Keeps a column of ids as text if the graph has one of them as '2.0', which alone would be read as 2."""
    if not stored or column not in frame.column_names or not is_text(frame[column].type):
        return frame
    ids = frame[column].combine_chunks()
    like_floats = ids.filter(pc.match_substring_regex(ids, "[.+]"))
    if not len(like_floats) or not stored.locate(node_type, hash_ids(like_floats))[1].any():
        return frame
    return frame.set_column(frame.column_names.index(column), marked(frame.field(column), TEXT_IDS), ids)


def _refuse_bare_dates(plan: BuildPlan, tables: TableSchema) -> None:
    """A date among timestamps would be read as midnight in UTC, which in another zone is some hours off."""
    if not tables.timeline or not tables.timeline.zone:
        return
    for relation in plan.relations:
        if relation.columns.time_kind == "date" and not tables.relations[relation.name].delay:
            raise InputError(f"{relation.table.url}: column '{relation.columns.time}' has dates. {_GIVE_A_ZONE}")
    for name, nodes in plan.nodes.items():
        if nodes.columns.time_kind == "date" and not tables.node_types[name].delay:
            raise InputError(f"{nodes.where}: column '{nodes.columns.time}' has dates. {_GIVE_A_ZONE}")


def _input_tables(
    model: ModelManifest, tables: TableSchema, frames: dict[str, pa.Table], stored: GraphLookup | None
) -> InputTables:
    """Returns the frames as the tables of a schema, which has only the types and relations that have rows."""
    edge_sources = {}
    linked_types: set[NodeType] = set()
    for name, relation in tables.relations.items():
        label = frame_label(tables, "edges", name)
        if label in frames:
            edge_sources[name] = Source([label], replace(relation.tables, edge_split_column=None, max_dangling=0))
            linked_types.update(relation.ends)
    node_sources = {}
    for node_type, schema in tables.node_types.items():
        settings = schema.tables
        if not model.settings.get("label_inputs"):
            settings = replace(settings, label_column="", split_column="")
        if stored:  # the numbers of the frame's own rows would be the ids of stored nodes
            settings = replace(settings, row_number_ids=False)
        label = frame_label(tables, "nodes", node_type)
        if label in frames:
            node_sources[node_type] = Source([label], settings)
        elif node_type in linked_types and not (stored and schema.column_names):
            node_sources[node_type] = Source([], settings)
    return InputTables(Schema(tables.typed, node_sources, edge_sources), files={}, frames=frames)


def _with_both_ends(edges: pa.Table, settings: TableSettings) -> pa.Table:
    """Drops the rows that have no id at one end, such as guests' orders. Training and nights never see those either."""
    kept = edges
    for column in (settings.src_column, settings.dst_column):
        if column in kept.column_names and (kept[column].null_count or not pa.types.is_integer(kept[column].type)):
            ids = ids_in_frame(kept, column, "edges")
            if ids.null_count:
                kept = kept.filter(pc.is_valid(ids))
    if len(kept) < len(edges):
        log.warning(f"{len(edges) - len(kept):,} of {len(edges):,} edge rows have no id at one end. They are dropped.")
    return kept


def _read_nodes(nodes: NodePlan, had_table: bool) -> tuple[np.ndarray, pa.Table]:
    """Returns one type's entries of `ReadFrames.id_hashes` and of `GraphRows.nodes`."""
    columns = nodes.columns
    names = node_schema(columns).names
    if not nodes.tables:
        rows = distinct_nodes(_read_ends(nodes, columns), may_repeat=True)
        return rows[ID_HASH].to_numpy(), rows.select(names)
    rows = pa.concat_tables(read_nodes(nodes.tables[0].fragments, columns))
    id_hashes = rows[ID_HASH].to_numpy()
    if columns.time:
        versions = in_time_order(rows, columns).select(names)
        return id_hashes, with_blank_rows(versions, distinct_nodes(versions, may_repeat=True), columns)
    if not had_table and nodes.relations:
        rows = _with_ends(rows, nodes)
    return id_hashes, distinct_nodes(rows, may_repeat=not had_table).select(names)


def _read_ends(nodes: NodePlan, columns: NodeColumns) -> pa.Table:
    tables: list[pa.Table] = []
    for relation in nodes.relations:
        ends = [end.name for end in relation.ends_of(nodes.type)]
        tables += read_ends(relation.table.fragments, ends, columns)
    return pa.concat_tables(tables)


def _with_ends(rows: pa.Table, nodes: NodePlan) -> pa.Table:
    """Adds the nodes that the edges name to those of a frame, for a type that had no node table."""
    ends_type = common_id_type([end for relation in nodes.relations for end in relation.ends_of(nodes.type)])
    id_type = pa.large_string() if is_text(ends_type) or is_text(rows["id"].type) else rows["id"].type
    ends = _read_ends(nodes, NodeColumns(id=nodes.columns.id, id_type=id_type))
    rows = rows.set_column(rows.column_names.index("id"), "id", rows["id"].cast(id_type))
    return pa.concat_tables([ends, rows], promote_options="default")


def _read_edges(
    plan: BuildPlan, relation: RelationPlan, node_rows: dict[NodeType, pa.Table], stored: GraphLookup | None
) -> HashedEdges:
    """Returns the rows that become edges, and refuses any that names an unknown node."""

    def find(node_type: NodeType, id_hashes: np.ndarray) -> np.ndarray:
        is_known = stored.locate(node_type, id_hashes)[1] if stored else np.zeros(len(id_hashes), bool)
        if node_type in node_rows:
            is_known |= is_among(id_hashes, node_rows[node_type][ID_HASH].to_numpy())
        return np.where(is_known, 0, -1)

    def where_nodes_are(node_type: NodeType) -> str:
        places = [plan.nodes[node_type].where] if node_type in plan.nodes else []
        if stored:
            places.append(stored.name)
        return " or ".join(places)

    schema = relation.schema
    src_type, dst_type = schema.ends
    batches = list(read_edges(relation.table.fragments, schema, relation.columns))
    src = np.concatenate([batch.src for batch in batches])
    dst = np.concatenate([batch.dst for batch in batches])
    records = [batch.data for batch in batches if batch.data is not None]
    data = np.concatenate(records) if records else None
    dropped = DroppedEdges()
    keep = dropped.count((src, dst), (find(src_type, src), find(dst_type, dst)), data, src_type == dst_type)
    check_dropped(plan, relation, dropped, where_nodes_are)
    return HashedEdges(src[keep], dst[keep], None if data is None else data[keep])


def _describe(
    plan: BuildPlan, tables: TableSchema, node_rows: dict[NodeType, pa.Table], edge_rows: dict[str, HashedEdges]
) -> TableSchema:
    """Returns how the frames were read. A type or a relation that has none is as in `tables`."""
    times = describe_times(plan, _time_sketches(plan, node_rows, edge_rows))
    node_types = dict(tables.node_types)
    for node_type, nodes in plan.nodes.items():
        node_types[node_type] = replace(nodes.schema, delay=times.version_delays.get(node_type, 0))
    relations = dict(tables.relations)
    for relation in plan.relations:
        relations[relation.name] = replace(relation.schema, delay=times.edge_delays.get(relation.name, 0))
    return TableSchema(
        typed=tables.typed,
        node_types=node_types,
        relations=relations,
        timeline=times.timeline,
        text_model=plan.text_model,
        tables=tables.tables,
        feature_widths=tables.feature_widths,
    )


def _time_sketches(
    plan: BuildPlan, node_rows: dict[NodeType, pa.Table], edge_rows: dict[str, HashedEdges]
) -> dict[NodeType, list[dict[str, Any]]]:
    """Returns what the tasks of `partition` report of times, as if each type had one shard."""
    shards = collections.defaultdict[NodeType, dict[str, Any]](
        lambda: {"node_dates": {}, "edge_dates": {}, "edge_times": {}}
    )
    for node_type, rows in node_rows.items():
        shards[node_type]["node_dates"] = date_sketches(rows)
        if TIME in rows.column_names:
            times = rows[TIME].to_numpy()
            shards[node_type]["version_times"] = sketch(times[times > -np.inf])
    for relation in plan.relations:
        shard = shards[relation.schema.ends[1]]
        records = edge_rows[relation.name].data
        if records is None:
            continue
        if relation.schema.undirected:  # such an edge is stored twice
            records = np.repeat(records, 2)
        if relation.columns.time:
            shard["edge_times"][relation.name] = sketch(records[TIME])
        if relation.columns.timestamps:
            for column, dates in enumerate(records[TIMESTAMPS].T):
                shard["edge_dates"][f"{relation.name} {column}"] = sketch(dates)
    return {node_type: [shard] for node_type, shard in shards.items()}
