"""The checks that a night must pass to be published, and their limits."""

from partitioning.formats.manifest import Check, NightManifest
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


def run_checks(night: NightManifest, last: NightManifest | None, limits: CheckSettings) -> dict[str, Check]:
    """Returns each check's outcome, by its setting's name without min_ or max_. `last` is the night before."""
    measured, shift = night.measured, night.feature_shift
    found: dict[str, tuple[float, str]] = {
        "max_not_once": (measured.not_once, "nodes are missing or repeated"),
        "max_not_finite": (measured.not_finite, "embeddings are not finite"),
        "max_feature_shift": (shift.value, f"feature {shift.column} differs from training in {shift.aspect}"),
    }
    if night.nodes > 1:
        found["min_spread"] = (measured.spread, "the embeddings have collapsed toward one point")
    if last:
        for name, things, now, before, few in (
            ("max_node_change", "nodes", night.nodes, last.nodes, _FEW),
            ("max_edge_change", "edges", night.edges, last.edges, 2 * _FEW),
        ):
            change = abs(now - before) / max(before, 1) if abs(now - before) > few else 0.0
            found[name] = (change, f"there are {now:,} {things}, where {last.date} had {before:,}")
        if measured.drift is None:
            why = "no id is in both" if night.space == last.space else "the model has another width or space"
            drift = (2.0, f"no vector can be compared with {last.date}'s, as {why}, which counts as the most drift")
        else:
            drift = (measured.drift, f"the embeddings have drifted from those of {last.date}")
        found["max_drift" if night.model == last.model else "max_model_drift"] = drift
    checks: dict[str, Check] = {}
    for name, (value, problem) in found.items():
        limit = getattr(limits, name)
        passed = value >= limit if name.startswith("min_") else value <= limit
        checks[name[4:]] = {"value": value, "limit": limit, "passed": passed}
        if not passed:
            checks[name[4:]]["problem"] = f"{problem} ({value:.3g}, and {flag(name)} is {limit:g})"
    return checks
