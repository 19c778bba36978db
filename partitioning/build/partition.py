"""Builds a graph from tables, stage by stage: nodes, then edges, and then perhaps both again, in better parts.

The stages' tasks hold the data. This driver holds only counts and file offsets.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.build import edges as edge_tasks
from partitioning.build import metis, propagation
from partitioning.build.moving import move_nodes, renumber
from partitioning.build.nodes import scatter_ends, scatter_nodes, sort_nodes
from partitioning.build.plan import BuildPlan
from partitioning.build.runs import EDGES_PER_RUN, Run, merge_edges, ranges_by_shard
from partitioning.build.shuffle import SPILL_BYTES, ShuffleFile, by_bucket
from partitioning.formats.graph import SPLITS, Graph, shard_file
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import GraphManifest, Shard
from partitioning.io import Digest, Folder, InputError, PartitionSettings, TableSettings, fingerprint, log
from partitioning.io.tasks import SCRATCH, RunTasks, StageRunner
from partitioning.tables.columns import NodeColumns

_BLOCKS_PER_TASK = 256
_METHODS = {"metis": metis.cut, "propagation": propagation.cut}


def build_graph(plan: BuildPlan, out: Folder, run_tasks: RunTasks) -> GraphManifest:
    """Writes the shards under `out`, and returns their manifest. It resumes from what `out`'s scratch folder holds."""
    if plan.settings.method == "hash":
        return _by_hash(plan, StageRunner(out, run_tasks))[0]
    hashed, stages = StageRunner(out / SCRATCH / "hashed", run_tasks), StageRunner(out, run_tasks)
    manifest, edge_stage = _by_hash(plan, hashed)
    graph = Graph(hashed.folder, manifest)
    assignment = _METHODS[plan.settings.method](stages, graph, plan.settings.parts)
    moves = stages.run("move nodes", move_nodes, [(assignment, graph.nodes, shard) for shard in graph.nodes.shards])
    nodes = _sort_nodes(plan, stages, {"move nodes": (plan.node_columns, moves)})
    moved = renumber(stages, assignment, edge_stage.node_index, _offsets(nodes))
    return _with_edges(plan, stages, nodes, edge_stage._replace(node_index=replace(edge_stage.node_index, moved=moved)))


class _EdgeStage(NamedTuple):
    """The tasks that turn the edge table into sorted runs of node numbers. They run again once nodes have moved."""

    name: str
    function: Callable[..., dict[str, Any]]
    node_index: edge_tasks.NodeIndex
    arguments: list[tuple[Any, ...]]  # those after the index


def _by_hash(plan: BuildPlan, stages: StageRunner) -> tuple[GraphManifest, _EdgeStage]:
    nodes = _write_nodes(plan, stages)
    edge_stage = _prepare_edges(plan, stages, _offsets(nodes))
    return _with_edges(plan, stages, nodes, edge_stage), edge_stage


def _offsets(nodes: list[dict[str, Any]]) -> np.ndarray:
    return np.cumsum([0] + [shard["nodes"] for shard in nodes])


def _with_edges(plan: BuildPlan, stages: StageRunner, nodes: list[dict[str, Any]], stage: _EdgeStage) -> GraphManifest:
    """Writes the edge shards for node shards that are written, and returns the manifest."""
    results = stages.run(stage.name, stage.function, [(stage.node_index, *each) for each in stage.arguments])
    dropped = {why: sum(result[why] for result in results) for why in ("dangling", "self_loop")}
    if dropped["dangling"] and not stage.node_index.moved:
        id_hash = next(result["unknown_key"] for result in results if result["dangling"])
        _check_dangling(plan, dropped["dangling"], id_hash)
    edges = _write_edges(stages, [run for result in results for run in result["runs"]], _offsets(nodes), plan.settings)
    plan.inputs.check_unchanged()
    distinct = sum(shard["edges"] for shard in edges) // (1 if plan.settings.directed else 2)
    dropped["duplicate"] = plan.edges.rows - sum(dropped.values()) - distinct
    return _describe(plan, nodes, edges, dropped, stages.written)


def _write_nodes(plan: BuildPlan, stages: StageRunner) -> list[dict[str, Any]]:
    """Writes the node shards, and returns the counts of each."""
    columns, sources = plan.node_columns, {}
    for number, table in enumerate(plan.nodes):
        own, stage = columns.within(table), f"read nodes {number + 1}" if number else "read nodes"
        tasks = [
            (stages.scratch, fragments, own, plan.shards) for fragments in table.split(SPILL_BYTES // plan.row_bytes)
        ]
        sources[stage] = own, stages.run(stage, scatter_nodes, tasks)
    if not plan.nodes:
        ends = [
            (stages.scratch, fragments, plan.edge_columns, columns, plan.shards)
            for fragments in plan.edges.split(EDGES_PER_RUN)
        ]
        sources["find nodes"] = columns, stages.run("find nodes", scatter_ends, ends)
    shards = _sort_nodes(plan, stages, sources)
    plan.check_size(sum(shard["nodes"] for shard in shards))
    return shards


def _sort_nodes(
    plan: BuildPlan, stages: StageRunner, sources: dict[str, tuple[NodeColumns, list[list[ShuffleFile]]]]
) -> list[dict[str, Any]]:
    """Writes the node shards from what some stages, by name, have scattered."""
    buckets = [(own, by_bucket(stages, stage, files, plan.shards)) for stage, (own, files) in sources.items()]
    blocks = ([(own, of_table[shard]) for own, of_table in buckets] for shard in range(plan.shards))
    common = plan.node_columns, not plan.nodes
    tasks = [(stages.scratch, stages.folder, shard, each, *common) for shard, each in enumerate(blocks)]
    return stages.run("write nodes", sort_nodes, tasks)


def _prepare_edges(plan: BuildPlan, stages: StageRunner, offsets: np.ndarray) -> _EdgeStage:
    """Indexes the nodes' ids and, in a graph of several groups, shuffles the edges by the groups of their ends."""
    index, directed = edge_tasks.NodeIndex.of(stages.scratch, offsets), plan.settings.directed
    stages.run(
        "index ids", edge_tasks.write_id_hashes, [(index, stages.folder, group) for group in range(index.groups)]
    )
    inputs = [(fragments, plan.edge_columns) for fragments in plan.edges.split(EDGES_PER_RUN)]
    if index.groups == 1:
        return _EdgeStage("read edges", edge_tasks.number_fragments, index, [(*each, directed) for each in inputs])
    files = stages.run("read edges", edge_tasks.scatter_edges, [(index, *each) for each in inputs])
    arguments: list[tuple[Any, ...]] = [
        (bucket, blocks[start : start + _BLOCKS_PER_TASK], directed)
        for bucket, blocks in enumerate(by_bucket(stages, "read edges", files, index.groups**2))
        for start in range(0, len(blocks), _BLOCKS_PER_TASK)
    ]
    return _EdgeStage("number edges", edge_tasks.number_bucket, index, arguments)


def _check_dangling(plan: BuildPlan, count: int, example_hash: int) -> None:
    """Warns of edges that name an unknown node, or refuses them if there are more than --max-dangling allows."""
    fraction, allowed = count / plan.edges.rows, plan.settings.max_dangling
    found = (
        f"{count:,} of {plan.edges.rows:,} edge rows ({fraction:.2%}) name a node that is not in {plan.where_nodes_are}"
    )
    first, rows = plan.settings.first_row_number, plan.nodes[0].rows
    if plan.settings.row_number_ids and example_hash == hash_ids(pa.array([beyond := 0 if first else rows]))[0]:
        raise InputError(
            f"An edge names node {beyond}, and the rows are numbered from {first} to {first + rows - 1}. If the edges "
            f"count from {1 - first}, give --first-row-number {1 - first}."
        )
    if fraction <= allowed:
        log.warning("%s. They are dropped.", found)
        return
    example = edge_tasks.locate(plan.edges.fragments, plan.edge_columns, example_hash)
    raise InputError(
        f"{found}, such as {example}. Check that both tables are complete and spell ids alike, or raise "
        f"--max-dangling from {allowed} to drop those rows."
    )


def _write_edges(
    stages: StageRunner, runs: list[Run], offsets: np.ndarray, settings: PartitionSettings
) -> list[dict[str, Any]]:
    """Merges the runs into the edge shards, and returns the counts of each."""
    per_part = (len(offsets) - 1) // settings.parts
    arguments = []
    for shard, ranges in enumerate(ranges_by_shard(runs, len(offsets) - 1)):
        first = shard - shard % per_part
        nodes, part = range(offsets[shard], offsets[shard + 1]), range(offsets[first], offsets[first + per_part])
        arguments.append((stages.scratch, stages.folder, shard, ranges, nodes, part, bool(settings.weight_column)))
    return stages.run("write edges", merge_edges, arguments)


def _describe(
    plan: BuildPlan,
    nodes: list[dict[str, Any]],
    edges: list[dict[str, Any]],
    dropped: dict[str, int],
    files: dict[str, Digest],
) -> GraphManifest:
    """Returns the graph's manifest, from the counts that the tasks returned for each shard."""

    def digests(shard: int) -> dict[str, Any]:
        return {f"{table}_digest": files[shard_file(table, shard)]["sha256"][:32] for table in ("nodes", "edges")}

    columns, shards = plan.node_columns, [Shard(**nodes[s] | edges[s] | digests(s)) for s in range(len(nodes))]
    counts = [[shard.nodes, shard.edges, shard.split["train"]] for shard in shards]
    loads = np.reshape(counts, (plan.settings.parts, -1, 3)).sum(1)
    balance = np.where(loads.any(0), loads.max(0) / loads.mean(0).clip(min=1e-9), 1)  # the fullest part over the mean
    num_nodes, num_edges, _ = loads.sum(0).tolist()
    tables = replace(plan.settings.subset(TableSettings), label_column=columns.label, split_column=columns.split)
    return GraphManifest(
        fingerprint=fingerprint([[shard.nodes_digest, shard.edges_digest] for shard in shards]),
        nodes=num_nodes,
        edges=num_edges,
        isolated=sum(shard.isolated for shard in shards),
        missing_values=sum(shard.missing_values for shard in shards),
        max_degree=max(shard.max_degree for shard in shards),
        features=columns.width,
        feature_widths=list(columns.features.values()),
        id_type=str(columns.id_type),
        label_type=str(columns.label_type) if columns.label else None,
        split={word: sum(shard.split[word] for shard in shards) for word in SPLITS},
        dropped=dropped,
        lacking={table.url: num_nodes - table.rows for table in plan.nodes},
        inputs={"nodes": plan.where_nodes_are, "edges": plan.edges.url},
        rows=plan.rows,
        snapshots=plan.inputs.snapshots(),
        tables=replace(tables, feature_columns=list(columns.features), categorical_columns=columns.categories),
        column_names=plan.column_names,
        parts=plan.settings.parts,
        method=plan.settings.method,
        cut=sum(shard.cut for shard in shards) / max(num_edges, 1),
        balance=dict(zip(["nodes", "edges", "training_nodes"], balance.tolist(), strict=True)),
        shards=shards,
        contents=files,
    )
