"""Learning without labels: a node's embedding should be near those of the nodes that it meets on short random walks.

The task is validated by link prediction, on edges that are held out from training.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.graph import EdgeSet, Graph
from partitioning.formats.types import EdgeType, NodeType
from partitioning.io import InputError, log
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.runtime.hashing import below, top_bits
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.loader import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store
from pipeline.stores.view import View
from pipeline.stores.worker import Worker
from pipeline.tasks.contrastive import false_negatives, in_batch_bytes, in_batch_mask, in_batch_softmax
from pipeline.tasks.held_out import link_evaluators
from pipeline.tasks.task import NO_EARLY_STOPPING, Task, choose_metric, refuse_class_weight


class Walks(NamedTuple):
    """The edges that walks follow, as training sees them. Between two types, a walk goes back and forth."""

    edge_types: tuple[EdgeType, ...]  # of the first step, which leads to the seeds' type, and of any reverse
    degrees: Tensor  # in the first, of the worker's own nodes of the seeds' type
    out_degrees: Tensor  # and of its own nodes of the ends' type

    @classmethod
    def on(cls, worker: Worker, edge_set: EdgeSet, view: View) -> "Walks":
        """Refuses a view that has no edges. A collective."""
        degrees = worker.edges.own(edge_set, view).degrees()
        if not worker.group.total(int(degrees.sum())):
            raise InputError(
                f"Training sees no edges in {worker.graph.folder}, so there are no walks to learn from. Check the edge "
                "table and --inductive, or give labels and use --objective supervised."
            )
        return cls(edge_set.both_directions, degrees, worker.edges.out_degrees(edge_set, view))


class RandomWalkTask(Task):
    """Pairs each seed with the end of a walk from it. --walk-loss says what that pair is contrasted with.

    softmax: each seed must pick its own walk's end from the ends of the whole global batch (InfoNCE).

    paper: -log s(z_u . z_v) - sum(log s(-z_u . z_n)), with s the sigmoid, and negatives n drawn by degree^0.75.

    In both, a seed's neighbours are no negatives, and an edge between a seed and its end is hidden from the two.
    """

    learning_rate = 0.001
    min_spread = 0.02  # a rare class may rightly leave most nodes together, but walks may not

    def __init__(self, walks: Walks, settings: TrainSettings, group: ProcessGroup, device: torch.device) -> None:
        """A collective."""
        self._settings, self._group, self._edge_types = settings, group, walks.edge_types
        self._end_type, _, seed_type = walks.edge_types[0]
        self.seeds = Seeds(seed_type, walks.degrees.nonzero().flatten() + group.position(len(walks.degrees))[0])
        if settings.walk_loss == "paper":
            # Whole numbers add up alike however the nodes are divided among workers.
            chances = walks.out_degrees.double().pow(0.75).mul(1024).round().long()
            before, self._all_chances = group.position(int(chances.sum()))
            self._first_end = group.position(len(chances))[0]
            self._bounds = (F.pad(chances.cumsum(0), (1, 0)) + before).to(device)

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        metric, edge_set = (
            choose_metric(settings, ["mrr", "roc_auc"], "--objective unsupervised"),
            walked_edges(worker.graph, settings),
        )
        refuse_class_weight(settings, "unsupervised")
        view = View(edge_set.dst.type if settings.inductive else None, holds_out=edge_set.relation)
        task = cls(walks := Walks.on(worker, edge_set, view), settings, worker.group, worker.device)
        task.metric, task.training_view, task.evaluation_view, task.relation = metric, view, view, edge_set.relation
        task.evaluators = link_evaluators(worker, edge_set, view, walks.out_degrees)
        task.epoch_evaluator = task.evaluators.get("val")
        if not task.epoch_evaluator:
            log.warning("There are too few edges to hold any out, so %s", NO_EARLY_STOPPING)
        return task

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Query:
        """Returns the seeds, their walks' ends, and for the paper's loss negatives, which all workers draw alike."""
        starts, one_type, group = seeds.nodes, self._end_type == seeds.node_type, store.books[self._end_type].group
        ends = walk_ends(store, self._edge_types[: 1 if one_type else 2], starts, self._settings.walk_length, keys)
        edges, neighbours = torch.stack([ends, starts], 1), store.samplers[self._edge_types[0]].adjacency
        others = Seeds(self._end_type, ends, excluded_edges=edges)
        if self._settings.walk_loss == "paper":
            mask = false_negatives(neighbours, starts, negatives := self._negatives(store, keys), one_type)
            others = Seeds(
                self._end_type,
                torch.cat([ends, negatives]),
                excluded_edges=F.pad(edges, (0, 0, 0, len(negatives)), value=-1),
            )
        else:
            mask = in_batch_mask(neighbours, starts, ends, one_type, group)
        first = Seeds(seeds.node_type, starts, excluded_edges=edges)
        with_mask = replace(seeds, data=seeds.data | {"no negatives": mask})
        return Query((first, others), exclude=self._edge_types, seeds=with_mask)

    def _negatives(self, store: Store, keys: RandomKeys) -> Tensor:
        """Every worker makes the same draws, and the one whose node a draw has hit tells the others."""
        numbers, book = torch.arange(self._settings.negatives, device=store.device), store.books[self._end_type]
        uniform = top_bits(kernels.on(store.device).mix(keys.negatives + numbers), 48).double() / 2**48
        rows = torch.searchsorted(self._bounds, (uniform * self._all_chances).long(), right=True) - 1
        own = (rows >= 0) & (rows < len(self._bounds) - 1)
        return book.group.all_reduce((rows + self._first_end) * own)

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        if self._settings.walk_loss == "softmax":
            return in_batch_bytes(num_seeds, batch_size)
        return 20 * num_seeds * self._settings.negatives  # two masks, and a score with its loss and gradient

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        mask = seeds.data["no negatives"]
        if self._settings.walk_loss == "softmax":
            return in_batch_softmax(z, loss_weights, mask, None, self._settings.temperature, self._group)
        own, ends, negatives = z.split([len(seeds), len(seeds), self._settings.negatives])
        losses = F.softplus(-(own * ends).sum(1)) + (F.softplus((own @ negatives.T).float()) * ~mask).sum(1)
        return (losses * loss_weights).sum()


def walked_edges(graph: Graph, settings: TrainSettings, seed_type: NodeType | None = None) -> EdgeSet:
    """Returns the edge set of a walk's first step. It leads to `seed_type`, or else to the relation's sources."""
    edge_set = graph.predicted(settings.relation, touching=seed_type)
    if edge_set.timed:
        raise InputError(
            f"A random walk would go back and forth in time along {edge_set.relation}. Use --objective link, or "
            "partition without --time-column."
        )
    if edge_set.reverse and edge_set.dst.type != (seed_type or edge_set.src.type):
        return graph.edge_sets[edge_set.reverse]
    return edge_set


def walk_ends(store: Store, edge_types: tuple[EdgeType, ...], starts: Tensor, longest: int, keys: RandomKeys) -> Tensor:
    """Returns, for each of the seeds `starts`, where a random walk of 1 to `longest` steps ends.

    A walk is drawn hop by hop from the store, so it works wherever the sampler does. One that returns to its start ends
    at the node before, and so does one between two types that returns to its start's type. A start with no neighbours
    is paired with itself, or between two types with node 0.
    """
    store, mix, one_type = store.for_walks(), kernels.on(starts.device).mix, len(edge_types) == 1
    lengths = 1 + below(mix(starts ^ keys.walk_length), longest)
    here, ends, going = starts, starts * one_type, lengths > 0
    for hop, key in enumerate(mix(keys.walk + torch.arange(longest, device=starts.device))):
        block = store.sample(edge_types[hop % len(edge_types)], here, 1, key, assigned=hop == 0)
        here, going = block.index[:, 0], going & (block.counts > 0) & (hop < lengths)
        if one_type or hop % 2 == 0:
            ends = torch.where(going & (here != starts) if one_type else going, here, ends)
    return ends
