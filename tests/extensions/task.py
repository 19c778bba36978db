"""A new task, which tests/test_extending.py copies to pipeline/tasks/."""

from dataclasses import dataclass

import torch
from torch import nn

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.types import NODE_TYPE
from pipeline.stores import Seeds
from pipeline.tasks.metrics import mean_over_workers
from pipeline.tasks.task import Task


class NumberRegression(Task):
    """Predicts an integer label as a number."""

    metric = "r2"

    def __init__(self, nodes, split):
        self.seeds = nodes[split == TRAIN]
        self.evaluators = {"val": R2([nodes[split == VAL]]), "test": R2([nodes[split == TEST]])}
        self.epoch_evaluator = self.evaluators["val"]

    @classmethod
    def from_graph(cls, worker, settings):
        label, split = (worker.read_column(worker.graph.nodes, name) for name in ("label", "split"))
        nodes = torch.arange(len(label)) + worker.books[NODE_TYPE].own_span.start
        return cls(Seeds(NODE_TYPE, nodes, {"target": label.float()}), split)

    @staticmethod
    def new_head(dim, num_classes):
        return nn.Linear(dim, 1)

    def loss(self, head, z, seeds, loss_weights):
        return ((head(z)[:, 0] - seeds.data["target"]).square() * loss_weights).sum()


@dataclass
class R2:
    seeds: list[Seeds]

    def outputs(self, head, z, seeds):
        return head(z).float()

    def score(self, done, group):
        outputs, target = done[0].data["outputs"], done[0].data["target"].numpy()
        error = mean_over_workers((outputs[:, 0].numpy() - target) ** 2, group)
        variance = mean_over_workers((target - mean_over_workers(target, group)) ** 2, group)
        return {"r2": 1 - error / variance, "loss": error}
