"""Every refusal of a training run that follows from its settings, its graph's manifest and a sample of its labels.

What needs all labels, the device or the layer's code is refused by the workers, before their first step.
"""

from typing import NamedTuple

from partitioning.construct.outline import GraphOutline
from partitioning.formats.graph import TRAIN, WEIGHT, Graph, NodeSet
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import known_name
from partitioning.io import InputError
from partitioning.tables.pairs import PairTargets
from partitioning.tables.targets import Targets
from pipeline.config.registry import HEADS, LOSS, TASKS, label_kind_of_head
from pipeline.config.resources import PAIRS_NEED_TREES, why_not_dgl
from pipeline.config.run_settings import RunSettings
from pipeline.config.settings import TrainSettings
from pipeline.config.thresholds import check_two_classes

_NUMBERS = "double"  # the types of labels, in Arrow's words
_WHOLE_NUMBERS = "int64"
_LISTS = "list"
_RANKING_METRICS = ("recall_at_20", "ndcg_at_20", "mrr")
_NEXT_EDGE_METRICS = ("average_precision", "roc_auc")  # which link prediction has only with times
_METRIC_NEEDS = {
    "loss": "labels",
    "micro_f1": "labels",
    "macro_f1": "labels",
    "roc_auc": "two classes",
    "average_precision": "two classes",
    "mrr": "held-out edges",
    "recall_at_20": "--objective link",
    "ndcg_at_20": "--objective link",
    "mae": "numbers to predict",
    "rmse": "numbers to predict",
    "r2": "numbers to predict",
}


def check_flags(request: RunSettings) -> None:
    """Refuses flags that contradict each other, whatever the graph."""
    if request.targets is None:
        return
    if request.objective not in (None, "supervised"):
        raise InputError("--targets has labels to learn from. Leave out --objective, or else --targets.")
    if request.relation and request.target_type:
        raise InputError("The rows of --targets are pairs of a --relation, or nodes of a --target-type. Give one.")
    if request.inductive:
        raise InputError(
            "With --targets, training sees nothing after its last row, and nodes have no split. Leave out --inductive."
        )


def check_without_targets(request: RunSettings) -> None:
    """Refuses the flags for labels with times, in a run that has none."""
    if request.horizon is not None or request.static:
        raise InputError("--horizon and --static are for --targets. Give that too, or leave them out.")


def check_horizon(targets: Targets) -> None:
    """Refuses a table whose first rows already show that it must be split by time, unless it has a horizon."""
    if targets.has_split or targets.horizon is not None:
        return
    rows = next(targets.batches()).columns
    labelled_times = rows["seconds"].filter(rows["label"].is_valid())
    if len(labelled_times.unique()) > 1:
        raise horizon_needed(targets)


def horizon_needed(targets: Targets) -> InputError:
    return InputError(
        f"{targets.table.url} is split by time, which needs to know how far its labels look ahead. Give "
        "--horizon, as in --horizon '30 days', or --horizon 0 if a label is known at its row's time. Or give "
        "the table a column 'split' in order of time."
    )


def check_objective(settings: TrainSettings, objective: str, targets: Targets | None) -> None:
    """Refuses flags that are for another objective."""
    if settings.relation and objective == "supervised" and not isinstance(targets, PairTargets):
        raise InputError("--relation is for learning from edges. Leave it out, or give --objective link or both.")
    if TASKS[objective].from_labels:
        return
    if settings.task:
        raise InputError(f"--task is for learning from labels. Leave it out, or --objective {objective}.")
    if settings.class_weight:
        raise InputError(f"--class-weight needs labels to learn from, and the objective is {objective}. Leave it out.")


def check_history(init_from: ModelManifest, objective: str) -> None:
    """Refuses to train a model that reads history on nodes that each step draws at random."""
    if objective in ("link", "unsupervised", "both") and any(kept.history for kept in init_from.encodings.values()):
        raise InputError(
            f"The model of --init-from reads its nodes' history, which --objective {objective} cannot give it. Start "
            "from a model that was trained with --no-history, or leave out --init-from."
        )


def check_relation_fanouts(settings: TrainSettings, graph: Graph) -> None:
    known = [relation for _, relation, _ in graph.edge_sets]
    for name in settings.relation_fanouts or ():
        known_name(name, known, "--relation-fanouts", graph.folder)
        layers = len(settings.fanouts_of(name))
        if layers != len(settings.fanouts):
            raise InputError(
                f"--relation-fanouts gives {name} {layers} layers, and --fanouts has {len(settings.fanouts)}. "
                "Give as many in both."
            )


def check_label_inputs(settings: TrainSettings, objective: str, graph: Graph, targets: Targets | None) -> None:
    """Refuses --label-inputs where a label could not be kept from its own node, or from the past."""
    if not settings.label_inputs:
        return
    if targets or graph.manifest.timed:
        raise InputError(
            "--label-inputs does not go with times, since a label may be known only later. Leave it out, or give "
            "earlier outcomes as edges with their times."
        )
    if objective != "supervised":
        raise InputError("--label-inputs needs labels, and --objective supervised. Leave it out.")


class LabelColumn(NamedTuple):
    """The labels that a run learns from."""

    type: str  # in Arrow's words
    table: str
    fewest_classes: int = 0  # the classes that a sample of the training nodes shows


def find_labels(settings: TrainSettings, objective: str, graph: Graph, targets: Targets | None) -> LabelColumn | None:
    """Returns the labels that the objective learns from, if it takes any. Refuses a graph that lacks them."""
    if not TASKS[objective].from_labels:
        return None
    if targets:
        return LabelColumn(str(targets.label_type), targets.table.url)
    nodes = graph.labelled(settings.target_type)
    if not nodes or not nodes.label_type:
        for_type = f" for {nodes.type}" if nodes else ""
        raise InputError(
            f"--objective {objective} needs labels, and {graph.folder} has none{for_type}. "
            "Partition it with --label-column, give --targets, or use --objective unsupervised or link."
        )
    fewest_classes = 0 if isinstance(graph, GraphOutline) else _sampled_classes(nodes)
    return LabelColumn(nodes.label_type, graph.manifest.node_types[nodes.type].inputs, fewest_classes)


def _sampled_classes(nodes: NodeSet) -> int:
    """Counts the distinct training labels of the first shard, unless labels are numbers or lists."""
    if not nodes.label_type or nodes.label_type == _NUMBERS or nodes.label_type.startswith(_LISTS):
        return 0
    shard = range(1)
    is_training = nodes.read_column("split", shard).to_numpy() == TRAIN
    return len(nodes.read_column("label", shard).filter(is_training).drop_null().unique())


def choose_head(settings: TrainSettings, labels: LabelColumn) -> str:
    """Returns --task, or else the head that the labels suggest. Refuses one that cannot read them."""
    reads_as = label_kind_of_head(settings.task)
    if reads_as == "regression" and labels.type not in (_NUMBERS, _WHOLE_NUMBERS):
        raise InputError(
            f"--task {settings.task} needs a number for each label, and those of {labels.table} are {labels.type}."
        )
    if reads_as == "classification" and labels.type == _NUMBERS:
        raise InputError(
            f"The labels of {labels.table} were read as numbers to predict, and fractions cannot be classes. Bin "
            f"them, or leave out --task {settings.task}."
        )
    if settings.task:
        return settings.task
    return "regression" if labels.type == _NUMBERS else "classification"


def check_two_class_flags(request: RunSettings, head: str | None, labels: LabelColumn | None) -> None:
    """Refuses --positive-class and a threshold where there cannot be two classes. Those of --init-from just lapse."""
    if not head or not labels or HEADS[head].labels != "classes":
        problem = "there are no classes to learn"
    elif labels.type.startswith(_LISTS):
        problem = "these labels are lists"
    elif labels.fewest_classes > 2:
        problem = f"these labels have {labels.fewest_classes} or more"
    else:
        return
    if request.positive_class is not None:
        raise InputError(
            f"--positive-class {request.positive_class} must be one of two classes, with one class for each node or "
            f"edge, and {problem}. Leave it out."
        )
    check_two_classes(request, binary=False)


def check_class_weight(settings: TrainSettings, head: str | None) -> None:
    if settings.class_weight and head and HEADS[head].labels != "classes":
        raise InputError("--class-weight needs classes, and these labels are numbers to predict. Leave it out.")


def check_edges(settings: TrainSettings, objective: str, graph: Graph) -> None:
    """Refuses a relation that link prediction or random walks cannot learn from."""
    if objective not in ("link", "unsupervised", "both"):
        return
    labelled = graph.labelled(settings.target_type) if objective == "both" else None
    edge_set = graph.predicted(settings.relation, touching=labelled.type if labelled else None)
    if objective != "link" and edge_set.timed:
        raise InputError(
            f"A random walk would go back and forth in time along {edge_set.relation}. Use --objective link, or "
            "partition without --time-column."
        )
    if not edge_set.num_edges:
        raise InputError(
            f"Training sees no edges of {edge_set.relation} in {graph.folder}, and --objective {objective} learns from "
            "those. Check its table, or give labels and use --objective supervised."
        )


def possible_metrics(
    settings: TrainSettings, objective: str, head: str | None, graph: Graph, labels: LabelColumn | None
) -> list[str]:
    """Returns what --metric may be, the default first. It is empty if only the task's own code knows."""
    if objective == "link":
        timed = graph.predicted(settings.relation).timed
        return [*_NEXT_EDGE_METRICS, *_RANKING_METRICS] if timed else list(_RANKING_METRICS)
    if head and not TASKS[objective].metrics:
        metrics = [*HEADS[head].metrics, LOSS]
        if labels and labels.fewest_classes > 2:
            return [name for name in metrics if _METRIC_NEEDS.get(name) != "two classes"]
        return metrics
    return list(TASKS[objective].metrics)


def check_metric(settings: TrainSettings, possible: list[str], case: str) -> None:
    """Refuses a --metric that is not `possible` with a head or an objective, which `case` names."""
    if settings.metric and possible and settings.metric not in possible:
        needs = _METRIC_NEEDS.get(settings.metric, "another --task or --objective")
        raise InputError(f"--metric {settings.metric} needs {needs}. With {case}, use {' or '.join(possible)}.")


def samples_in_time(graph: Graph, has_targets: bool) -> bool:
    """Returns whether what a seed reads depends on its time."""
    return graph.manifest.timed or (has_targets and graph.manifest.timeline is not None)


def has_edge_weights(graph: Graph) -> bool:
    return any(WEIGHT in edge_set.attributes for edge_set in graph.edge_sets.values())


def dgl_ruled_out(graph: Graph, targets: Targets | None, store: str | None) -> str | None:
    """Says what rules out DGL's sampler for a run with this store, if anything does."""
    if isinstance(targets, PairTargets):
        return PAIRS_NEED_TREES
    most_edges = max(edge_set.num_edges for edge_set in graph.edge_sets.values())
    return why_not_dgl(store == "partitioned", samples_in_time(graph, targets is not None), most_edges)


def check_sampler(wanted: str, obstacle: str | None) -> None:
    if wanted == "dgl" and obstacle:
        raise InputError(f"--sampler dgl cannot run: {obstacle}. Use --sampler keyed, or see `sagepipe doctor`.")
