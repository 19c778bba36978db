"""Decides whether a run learns labels of pairs, and which pairs a model of those is asked about."""

from dataclasses import replace

import numpy as np

from partitioning.formats.graph import TIME, Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.times import just_after, visible_before
from partitioning.io import InputError, listed
from partitioning.tables.pairs import EdgeRows, PairTargets, edge_rows, open_pairs
from partitioning.tables.targets import Targets
from pipeline.config.registry import label_kind_of_head
from pipeline.config.run_settings import RunSettings


def labelled_relation(request: RunSettings, graph: Graph, start: ModelManifest | None) -> str | None:
    """Returns the relation whose pairs a run learns labels of, or None. `start` is the model of --init-from."""
    if request.objective not in (None, "supervised") or request.target_type:
        return None
    name = request.relation or (start.labelled_relation if start else None)
    if request.targets is not None:
        return graph.predicted(name).relation if name else None
    labelled = [key for key, relation in graph.manifest.relations.items() if relation.tables.edge_label_column]
    if name:
        return name if name in labelled else None
    if len(labelled) > 1:
        raise InputError(f"Several relations of {graph.folder} have labels: {listed(labelled)}. Give --relation.")
    return labelled[0] if labelled else None


def training_pairs(request: RunSettings, graph: Graph, relation: str, task: str | None) -> PairTargets:
    """Opens the labelled pairs: those of --targets, or else the relation's own rows."""
    if request.inductive:
        raise InputError("--inductive hides nodes by their split, and these labels are of edges. Leave it out.")
    if request.label_inputs:
        raise InputError(
            "--label-inputs is for labels of nodes. To show an edge the labels of other edges, list the label among "
            "--edge-feature-columns."
        )
    if request.targets is not None:
        return open_pairs(str(request.targets), graph, relation, True, label_kind_of_head(task), request.horizon)
    rows = edge_rows(graph, relation, request.horizon)
    if not rows.label_type or not rows.num_rows:
        raise InputError(f"{rows.table.url}: no edge has a label in column '{rows.label}'. Fill it.")
    return rows


def degrees_would_leak(graph: Graph, targets: Targets | None) -> bool:
    """Returns whether only some of the labelled pairs may be edges, which the degrees of their ends would count."""
    if not isinstance(targets, PairTargets) or isinstance(targets, EdgeRows):
        return False
    return not graph.predicted(targets.relation).timed


def asked_pairs(url: str | None, graph: Graph, model: ModelManifest) -> PairTargets:
    """Opens the pairs that a model is to predict for: those of --targets, or else the graph's own rows."""
    relation = model.labelled_relation
    assert relation
    if url is None:
        if not graph.manifest.relations[relation].label_shards:
            raise InputError(
                f"The model predicts for pairs, and {graph.folder} has kept no rows of {relation}. Give the pairs "
                "with --targets, which may be the edge table itself, or partition with --edge-label-column."
            )
        return edge_rows(graph, relation)
    pairs = open_pairs(url, graph, relation, labelled=False)
    if pairs.timed and not graph.manifest.has_history and not model.target_split:
        raise InputError(
            f"{graph.folder} has no times on its edges, so each row of {url} would see all of it, its own future "
            "too. Partition with --time-column, or drop the column 'time'."
        )
    return pairs


def pairs_of_a_night(graph: Graph, model: ModelManifest, at: float | None, last_at: float | None) -> EdgeRows:
    """Returns the rows that a night scores: with times those that are new or lack a label, and otherwise all.

    Args:
        at: Tonight's time.
        last_at: That of the night before. Without one, the rows after the model's own labels are new.
    """
    assert model.labelled_relation
    rows = edge_rows(graph, model.labelled_relation)
    if not rows.num_rows:
        raise InputError(f"{rows.table.url} has no edges to predict for. Check tonight's export.")
    if not rows.timed or at is None:
        return rows
    delay = graph.predicted(model.labelled_relation).delay
    if last_at is None:
        assert model.target_split
        new_from = just_after(model.target_split.last_time)
    else:
        new_from = visible_before(last_at, delay)
    return replace(rows, new_from=new_from, until=visible_before(at, delay))


def time_of_pair(graph: Graph, relation: str, src: int, dst: int, default: float | None) -> float | None:
    """Returns the time of the latest edge from `src` to `dst`, as of which it does not see itself, or the `default`."""
    edge_set = graph.predicted(relation)
    if not edge_set.timed:
        return default
    edges = edge_set.into(np.array([dst]))
    times = edges.edata[TIME][edges.src == src]
    return float(times.max()) if len(times) else default
