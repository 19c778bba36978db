"""Holds a night's findings against their limits, some of which are learnt from earlier nights. All must pass."""

import textwrap
from collections.abc import Collection
from dataclasses import dataclass

from partitioning.formats.findings import Check, ColumnChanges, Finding
from partitioning.formats.manifest import NightManifest
from partitioning.formats.types import NodeType
from partitioning.io.settings import flag
from pipeline.nights.check_settings import CheckSettings
from pipeline.nights.findings import STALE, edge_counts, edge_findings, node_findings, stale_tables
from pipeline.nights.limits import History, PastValue, changed_nights, days_between, learnt_limit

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


def run_checks(
    night: NightManifest,
    last: NightManifest | None,
    limits: CheckSettings,
    given: Collection[str] = (),
    history: History = (),
    undirected: Collection[str] = (),
) -> dict[str, Check]:
    """Returns each check's outcome, by its setting's name without min_ or max_. `last` is the night before.

    In a typed graph each type and relation has its own, such as "drift of user". `history` has the metrics of earlier
    nights, from which those limits are learnt that the user has not `given`. `undirected` names the relations
    whose edges a night counts twice.
    """
    judge = _Judge(limits, given, changed_nights(history), days_between(last.date, night.date) if last else 0)
    checks: dict[str, Check] = {}
    subjects = [(name, node_findings(night, name, last)) for name in night.findings]
    subjects += [(name, edge_findings(night, name, last, name in undirected)) for name in edge_counts(night)]
    for subject, found in subjects:
        for name, finding in found.items():
            key = _key(name, subject, night)
            checks[key] = judge.check(name, finding, judge.past_values(key))
    for node_type, findings in night.findings.items():
        if findings.measured.columns:
            key = _key("max_column_change", node_type, night)
            checks[key] = judge.check_columns(node_type, findings.measured.columns)
    stale = stale_tables(night, last, history) if last else None
    if stale:
        checks[STALE] = judge.check("max_missing_days", stale, [])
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
        outcome["problem"] = f"{finding.problem} (measured: {finding.value:.3g}; {why}{flag(name)}: {limit:.3g})"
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
