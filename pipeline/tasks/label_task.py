"""What classification and regression share: labelled examples, a linear head, and what training may see."""

import abc
import math
from typing import Self

from torch import nn

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.io import InputError, log
from pipeline.config.settings import TrainSettings
from pipeline.stores import Seeds, View, Worker
from pipeline.tasks.examples import Examples, node_examples
from pipeline.tasks.labels import Labels
from pipeline.tasks.task import NO_EARLY_STOPPING, Evaluator, Task, take_evenly

_MAX_VALIDATION_NODES = 200_000  # after each epoch; the final scores are of all


class LabelTask(Task):
    """Learns from labelled nodes, or from the rows of a targets table."""

    def __init__(self, labels: Labels) -> None:
        self.labels, self.seeds = labels, labels.seeds(labels.of_split(TRAIN))

    @classmethod
    @abc.abstractmethod
    def from_examples(cls, worker: Worker, settings: TrainSettings, examples: Examples) -> Self:
        """Reads the labels, and calls `prepare`. A collective."""

    @abc.abstractmethod
    def evaluator(self, seeds: Seeds) -> Evaluator:
        """Returns what scores the predictions for some labelled seeds."""

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        return cls.from_examples(worker, settings, labelled_nodes(worker, settings))

    @staticmethod
    def new_head(dim: int, num_classes: int) -> nn.Module:
        """Without classes it has one output, for a number."""
        return nn.Linear(dim, num_classes or 1)

    def prepare(self, worker: Worker, settings: TrainSettings) -> None:
        """Sets the training view and the evaluators. A collective."""
        labels, group, before = self.labels, self.labels.group, None
        if self.seeds.times is not None and worker.graph.manifest.has_history:  # no training row could see a later edge
            before = max(group.all_gather_object(self.seeds.times.numpy().max(initial=-math.inf).item()))
        elif worker.graph.manifest.timed:
            log.warning(
                "A node's label has no time, so it is taken to be of the graph's end, and sees all edges. If it was "
                "known earlier, give it that time with --targets."
            )
        self.training_view = View(labels.node_type if settings.inductive else None, before=before)
        splits = {"val": labels.of_split(VAL), "test": labels.of_split(TEST)}
        self.evaluators = {
            name: self.evaluator(labels.seeds(each)) for name, each in splits.items() if group.total(len(each))
        }
        val = take_evenly(splits["val"], _MAX_VALIDATION_NODES, group)
        if reason := labels.why_unscorable(val, "validation"):
            log.warning("%s, so %s", reason, NO_EARLY_STOPPING)
        else:
            self.epoch_evaluator = self.evaluator(labels.seeds(val))
        if "test" in self.evaluators and (reason := labels.why_unscorable(splits["test"], "test")):
            log.warning("%s, so the test scores say little.", reason)


def labelled_nodes(worker: Worker, settings: TrainSettings) -> Examples:
    """Returns the worker's nodes of the labelled type, or refuses a graph that has none."""
    graph = worker.graph
    if not (nodes := graph.labelled(settings.target_type)) or not nodes.label_type:
        of_type = f" for {nodes.type}" if nodes else ""
        raise InputError(
            f"--objective {settings.objective or 'supervised'} needs labels, and {graph.folder} has none{of_type}. "
            "Partition it with --label-column, give --targets, or use --objective unsupervised or link."
        )
    return node_examples(graph, nodes, worker.own_shards(nodes))
