"""--objective both: node classification with the random-walk loss added, so that unlabelled nodes teach too."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor, nn

from pipeline.sampling.loader import RandomKeys
from pipeline.settings import TrainSettings
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.classification import NodeClassification
from pipeline.tasks.unsupervised import RandomWalkTask, walk_degrees


class JointTask(NodeClassification):
    """The sum of the two losses, over the seeds of either. Its head and metrics are those of classification."""

    min_spread = RandomWalkTask.min_spread

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        task = super().from_graph(worker, settings)
        degrees = walk_degrees(worker, task.training_view)
        return task.with_walks(RandomWalkTask(degrees, settings, worker.group, worker.device), worker.device)

    def with_walks(self, walks: RandomWalkTask, device: torch.device) -> Self:
        """Completes the task with its second loss."""
        labelled, self._walks = self.seeds.nodes, walks
        self.seeds = replace(self.seeds, nodes=torch.cat([labelled, walks.seeds.nodes]).unique())
        # However few of the seeds are labelled, their loss counts as much as the walks'.
        fraction = len(labelled) / len(self.seeds)
        self._label_weights = torch.zeros(len(self.labels.values)).index_fill_(0, labelled, 1 / fraction).to(device)
        return self

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Tensor:
        return self._walks.nodes_to_embed(store, seeds, keys)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        of_labels = super().loss(head, z, seeds, loss_weights * self._label_weights[seeds.nodes])
        return of_labels + self._walks.loss(head, z, seeds, loss_weights)
