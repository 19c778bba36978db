"""--objective both: the supervised task with the random-walk loss added, so that unlabelled nodes teach too."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pipeline.config.settings import TrainSettings
from pipeline.heads.head import LabelHead
from pipeline.heads.similarity import SimilarityHead
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.minibatch import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.examples import Examples
from pipeline.tasks.negatives import ContrastiveSeeds
from pipeline.tasks.objective import Objective
from pipeline.tasks.supervised import LabelObjective, supervised_task
from pipeline.tasks.task import Task
from pipeline.tasks.unsupervised import WalkObjective, walk_objective, walked_edges
from pipeline.tasks.walks import Walks


@dataclass(frozen=True, kw_only=True)
class JointSeeds(ContrastiveSeeds):
    """Nodes that have a training label, or start a walk, or both."""

    objective_weights: Tensor  # [seeds, 2]: how much the label's loss counts, and the walk's; 0 if there is none


class JointObjective(Objective[LabelHead, JointSeeds]):
    """The sum of the labels' loss and the walks'."""

    min_spread = WalkObjective.min_spread

    def __init__(self, walks: WalkObjective, temperature: float) -> None:
        self._labels = LabelObjective()
        self._walks = walks
        self._similarity = SimilarityHead(temperature)
        self.draws_negatives = walks.draws_negatives

    def nodes_to_embed(self, store: Store, seeds: JointSeeds, keys: RandomKeys) -> Query:
        return self._walks.nodes_to_embed(store, seeds, keys)

    def loss(self, head: LabelHead, z: Tensor, seeds: JointSeeds, loss_weights: Tensor) -> Tensor:
        label_weights, walk_weights = seeds.objective_weights.T * loss_weights
        label_loss = self._labels.loss(head, z, seeds, label_weights)
        return label_loss + self._walks.loss(self._similarity, z, seeds, walk_weights)

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        return self._walks.loss_bytes(num_seeds, batch_size, dim)


def joint_task(worker: Worker, settings: TrainSettings, examples: Examples) -> Task:
    """Returns the supervised task, with its head and its scores, and with walks added to its loss. A collective."""
    task = supervised_task(worker, settings, examples)
    edge_set = walked_edges(worker.graph, settings, task.seeds.node_type)
    walks = Walks.on(worker, edge_set, task.split.training_view)
    return replace(
        task,
        seeds=_joint_seeds(task.seeds, walks.starts(worker.group), worker.group),
        objective=JointObjective(walk_objective(walks, settings, worker.group, worker.device), settings.temperature),
        relation=edge_set.relation,
    )


def _joint_seeds(labelled: Seeds, starts: Seeds, group: ProcessGroup) -> JointSeeds:
    """Returns the nodes that are in either list. A collective."""
    nodes = torch.cat([labelled.nodes, starts.nodes]).unique()
    has_label = torch.isin(nodes, labelled.nodes)
    # Only the training labels are copied, so that no other can reach a gradient.
    labels = labelled.known_labels.new_zeros(len(nodes), *labelled.known_labels.shape[1:])
    labels[has_label] = labelled.known_labels
    # However few of the seeds are labelled, their loss counts as much as the walks'.
    label_weights = has_label * (group.total(len(nodes)) / group.total(len(labelled)))
    walk_weights = torch.isin(nodes, starts.nodes).float()
    weights = torch.stack([label_weights, walk_weights], 1)
    return JointSeeds(labelled.node_type, nodes, labels=labels, objective_weights=weights)
