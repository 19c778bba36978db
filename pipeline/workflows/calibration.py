"""Where validation is a later period than training, lets a trained head for numbers adapt to its level."""

import math

import numpy as np
import torch

from partitioning.formats.graph import TRAIN, VAL
from pipeline.heads.labels import Numbers
from pipeline.runtime.process_group import ProcessGroup
from pipeline.training.fit import History
from pipeline.training.run import TrainingRun

_PERIODS = 12  # into which the training rows are cut


def calibrate(run: TrainingRun, history: History) -> None:
    """Changes the task's head in place. A collective.

    Validation has no say in a run of one epoch, which so stays a function of the training rows alone.
    """
    labels = run.task.labels
    split = run.task.split.target_split
    scores = history.epochs[history.best_epoch - 1].val
    if len(history.epochs) == 1 or not scores or not split or split.by_id:
        return
    if labels is None or not isinstance(labels.kind, Numbers):
        return
    training = labels.seeds(labels.of_split(TRAIN))
    if training.times is None:
        return
    group = run.worker.group
    variance = period_variance(training.times.numpy(), training.known_labels.numpy(), group)
    run.task.head.calibrate(scores, labels.values_of(labels.of_split(VAL)), variance, group)


def period_variance(times: np.ndarray, labels: np.ndarray, group: ProcessGroup) -> float:
    """Estimates the variance of a period's mean label from the steps between periods, so that a trend adds little."""
    first = min(group.all_gather_object(float(times.min(initial=math.inf))))
    last = max(group.all_gather_object(float(times.max(initial=-math.inf))))
    if last <= first:
        return 0.0
    periods = np.minimum((times - first) / (last - first) * _PERIODS, _PERIODS - 1).astype(np.int64)
    own = np.stack([np.bincount(periods, labels, _PERIODS), np.bincount(periods, minlength=_PERIODS)])
    sums, counts = group.all_reduce(torch.from_numpy(own.astype(np.float64))).numpy()
    means = sums[counts > 0] / counts[counts > 0]
    return float(np.mean(np.diff(means) ** 2) / 2)
