"""Learning without labels: a node's embedding should be near those of the nodes that it meets on short random walks.

The task is validated by link prediction, on edges that are held out from training.

Shapes: B this worker's seeds, G those of all workers, D the embeddings' width.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.graph import EDGE_TYPE, NODE_TYPE
from partitioning.io import InputError, log
from pipeline import kernels
from pipeline.runtime.hashing import below, top_bits
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.loader import RandomKeys
from pipeline.settings import TrainSettings
from pipeline.stores import Seeds, Store, View, Worker
from pipeline.tasks.held_out import link_evaluators
from pipeline.tasks.task import NO_EARLY_STOPPING, Task, choose_metric

_MASKED_LOGIT = -1e4


class RandomWalkTask(Task):
    """Pairs each seed with the end of a walk from it. --walk-loss says what that pair is contrasted with.

    softmax: each seed must pick its own walk's end from the ends of the whole global batch (InfoNCE).

    paper: -log s(z_u . z_v) - sum(log s(-z_u . z_n)), with s the sigmoid, and negatives n drawn by degree^0.75.
    """

    learning_rate = 0.001
    min_spread = 0.02  # a rare class may rightly leave most nodes together, but walks may not

    def __init__(self, degrees: Tensor, settings: TrainSettings, group: ProcessGroup, device: torch.device) -> None:
        """A collective. `degrees` are those of the worker's own nodes, as training sees them."""
        self._settings, self._group, self._first = settings, group, group.position(len(degrees))[0]
        self.seeds = Seeds(NODE_TYPE, degrees.nonzero().flatten() + self._first)
        if settings.walk_loss == "paper":
            # Whole numbers add up alike however the nodes are divided among workers.
            chances = degrees.double().pow(0.75).mul(1024).round().long()
            before, self._all_chances = group.position(int(chances.sum()))
            self._bounds = (F.pad(chances.cumsum(0), (1, 0)) + before).to(device)

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        metric = choose_metric(settings, ["mrr", "roc_auc"], "--objective unsupervised")
        if settings.class_weight:
            raise InputError(
                "--class-weight needs labels to learn from, and the objective is unsupervised. Leave it out."
            )
        view = View(settings.inductive, holds_out=True)
        task = cls(degrees := walk_degrees(worker, view), settings, worker.group, worker.device)
        task.metric, task.training_view, task.evaluation_view = metric, view, view
        task.evaluators = link_evaluators(worker, view, degrees)
        task.epoch_evaluator = task.evaluators.get("val")
        if not task.epoch_evaluator:
            log.warning("There are too few edges to hold any out, so %s", NO_EARLY_STOPPING)
        return task

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Tensor:
        """Returns the seeds, their walks' ends, and for the paper's loss negatives, which all workers draw alike."""
        nodes = [seeds.nodes, walk_ends(store, seeds.nodes, self._settings.walk_length, keys)]
        if self._settings.walk_loss == "paper":
            nodes.append(self._negatives(store, keys))
        return torch.cat(nodes)

    def _negatives(self, store: Store, keys: RandomKeys) -> Tensor:
        """Every worker makes the same draws, and the one whose node a draw has hit tells the others."""
        numbers = torch.arange(self._settings.negatives, device=store.device)
        uniform = top_bits(kernels.on(store.device).mix(keys.negatives + numbers), 48).double() / 2**48
        rows = torch.searchsorted(self._bounds, (uniform * self._all_chances).long(), right=True) - 1
        own = (rows >= 0) & (rows < len(self._bounds) - 1)
        return store.books[NODE_TYPE].group.all_reduce((rows + self._first) * own)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        if self._settings.walk_loss == "softmax":
            loss: Tensor = _SoftmaxOverWorkers.apply(z, loss_weights, self._settings.temperature, self._group)
            return loss
        own, ends, negatives = z.split([len(seeds), len(seeds), self._settings.negatives])
        losses = F.softplus(-(own * ends).sum(1)) + F.softplus((own @ negatives.T).float()).sum(1)
        return (losses * loss_weights).sum()


def walk_degrees(worker: Worker, view: View) -> Tensor:
    """Returns the degrees of the worker's nodes in `view`, and refuses a view that has no edges. A collective."""
    adjacency = worker.load_adjacency(worker.graph.edges, view).slice(worker.books[NODE_TYPE].own_span)
    if not worker.group.total(len(adjacency.indices)):
        raise InputError(
            f"Training sees no edges in {worker.graph.folder}, so there are no walks to learn from. Check the edge "
            "table and --inductive, or give labels and use --objective supervised."
        )
    return adjacency.degrees()


def walk_ends(store: Store, starts: Tensor, longest: int, keys: RandomKeys) -> Tensor:
    """Returns, for each of the seeds `starts`, where a random walk of 1 to `longest` steps ends.

    A walk is drawn hop by hop from the store, so it works wherever the sampler does. One that returns to its start ends
    at the node before. Only a start with no neighbours is paired with itself.
    """
    mix = kernels.on(starts.device).mix
    lengths = 1 + below(mix(starts ^ keys.walk_length), longest)
    here = ends = starts
    for hop, key in enumerate(mix(keys.walk + torch.arange(longest, device=starts.device))):
        block = store.sample(EDGE_TYPE, here, 1, key, assigned=hop == 0)
        here = torch.where((block.counts > 0) & (hop < lengths), block.index[:, 0], here)
        ends = torch.where(here == starts, ends, here)
    return ends


class _SoftmaxOverWorkers(torch.autograd.Function):
    """The cross-entropy of a worker's seeds against every worker's walk ends. `z` is [2B, D]: seeds, then ends.

    An end's gradient comes from the seeds of all workers. It is computed and all-reduced in the forward pass, because
    a CUDA graph can be interrupted for a collective only on the thread that records it, and autograd has its own.
    """

    @staticmethod
    def forward(context: Any, z: Tensor, loss_weights: Tensor, temperature: float, group: ProcessGroup) -> Tensor:
        count = len(loss_weights)
        counts, seeds = group.all_gather_int(count), z[:count]
        own = slice(first := sum(counts[: group.rank]), first + count)
        gathered = z.new_zeros(sum(counts), z.shape[1] + 1)
        gathered[own] = torch.cat([z[count:], loss_weights[:, None]], 1)
        ends, padding = group.all_reduce(gathered)[:, :-1], gathered[:, -1] == 0  # [G, D] and [G]
        logits = (seeds @ ends.T).float().div_(temperature).masked_fill_(padding, _MASKED_LOGIT)  # [B, G]
        log_probabilities = logits.log_softmax(1)
        of_logits = log_probabilities.exp()
        of_logits.diagonal(first).sub_(1)
        of_logits *= loss_weights[:, None] / temperature
        of_seeds, of_ends = (of_logits @ ends).float(), group.all_reduce((of_logits.T @ seeds).float())[own]
        context.save_for_backward(torch.cat([of_seeds, of_ends]))
        return -(log_probabilities.diagonal(first) * loss_weights).sum()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient * context.saved_tensors[0], None, None, None
