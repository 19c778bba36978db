"""Turns a night's measurements, and those of the night before, into one finding for each check."""

import itertools
import math

from partitioning.formats.findings import EdgeFindings, Finding
from partitioning.formats.manifest import NightManifest
from partitioning.formats.types import NODE_TYPE, RELATION, NodeType
from pipeline.nights.limits import History, days_between, unusual_pause

_FEW = 5  # nodes or edges: in a tiny graph, so few are a large share and no sign of a fault
_FEW_FLAGGED = 10
STALE = "unchanged_days"
_STANDARD_ERRORS = 3
_KOLMOGOROV = 1.95  # two samples of one distribution lie further apart, in these units, once in a thousand times

Found = dict[str, Finding]
"""Each check's finding, by the name of its setting."""


def node_findings(night: NightManifest, node_type: NodeType, last: NightManifest | None) -> Found:
    measured = night.findings[node_type].measured
    shift = night.findings[node_type].feature_shift
    nodes = _counts(night)[node_type]
    found = {
        "max_not_once": Finding(measured.not_once, "nodes are missing or repeated"),
        "max_not_finite": Finding(measured.not_finite, "embeddings are not finite"),
        "max_feature_shift": Finding(shift.value, f"feature {shift.column} differs from training in {shift.aspect}"),
    }
    if nodes > 1 and night.is_trained_for(node_type):
        found["min_spread"] = Finding(measured.spread, "the embeddings have collapsed toward one point")
    if measured.added_rows:
        found["max_new_nodes_shift"] = measured.added_rows
    if measured.trained_nodes is not None:
        found["max_node_change"] = _loss_since_training("nodes", nodes, measured.trained_nodes, _FEW)
    if not last or (node_type not in last.findings and last.findings.keys() & night.findings):  # a type may be added
        return found
    found["max_node_change"] = _change("nodes", nodes, _counts(last).get(node_type, 0), last.date, _FEW)
    found |= _of_predictions(night, node_type, last) if node_type in last.findings else {}
    if measured.drift is None:
        why = "no id is in both" if night.space == last.space else "the model has another width or space"
        drift = Finding(2.0, f"no vector can be compared with {last.date}'s, as {why}, which counts as the most drift")
    else:
        drift = Finding(measured.drift, f"the embeddings have drifted from those of {last.date}")
    return found | {"max_drift" if night.model == last.model else "max_model_drift": drift}


def _of_predictions(night: NightManifest, node_type: NodeType, last: NightManifest) -> Found:
    now = night.findings[node_type].measured
    then = last.findings[node_type].measured
    of_pairs = now.predicted_pairs is not None
    nodes = now.predicted_pairs if of_pairs else _counts(night)[node_type]
    earlier = then.predicted_pairs if of_pairs else _counts(last)[node_type]
    if not nodes or not earlier:
        return {}
    found: Found = {}
    if (
        now.flagged is not None
        and then.flagged is not None
        and (night.model != last.model or night.threshold == last.threshold)
    ):
        change = abs(math.log2((now.flagged + _FEW_FLAGGED) / (then.flagged * nodes / earlier + _FEW_FLAGGED)))
        problem = f"{now.flagged:,} nodes are flagged, where {last.date} had {then.flagged:,}"
        if of_pairs:
            # The nights have other rows, and other numbers of them. So both shares are taken of the smaller.
            rows = min(nodes, earlier)
            flagged = now.flagged * rows / nodes
            change = abs(math.log2((flagged + _FEW_FLAGGED) / (then.flagged * rows / earlier + _FEW_FLAGGED)))
            problem = (
                f"{now.flagged:,} of {nodes:,} edges are flagged, where {last.date} had {then.flagged:,} of {earlier:,}"
            )
        found["max_flagged_change"] = Finding(change, problem)
    if now.predictions and then.predictions and night.model == last.model:
        gaps = [
            a / max(sum(now.predictions), 1) - b / max(sum(then.predictions), 1)
            for a, b in zip(now.predictions, then.predictions, strict=True)
        ]
        ordered = night.regression or now.flagged is not None
        distance = max(map(abs, itertools.accumulate(gaps))) if ordered else sum(map(abs, gaps)) / 2
        by_chance = _KOLMOGOROV * math.sqrt(1 / nodes + 1 / earlier) if of_pairs else _FEW / min(nodes, earlier)
        beyond_chance = max(distance - by_chance, 0.0)
        found["max_score_shift"] = Finding(
            beyond_chance, f"the predictions are distributed otherwise than on {last.date}"
        )
    return found


def edge_findings(night: NightManifest, relation: str, last: NightManifest | None, is_undirected: bool) -> Found:
    now = night.edge_findings.get(relation)
    per_row = 2 if is_undirected else 1  # messages count as the user does
    found = _of_rows(now, per_row) if now else {}
    if not last or relation not in edge_counts(last):
        return found
    then = last.edge_findings.get(relation)
    count = edge_counts(night)[relation]
    count_before = edge_counts(last)[relation]
    if now and then and now.edges is not None and then.edges is not None:  # an older night has counted later rows too
        count = now.edges
        count_before = then.edges
    found["max_edge_change"] = _change(
        "edges", count // per_row, count_before // per_row, last.date, 2 * _FEW // per_row
    )
    if now and now.turnover is not None:
        found["max_edge_turnover"] = Finding(now.turnover, f"the edges join other nodes than on {last.date}")
    if now and now.degree_change is not None:
        found["max_degree_change"] = Finding(now.degree_change, f"the nodes' degrees are not those of {last.date}")
    if now and then and now.likeness is not None and then.likeness is not None:
        gap = abs(now.likeness - then.likeness) - _STANDARD_ERRORS * math.hypot(now.likeness_error, then.likeness_error)
        found["max_likeness_change"] = Finding(
            max(gap, 0.0) / max(abs(now.likeness), abs(then.likeness), 1e-9),
            f"neighbours' features have a mean cosine of {now.likeness:.3f}, where {last.date} had {then.likeness:.3f}",
        )
    return found


def _of_rows(findings: EdgeFindings, per_row: int) -> Found:
    """The checks of a relation that need no earlier night."""
    found = {"max_new_rows_shift": findings.added_rows}
    if findings.new_rows:
        found["max_missing_days"] = findings.new_rows.missing_days
        found["max_new_rows_change"] = findings.new_rows.count
        found["max_new_rows_shift"] = findings.new_rows.features
    shift = findings.feature_shift
    if shift:
        problem = f"edge feature {shift.column} differs from training in {shift.aspect}"
        found["max_edge_feature_shift"] = Finding(shift.value, problem)
    if findings.edges is not None and findings.trained_edges is not None:
        edges = findings.edges // per_row
        trained = findings.trained_edges // per_row
        found["max_edge_change"] = _loss_since_training("edges", edges, trained, 2 * _FEW // per_row)
    return {name: finding for name, finding in found.items() if finding}


def edge_counts(night: NightManifest) -> dict[str, int]:
    return night.edges_by_relation or {RELATION: night.edges}


def _counts(night: NightManifest) -> dict[NodeType, int]:
    return night.types or {NODE_TYPE: night.nodes}


def _change(things: str, now: int, before: int, whose: str, few: int) -> Finding:
    change = abs(now - before) / max(before, 1) if abs(now - before) > few else 0.0
    return Finding(change, f"there are {now:,} {things}, where {whose} had {before:,}")


def _loss_since_training(things: str, now: int, trained: int, few: int) -> Finding:
    """Any growth passes, since training may have been long ago, or on a sample."""
    if now >= trained:
        return Finding()
    return _change(things, now, trained, "the training graph", few if now else 0)


def table_fingerprints(night: NightManifest) -> dict[str, str]:
    """Returns what shows whether each table has changed, apart from the edges whose own times show that."""
    fingerprints = {}
    if any(found.goes_on for found in night.edge_findings.values()):
        return {}
    for name, of_type in night.findings.items():
        if of_type.measured.table:
            fingerprints[f"the table of {name}" if night.types else "the node table"] = of_type.measured.table
    for name, found in night.edge_findings.items():
        if not found.new_rows:
            # Its files change with the nodes' numbers, so they cannot tell.
            fingerprints[f"the table of {name}" if night.types else "the edge table"] = (
                night.id if found.turnover else str(found.edges)
            )
    if not any(found.new_rows for found in night.edge_findings.values()):
        fingerprints["the graph"] = night.graph
    return fingerprints


def stale_tables(night: NightManifest, last: NightManifest, history: History) -> Finding | None:
    """Finds an export that has stood still, where no row's time can be held against the date."""
    found = []
    for table, fingerprint in table_fingerprints(night).items():
        since = unusual_pause(history, table, fingerprint, night.date)
        if since:
            problem = f"the export looks stale: {table} has not changed since {since}, and it usually does"
            found.append(Finding(days_between(since, night.date), problem))
    timed = any(of_relation.new_rows for of_relation in night.edge_findings.values())
    if timed and night.at is not None and last.at is not None and night.at <= last.at:
        days = days_between(last.date, night.date) + (last.checks[STALE]["value"] if STALE in last.checks else 0)
        found.append(Finding(days, f"the export looks stale: this night sees no later row than {last.date} did"))
    return max(found, key=lambda finding: finding.value, default=None)
