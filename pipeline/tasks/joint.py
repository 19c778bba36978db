"""--objective both: the supervised task with the random-walk loss added, so that unlabelled nodes teach too."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from partitioning.formats.manifest import ModelManifest
from pipeline.config.settings import TrainSettings
from pipeline.nn.model import Model
from pipeline.sampling.loader import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.examples import Examples
from pipeline.tasks.label_task import LabelTask, labelled_nodes
from pipeline.tasks.supervised import supervised_task
from pipeline.tasks.task import Task
from pipeline.tasks.unsupervised import RandomWalkTask, Walks, walked_edges


class JointTask(Task):
    """The sum of the two losses, over the seeds of either. Its head and metrics are those of the supervised task."""

    min_spread = RandomWalkTask.min_spread
    new_head = staticmethod(LabelTask.new_head)

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        return cls.from_examples(worker, settings, labelled_nodes(worker, settings))

    @classmethod
    def from_examples(cls, worker: Worker, settings: TrainSettings, examples: Examples) -> Self:
        """A collective."""
        supervised = supervised_task(worker, settings, examples)
        edge_set = walked_edges(worker.graph, settings, supervised.seeds.node_type)
        walks = Walks.on(worker, edge_set, supervised.training_view)
        task = cls(supervised, RandomWalkTask(walks, settings, worker.group, worker.device))
        task.relation, task.metric, task.training_view = edge_set.relation, supervised.metric, supervised.training_view
        task.evaluators, task.epoch_evaluator = supervised.evaluators, supervised.epoch_evaluator
        return task

    def __init__(self, supervised: LabelTask, walks: RandomWalkTask) -> None:
        """A collective."""
        self.supervised, self._walks = supervised, walks
        labelled, total = supervised.seeds, supervised.labels.group.total
        nodes = torch.cat([labelled.nodes, walks.seeds.nodes]).unique()
        labels, has_label = labelled.known_labels, torch.isin(nodes, labelled.nodes)
        # Only the training labels are copied, so that no other can reach a gradient.
        label = labels.new_zeros(len(nodes), *labels.shape[1:]).index_put_((has_label,), labels)
        # However few of the seeds are labelled, their loss counts as much as the walks'.
        label_weight = has_label * (total(len(nodes)) / total(len(labelled)))
        weights = torch.stack([label_weight, torch.isin(nodes, walks.seeds.nodes).float()], 1)
        self.seeds = Seeds(labelled.node_type, nodes, {"weights of the losses": weights}, labels=label)

    def manifest_fields(self) -> dict[str, Any]:
        return self.supervised.manifest_fields()

    def init_head(self, head: nn.Module | None, start: tuple[Model, ModelManifest] | None) -> None:
        self.supervised.init_head(head, start)

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Query:
        return self._walks.nodes_to_embed(store, seeds, keys)

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        return self._walks.loss_bytes(num_seeds, batch_size, dim)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        of_labels, of_walks = seeds.data["weights of the losses"].T * loss_weights
        return self.supervised.loss(head, z, seeds, of_labels) + self._walks.loss(head, z, seeds, of_walks)
