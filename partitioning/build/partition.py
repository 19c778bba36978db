"""Tables to graph, stage by stage. This driver holds only counts and file offsets."""

from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.build import edges as edge_tasks
from partitioning.build import metis
from partitioning.build.nodes import scatter_ends, scatter_nodes, sort_nodes
from partitioning.build.plan import Plan
from partitioning.build.runs import EDGES_PER_RUN, Run, merge_edges, stretches
from partitioning.build.shuffle import SPILL_BYTES, Spill, by_bucket
from partitioning.build.tasks import RunTasks, Stages, in_threads
from partitioning.errors import InputError
from partitioning.graph import SPLITS, Graph, shard_file
from partitioning.keys import keys_of
from partitioning.manifest import fingerprint
from partitioning.progress import log
from partitioning.receipts import SCRATCH
from partitioning.settings import PartitionSettings, TableSettings
from partitioning.storage import Digest, Folder
from partitioning.tables.columns import NodeColumns

_SLICES_PER_TASK = 256


def build_graph(plan: Plan, out: Folder, run_tasks: RunTasks) -> dict[str, Any]:
    """Writes the shards under `out`, and returns the content of their manifest. Resumes from `out`'s scratch."""
    if plan.settings.method == "hash":
        return _by_hash(plan, out, Stages(out, run_tasks))
    hashed = out / SCRATCH / "hashed"
    graph = Graph(hashed, _by_hash(plan, hashed, Stages(hashed, run_tasks)))
    return _by_metis(plan, graph, out, Stages(out, run_tasks))


def _by_metis(plan: Plan, graph: Graph, out: Folder, stages: Stages) -> dict[str, Any]:
    here = Stages(out, in_threads(1))  # the machine whose memory was checked
    offsets = np.array(here.run("cut with METIS", metis.cut, [(stages.scratch, graph, plan.settings.parts)])[0])
    moves = [(stages.scratch, graph, shard, offsets) for shard in graph.shards]
    nodes = _sort_nodes(plan, out, stages, [(plan.node_columns, stages.run("move nodes", metis.move_nodes, moves))])
    runs = [run for runs in stages.run("move edges", metis.move_edges, moves) for run in runs]
    edges = _write_edges(out, stages, runs, offsets, plan.settings)
    return _describe(plan, nodes, edges, graph.manifest["dropped"], stages.written)


def _by_hash(plan: Plan, out: Folder, stages: Stages) -> dict[str, Any]:
    nodes = _write_nodes(plan, out, stages)
    offsets = np.cumsum([0] + [shard["nodes"] for shard in nodes])
    runs, dropped = _number_edges(plan, out, stages, offsets)
    edges = _write_edges(out, stages, runs, offsets, plan.settings)
    plan.inputs.check_unchanged()
    distinct = sum(shard["edges"] for shard in edges) // (1 if plan.settings.directed else 2)
    dropped["duplicate"] = plan.edges.rows - sum(dropped.values()) - distinct
    return _describe(plan, nodes, edges, dropped, stages.written)


def _write_nodes(plan: Plan, out: Folder, stages: Stages) -> list[dict[str, Any]]:
    columns, sources = plan.node_columns, []
    for number, table in enumerate(plan.nodes):
        own, stage = columns.within(table), f"read nodes {number + 1}" if number else "read nodes"
        lots = [(stages.scratch, lot, own, plan.shards) for lot in table.tasks(SPILL_BYTES // plan.row_bytes)]
        sources.append((own, stages.run(stage, scatter_nodes, lots)))
    if not plan.nodes:
        ends = [
            (stages.scratch, lot, plan.edge_columns, columns, plan.shards) for lot in plan.edges.tasks(EDGES_PER_RUN)
        ]
        sources.append((columns, stages.run("find nodes", scatter_ends, ends)))
    shards = _sort_nodes(plan, out, stages, sources)
    plan.check_size(sum(shard["nodes"] for shard in shards))
    return shards


def _sort_nodes(
    plan: Plan, out: Folder, stages: Stages, sources: list[tuple[NodeColumns, list[list[Spill]]]]
) -> list[dict[str, Any]]:
    buckets = [(own, by_bucket(spills, plan.shards)) for own, spills in sources]
    arguments = [
        (
            stages.scratch,
            out,
            shard,
            [(own, slices[shard]) for own, slices in buckets],
            plan.node_columns,
            not plan.nodes,
        )
        for shard in range(plan.shards)
    ]
    return stages.run("write nodes", sort_nodes, arguments)


def _number_edges(plan: Plan, out: Folder, stages: Stages, offsets: np.ndarray) -> tuple[list[Run], dict[str, int]]:
    numbering = edge_tasks.Numbering.of(stages.scratch, offsets)
    stages.run("index ids", edge_tasks.write_keys, [(numbering, out, group) for group in range(numbering.groups)])
    directed = plan.settings.directed
    lots = [(numbering, lot, plan.edge_columns) for lot in plan.edges.tasks(EDGES_PER_RUN)]
    if numbering.groups == 1:
        results = stages.run("read edges", edge_tasks.number_pieces, [(*lot, directed) for lot in lots])
    else:
        buckets = by_bucket(stages.run("read edges", edge_tasks.scatter_edges, lots), numbering.groups**2)
        arguments = [
            (numbering, bucket, slices[start : start + _SLICES_PER_TASK], directed)
            for bucket, slices in enumerate(buckets)
            for start in range(0, len(slices), _SLICES_PER_TASK)
        ]
        results = stages.run("number edges", edge_tasks.number_bucket, arguments)
    dropped = {why: sum(result[why] for result in results) for why in ("dangling", "self_loop")}
    if dropped["dangling"]:
        key = next(result["unknown_key"] for result in results if result["dangling"])
        _judge_dangling(plan, dropped["dangling"], key)
    return [run for result in results for run in result["runs"]], dropped


def _judge_dangling(plan: Plan, count: int, example_key: int) -> None:
    share, allowed = count / plan.edges.rows, plan.settings.max_dangling
    found = (
        f"{count:,} of {plan.edges.rows:,} edge rows ({share:.2%}) name a node that is not in {plan.where_nodes_are}"
    )
    first, rows = plan.settings.first_row_number, plan.nodes[0].rows
    if plan.settings.row_number_ids and example_key == keys_of(pa.array([beyond := 0 if first else rows]))[0]:
        raise InputError(
            f"An edge names node {beyond}, and the rows are numbered from {first} to {first + rows - 1}. If the edges "
            f"count from {1 - first}, give --first-row-number {1 - first}."
        )
    if share <= allowed:
        log.warning("%s. They are dropped.", found)
        return
    example = edge_tasks.locate(plan.edges.pieces, plan.edge_columns, example_key)
    raise InputError(
        f"{found}, such as {example}. Check that both tables are complete and spell ids alike, or raise "
        f"--max-dangling from {allowed} to drop those rows."
    )


def _write_edges(
    out: Folder, stages: Stages, runs: list[Run], offsets: np.ndarray, settings: PartitionSettings
) -> list[dict[str, Any]]:
    per_part = (len(offsets) - 1) // settings.parts
    arguments = []
    for shard in range(len(offsets) - 1):
        first = shard - shard % per_part
        nodes, part = range(offsets[shard], offsets[shard + 1]), range(offsets[first], offsets[first + per_part])
        arguments.append(
            (stages.scratch, out, shard, stretches(runs, shard), nodes, part, bool(settings.weight_column))
        )
    return stages.run("write edges", merge_edges, arguments)


def _describe(
    plan: Plan,
    nodes: list[dict[str, Any]],
    edges: list[dict[str, Any]],
    dropped: dict[str, int],
    files: dict[str, Digest],
) -> dict[str, Any]:
    columns, shards = plan.node_columns, [a | b for a, b in zip(nodes, edges, strict=True)]
    for number, shard in enumerate(shards):
        shard |= {f"{table}_digest": files[shard_file(table, number)]["sha256"][:32] for table in ("nodes", "edges")}
    counts = [[shard["nodes"], shard["edges"], shard["split"]["train"]] for shard in shards]
    loads = np.reshape(counts, (plan.settings.parts, -1, 3)).sum(1)
    balance = np.where(loads.any(0), loads.max(0) / loads.mean(0).clip(min=1e-9), 1)  # the fullest part over the mean
    tables = plan.settings.values(TableSettings) | {
        "feature_columns": list(columns.features),
        "categorical_columns": columns.categories,
    }
    tables |= {"label_column": columns.label, "split_column": columns.split}
    return {
        "fingerprint": fingerprint([[shard["nodes_digest"], shard["edges_digest"]] for shard in shards]),
        **{key: sum(shard[key] for shard in shards) for key in ("nodes", "edges", "isolated", "missing_values")},
        "max_degree": max(shard["max_degree"] for shard in shards),
        "features": columns.width,
        "feature_widths": list(columns.features.values()),
        "id_type": str(columns.id_type),
        "label_type": str(columns.label_type) if columns.label else None,
        "split": {word: sum(shard["split"][word] for shard in shards) for word in SPLITS},
        "dropped": dropped,
        "lacking": {table.url: sum(shard["nodes"] for shard in shards) - table.rows for table in plan.nodes},
        "inputs": {"nodes": plan.where_nodes_are, "edges": plan.edges.url},
        "rows": plan.rows,
        "snapshots": plan.inputs.snapshots(),
        "tables": tables,
        "column_names": plan.column_names,
        "parts": plan.settings.parts,
        "method": plan.settings.method,
        "cut": sum(shard["cut"] for shard in shards) / max(int(loads[:, 1].sum()), 1),
        "balance": dict(zip(["nodes", "edges", "training_nodes"], balance.tolist(), strict=True)),
        "shards": shards,
        "contents": files,
    }
