"""What a flag may name, and the code that implements it.

The code is imported only when it is used. So each entry also has what the driver must know of it, without torch.
"""

import pkgutil
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

Metrics = Mapping[str, Literal["max", "min"]]
"""Names that --metric takes, the default first, and whether the best score is the highest or the lowest."""

CLASS_METRICS: Metrics = {"average_precision": "max", "roc_auc": "max", "micro_f1": "max", "macro_f1": "max"}
NUMBER_METRICS: Metrics = {"rmse": "min", "mae": "min", "r2": "max"}
PAIR_METRICS: Metrics = {
    "recall_at_20": "max",
    "ndcg_at_20": "max",
    "mrr": "max",
    "average_precision": "max",
    "roc_auc": "max",
}


class HeadEntry(NamedTuple):
    """A subclass of `pipeline.heads.head.Head`."""

    path: str
    labels: Literal["classes", "numbers"] | None  # how the label column is read; --task takes the heads that have any
    metrics: Metrics

    def load(self) -> Any:
        return pkgutil.resolve_name(self.path)


class TaskEntry(NamedTuple):
    """A function that builds a `pipeline.tasks.task.Task`."""

    path: str
    from_labels: bool  # it is given labelled examples, and its model makes predictions
    metrics: tuple[str, ...] = ()  # those of its head's that it can give, if not all
    learning_rate: float = 0.01  # unless --learning-rate is given

    def load(self) -> Any:
        return pkgutil.resolve_name(self.path)


AGGREGATORS = {
    "mean": "pipeline.nn.mean:MeanLayer",
    "gcn": "pipeline.nn.gcn:GcnLayer",
    "pool": "pipeline.nn.pool:MaxPoolLayer",
    "meanpool": "pipeline.nn.pool:MeanPoolLayer",
    "lstm": "pipeline.nn.lstm:LstmLayer",
    "attention": "pipeline.nn.attention:AttentionLayer",
}
# The kinds of column. Their order is that of a saved model's inputs, so those that are here must keep it.
ENCODERS = {
    "numbers": "pipeline.encoders.numbers:NumberEncoder",
    "categories": "pipeline.encoders.categories:CategoryEncoder",
    "degrees": "pipeline.encoders.degrees:DegreeEncoder",
    "quantiles": "pipeline.encoders.quantiles:QuantileEncoder",
    "text": "pipeline.encoders.text:TextEncoder",
    "ages": "pipeline.encoders.ages:AgeEncoder",
    "ids": "pipeline.encoders.id_vectors:IdEncoder",
    "history": "pipeline.encoders.history:HistoryEncoder",
}
HEADS = {
    "classification": HeadEntry("pipeline.heads.classes:ClassHead", "classes", CLASS_METRICS),
    "regression": HeadEntry("pipeline.heads.regression:RegressionHead", "numbers", NUMBER_METRICS),
    "similarity": HeadEntry("pipeline.heads.similarity:SimilarityHead", None, PAIR_METRICS),
}
TASKS = {
    "supervised": TaskEntry("pipeline.tasks.supervised:supervised_task", True),
    "unsupervised": TaskEntry("pipeline.tasks.unsupervised:unsupervised_task", False, ("mrr", "roc_auc"), 0.001),
    "both": TaskEntry("pipeline.tasks.joint:joint_task", True),
    "link": TaskEntry("pipeline.tasks.link:link_task", False, tuple(PAIR_METRICS), 0.001),
}
STORES = {
    "replicated": "pipeline.stores.replicated:ReplicatedStore",
    "partitioned": "pipeline.stores.partitioned:PartitionedStore",
}

LABEL_HEADS = tuple(name for name, head in HEADS.items() if head.labels)
LOSS = "loss"  # on validation. It may pick the best epoch of any head that learns from labels.
METRICS = {name: best for head in HEADS.values() for name, best in head.metrics.items()} | {LOSS: "min"}
LOWER_IS_BETTER = tuple(name for name, best in METRICS.items() if best == "min")


def resolve(table: dict[str, str], name: str) -> Any:
    """Imports the class that `AGGREGATORS`, `ENCODERS` or `STORES` has under `name`."""
    return pkgutil.resolve_name(table[name])


def head_name(head_class: type) -> str:
    """Returns the name under which `HEADS` has a class."""
    names = {head.path: name for name, head in HEADS.items()}
    return names[f"{head_class.__module__}:{head_class.__qualname__}"]


def label_kind_of_head(head: str | None) -> Literal["classification", "regression"] | None:
    """Returns the --task with which `partition` and a targets table must read the labels for a head."""
    if head is None:
        return None
    return "regression" if HEADS[head].labels == "numbers" else "classification"
