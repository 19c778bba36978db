"""The checks that a night must pass to be published, and their limits."""

from partitioning.formats.manifest import Check, NightManifest
from partitioning.formats.types import NODE_TYPE, RELATION, NodeType
from partitioning.io import Settings, setting
from partitioning.io.settings import flag

_FEW = 5  # nodes or edges: in a tiny graph, so few are a large share and no sign of a fault


class CheckSettings(Settings):
    """The limit of each check."""

    max_not_once: int = setting("Nodes that are missing or repeated.", default=0, low=0)
    max_not_finite: int = setting("Embeddings with a value that is not finite.", default=0, low=0)
    min_spread: float = setting("Below this they have collapsed; 1 is the most.", default=0.001, low=0)
    max_node_change: float = setting("Share by which the node count may change.", default=0.25, low=0)
    max_edge_change: float = setting("Share by which the edge count may change.", default=0.25, low=0)
    max_feature_shift: float = setting(
        "Against training; 1 is a standard deviation, or a factor of two.", default=0.5, low=0
    )
    max_drift: float = setting("Mean cosine distance from last night's vectors.", default=0.15, low=0)
    max_model_drift: float = setting("The same, on a night with a new model.", default=0.5, low=0)


Found = dict[str, tuple[float, str]]
"""By the name of its setting, each check's value and what it means if it fails."""


def run_checks(night: NightManifest, last: NightManifest | None, limits: CheckSettings) -> dict[str, Check]:
    """Returns each check's outcome, by its setting's name without min_ or max_. `last` is the night before.

    In a typed graph each type and relation has its own, such as "drift of user".
    """
    found = [(name, _of_nodes(night, name, last)) for name in night.findings]
    before = last and (last.edges_by_relation or {RELATION: last.edges})
    for name, edges in (night.edges_by_relation or {RELATION: night.edges}).items():
        if last and before and name in before:
            found.append((name, {"max_edge_change": _change("edges", edges, before[name], last.date, 2 * _FEW)}))
    checks: dict[str, Check] = {}
    for subject, of_subject in found:
        for name, (value, problem) in of_subject.items():
            limit, key = getattr(limits, name), name[4:] + f" of {subject}" * bool(night.types)
            passed = value >= limit if name.startswith("min_") else value <= limit
            checks[key] = {"value": value, "limit": limit, "passed": passed}
            if not passed:
                checks[key]["problem"] = f"{problem} ({value:.3g}, and {flag(name)} is {limit:g})"
    return checks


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
    if nodes > 1:
        found["min_spread"] = (measured.spread, "the embeddings have collapsed toward one point")
    if not last or (node_type not in last.findings and last.findings.keys() & night.findings):  # a type may be added
        return found
    found["max_node_change"] = _change("nodes", nodes, _counts(last).get(node_type, 0), last.date, _FEW)
    if measured.drift is None:
        why = "no id is in both" if night.space == last.space else "the model has another width or space"
        drift = (2.0, f"no vector can be compared with {last.date}'s, as {why}, which counts as the most drift")
    else:
        drift = (measured.drift, f"the embeddings have drifted from those of {last.date}")
    return found | {"max_drift" if night.model == last.model else "max_model_drift": drift}


def _counts(night: NightManifest) -> dict[NodeType, int]:
    return night.types or {NODE_TYPE: night.nodes}


def _change(things: str, now: int, before: int, date: str, few: int) -> tuple[float, str]:
    change = abs(now - before) / max(before, 1) if abs(now - before) > few else 0.0
    return change, f"there are {now:,} {things}, where {date} had {before:,}"
