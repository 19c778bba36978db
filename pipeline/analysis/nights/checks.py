"""The checks that a night must pass to be published, and their limits, some of which are learnt from earlier nights."""

import datetime
import itertools
import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any

from partitioning.formats.findings import Check
from partitioning.formats.manifest import NightManifest
from partitioning.formats.types import NODE_TYPE, RELATION, NodeType
from partitioning.io import Settings, setting
from partitioning.io.settings import flag

_FEW = 5  # nodes or edges: in a tiny graph, so few are a large share and no sign of a fault
_FEW_FLAGGED = 10
_STANDARD_ERRORS = 3
_FEWEST_NIGHTS, _MOST_NIGHTS, _TIMES_USUAL = 3, 30, 5
# The checks whose limits follow the root's history, and the lowest that each may become.
_FLOORS = {
    "max_drift": 0.02,
    "max_edge_turnover": 0.1,
    "max_degree_change": 0.1,
    "max_likeness_change": 0.25,
    "max_score_shift": 0.1,
    "max_flagged_change": 1.0,
}
_OF_EDGES = "Check that the edge table is whole, and that its two columns are neither swapped nor sorted apart"
_OF_INPUTS = "Compare tonight's tables with the last night's, starting at the nodes that its report lists"
_ADVICE = {
    "max_not_once": "Run it again with --overwrite",
    "max_not_finite": "Look for infinite or huge feature values",
    "min_spread": "Check that the features still differ between nodes",
    "max_node_change": "Check that the export of the nodes is whole",
    "max_edge_change": "Check that the export of the edges is whole",
    "max_feature_shift": "Check that column's units and its export, or train on tonight's graph with --init-from",
    "max_edge_feature_shift": "Check that column's units and its export, or train a new model on tonight's graph",
    "max_model_drift": "Check that --model is the one you meant, or train it with --init-from the last",
    "max_edge_turnover": _OF_EDGES,
    "max_degree_change": _OF_EDGES,
    "max_likeness_change": _OF_EDGES,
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


Found = dict[str, tuple[float, str]]
"""By the name of its setting, each check's value and what it means if it fails."""


def run_checks(
    night: NightManifest,
    last: NightManifest | None,
    limits: CheckSettings,
    given: Collection[str] = (),
    history: Sequence[dict[str, Any]] = (),
) -> dict[str, Check]:
    """Returns each check's outcome, by its setting's name without min_ or max_. `last` is the night before.

    In a typed graph each type and relation has its own, such as "drift of user". `history` has the metrics of earlier
    nights, from which those limits are learnt that the user has not `given`.
    """
    found = [(name, _of_nodes(night, name, last)) for name in night.findings]
    found += [
        (name, _of_edges(night, name, last)) for name in _edge_counts(night) if last and name in _edge_counts(last)
    ]
    found += [
        (
            name,
            {
                "max_edge_feature_shift": (
                    shift.value,
                    f"edge feature {shift.column} differs from training in {shift.aspect}",
                )
            },
        )
        for name, each in night.edge_findings.items()
        if (shift := each.feature_shift)
    ]
    checks: dict[str, Check] = {}
    for subject, of_subject in found:
        for name, (value, problem) in of_subject.items():
            limit, key = getattr(limits, name), name[4:] + f" of {subject}" * bool(night.types)
            whose = f"{flag(name)} is {limit:g}"
            if name in _FLOORS and name not in given and last and (usual := _usual(history, key, night, last)):
                limit = max(_FLOORS[name], min(limit, _TIMES_USUAL * usual), 1.5 * usual)
                whose = f"after nights with about {usual:.2g}, {flag(name)} is {limit:.3g}"
            passed = value >= limit if name.startswith("min_") else value <= limit
            checks[key] = {"value": value, "limit": limit, "passed": passed}
            if not passed:
                checks[key]["problem"] = f"{problem} ({value:.3g}, and {whose})"
    return checks


def advice(checks: dict[str, Check]) -> str:
    """Says what to look at, for the checks that have failed."""
    failed = [key.split()[0] for key, check in checks.items() if not check["passed"]]
    found = [_ADVICE.get(f"max_{name}") or _ADVICE.get(f"min_{name}") for name in failed]
    return " ".join(f"{each}." for each in dict.fromkeys(filter(None, found)) or [_OF_INPUTS])


def _usual(history: Sequence[dict[str, Any]], key: str, night: NightManifest, last: NightManifest) -> float | None:
    """Returns the upper quartile of a check's recent values, or more if tonight follows a longer gap than they did.

    Nights on unchanged tables say nothing of how much a change usually is.
    """
    nights = [each for each in history if key in each["checks"] and not each.get("unchanged")][-_MOST_NIGHTS:]
    if len(nights) < _FEWEST_NIGHTS:
        return None
    values = sorted(each["checks"][key]["value"] for each in nights)
    days = [
        datetime.date.fromisoformat(date).toordinal()
        for date in [*(each["date"] for each in nights), last.date, night.date]
    ]
    *gaps, _, tonight = (later - earlier for earlier, later in itertools.pairwise(days))
    return float(max(values[3 * len(values) // 4], 1e-9) * max(tonight / statistics.median(gaps), 1))


def _of_nodes(night: NightManifest, node_type: NodeType, last: NightManifest | None) -> Found:
    measured, shift, nodes = (
        night.findings[node_type].measured,
        night.findings[node_type].feature_shift,
        _counts(night)[node_type],
    )
    found: Found = {
        "max_not_once": (measured.not_once, "nodes are missing or repeated"),
        "max_not_finite": (measured.not_finite, "embeddings are not finite"),
        "max_feature_shift": (shift.value, f"feature {shift.column} differs from training in {shift.aspect}"),
    }
    if nodes > 1 and night.is_trained_for(node_type):
        found["min_spread"] = (measured.spread, "the embeddings have collapsed toward one point")
    if not last or (node_type not in last.findings and last.findings.keys() & night.findings):  # a type may be added
        return found
    found["max_node_change"] = _change("nodes", nodes, _counts(last).get(node_type, 0), last.date, _FEW)
    found |= _of_predictions(night, node_type, last) if node_type in last.findings else {}
    if measured.drift is None:
        why = "no id is in both" if night.space == last.space else "the model has another width or space"
        drift = (2.0, f"no vector can be compared with {last.date}'s, as {why}, which counts as the most drift")
    else:
        drift = (measured.drift, f"the embeddings have drifted from those of {last.date}")
    return found | {"max_drift" if night.model == last.model else "max_model_drift": drift}


def _of_predictions(night: NightManifest, node_type: NodeType, last: NightManifest) -> Found:
    (now, nodes), (then, earlier) = (
        (each.findings[node_type].measured, _counts(each)[node_type]) for each in (night, last)
    )
    found: Found = {}
    if (
        now.flagged is not None
        and then.flagged is not None
        and (night.model != last.model or night.threshold == last.threshold)
    ):
        change = abs(math.log2((now.flagged + _FEW_FLAGGED) / (then.flagged * nodes / earlier + _FEW_FLAGGED)))
        name = "max_flagged_change"
        found[name] = change, f"{now.flagged:,} nodes are flagged, where {last.date} had {then.flagged:,}"
    if now.predictions and then.predictions and night.model == last.model:
        gaps = [
            a / max(sum(now.predictions), 1) - b / max(sum(then.predictions), 1)
            for a, b in zip(now.predictions, then.predictions, strict=True)
        ]
        ordered = night.regression or now.flagged is not None
        distance = max(map(abs, itertools.accumulate(gaps))) if ordered else sum(map(abs, gaps)) / 2
        beyond_chance = max(distance - _FEW / min(nodes, earlier), 0.0)
        found["max_score_shift"] = beyond_chance, f"the predictions are distributed otherwise than on {last.date}"
    return found


def _of_edges(night: NightManifest, relation: str, last: NightManifest) -> Found:
    counts = _edge_counts(night)[relation], _edge_counts(last)[relation]
    found = {"max_edge_change": _change("edges", *counts, last.date, 2 * _FEW)}
    now, then = night.edge_findings.get(relation), last.edge_findings.get(relation)
    if now and now.turnover is not None:
        found["max_edge_turnover"] = now.turnover, f"the edges join other nodes than on {last.date}"
    if now and now.degree_change is not None:
        found["max_degree_change"] = now.degree_change, f"the nodes' degrees are not those of {last.date}"
    if now and then and now.likeness is not None and then.likeness is not None:
        gap = abs(now.likeness - then.likeness) - _STANDARD_ERRORS * math.hypot(now.likeness_error, then.likeness_error)
        found["max_likeness_change"] = (
            max(gap, 0.0) / max(abs(now.likeness), abs(then.likeness), 1e-9),
            f"neighbours' features have a mean cosine of {now.likeness:.3f}, where {last.date} had {then.likeness:.3f}",
        )
    return found


def _edge_counts(night: NightManifest) -> dict[str, int]:
    return night.edges_by_relation or {RELATION: night.edges}


def _counts(night: NightManifest) -> dict[NodeType, int]:
    return night.types or {NODE_TYPE: night.nodes}


def _change(things: str, now: int, before: int, date: str, few: int) -> tuple[float, str]:
    change = abs(now - before) / max(before, 1) if abs(now - before) > few else 0.0
    return change, f"there are {now:,} {things}, where {date} had {before:,}"
