"""A new task, which tests/test_extending.py copies to pipeline/tasks/. Its line in `TASKS` is:

"squared": TaskEntry("pipeline.tasks.task_added:squared_error_task", True, ("r2",)),
"""

from partitioning.formats.graph import TRAIN
from pipeline.heads.labels import Numbers
from pipeline.heads.regression import RegressionHead
from pipeline.tasks.labels import read_labels
from pipeline.tasks.objective import Objective
from pipeline.tasks.supervised import label_split
from pipeline.tasks.task import Task


class SquaredError(Objective):
    def loss(self, head, z, seeds, loss_weights):
        errors = head(z)[:, 0] - head.scaled(seeds.labels)
        return (errors.square() * loss_weights).sum()


def squared_error_task(worker, settings, examples):
    """Predicts a label as a number, even a whole one, by least squares."""
    labels = read_labels(examples, Numbers(), worker.group)
    head = RegressionHead.fit(labels.for_training(), settings)
    return Task(
        seeds=labels.seeds(labels.of_split(TRAIN)),
        split=label_split(worker, settings, labels, head),
        objective=SquaredError(),
        head=head,
        metric="r2",
        labels=labels,
    )
