"""The checks that a night must pass to be published, and their limits, some of which are learnt from earlier nights."""

import itertools
import math
import textwrap
from collections.abc import Collection
from dataclasses import dataclass

from partitioning.formats.findings import Check, ColumnChanges, EdgeFindings, Finding
from partitioning.formats.manifest import NightManifest
from partitioning.formats.types import NODE_TYPE, RELATION, NodeType
from partitioning.io import Settings, setting
from partitioning.io.settings import flag
from pipeline.nights.limits import History, PastValue, changed_nights, days_between, learnt_limit, unusual_pause

_FEW = 5  # nodes or edges: in a tiny graph, so few are a large share and no sign of a fault
_FEW_FLAGGED = 10
_STALE = "unchanged_days"
_STANDARD_ERRORS = 3
# The checks whose limits follow the root's history, and the lowest that each may become.
_FLOORS = {
    "max_drift": 0.02,
    "max_edge_turnover": 0.1,
    "max_degree_change": 0.1,
    "max_likeness_change": 0.25,
    "max_score_shift": 0.1,
    "max_flagged_change": 1.0,
    "max_column_change": 0.25,
}
_OF_EDGES = "Check that the edge table is whole, and that its two columns are neither swapped nor sorted apart"
_OF_INPUTS = "Compare tonight's tables with the last night's, starting at the nodes that its report lists"
_ADVICE = {
    "not_once": "Run it again with --overwrite",
    "not_finite": "Look for infinite or huge feature values",
    "spread": "Check that the features still differ between nodes",
    "node_change": "Check that the export of the nodes is whole",
    "edge_change": "Check that the export of the edges is whole",
    "feature_shift": "Check that column's units and its export, or train on tonight's graph with --init-from",
    "edge_feature_shift": "Check that column's units and its export, or train a new model on tonight's graph",
    "model_drift": "Check that --model is the one you meant, or train it with --init-from the last",
    "missing_days": (
        "Check that the export has run, that its new rows have their ids, and that it was no holiday. If it is always "
        "some days late, give those as --max-missing-days"
    ),
    _STALE: "Check that the export has run. If it may stand still for some days, give those as --max-missing-days",
    "new_rows_change": "Check that the export has that day whole, and only once",
    "new_rows_shift": "Check the new rows in the export",
    "new_nodes_shift": "Check the new rows in the export",
    "column_change": "Check that column's export, and that it is joined to the right ids",
    "meaning": "Check --model. To keep the meaning of `score`, train with --init-from the last, or --positive-class",
    "edge_turnover": _OF_EDGES,
    "degree_change": _OF_EDGES,
    "likeness_change": _OF_EDGES,
}


class CheckSettings(Settings):
    """The limit of each check. Unless it is given, one that says "learnt" follows the root's own history."""

    max_not_once: int = setting("Nodes that are missing or repeated.", default=0, low=0)
    max_not_finite: int = setting("Embeddings with a value that is not finite.", default=0, low=0)
    min_spread: float = setting("Below this they have collapsed; 1 is the most.", default=0.001, low=0)
    max_node_change: float = setting("Share by which the node count may change.", default=0.25, low=0)
    max_edge_change: float = setting("Share by which the edge count may change.", default=0.25, low=0)
    max_feature_shift: float = setting(
        "Against training; 1 is a standard deviation, or a factor of two.", default=0.5, low=0
    )
    max_edge_feature_shift: float = setting("The same, for the edges' features.", default=0.5, low=0)
    max_missing_days: int = setting(
        "Days by which the export may be late, apart from those that usually have no rows.", default=0, low=0
    )
    max_new_rows_change: float = setting(
        "Doublings or halvings of a new day's number of timed edges, against earlier days.", default=0.6, low=0
    )
    max_new_rows_shift: float = setting(
        "The features of new edges; 1 is about a factor of two, or half of the rows.", default=0.5, low=0
    )
    max_new_nodes_shift: float = setting("The same, for the features of new nodes.", default=0.5, low=0)
    max_column_change: float = setting(
        "Change in a feature of the same nodes; 1 is as if it were shuffled; learnt.", default=0.4, low=0
    )
    max_drift: float = setting("Mean cosine distance from last night's vectors; learnt.", default=0.15, low=0)
    max_model_drift: float = setting("The same, on a night with a new model.", default=0.5, low=0)
    max_edge_turnover: float = setting("Share of the edges that are replaced by others; learnt.", default=0.3, low=0)
    max_degree_change: float = setting("Share of the edges that move to other nodes; learnt.", default=0.3, low=0)
    max_likeness_change: float = setting(
        "Relative change in how alike neighbours' features are; learnt.", default=0.5, low=0
    )
    max_score_shift: float = setting(
        "Distance between two nights' distributions of predictions, up to 1; learnt.", default=0.3, low=0
    )
    max_flagged_change: float = setting(
        "Doublings or halvings of the share that is predicted positive; learnt.", default=2, low=0
    )


Found = dict[str, Finding]
"""Each check's finding, by the name of its setting."""


def run_checks(
    night: NightManifest,
    last: NightManifest | None,
    limits: CheckSettings,
    given: Collection[str] = (),
    history: History = (),
) -> dict[str, Check]:
    """Returns each check's outcome, by its setting's name without min_ or max_. `last` is the night before.

    In a typed graph each type and relation has its own, such as "drift of user". `history` has the metrics of earlier
    nights, from which those limits are learnt that the user has not `given`.
    """
    judge = _Judge(limits, given, changed_nights(history), days_between(last.date, night.date) if last else 0)
    checks: dict[str, Check] = {}
    subjects = [(name, _of_nodes(night, name, last)) for name in night.findings]
    subjects += [(name, _of_edges(night, name, last)) for name in _edge_counts(night)]
    for subject, found in subjects:
        for name, finding in found.items():
            key = _key(name, subject, night)
            checks[key] = judge.check(name, finding, judge.past_values(key))
    for node_type, findings in night.findings.items():
        if findings.measured.columns:
            key = _key("max_column_change", node_type, night)
            checks[key] = judge.check_columns(node_type, findings.measured.columns)
    stale = _stale_tables(night, last, history) if last else None
    if stale:
        checks[_STALE] = judge.check("max_missing_days", stale, [])
    if last and _meaning(night) and _meaning(last):
        checks["meaning"] = _check_meaning(night, last)
    return checks


def _key(setting_name: str, subject: str, night: NightManifest) -> str:
    name = setting_name.partition("_")[2]
    return f"{name} of {subject}" if night.types else name


@dataclass(frozen=True)
class _Judge:
    """Holds findings against their limits."""

    limits: CheckSettings
    given: Collection[str]
    history: History
    days: int  # since the night before

    def past_values(self, key: str) -> list[PastValue]:
        return [
            PastValue(night["date"], night["checks"][key]["value"], night["status"] == "forced")
            for night in self.history
            if key in night["checks"]
        ]

    def check(self, name: str, finding: Finding, past: list[PastValue]) -> Check:
        limit = getattr(self.limits, name)
        if name in _FLOORS and name not in self.given:
            learnt = learnt_limit(past, limit, _FLOORS[name], self.days)
            if learnt:
                return _outcome(name, finding, learnt[0], f"after nights with about {learnt[1]:.2g}, ")
        return _outcome(name, finding, limit)

    def check_columns(self, node_type: NodeType, changes: ColumnChanges) -> Check:
        """Each column has a limit of its own, so that a restless one hides no other. Returns the nearest to failing."""
        name = "max_column_change"
        nights = [night for night in self.history if node_type in night.get("column_changes", {})]
        outcomes = []
        for column, change in (changes.by_column or {"": Finding()}).items():
            problem = f"column '{column}' is not as it was for the same ids {_when(changes.since)}: {change.problem}"
            finding = Finding(change.value, problem)
            if changes.since is None and name not in self.given:  # training may have been long ago
                outcomes.append(_outcome(name, finding, 2 * self.limits.max_column_change, "against training, "))
                continue
            past = [
                PastValue(night["date"], night["column_changes"][node_type].get(column, 0), night["status"] == "forced")
                for night in nights
            ]
            outcomes.append(self.check(name, finding, past))
        return max(outcomes, key=lambda outcome: outcome["value"] - outcome["limit"])


def _outcome(name: str, finding: Finding, limit: float, why: str = "") -> Check:
    passed = finding.value >= limit if name.startswith("min_") else finding.value <= limit
    outcome: Check = {"value": finding.value, "limit": limit, "passed": passed}
    if not passed:
        outcome["problem"] = f"{finding.problem} ({finding.value:.3g}, and {why}{flag(name)} is {limit:.3g})"
    return outcome


def _when(date: str | None) -> str:
    return f"on {date}" if date else "in training"


def column_change_values(night: NightManifest) -> dict[NodeType, dict[str, float]]:
    """Returns what the history keeps of the columns that were compared with the night before."""
    values = {}
    for node_type, findings in night.findings.items():
        changes = findings.measured.columns
        if changes and changes.since:
            values[node_type] = {column: round(change.value, 3) for column, change in changes.by_column.items()}
    return values


def advice(checks: dict[str, Check]) -> str:
    """Says what to look at, for the checks that have failed."""
    failed = [key.split()[0] for key, check in checks.items() if not check["passed"]]
    found = [_ADVICE[name] for name in failed if name in _ADVICE]
    return " ".join(f"{sentence}." for sentence in dict.fromkeys(found) or [_OF_INPUTS])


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


def _stale_tables(night: NightManifest, last: NightManifest, history: History) -> Finding | None:
    """Finds an export that has stood still, where no row's time can be held against the date."""
    found = []
    for table, fingerprint in table_fingerprints(night).items():
        since = unusual_pause(history, table, fingerprint, night.date)
        if since:
            problem = f"the export looks stale: {table} has not changed since {since}, and it usually does"
            found.append(Finding(days_between(since, night.date), problem))
    timed = any(of_relation.new_rows for of_relation in night.edge_findings.values())
    if timed and night.at is not None and last.at is not None and night.at <= last.at:
        days = days_between(last.date, night.date) + (last.checks[_STALE]["value"] if _STALE in last.checks else 0)
        found.append(Finding(days, f"the export looks stale: this night sees no later row than {last.date} did"))
    return max(found, key=lambda finding: finding.value, default=None)


def _meaning(night: NightManifest) -> str | None:
    """Says what a night's predictions are, if it has any. `probabilities` are in the order of the classes."""
    if night.regression:
        meaning = "numbers"
    elif not night.classes:
        return None
    elif night.positive_class is not None:
        meaning = f"the classes {night.classes}, with a score for {night.positive_class!r}"
    else:
        meaning = f"{'any' if night.multilabel else 'one'} of the classes {night.classes}"
    return meaning


def _check_meaning(night: NightManifest, last: NightManifest) -> Check:
    same = (night.regression, night.classes, bool(night.multilabel)) == (
        last.regression,
        last.classes,
        bool(last.multilabel),
    )
    same = same and last.positive_class in (None, night.positive_class)  # the oldest nights have no score
    retyped = night.target_type and last.target_type and night.target_type != last.target_type
    if same and not retyped:
        return {"value": 0, "limit": 0, "passed": True}
    now = f"for the type {night.target_type}" if retyped else textwrap.shorten(str(_meaning(night)), 200)
    then = f"for {last.target_type}" if retyped else textwrap.shorten(str(_meaning(last)), 200)
    problem = f"the predictions have changed their meaning: they are {now}, and on {last.date} they were {then}"
    return {"value": 1, "limit": 0, "passed": False, "problem": problem}


def _of_nodes(night: NightManifest, node_type: NodeType, last: NightManifest | None) -> Found:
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
    nodes = _counts(night)[node_type]
    earlier = _counts(last)[node_type]
    found: Found = {}
    if (
        now.flagged is not None
        and then.flagged is not None
        and (night.model != last.model or night.threshold == last.threshold)
    ):
        change = abs(math.log2((now.flagged + _FEW_FLAGGED) / (then.flagged * nodes / earlier + _FEW_FLAGGED)))
        problem = f"{now.flagged:,} nodes are flagged, where {last.date} had {then.flagged:,}"
        found["max_flagged_change"] = Finding(change, problem)
    if now.predictions and then.predictions and night.model == last.model:
        gaps = [
            a / max(sum(now.predictions), 1) - b / max(sum(then.predictions), 1)
            for a, b in zip(now.predictions, then.predictions, strict=True)
        ]
        ordered = night.regression or now.flagged is not None
        distance = max(map(abs, itertools.accumulate(gaps))) if ordered else sum(map(abs, gaps)) / 2
        beyond_chance = max(distance - _FEW / min(nodes, earlier), 0.0)
        found["max_score_shift"] = Finding(
            beyond_chance, f"the predictions are distributed otherwise than on {last.date}"
        )
    return found


def _of_edges(night: NightManifest, relation: str, last: NightManifest | None) -> Found:
    now = night.edge_findings.get(relation)
    found = _of_rows(now) if now else {}
    if not last or relation not in _edge_counts(last):
        return found
    then = last.edge_findings.get(relation)
    count = _edge_counts(night)[relation]
    count_before = _edge_counts(last)[relation]
    if now and then and now.edges is not None and then.edges is not None:  # an older night has counted later rows too
        count = now.edges
        count_before = then.edges
    found["max_edge_change"] = _change("edges", count, count_before, last.date, 2 * _FEW)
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


def _of_rows(findings: EdgeFindings) -> Found:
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
        found["max_edge_change"] = _loss_since_training("edges", findings.edges, findings.trained_edges, 2 * _FEW)
    return {name: finding for name, finding in found.items() if finding}


def _edge_counts(night: NightManifest) -> dict[str, int]:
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
