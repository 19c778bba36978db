"""Tells the user what graph their tables made, and warns of what looks unintended, before they train on it."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph import Graph, NodeSet, category_column, category_entries
from partitioning.io import listed, log
from partitioning.schema.schema import ONLY_RELATION

_LABELS = 100_000  # the most that are sampled
_VALUES = 1 << 21  # of features, likewise
_FEW = 20
_HEAVY = 30  # a column's largest value over its median one


def log_profile(graph: Graph, for_training: bool = True) -> None:
    """Logs the graph's size, degrees, dropped rows and classes, and `for_training` its split and heavy tails."""
    facts = graph.manifest
    node_sets = graph.node_sets.values()
    size = f"{facts.nodes:,} nodes, {facts.edges:,} directed edges"
    log.info("Graph: %s, %s.", size, f"{len(node_sets)} types" if graph.typed else _features(graph.nodes))
    mean = facts.edges / facts.nodes
    log.info(f"Degrees: mean {mean:.1f}, largest {facts.max_degree:,}; {facts.isolated:,} isolated nodes.")
    log.info(
        "Dropped edge rows: {dangling:,} dangling (unknown or missing id), {duplicate:,} duplicate, "
        "{self_loop:,} self-loops.".format(**facts.dropped)
    )
    timeline = facts.timeline
    if timeline:
        log.info("Times: from %s to %s.", timeline.show(timeline.earliest), timeline.show(timeline.latest))
        if facts.has_history and timeline.end <= timeline.latest:
            log.warning(
                "A few rows have times much later than all others, up to %s. They are treated as outliers, and the "
                "graph ends before them, at %s. If their times are right, embed with --at.",
                timeline.show(timeline.latest),
                timeline.show(timeline.end),
            )
    for table, rows in (facts.rows or {}).items():
        skipped = ", ".join(f"{count:,} {why}" for why, count in rows["skipped"].items())
        if skipped:
            log.info(f"Rows of the {table}' files: {rows['read']:,} read. Skipped: {skipped}.")
    has_edge_labels = any(relation.label_shards for relation in facts.relations.values())
    for nodes in node_sets:
        _log_nodes(graph, nodes, for_training, has_edge_labels)
    for name, relation in facts.relations.items():
        if relation.label_type:
            log.info("The labels of %s are in '%s'.", relation.inputs, relation.tables.edge_label_column)
        if graph.typed or relation.tables.edge_split_column:
            split = ""
            if relation.tables.edge_split_column:
                split = " ({train:,} train, {val:,} val, {test:,} test)".format(**relation.split)
            subject = "Edges" if name == ONLY_RELATION else f"Relation {name},"
            log.info("%s from %s to %s: %s edges%s.", subject, *relation.ends, f"{relation.edges:,}", split)
        if not relation.edges:
            log.warning(
                "The %s has no edges. Check %s.", f"relation {name}" if graph.typed else "graph", relation.inputs
            )
    for url, lacking in facts.lacking.items():
        if lacking:
            log.warning("%s lacks %s of the ids. Its columns are missing for those.", url, f"{lacking:,}")
    if facts.missing_values:
        log.warning(
            f"{facts.missing_values:,} feature values are missing. They are replaced by their column's mean in the "
            "training data."
        )


def _features(nodes: NodeSet) -> str:
    text = "1 feature" if nodes.num_features == 1 else f"{nodes.num_features:,} features"
    if nodes.categorical_columns:
        text += f" and {len(nodes.categorical_columns)} categorical"
    if nodes.text_columns:
        text += f" and {len(nodes.text_columns)} of text"
    if nodes.timestamp_columns:
        text += f" and {len(nodes.timestamp_columns)} of timestamps"
    return text


def _log_nodes(graph: Graph, nodes: NodeSet, for_training: bool, has_edge_labels: bool) -> None:
    counts, about_labels = _classes(nodes)
    if for_training:
        split = graph.manifest.node_types[nodes.type].split
        about_labels = "Split: {train:,} train, {val:,} val, {test:,} test. ".format(**split) + about_labels
    if graph.typed:
        ending = f" {about_labels}" if nodes.label_type else ""
        log.info("Type %s: %s nodes, %s.%s", nodes.type, f"{nodes.num_nodes:,}", _features(nodes), ending)
    elif nodes.label_type or not has_edge_labels:
        log.info("%s", about_labels)
    _warn_about_classes(counts)
    _warn_about_categories(nodes)
    heavy = _heavy_tails(nodes) if for_training else []
    if heavy:
        log.info(
            "Heavy tails in %s: a few values are far larger than the rest. Try training with --feature-transform log.",
            listed(heavy, 5),
        )


def _classes(nodes: NodeSet) -> tuple[dict[Any, int], str]:
    """Returns the count of each class in a sample of the nodes, and a sentence about them."""
    if not nodes.label_type:
        return {}, "There are no labels."
    labels = nodes.take(nodes.sample(_LABELS), "label").combine_chunks()
    if labels.type == pa.float64():
        low, high = pc.min_max(labels).as_py().values()
        share = 1 - labels.null_count / len(labels)
        return {}, f"{share:.0%} are labelled, with numbers to predict, from {low or 0:.4g} to {high or 0:.4g}."
    values = (labels.flatten() if pa.types.is_list(labels.type) else labels).drop_null()
    counts = sorted(pc.value_counts(values).to_pylist(), key=lambda entry: -entry["counts"])
    shares = [
        f"{entry['values']!r} {100 * entry['counts'] / (len(labels) - labels.null_count):.3g}%" for entry in counts
    ]
    sampled = f" among {len(labels):,} sampled nodes" if len(labels) < nodes.num_nodes else ""
    words = f"{1 - labels.null_count / len(labels):.0%} are labelled. Classes{sampled}: {listed(shares, 6)}."
    return {entry["values"]: entry["counts"] for entry in counts}, words


def _warn_about_classes(counts: dict[Any, int]) -> None:
    """Warns of a number that seems to mean no label, and of labels that are nearly all distinct."""
    negative = [name for name in counts if isinstance(name, int) and name < 0]
    if len(negative) == 1:
        log.warning("%r is read as a class. If it means no label, write null or an empty cell.", negative[0])
    if len(counts) > max(sum(counts.values()) / 2, _FEW):
        log.warning(
            "The labels have so many different values that they do not look like classes. Check --label-column, or "
            "give --task regression."
        )


def _warn_about_categories(nodes: NodeSet) -> None:
    for name in nodes.categorical_columns:
        _, values = category_entries(nodes.take(nodes.sample(_LABELS), category_column(name)))
        if len(values.unique()) > max(0.9 * len(values), _FEW):
            log.warning("Column '%s' is categorical, and nearly all its values differ, so it adds little.", name)


def _heavy_tails(nodes: NodeSet) -> list[str]:
    """Lists the features whose largest value in a sample is far above their median."""
    if not nodes.num_features:
        return []
    features = nodes.take_features(nodes.sample(max(_VALUES // nodes.num_features, 100)))
    sizes = np.sort(np.nan_to_num(np.abs(features)), axis=0)
    medians = sizes[len(sizes) - 1 - np.count_nonzero(sizes, axis=0) // 2, np.arange(nodes.num_features)]
    return [nodes.feature_name(int(column)) for column in np.flatnonzero(sizes[-1] / _HEAVY > medians.clip(min=1))]
