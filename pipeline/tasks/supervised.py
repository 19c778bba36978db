"""Chooses between classification and regression, by the labels and --task."""

from pipeline.config.settings import TrainSettings
from pipeline.stores import Worker
from pipeline.tasks.classification import NodeClassification
from pipeline.tasks.examples import Examples
from pipeline.tasks.label_task import LabelTask
from pipeline.tasks.labels import are_numbers
from pipeline.tasks.regression import NodeRegression


def supervised_task(worker: Worker, settings: TrainSettings, examples: Examples) -> LabelTask:
    """Returns the task for the rows of a targets table, or for the labels of the graph's nodes. A collective."""
    kind: type[LabelTask] = NodeRegression if are_numbers(examples, settings.task) else NodeClassification
    task = kind.from_examples(worker, settings, examples)
    task.target_split = examples.target_split
    return task
