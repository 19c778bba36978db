"""What a run learns from and is judged by, given its graph and settings."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from partitioning.errors import InputError
from partitioning.graph import TEST, VAL
from partitioning.progress import log
from pipeline.settings import TrainSettings
from pipeline.stores.adjacency import load_adjacency
from pipeline.stores.view import View
from pipeline.training.labels import Classes, Labels, read_labels
from pipeline.training.links import link_judges
from pipeline.training.objective import Judge, Objective
from pipeline.training.supervised import LabelJudge, Supervised
from pipeline.training.unsupervised import Both, PaperLoss, SoftmaxLoss
from pipeline.worker import Worker

_MOST_VALIDATED = 200_000  # nodes after each epoch; the final scores are of all
_NO_EARLY_STOPPING = "the last epoch's weights are kept. See --epochs."


@dataclass(frozen=True)
class Task:
    name: str
    objective: Objective
    view: View  # what training sees
    judged_view: View
    judges: dict[str, Judge]  # val and test, where there are any
    epoch_judge: Judge | None
    metric: str
    labels: Labels | None = None
    head_bias: torch.Tensor | None = None

    @property
    def classes(self) -> Classes | None:
        return self.labels.classes if self.labels else None

    @property
    def learning_rate(self) -> float:
        return 0.001 if self.name == "unsupervised" else 0.01


def plan_task(worker: Worker, settings: TrainSettings) -> Task:
    """A collective."""
    graph = worker.graph
    name = settings.objective or ("supervised" if graph.labelled else "unsupervised")
    hidden = None
    if settings.inductive:
        split = worker.everywhere("split")
        hidden = ((split == VAL) | (split == TEST)).numpy()
    if name == "unsupervised":
        return _without_labels(worker, settings, View(hidden, worker.everywhere("key").numpy().astype(np.uint32)))
    if not graph.labelled:
        raise InputError(
            f"--objective {name} needs labels, and {graph.folder} has none. Partition it with --label-column, or use "
            "--objective unsupervised."
        )
    return _with_labels(worker, settings, View(hidden), name)


def _with_labels(worker: Worker, settings: TrainSettings, view: View, name: str) -> Task:
    labels = read_labels(worker.graph, worker.shards, worker.group)
    binary = labels.classes.positive is not None
    metrics = ["average_precision", "roc_auc"] * binary + ["micro_f1", "macro_f1"]
    metric = _metric(settings, metrics, "two classes" if binary else "these labels")
    splits = {"val": labels.nodes(VAL), "test": labels.nodes(TEST)}
    judge = functools.partial(LabelJudge, labels, device=worker.device)
    judges: dict[str, Judge] = {name: judge(nodes) for name, nodes in splits.items() if len(nodes)}
    val = splits["val"][:: max(-(-len(splits["val"]) // _MOST_VALIDATED), 1)].contiguous()
    if flaw := labels.flaw_of(val, "validation"):
        log.warning("%s, so %s", flaw, _NO_EARLY_STOPPING)
    epoch_judge = None if flaw else judge(val)
    if len(splits["test"]) and (flaw := labels.flaw_of(splits["test"], "test")):
        log.warning("%s, so the test scores say little.", flaw)
    if unseen := len(labels.of_unseen_classes(torch.cat(list(splits.values())))):
        log.warning(
            f"{unseen:,} validation and test nodes have a class that no training node has. They count as wrong, and "
            "the loss is that of the others."
        )
    supervised = Supervised(labels, settings.class_weight == "balanced", worker.device)
    objective: Objective = supervised
    if name == "both":
        walks = _walks(worker, settings, _degrees(worker, view))
        objective = Both(supervised, walks, worker.graph.nodes, worker.device)
    return Task(name, objective, view, View(), judges, epoch_judge, metric, labels, supervised.head_bias())


def _without_labels(worker: Worker, settings: TrainSettings, view: View) -> Task:
    metric = _metric(settings, ["mrr", "roc_auc"], "--objective unsupervised")
    if settings.class_weight:
        raise InputError("--class-weight needs labels to learn from, and the objective is unsupervised. Leave it out.")
    degrees = _degrees(worker, view)
    judges: dict[str, Judge] = {**link_judges(worker, view, degrees)}
    if "val" not in judges:
        log.warning("There are too few edges to hold any out, so %s", _NO_EARLY_STOPPING)
    return Task("unsupervised", _walks(worker, settings, degrees), view, view, judges, judges.get("val"), metric)


def _metric(settings: TrainSettings, possible: list[str], case: str) -> str:
    if settings.metric and settings.metric not in possible:
        needs = "held-out edges" if settings.metric == "mrr" else "labels" if "f1" in settings.metric else "two classes"
        raise InputError(f"--metric {settings.metric} needs {needs}. With {case}, use {' or '.join(possible)}.")
    return settings.metric or possible[0]


def _degrees(worker: Worker, view: View) -> torch.Tensor:
    adjacency = load_adjacency(worker.graph, worker.held, view, worker.cache)
    degrees = worker.group.concat(adjacency.of(worker.owners.span).degrees().int())
    if not degrees.any():
        raise InputError(
            f"Training sees no edges in {worker.graph.folder}, so there are no walks to learn from. Check the edge "
            "table and --inductive, or give labels and use --objective supervised."
        )
    return degrees


def _walks(worker: Worker, settings: TrainSettings, degrees: torch.Tensor) -> Objective:
    loss = SoftmaxLoss if settings.walk_loss == "softmax" else PaperLoss
    objective: Objective = loss(degrees, settings, worker.group, worker.device)
    return objective
