"""A new task, which tests/test_extending.py copies to pipeline/tasks/."""

from dataclasses import dataclass

import torch
from torch import nn

from partitioning.formats.graph import NODE_TYPE, TEST, TRAIN, VAL
from pipeline.stores import Seeds
from pipeline.tasks.task import Task


class NumberRegression(Task):
    """Predicts an integer label as a number."""

    metric = "r2"

    def __init__(self, targets, split):
        self.seeds, self._targets = Seeds(NODE_TYPE, (split == TRAIN).nonzero().flatten()), targets
        splits = {"val": VAL, "test": TEST}
        self.evaluators = {name: R2((split == code).nonzero().flatten(), targets) for name, code in splits.items()}
        self.epoch_evaluator = self.evaluators["val"]

    @classmethod
    def from_graph(cls, worker, settings):
        label, split = (worker.all_gather_column(worker.graph.nodes, name) for name in ("label", "split"))
        return cls(label.float().to(worker.device), split)

    @staticmethod
    def new_head(dim, num_classes):
        return nn.Linear(dim, 1)

    def loss(self, head, z, seeds, loss_weights):
        return ((head(z)[:, 0] - self._targets[seeds.nodes]).square() * loss_weights).sum()


@dataclass
class R2:
    nodes: torch.Tensor
    targets: torch.Tensor

    def outputs(self, head, z, nodes):
        return torch.stack([head(z)[:, 0].float(), self.targets[nodes]], 1)

    def score(self, outputs):
        error = float(((outputs[:, 0] - outputs[:, 1]) ** 2).mean())
        return {"r2": 1 - error / float(outputs[:, 1].var()), "loss": error}
