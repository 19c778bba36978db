"""Learning without labels: a node's embedding should be near those of the nodes that it meets on short random walks.

The task is validated by link prediction, on edges that are held out from training.

Shapes: B this worker's seeds, G those of all workers, D the embeddings' width.
"""

from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.graph import EDGE_TYPE, ID_HASH, NODE_TYPE
from partitioning.formats.manifest import Scores
from partitioning.io import InputError, log, track
from pipeline import kernels
from pipeline.runtime.hashing import below, random_key, top_bits
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.loader import RandomKeys
from pipeline.settings import TrainSettings
from pipeline.stores import Seeds, Store, View, Worker
from pipeline.tasks.task import NO_EARLY_STOPPING, Task, choose_metric, hidden_nodes

NEGATIVE_POOL = 256  # the nodes among which a held-out edge's source is ranked
_MOST_HELD_OUT = 16_384  # edges that are scored, of both splits together
_MASKED_LOGIT = -1e4


class RandomWalkTask(Task):
    """Pairs each seed with the end of a walk from it. --walk-loss says what that pair is contrasted with.

    softmax: each seed must pick its own walk's end from the ends of the whole global batch (InfoNCE).

    paper: -log s(z_u . z_v) - sum(log s(-z_u . z_n)), with s the sigmoid, and negatives n drawn by degree^0.75.
    """

    learning_rate = 0.001
    min_spread = 0.02  # a rare class may rightly leave most nodes together, but walks may not

    def __init__(self, degrees: Tensor, settings: TrainSettings, group: ProcessGroup, device: torch.device) -> None:
        """`degrees` are those of all nodes, as training sees them."""
        self.seeds = Seeds(NODE_TYPE, degrees.nonzero().flatten())
        self._settings, self._group, self._has_edges = settings, group, (degrees > 0).to(device)
        if settings.walk_loss == "paper":
            self._cumulative = degrees.double().pow(0.75).cumsum(0).to(device)

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        metric = choose_metric(settings, ["mrr", "roc_auc"], "--objective unsupervised")
        if settings.class_weight:
            raise InputError(
                "--class-weight needs labels to learn from, and the objective is unsupervised. Leave it out."
            )
        id_hashes = worker.all_gather_column(worker.graph.nodes, ID_HASH).numpy().astype(np.uint32)
        view = View(hidden_nodes(worker, settings), id_hashes)
        task = cls(degrees := walk_degrees(worker, view), settings, worker.group, worker.device)
        task.metric, task.training_view, task.evaluation_view = metric, view, view
        task.evaluators = _link_evaluators(worker, view, degrees)
        task.epoch_evaluator = task.evaluators.get("val")
        if not task.epoch_evaluator:
            log.warning("There are too few edges to hold any out, so %s", NO_EARLY_STOPPING)
        return task

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Tensor:
        """Returns the seeds, their walks' ends, and for the paper's loss negatives, which all workers draw alike."""
        nodes = [seeds.nodes, walk_ends(store, seeds.nodes, self._settings.walk_length, keys)]
        if self._settings.walk_loss == "paper":
            numbers = torch.arange(self._settings.negatives, device=store.device)
            uniform = top_bits(kernels.on(store.device).mix(keys.negatives + numbers), 48).double() / 2**48
            nodes.append(torch.searchsorted(self._cumulative, uniform * self._cumulative[-1], right=True))
        return torch.cat(nodes)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        loss_weights = loss_weights * self._has_edges[seeds.nodes]
        if self._settings.walk_loss == "softmax":
            loss: Tensor = _SoftmaxOverWorkers.apply(z, loss_weights, self._settings.temperature, self._group)
            return loss
        own, ends, negatives = z.split([len(seeds), len(seeds), self._settings.negatives])
        losses = F.softplus(-(own * ends).sum(1)) + F.softplus((own @ negatives.T).float()).sum(1)
        return (losses * loss_weights).sum()


def walk_degrees(worker: Worker, view: View) -> Tensor:
    """Returns every node's degree in `view`, and refuses a view that has no edges to walk on. A collective."""
    adjacency = worker.load_adjacency(worker.graph.edges, view).slice(worker.books[NODE_TYPE].own_span)
    degrees = worker.group.all_gather(adjacency.degrees().int())
    if not degrees.any():
        raise InputError(
            f"Training sees no edges in {worker.graph.folder}, so there are no walks to learn from. Check the edge "
            "table and --inductive, or give labels and use --objective supervised."
        )
    return degrees


def walk_ends(store: Store, starts: Tensor, longest: int, keys: RandomKeys) -> Tensor:
    """Returns, for each start, where a random walk of 1 to `longest` steps ends.

    A walk is drawn hop by hop from the store, so it works wherever the sampler does. One that returns to its start ends
    at the node before. Only a start with no neighbours is paired with itself.
    """
    mix = kernels.on(starts.device).mix
    lengths = 1 + below(mix(starts ^ keys.walk_length), longest)
    here = ends = starts
    for hop, key in enumerate(mix(keys.walk + torch.arange(longest, device=starts.device))):
        block = store.sample(EDGE_TYPE, here, 1, key)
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


class LinkEvaluator:
    """Link prediction: ranks the source of each held-out edge among random nodes, by dot product with its destination.

    The same ranking by degree alone is reported as a baseline.
    """

    def __init__(self, edges: np.ndarray, pool: np.ndarray, degrees: Tensor) -> None:
        """`edges` are rows of (dst, src), `pool` has the random nodes, and `degrees` are those that training sees."""
        nodes, rows = np.unique(np.concatenate([edges.ravel(), pool]), return_inverse=True)
        self.nodes = torch.from_numpy(nodes)
        (self._dst, self._src), self._pool = rows[: edges.size].reshape(-1, 2).T, rows[edges.size :]
        self._is_negative = (self._pool != self._dst[:, None]) & (self._pool != self._src[:, None])
        self._degrees = degrees[self.nodes].numpy()

    def outputs(self, head: nn.Module | None, z: Tensor, nodes: Tensor) -> Tensor:
        return z.float()

    def score(self, outputs: np.ndarray) -> Scores:
        z = outputs.astype(np.float64)
        positive, negative = (z[self._dst] * z[self._src]).sum(1), z[self._dst] @ z[self._pool].T
        by_degree = self._rank(self._degrees[self._src], self._degrees[self._pool][None])
        loss = np.log1p((np.exp(negative - positive[:, None]) * self._is_negative).sum(1)).mean()
        return {
            **self._rank(positive.round(9), negative.round(9)),  # so that equal embeddings tie
            **{f"degree_{name}": value for name, value in by_degree.items()},
            "loss": float(loss),
        }

    def _rank(self, positive: np.ndarray, negative: np.ndarray) -> Scores:
        ahead = ((np.sign(negative - positive[:, None]) + 1) / 2 * self._is_negative).sum(1)  # a tie counts half
        return {
            "roc_auc": float(1 - np.mean(ahead / self._is_negative.sum(1).clip(min=1))),
            "mrr": float(np.mean(1 / (1 + ahead))),
        }


def _link_evaluators(worker: Worker, view: View, degrees: Tensor) -> dict[str, LinkEvaluator]:
    """Splits a sample of the held-out edges into validation and test halves, by their hashes. A collective."""
    limit = np.uint64(min(_MOST_HELD_OUT / int(degrees.sum()), 0.5) * 2**64)
    found = [np.empty((0, 3), np.int64)]
    for shard in track(shards := worker.own_shards(worker.graph.nodes), "hold out edges", len(shards)):
        for edges in map(view.held_out_edges, worker.graph.edges.read(shard)):
            hashes = view.pair_hashes(edges)
            found.append(np.stack([edges.dst, edges.src, (hashes % 2).astype(np.int64)], 1)[hashes < limit])
    held = worker.group.all_gather(torch.from_numpy(np.concatenate(found))).numpy()
    linked = degrees.nonzero().flatten().numpy()
    pool = np.random.default_rng(random_key("pool")).choice(linked, min(NEGATIVE_POOL, len(linked)), replace=False)
    halves = {name: held[held[:, 2] == half, :2] for half, name in enumerate(["val", "test"])}
    return {name: LinkEvaluator(edges, pool, degrees) for name, edges in halves.items() if len(edges)}
