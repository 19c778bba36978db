"""Builds a graph from tables, stage by stage: nodes, then edges, then perhaps METIS.

The stages' tasks hold the data. This driver holds only counts and file offsets.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.build import edges as edge_tasks
from partitioning.build import metis
from partitioning.build.nodes import scatter_ends, scatter_nodes, sort_nodes
from partitioning.build.plan import BuildPlan
from partitioning.build.runs import EDGES_PER_RUN, Run, merge_edges, ranges_of_shard
from partitioning.build.shuffle import SPILL_BYTES, ShuffleFile, by_bucket
from partitioning.formats.graph import SPLITS, Graph, shard_file
from partitioning.formats.id_hashes import hash_ids
from partitioning.formats.manifest import GraphManifest, Shard
from partitioning.io import Digest, Folder, InputError, PartitionSettings, TableSettings, fingerprint, log
from partitioning.io.tasks import SCRATCH, RunTasks, StageRunner, in_threads
from partitioning.tables.columns import NodeColumns

_BLOCKS_PER_TASK = 256


def build_graph(plan: BuildPlan, out: Folder, run_tasks: RunTasks) -> GraphManifest:
    """Writes the shards under `out`, and returns their manifest. It resumes from what `out`'s scratch folder holds."""
    if plan.settings.method == "hash":
        return _by_hash(plan, out, StageRunner(out, run_tasks))
    hashed = out / SCRATCH / "hashed"
    graph = Graph(hashed, _by_hash(plan, hashed, StageRunner(hashed, run_tasks)))
    return _by_metis(plan, graph, out, StageRunner(out, run_tasks))


def _by_metis(plan: BuildPlan, graph: Graph, out: Folder, stages: StageRunner) -> GraphManifest:
    """Cuts `graph`, which was partitioned by hash, and writes it anew under `out`."""
    here = StageRunner(out, in_threads(1))  # the machine whose memory was checked
    offsets = np.array(here.run("cut with METIS", metis.cut, [(stages.scratch, graph, plan.settings.parts)])[0])
    moves = [(stages.scratch, graph, shard, offsets) for shard in graph.nodes.shards]
    nodes = _sort_nodes(plan, out, stages, [(plan.node_columns, stages.run("move nodes", metis.move_nodes, moves))])
    runs = [run for runs in stages.run("move edges", metis.move_edges, moves) for run in runs]
    edges = _write_edges(out, stages, runs, offsets, plan.settings)
    return _describe(plan, nodes, edges, graph.manifest.dropped, stages.written)


def _by_hash(plan: BuildPlan, out: Folder, stages: StageRunner) -> GraphManifest:
    nodes = _write_nodes(plan, out, stages)
    offsets = np.cumsum([0] + [shard["nodes"] for shard in nodes])
    runs, dropped = _number_edges(plan, out, stages, offsets)
    edges = _write_edges(out, stages, runs, offsets, plan.settings)
    plan.inputs.check_unchanged()
    distinct = sum(shard["edges"] for shard in edges) // (1 if plan.settings.directed else 2)
    dropped["duplicate"] = plan.edges.rows - sum(dropped.values()) - distinct
    return _describe(plan, nodes, edges, dropped, stages.written)


def _write_nodes(plan: BuildPlan, out: Folder, stages: StageRunner) -> list[dict[str, Any]]:
    """Writes the node shards, and returns the counts of each."""
    columns, sources = plan.node_columns, []
    for number, table in enumerate(plan.nodes):
        own, stage = columns.within(table), f"read nodes {number + 1}" if number else "read nodes"
        tasks = [
            (stages.scratch, fragments, own, plan.shards) for fragments in table.split(SPILL_BYTES // plan.row_bytes)
        ]
        sources.append((own, stages.run(stage, scatter_nodes, tasks)))
    if not plan.nodes:
        ends = [
            (stages.scratch, fragments, plan.edge_columns, columns, plan.shards)
            for fragments in plan.edges.split(EDGES_PER_RUN)
        ]
        sources.append((columns, stages.run("find nodes", scatter_ends, ends)))
    shards = _sort_nodes(plan, out, stages, sources)
    plan.check_size(sum(shard["nodes"] for shard in shards))
    return shards


def _sort_nodes(
    plan: BuildPlan, out: Folder, stages: StageRunner, sources: list[tuple[NodeColumns, list[list[ShuffleFile]]]]
) -> list[dict[str, Any]]:
    buckets = [(own, by_bucket(files, plan.shards)) for own, files in sources]
    arguments = [
        (
            stages.scratch,
            out,
            shard,
            [(own, blocks[shard]) for own, blocks in buckets],
            plan.node_columns,
            not plan.nodes,
        )
        for shard in range(plan.shards)
    ]
    return stages.run("write nodes", sort_nodes, arguments)


def _number_edges(
    plan: BuildPlan, out: Folder, stages: StageRunner, offsets: np.ndarray
) -> tuple[list[Run], dict[str, int]]:
    """Turns the edge table into sorted runs of node numbers. Returns those, and the counts of dropped rows."""
    node_index = edge_tasks.NodeIndex.of(stages.scratch, offsets)
    stages.run(
        "index ids", edge_tasks.write_id_hashes, [(node_index, out, group) for group in range(node_index.groups)]
    )
    directed = plan.settings.directed
    tasks = [(node_index, fragments, plan.edge_columns) for fragments in plan.edges.split(EDGES_PER_RUN)]
    if node_index.groups == 1:
        results = stages.run("read edges", edge_tasks.number_fragments, [(*fragments, directed) for fragments in tasks])
    else:
        buckets = by_bucket(stages.run("read edges", edge_tasks.scatter_edges, tasks), node_index.groups**2)
        arguments = [
            (node_index, bucket, blocks[start : start + _BLOCKS_PER_TASK], directed)
            for bucket, blocks in enumerate(buckets)
            for start in range(0, len(blocks), _BLOCKS_PER_TASK)
        ]
        results = stages.run("number edges", edge_tasks.number_bucket, arguments)
    dropped = {why: sum(result[why] for result in results) for why in ("dangling", "self_loop")}
    if dropped["dangling"]:
        id_hash = next(result["unknown_key"] for result in results if result["dangling"])
        _check_dangling(plan, dropped["dangling"], id_hash)
    return [run for result in results for run in result["runs"]], dropped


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
    out: Folder, stages: StageRunner, runs: list[Run], offsets: np.ndarray, settings: PartitionSettings
) -> list[dict[str, Any]]:
    """Merges the runs into the edge shards, and returns the counts of each."""
    per_part = (len(offsets) - 1) // settings.parts
    arguments = []
    for shard in range(len(offsets) - 1):
        first = shard - shard % per_part
        nodes, part = range(offsets[shard], offsets[shard + 1]), range(offsets[first], offsets[first + per_part])
        arguments.append(
            (stages.scratch, out, shard, ranges_of_shard(runs, shard), nodes, part, bool(settings.weight_column))
        )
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
