"""Adds up what a build's tasks have counted into the graph's manifest."""

from dataclasses import replace
from typing import Any

import numpy as np

from partitioning.construct.describe_times import describe_times
from partitioning.construct.plan import BuildPlan, NodePlan, RelationPlan
from partitioning.formats.graph import SPLITS
from partitioning.formats.layout import edge_label_table, shard_file, version_table
from partitioning.formats.manifest import GraphManifest, Shard, from_json
from partitioning.formats.types import NODE_TYPE, RELATION, NodeType, NodeTypeStats, RelationStats
from partitioning.io import redacted
from partitioning.io.settings import TableSettings
from partitioning.io.storage import Digest, fingerprint

ShardCounts = list[dict[str, Any]]
"""What the tasks have returned for each shard of one node type."""


def describe(
    plan: BuildPlan, counts: dict[NodeType, ShardCounts], dropped: dict[str, dict[str, int]], files: dict[str, Digest]
) -> GraphManifest:
    """Returns the manifest. `dropped` has each relation's dropped rows, by reason."""
    times = describe_times(plan, counts)
    node_types = {
        name: _node_stats(plan.nodes[name], shards, times.version_delays.get(name, 0))
        for name, shards in counts.items()
    }
    relations = {
        relation.name: _relation_stats(relation, counts[relation.schema.ends[1]], dropped[relation.name])
        for relation in plan.relations
    }
    relations |= {name: replace(relations[name], delay=delay) for name, delay in times.edge_delays.items()}
    shards: list[Shard] = [from_json(Shard, shard) for of_type in counts.values() for shard in of_type]
    loads = np.sum([_loads(of_type, plan.settings.parts) for of_type in counts.values()], axis=0)
    balance = np.where(loads.any(0), loads.max(0) / loads.mean(0).clip(min=1e-9), 1)  # the fullest part over the mean
    num_nodes, num_edges, _ = loads.sum(0).tolist()
    only = None if plan.typed else node_types[NODE_TYPE]
    reasons = dict.fromkeys(why for stats in relations.values() for why in stats.dropped)
    return GraphManifest(
        typed=plan.typed,
        node_types=node_types,
        relations=relations,
        timeline=times.timeline,
        text_model=plan.text_model,
        target_type=plan.settings.target_type,
        tables=only.tables if only else plan.settings.subset(TableSettings),
        feature_widths=only.feature_widths if only else [],
        column_names={"nodes": only.column_names, "edges": relations[RELATION].column_names} if only else None,
        id_type=only.id_type if only else None,
        label_type=only.label_type if only else None,
        fingerprint=_fingerprint(plan, counts, files),
        nodes=num_nodes,
        edges=num_edges,
        isolated=sum(shard.isolated for shard in shards),
        missing_values=sum(shard.missing_values for shard in shards),
        max_degree=max(shard.max_degree for shard in shards),
        features=sum(nodes.columns.width for nodes in plan.nodes.values()),
        split={word: sum(shard.split[word] for shard in shards) for word in SPLITS},
        dropped={why: sum(stats.dropped.get(why, 0) for stats in relations.values()) for why in reasons},
        lacking={
            redacted(table.url): max(node_types[name].nodes - table.rows, 0)
            for name, nodes in plan.nodes.items()
            for table in nodes.tables
        },
        inputs={
            "nodes": ", ".join(dict.fromkeys(stats.inputs for stats in node_types.values())),
            "edges": ", ".join(dict.fromkeys(stats.inputs for stats in relations.values())),
        },
        rows=plan.rows,
        snapshots=plan.inputs.snapshots(),
        parts=plan.settings.parts,
        method=plan.settings.method,
        cut=sum(shard.cut for shard in shards) / max(num_edges, 1),
        balance=dict(zip(["nodes", "edges", "training_nodes"], balance.tolist(), strict=True)),
        shards=shards,
        contents=files,
    )


def _loads(shards: ShardCounts, parts: int) -> np.ndarray:
    """Returns each part's nodes, edges and training nodes."""
    counts = [[shard["nodes"], shard["edges"], shard["split"]["train"]] for shard in shards]
    loads: np.ndarray = np.reshape(counts, (parts, -1, 3)).sum(1)
    return loads


def _node_stats(nodes: NodePlan, shards: ShardCounts, delay: float) -> NodeTypeStats:
    columns = nodes.columns
    return NodeTypeStats(
        **vars(replace(nodes.schema, delay=delay)),
        nodes=sum(shard["nodes"] for shard in shards),
        id_type=str(columns.id_type),
        label_type=str(columns.label_type) if columns.label else None,
        split={word: sum(shard["split"][word] for shard in shards) for word in SPLITS},
        isolated=sum(shard["isolated"] for shard in shards),
        shards=len(shards),
        inputs=redacted(nodes.where),
    )


def _relation_stats(relation: RelationPlan, shards: ShardCounts, dropped: dict[str, int]) -> RelationStats:
    """`shards` are those of its destinations' type."""
    split = np.sum([shard["edge_splits"][relation.name] for shard in shards], axis=0).tolist()
    distinct = sum(split) // (2 if relation.schema.undirected else 1)
    return RelationStats(
        **vars(relation.schema),
        edges=sum(split),
        split=dict(zip(SPLITS, split, strict=True)),
        dropped=dropped | {"duplicate": relation.table.rows - sum(dropped.values()) - distinct},
        inputs=redacted(relation.table.url),
        **relation.label_stats(dropped["dangling"]),
    )


def _fingerprint(plan: BuildPlan, counts: dict[NodeType, ShardCounts], files: dict[str, Digest]) -> str:
    """Returns a digest of every shard's files, and in a typed graph of the names too."""
    edge_types = [edge_type for relation in plan.relations for edge_type in relation.schema.edge_types(relation.name)]
    digests: list[Any] = [edge_types] if plan.typed else []
    for name, shards in counts.items():
        node_table = plan.layout.node_table(name)
        tables = [node_table, *(plan.layout.edge_table(edge_type) for edge_type in edge_types if edge_type[2] == name)]
        if plan.nodes[name].columns.time:
            tables.append(version_table(node_table))
        for shard in range(len(shards)):
            digests.append([files[shard_file(table, shard)]["sha256"][:32] for table in tables])
    for relation in plan.relations:
        for shard in range(relation.label_shards):
            digests.append(files[shard_file(edge_label_table(relation.name), shard)]["sha256"][:32])
    return fingerprint(digests)
