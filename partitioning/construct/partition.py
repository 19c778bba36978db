"""Builds a graph from tables, stage by stage: nodes, then edges, and then perhaps both again, in better parts.

The stages' tasks hold the data. This driver holds only counts and file offsets.
"""

import itertools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from partitioning.construct import edges as edge_tasks
from partitioning.construct import metis, propagation
from partitioning.construct.attributes import attribute_dtype
from partitioning.construct.dangling import check_dropped
from partitioning.construct.describe import ShardCounts, describe
from partitioning.construct.dropped import DroppedEdges
from partitioning.construct.edge_labels import write_edge_labels
from partitioning.construct.edges import NodeIndex
from partitioning.construct.moving import move_nodes, renumber
from partitioning.construct.nodes import scatter_ends, scatter_nodes, sort_nodes
from partitioning.construct.plan import BuildPlan, NodePlan, RelationPlan
from partitioning.construct.runs import EDGES_PER_RUN, EdgeShard, Run, merge_edges, ranges_by_shard
from partitioning.construct.shuffle import SPILL_BYTES, ShuffleFile, by_bucket
from partitioning.construct.union import Union
from partitioning.formats.graph import Graph
from partitioning.formats.layout import shard_file, type_folder
from partitioning.formats.manifest import GraphManifest, from_json
from partitioning.formats.types import EdgeType, NodeType
from partitioning.io import Folder, InputError
from partitioning.io.storage import SCRATCH
from partitioning.io.tasks import RunTasks, StageRunner
from partitioning.tables.columns import NodeColumns

_BLOCKS_PER_TASK = 256
_METHODS = {"metis": metis.cut, "propagation": propagation.cut}


def build_graph(plan: BuildPlan, out: Folder, run_tasks: RunTasks) -> GraphManifest:
    """Writes the shards under `out`, and returns their manifest. It resumes from what `out`'s scratch folder holds."""
    plan = plan.with_added_columns(out)
    stages = StageRunner(out, run_tasks)
    method = _METHODS.get(plan.settings.method)
    hashed = StageRunner(out / SCRATCH / "hashed", run_tasks) if method else stages
    nodes = {name: _write_nodes(plan, node_plan, hashed) for name, node_plan in plan.nodes.items()}
    for name, shards in nodes.items():
        if not _offsets(shards)[-1]:
            raise InputError(
                f"No row of {plan.nodes[name].where} has the id of a {name}. Check the columns of its ends."
            )
    plan.check_size({name: int(_offsets(shards)[-1]) for name, shards in nodes.items()})
    indexes = {name: _index_ids(plan, name, hashed, _offsets(shards)) for name, shards in nodes.items()}
    edge_stages = [_prepare_edges(plan, relation, hashed, indexes) for relation in plan.relations]
    manifest = _with_edges(plan, hashed, nodes, indexes, edge_stages)
    if not method:
        return manifest
    graph = Graph(hashed.folder, manifest)
    union = Union(graph)
    assignment = method(stages, union, plan.settings.parts)
    for name, node_set in graph.node_sets.items():
        own = replace(assignment, first=union.firsts[name])
        stage = plan.stage("move nodes", name)
        columns = plan.nodes[name].columns
        moves = stages.run(stage, move_nodes, [(own, node_set, columns, shard) for shard in node_set.shards])
        nodes[name] = _sort_nodes(plan, plan.nodes[name], stages, {stage: (columns, moves)})
        moved = edge_tasks.Renumbering(stages.scratch / type_folder(name), _offsets(nodes[name]))
        renumber(stages, plan.stage("renumber", name), own, indexes[name], moved)
        indexes[name] = replace(indexes[name], moved=moved)
    return _with_edges(plan, stages, nodes, indexes, edge_stages)


class _EdgeStage(NamedTuple):
    """The tasks that turn an edge table into sorted runs of node numbers. They run again once nodes have moved."""

    name: str
    function: Callable[..., dict[str, Any]]
    arguments: list[tuple[Any, ...]]  # those after the `Numbering`


def _offsets(nodes: ShardCounts) -> np.ndarray:
    return np.cumsum([0] + [shard["nodes"] for shard in nodes])


def _write_nodes(plan: BuildPlan, nodes: NodePlan, stages: StageRunner) -> ShardCounts:
    """Writes the node shards of one type, and returns the counts of each."""
    shards = nodes.shards(plan.settings.parts)
    sources = {}
    with nodes.source.explaining():
        for number, table in enumerate(nodes.tables):
            own = nodes.columns.within(table)
            stage = plan.stage(f"read nodes {number + 1}" if number else "read nodes", nodes.type)
            pieces = table.split(SPILL_BYTES // nodes.row_bytes)
            tasks = [(stages.scratch, fragments, own, shards) for fragments in pieces]
            sources[stage] = own, stages.run(stage, scatter_nodes, tasks)
        if not nodes.tables:
            ends = [
                (stages.scratch, fragments, [end.name for end in relation.ends_of(nodes.type)], nodes.columns, shards)
                for relation in nodes.relations
                for fragments in relation.table.split(EDGES_PER_RUN)
            ]
            stage = plan.stage("find nodes", nodes.type)
            sources[stage] = nodes.columns, stages.run(stage, scatter_ends, ends)
        return _sort_nodes(plan, nodes, stages, sources)


def _sort_nodes(
    plan: BuildPlan,
    nodes: NodePlan,
    stages: StageRunner,
    sources: dict[str, tuple[NodeColumns, list[list[ShuffleFile]]]],
) -> ShardCounts:
    """Writes the node shards of one type from what some stages, by name, have scattered."""
    shards = nodes.shards(plan.settings.parts)
    table = plan.layout.node_table(nodes.type)
    buckets = [(own, by_bucket(stages, stage, files, shards)) for stage, (own, files) in sources.items()]
    may_repeat = not nodes.tables
    tasks = []
    for shard in range(shards):
        blocks = [(own, of_table[shard]) for own, of_table in buckets]
        tasks.append((stages.scratch, stages.folder, shard_file(table, shard), blocks, nodes.columns, may_repeat))
    return stages.run(plan.stage("write nodes", nodes.type), sort_nodes, tasks)


def _index_ids(plan: BuildPlan, node_type: NodeType, stages: StageRunner, offsets: np.ndarray) -> NodeIndex:
    index = NodeIndex.of(stages.scratch / type_folder(node_type), offsets)
    table = plan.layout.node_table(node_type)
    tasks = [(index, stages.folder, table, group) for group in range(index.groups)]
    stages.run(plan.stage("index ids", node_type), edge_tasks.write_id_hashes, tasks)
    return index


def _numbering(relation: RelationPlan, stages: StageRunner, indexes: dict[NodeType, NodeIndex]) -> edge_tasks.Numbering:
    src, dst = relation.schema.ends
    return edge_tasks.Numbering(stages.scratch, indexes[src], indexes[dst], relation.schema, relation.columns)


def _prepare_edges(
    plan: BuildPlan, relation: RelationPlan, stages: StageRunner, indexes: dict[NodeType, NodeIndex]
) -> _EdgeStage:
    """Shuffles a relation's edges by the groups of their ends, if there are several."""
    numbering = _numbering(relation, stages, indexes)
    stage = plan.stage("read edges", relation.name)
    inputs = relation.table.split(EDGES_PER_RUN)
    if numbering.buckets == 1:
        return _EdgeStage(stage, edge_tasks.number_fragments, [(fragments,) for fragments in inputs])
    with relation.source.explaining():
        files = stages.run(stage, edge_tasks.scatter_edges, [(numbering, fragments) for fragments in inputs])
    arguments: list[tuple[Any, ...]] = [
        (stages.scratch, bucket, blocks[start : start + _BLOCKS_PER_TASK])
        for bucket, blocks in enumerate(by_bucket(stages, stage, files, numbering.buckets))
        for start in range(0, len(blocks), _BLOCKS_PER_TASK)
    ]
    return _EdgeStage(plan.stage("number edges", relation.name), edge_tasks.number_bucket, arguments)


def _with_edges(
    plan: BuildPlan,
    stages: StageRunner,
    nodes: dict[NodeType, ShardCounts],
    indexes: dict[NodeType, NodeIndex],
    edge_stages: list[_EdgeStage],
) -> GraphManifest:
    """Writes the edge shards for node shards that are written, and returns the manifest."""
    dropped = {}
    runs = {}
    for relation, stage in zip(plan.relations, edge_stages, strict=True):
        numbering = _numbering(relation, stages, indexes)
        with relation.source.explaining():
            results = stages.run(stage.name, stage.function, [(numbering, *rest) for rest in stage.arguments])
            counts = sum((from_json(DroppedEdges, result) for result in results), DroppedEdges())
            dropped[relation.name] = counts.by_reason()
            if not numbering.src.moved:
                check_dropped(plan, relation, counts, lambda node_type: plan.nodes[node_type].where)
        for direction, edge_type in enumerate(relation.schema.edge_types(relation.name)):
            runs[edge_type] = relation, [run for result in results for run in result["runs"][direction]]
    offsets = {name: _offsets(shards) for name, shards in nodes.items()}
    edges = {name: _write_edges(plan, name, stages, runs, offsets) for name in nodes}
    for relation in plan.relations:
        if relation.label_shards:
            write_edge_labels(plan, relation, stages)
    plan.inputs.check_unchanged()
    shards = {name: list(map(operator.or_, nodes[name], edges[name])) for name in nodes}
    return describe(plan, shards, dropped, stages.written)


def _write_edges(
    plan: BuildPlan,
    node_type: NodeType,
    stages: StageRunner,
    runs: dict[EdgeType, tuple[RelationPlan, list[Run]]],
    offsets: dict[NodeType, np.ndarray],
) -> ShardCounts:
    """Merges the runs that lead to one type into its edge shards, and returns the counts of each."""
    parts = plan.settings.parts
    spans = [range(*ends) for ends in itertools.pairwise(offsets[node_type])]
    files: list[dict[str, EdgeShard]] = [{} for _ in spans]
    for edge_type, (relation, sorted_runs) in runs.items():
        src_type, name, dst_type = edge_type
        if dst_type != node_type:
            continue
        table = plan.layout.edge_table(edge_type)
        dtype = attribute_dtype(relation.schema)
        src_shards_per_part = (len(offsets[src_type]) - 1) // parts
        src_parts = [range(*ends) for ends in itertools.pairwise(offsets[src_type][::src_shards_per_part])]
        for shard, ranges in enumerate(ranges_by_shard(sorted_runs, len(spans))):
            part = shard * parts // len(spans)
            files[shard][name] = EdgeShard(shard_file(table, shard), ranges, dtype, src_parts[part])
    tasks = [(stages.scratch, stages.folder, span, of_shard) for span, of_shard in zip(spans, files, strict=True)]
    return stages.run(plan.stage("write edges", node_type), merge_edges, tasks)
