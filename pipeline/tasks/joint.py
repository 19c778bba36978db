"""--objective both: node classification with the random-walk loss added, so that unlabelled nodes teach too."""

from typing import Self

import torch
from torch import Tensor, nn

from pipeline.sampling.loader import RandomKeys, Roots
from pipeline.settings import TrainSettings
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.classification import NodeClassification
from pipeline.tasks.unsupervised import RandomWalkTask, Walks, walked_edges


class JointTask(NodeClassification):
    """The sum of the two losses, over the seeds of either. Its head and metrics are those of classification."""

    min_spread = RandomWalkTask.min_spread

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        task = super().from_graph(worker, settings)
        edge_set = walked_edges(worker.graph, settings, task.seeds.node_type)
        task.relation, walks = edge_set.relation, Walks.on(worker, edge_set, task.training_view)
        return task.with_walks(RandomWalkTask(walks, settings, worker.group, worker.device))

    def with_walks(self, walks: RandomWalkTask) -> Self:
        """Completes the task with its second loss. A collective."""
        labelled, self._walks, total = self.seeds, walks, self.labels.group.total
        nodes = torch.cat([labelled.nodes, walks.seeds.nodes]).unique()
        labels, has_label = labelled.data["label"], torch.isin(nodes, labelled.nodes)
        # Only the training labels are copied, so that no other can reach a gradient.
        label = labels.new_zeros(len(nodes), *labels.shape[1:]).index_put_((has_label,), labels)
        # However few of the seeds are labelled, their loss counts as much as the walks'.
        label_weight = has_label * (total(len(nodes)) / total(len(labelled)))
        weights = torch.stack([label_weight, torch.isin(nodes, walks.seeds.nodes).float()], 1)
        self.seeds = Seeds(labelled.node_type, nodes, {"label": label, "weights of the losses": weights})
        return self

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Roots:
        return self._walks.nodes_to_embed(store, seeds, keys)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        of_labels, of_walks = seeds.data["weights of the losses"].T * loss_weights
        return super().loss(head, z, seeds, of_labels) + self._walks.loss(head, z, seeds, of_walks)
