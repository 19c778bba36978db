"""Refuses timed targets that would read a table without times, unless the user says that it never changes.

Such a table is today's. If it has changed since a row's time, that row reads its future, and noise looks predictable.
"""

from collections.abc import Collection

from partitioning.formats.graph import Graph
from partitioning.formats.types import NODE_TYPE, RELATION, NodeType, known_name
from partitioning.io import InputError, listed

_WITHOUT_TYPES = {NODE_TYPE: "nodes", RELATION: "edges"}  # what --static calls the two tables of such a graph


def check_static(graph: Graph, target_types: Collection[NodeType], layers: int, declared: Collection[str]) -> None:
    """Refuses the undeclared tables without times that lie within `layers` hops of the targets.

    Args:
        graph: Whose manifest says which tables have times.
        target_types: The type of the targets. If it may be one of several, only what all of them would read counts.
        layers: Of the model.
        declared: The names that --static gives.
    """
    manifest = graph.manifest
    names = {name: name for name in [*manifest.node_types, *manifest.relations]} if graph.typed else _WITHOUT_TYPES
    for name in declared:
        if name not in names:
            known_name(name, [*names.values(), "all"], "--static", graph.folder)
    reached = [_within_reach(graph, target_type, layers) for target_type in target_types]
    node_types = sorted(set.intersection(*(types for types, _ in reached)))
    relations = sorted(set.intersection(*(relations for _, relations in reached)))
    problems = []
    for name in node_types:
        nodes = manifest.node_types[name]
        columns = [*(nodes.tables.feature_columns or ()), *nodes.tables.categorical_columns, *nodes.word_columns]
        if columns and not nodes.versioned and not nodes.static:
            problems.append((name, f"the node table {nodes.inputs} ({listed(columns, 5)})", "--node-time-column"))
    for name in relations:
        relation = manifest.relations[name]
        if relation.edges and not relation.tables.time_column and not relation.static:
            problems.append((name, f"the edge table {relation.inputs}", "--time-column"))
    problems = [problem for problem in problems if not {problem[0], names[problem[0]], "all"} & set(declared)]
    if not problems:
        return
    undeclared, tables, flags = zip(*problems, strict=True)
    parts = [manifest.node_types.get(name) or manifest.relations[name] for name in undeclared]
    entries = {part.entry: f"tables.{part.entry}" for part in parts if part.entry}
    if entries:
        raise InputError(
            f"The targets are of past times, and {' and '.join(entries.values())} of the schema would show them "
            "today's features or references, since no column says when those became true. Give such a table a "
            "`time-column` or `time-from`. Or, if it never changes, say so with `static: true`."
        )
    with_times = " and ".join(dict.fromkeys(flags))
    raise InputError(
        f"The targets are of past times, and {' and '.join(tables)} would show them today's values, since no column "
        f"says when those became true. Give such a table a time: partition with {with_times}, or with `time-column` in "
        f"a schema. Or, if it never changes, say so with --static {','.join(names[name] for name in undeclared)}, or "
        "with `static: true` in a schema."
    )


def _within_reach(graph: Graph, target_type: NodeType, layers: int) -> tuple[set[NodeType], set[str]]:
    """Returns the node types and the relations that a seed's tree has."""
    node_types = {target_type}
    relations = set()
    for _ in range(layers):
        edge_sets = [edge_set for name in node_types for edge_set in graph.edges_into(name) if edge_set.num_edges]
        relations |= {edge_set.relation for edge_set in edge_sets}
        node_types |= {edge_set.src.type for edge_set in edge_sets}
    return node_types, relations
