"""--objective unsupervised: a node's embedding should be near those of the nodes that it meets on short random walks.

The task is validated by link prediction, on edges that are held out from training.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.graph import EdgeSet, Graph
from partitioning.formats.types import NodeType
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.heads.in_batch_softmax import in_batch_bytes
from pipeline.heads.similarity import SimilarityHead
from pipeline.runtime.hashing import top_bits
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.minibatch import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store, View, Worker
from pipeline.tasks.negatives import ContrastiveSeeds, false_negatives, in_batch_mask
from pipeline.tasks.objective import Objective
from pipeline.tasks.task import Evaluation, Split, Task, warn_of_no_validation
from pipeline.tasks.unsupervised_evaluation import link_evaluators
from pipeline.tasks.walks import Walks, walk_ends


class WalkObjective(Objective[SimilarityHead, ContrastiveSeeds]):
    """--walk-loss softmax: each seed must pick its own walk's end from the ends of the whole global batch (InfoNCE).

    A seed's neighbours are no negatives, and an edge between a seed and its end is hidden from the two.
    """

    min_spread = 0.02  # a rare class may rightly leave most nodes together, but walks may not

    def __init__(self, walks: Walks, walk_length: int, group: ProcessGroup) -> None:
        self._edge_types = walks.edge_types
        self._end_type, _, start_type = walks.edge_types[0]
        self._one_type = self._end_type == start_type
        self._walk_length = walk_length
        self._group = group

    def nodes_to_embed(self, store: Store, seeds: ContrastiveSeeds, keys: RandomKeys) -> Query:
        """Returns the seeds, and then their walks' ends and any drawn negatives."""
        steps = self._edge_types[:1] if self._one_type else self._edge_types
        ends = walk_ends(store, steps, seeds.nodes, self._walk_length, keys)
        edges = torch.stack([ends, seeds.nodes], 1)
        candidates, mask = self._candidates(store, seeds.nodes, Seeds(self._end_type, ends, excluded_edges=edges), keys)
        return Query(
            (Seeds(seeds.node_type, seeds.nodes, excluded_edges=edges), candidates),
            exclude=self._edge_types,
            seeds=replace(seeds, false_negative_mask=mask),
        )

    def _candidates(self, store: Store, starts: Tensor, ends: Seeds, keys: RandomKeys) -> tuple[Seeds, Tensor]:
        """Returns the nodes that the starts are compared with, and the mask of false negatives."""
        neighbours = store.samplers[self._edge_types[0]].adjacency
        return ends, in_batch_mask(neighbours, starts, ends.nodes, self._one_type, store.books[self._end_type].group)

    def loss(self, head: SimilarityHead, z: Tensor, seeds: ContrastiveSeeds, loss_weights: Tensor) -> Tensor:
        assert seeds.false_negative_mask is not None
        return head.in_batch_loss(z, loss_weights, seeds.false_negative_mask, None, self._group)

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        return in_batch_bytes(num_seeds, batch_size)


class NegativeSamplingObjective(WalkObjective):
    """--walk-loss paper: -log s(z_u . z_v) - sum(log s(-z_u . z_n)), as in the GraphSAGE paper.

    There s is the sigmoid, u the seed, v its walk's end, and n negatives that are drawn by degree^0.75.
    """

    draws_negatives = True

    def __init__(self, walks: Walks, settings: TrainSettings, group: ProcessGroup, device: torch.device) -> None:
        """A collective."""
        super().__init__(walks, settings.walk_length, group)
        self._num_negatives = settings.negatives
        # Whole numbers add up alike however the nodes are divided among workers.
        chances = walks.out_degrees.double().pow(0.75).mul(1024).round().long()
        chances_before, self._total_chances = group.position(int(chances.sum()))
        self._first_end, _ = group.position(len(chances))
        self._bounds = (F.pad(chances.cumsum(0), (1, 0)) + chances_before).to(device)

    def _candidates(self, store: Store, starts: Tensor, ends: Seeds, keys: RandomKeys) -> tuple[Seeds, Tensor]:
        assert ends.excluded_edges is not None
        negatives = self._draw_negatives(store, keys)
        neighbours = store.samplers[self._edge_types[0]].adjacency
        edges = F.pad(ends.excluded_edges, (0, 0, 0, len(negatives)), value=-1)
        candidates = Seeds(self._end_type, torch.cat([ends.nodes, negatives]), excluded_edges=edges)
        return candidates, false_negatives(neighbours, starts, negatives, self._one_type)

    def _draw_negatives(self, store: Store, keys: RandomKeys) -> Tensor:
        """Every worker makes the same draws, and the one whose node a draw has hit tells the others."""
        draws = kernels.on(store.device).mix(keys.negatives + torch.arange(self._num_negatives, device=store.device))
        uniform = top_bits(draws, 48).double() / 2**48
        rows = torch.searchsorted(self._bounds, (uniform * self._total_chances).long(), right=True) - 1
        is_own = (rows >= 0) & (rows < len(self._bounds) - 1)
        return store.books[self._end_type].group.all_reduce((rows + self._first_end) * is_own)

    def loss(self, head: SimilarityHead, z: Tensor, seeds: ContrastiveSeeds, loss_weights: Tensor) -> Tensor:
        assert seeds.false_negative_mask is not None
        z_seeds, z_ends, z_negatives = z.split([len(seeds), len(seeds), self._num_negatives])
        positive_losses = F.softplus(-(z_seeds * z_ends).sum(1))
        negative_losses = F.softplus((z_seeds @ z_negatives.T).float()) * ~seeds.false_negative_mask
        return ((positive_losses + negative_losses.sum(1)) * loss_weights).sum()

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        return 20 * num_seeds * self._num_negatives  # two masks, and a score with its loss and gradient


def walk_objective(walks: Walks, settings: TrainSettings, group: ProcessGroup, device: torch.device) -> WalkObjective:
    """Returns the objective that --walk-loss names. A collective."""
    if settings.walk_loss == "paper":
        return NegativeSamplingObjective(walks, settings, group, device)
    return WalkObjective(walks, settings.walk_length, group)


def unsupervised_task(worker: Worker, settings: TrainSettings) -> Task:
    """Returns the task of learning from walks along the edges that are not held out. A collective."""
    edge_set = walked_edges(worker.graph, settings)
    view = View(edge_set.dst.type if settings.inductive else None, holds_out=edge_set.relation)
    walks = Walks.on(worker, edge_set, view)
    evaluators = link_evaluators(worker, edge_set, view, walks.out_degrees)
    final = {split: Evaluation(split, evaluator, view) for split, evaluator in evaluators.items()}
    if "val" not in final:
        warn_of_no_validation()
    return Task(
        seeds=walks.starts(worker.group),
        split=Split(training_view=view, evaluation_view=view, validation=final.get("val"), final=[*final.values()]),
        objective=walk_objective(walks, settings, worker.group, worker.device),
        head=SimilarityHead(settings.temperature),
        metric="mrr",
        relation=edge_set.relation,
    )


def walked_edges(graph: Graph, settings: TrainSettings, seed_type: NodeType | None = None) -> EdgeSet:
    """Returns the edge set of a walk's first step. It leads to `seed_type`, or else to the relation's sources."""
    edge_set = graph.predicted(settings.relation, touching=seed_type)
    if edge_set.reverse and edge_set.dst.type != (seed_type or edge_set.src.type):
        return graph.edge_sets[edge_set.reverse]
    return edge_set
