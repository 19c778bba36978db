"""What a night must pass to be published."""

from dataclasses import dataclass, field
from typing import Any

from partitioning.settings import Settings, about, flag

_FEW = 5  # nodes or edges: in a tiny graph, so few are a large share and no sign of a fault


@dataclass(frozen=True, kw_only=True)
class CheckSettings(Settings):
    max_not_once: int = field(default=0, metadata=about("Nodes that are missing or repeated.", low=0))
    max_not_finite: int = field(default=0, metadata=about("Embeddings with a value that is not finite.", low=0))
    min_spread: float = field(default=0.001, metadata=about("Below this they have collapsed; 1 is the most.", low=0))
    max_node_change: float = field(default=0.25, metadata=about("Share by which the node count may change.", low=0))
    max_edge_change: float = field(default=0.25, metadata=about("Share by which the edge count may change.", low=0))
    max_feature_shift: float = field(
        default=0.5, metadata=about("Against training; 1 is a standard deviation, or a factor of two.", low=0)
    )
    max_drift: float = field(default=0.15, metadata=about("Mean cosine distance from last night's vectors.", low=0))
    max_model_drift: float = field(default=0.5, metadata=about("The same, on a night with a new model.", low=0))


def run_checks(night: dict[str, Any], last: dict[str, Any] | None, limits: CheckSettings) -> dict[str, Any]:
    """From two manifests, each check's value and verdict, by the name of its setting."""
    measured, shift = night["measured"], night["feature_shift"]
    found = {
        "max_not_once": (measured["not_once"], "nodes are missing or repeated"),
        "max_not_finite": (measured["not_finite"], "embeddings are not finite"),
        "max_feature_shift": (shift["value"], f"feature {shift['column']} differs from training in {shift['aspect']}"),
    }
    if night["nodes"] > 1:
        found["min_spread"] = (measured["spread"], "the embeddings have collapsed toward one point")
    if last:
        for name, things, few in (("max_node_change", "nodes", _FEW), ("max_edge_change", "edges", 2 * _FEW)):
            change = abs(night[things] - last[things])
            share = change / max(last[things], 1) if change > few else 0.0
            found[name] = (share, f"there are {night[things]:,} {things}, where {last['date']} had {last[things]:,}")
        drift = (measured["drift"], f"the embeddings have drifted from those of {last['date']}")
        if measured["drift"] is None:
            why = "no id is in both" if night["space"] == last["space"] else "the model has another width or space"
            drift = (2.0, f"no vector can be compared with {last['date']}'s, as {why}, which counts as the most drift")
        found["max_drift" if night["model"] == last["model"] else "max_model_drift"] = drift
    checks = {}
    for name, (value, problem) in found.items():
        limit = getattr(limits, name)
        passed = value >= limit if name.startswith("min_") else value <= limit
        checks[name[4:]] = {"value": value, "limit": limit, "passed": passed}
        if not passed:
            checks[name[4:]]["problem"] = f"{problem} ({value:.3g}, and {flag(name)} is {limit:g})"
    return checks
