"""Chooses between classification and regression, by the labels and --task."""

from partitioning.tables.targets import Targets
from pipeline.settings import TrainSettings
from pipeline.stores import Worker
from pipeline.tasks.classification import NodeClassification
from pipeline.tasks.examples import target_examples
from pipeline.tasks.label_task import LabelTask, labelled_nodes
from pipeline.tasks.labels import are_numbers
from pipeline.tasks.regression import NodeRegression


def supervised_task(worker: Worker, settings: TrainSettings, targets: Targets | None = None) -> LabelTask:
    """Returns the task for a targets table, or else for the labels of the graph's nodes. A collective."""
    examples = target_examples(worker, targets) if targets else labelled_nodes(worker, settings)
    kind: type[LabelTask] = NodeRegression if are_numbers(examples, settings.task) else NodeClassification
    task = kind.from_examples(worker, settings, examples)
    task.target_split = examples.target_split
    return task
