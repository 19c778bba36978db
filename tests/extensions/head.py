"""A new head, which tests/test_extending.py copies to pipeline/heads/. Its line in `HEADS` is:

"quantiles": HeadEntry("pipeline.heads.head_added:QuantileHead", "numbers", {"pinball": "min", **NUMBER_METRICS}),
"""

import numpy as np
import torch

from pipeline.heads.metrics import mean_over_workers
from pipeline.heads.numbers import NumberHead
from pipeline.runtime.process_group import ALONE

LEVELS = (0.5, 0.9)


class QuantileHead(NumberHead):
    """Predicts a number's median, and in the column `upper` the value that nine in ten labels stay below."""

    num_outputs = len(LEVELS)

    def loss(self, outputs, labels):
        errors = self.scaled(labels)[:, None] - outputs.float()
        return sum(torch.maximum(level * errors[:, k], (level - 1) * errors[:, k]) for k, level in enumerate(LEVELS))

    def metrics(self, predictions, labels, group=ALONE):
        errors = labels[:, None] - predictions
        pinball = (errors * (np.array(LEVELS) - (errors < 0))).mean(1)
        return super().metrics(predictions, labels, group) | {"pinball": mean_over_workers(pinball, group)}

    def columns(self, predictions):
        return super().columns(predictions) | {"upper": predictions[:, 1]}
