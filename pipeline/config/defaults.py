"""The defaults that depend on what is learnt, and on the graph."""

from typing import Any

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType
from partitioning.tables.pairs import PairTargets
from partitioning.tables.targets import Targets
from pipeline.config.origins import LayeredSettings, Origin
from pipeline.config.settings import TrainSettings

# A smaller model holds up better as times change.
TARGETS_DEFAULTS: dict[str, Any] = {"dim": 64, "dropout": 0.3}
# For targets with a history, which does most of the work, so that few neighbours are enough. A score that only ranks
# would often pick one of the first epochs, whose probabilities are still far off.
FORECAST_DEFAULTS: dict[str, Any] = {
    "fanouts": (5, 10),
    "schedule": "averaged",
    "learning_rate": 0.003,
    "patience": 4,
    "metric": "loss",
}
# A pair reads the neighbours of both its ends, and a second layer scored worse on validation at three times the cost.
PAIR_DEFAULTS: dict[str, Any] = {"fanouts": (25,), "schedule": "cosine"}
TIMED_PAIR_DEFAULTS: dict[str, Any] = FORECAST_DEFAULTS | {"fanouts": (10,)}
# docs/ranking.md says how these were found.
LINK_DEFAULTS: dict[str, Any] = {"fanouts": (25,), "dim": 128, "temperature": 0.08, "id_dropout": 0.3, "patience": 2}
TIMED_LINK_DEFAULTS: dict[str, Any] = {"negatives": 4}
# Link prediction takes the largest of these batches that leaves an epoch so many steps.
_LINK_BATCH_SIZES = (1024, 512, 256, 128)
_FEWEST_LINK_STEPS = 32


def choose_objective(settings: TrainSettings, graph: Graph) -> str:
    """Returns --objective, or else what the graph and the other flags suggest."""
    if settings.objective:
        return settings.objective
    if graph.typed and settings.relation:
        return "link"
    if settings.task or graph.labelled(settings.target_type):
        return "supervised"
    if graph.typed or graph.manifest.timed:
        return "link"
    return "unsupervised"


def reads_history(settings: TrainSettings, graph: Graph, targets: Targets | None) -> bool:
    """Returns whether a new model gets the history of its targets."""
    return settings.history and targets is not None and targets.timed and graph.manifest.timed


def with_defaults(layered: LayeredSettings, graph: Graph, targets: Targets | None) -> LayeredSettings:
    """Applies the defaults of targets and of link prediction. A later one wins."""
    if targets:
        layered = layered.with_fixed({"objective": "supervised"}, Origin.TARGETS)
        layered = layered.with_defaults(TARGETS_DEFAULTS, Origin.TARGETS)
        has_history = reads_history(layered.settings, graph, targets)
        if isinstance(targets, PairTargets):
            layered = layered.with_defaults(TIMED_PAIR_DEFAULTS if has_history else PAIR_DEFAULTS, Origin.TARGETS)
        elif has_history:
            layered = layered.with_defaults(FORECAST_DEFAULTS, Origin.TARGETS)
    settings = layered.settings
    objective = choose_objective(settings, graph)
    if objective == "link":
        layered = layered.with_defaults(_link_defaults(settings, graph), Origin.LINK)
    return layered


def _link_defaults(settings: TrainSettings, graph: Graph) -> dict[str, Any]:
    edge_set = graph.predicted(settings.relation)
    defaults = dict(LINK_DEFAULTS)
    if edge_set.timed:
        defaults |= TIMED_LINK_DEFAULTS
    if not settings.batch_size_per_worker:
        fitting = [size for size in _LINK_BATCH_SIZES if edge_set.num_edges >= _FEWEST_LINK_STEPS * size]
        defaults["batch_size"] = max(fitting, default=min(_LINK_BATCH_SIZES))
    return defaults


def id_dims(
    settings: TrainSettings, graph: Graph, targets: Targets | None, init_from: ModelManifest | None
) -> dict[NodeType, int]:
    """Returns, for each node type, the width of its learned id vectors, or 0 if it has none."""
    if init_from:
        return {name: init_from.encodings[name].id_dim for name in graph.node_sets}
    widths = {}
    for name in graph.node_sets:
        has_features = graph.manifest.node_types[name].has_features
        if settings.id_embeddings == "auto" and graph.typed and choose_objective(settings, graph) == "link":
            learned = True  # a price does not say which item it is
        elif settings.id_embeddings == "auto":
            # A vector that is trained on all rows of a targets table would show the earlier rows their future.
            # Pairs without times have no such order, and often nothing but their ids to learn from.
            learned = not has_features and (not targets.timed if targets else graph.typed)
        else:
            learned = settings.id_embeddings == "on"
        widths[name] = (settings.id_dim or settings.dim) if learned else 0
    return widths
