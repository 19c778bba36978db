"""Link prediction on held-out edges. A bounded sample of them is scored, so every worker may hold all of it."""

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.graph import NODE_TYPE
from partitioning.formats.manifest import Scores
from pipeline.runtime.hashing import random_key
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import PartitionBook, Seeds, View, Worker
from pipeline.tasks.task import own_seeds, take_at

NEGATIVE_POOL = 256  # the nodes among which a held-out edge's source is ranked
_MOST_HELD_OUT = 16_384  # edges that are scored, of both splits together


class LinkEvaluator:
    """Link prediction: ranks the source of each held-out edge among random nodes, by dot product with its destination.

    The same ranking by degree alone is reported as a baseline.
    """

    def __init__(self, edges: np.ndarray, pool: np.ndarray, degrees: Tensor, book: PartitionBook) -> None:
        """A collective. `edges` are rows of (dst, src), and `pool` has the random nodes.

        `degrees` are those of the worker's own nodes, as training sees them.
        """
        nodes, rows = np.unique(np.concatenate([edges.ravel(), pool]), return_inverse=True)
        self.seeds = own_seeds(torch.from_numpy(nodes), book.own_span)
        (self._dst, self._src), self._pool = rows[: edges.size].reshape(-1, 2).T, rows[edges.size :]
        self._is_negative = (self._pool != self._dst[:, None]) & (self._pool != self._src[:, None])
        self._degrees = book.fetch(degrees, torch.from_numpy(nodes)).numpy()

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        return z.float()

    def score(self, outputs: Tensor, seeds: Seeds, group: ProcessGroup) -> Scores:
        z = group.all_gather(outputs)[group.all_gather(seeds.nodes).argsort()].double().numpy()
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


def link_evaluators(worker: Worker, view: View, degrees: Tensor) -> dict[str, LinkEvaluator]:
    """Splits a sample of the held-out edges into validation and test halves, by their hashes. A collective."""
    group, book, graph = worker.group, worker.books[NODE_TYPE], worker.graph
    limit = np.uint64(min(_MOST_HELD_OUT / group.total(int(degrees.sum())), 0.5) * 2**64)
    found = [np.empty((0, 3), np.int64)]
    for edges, _, held_out, hashes in view.judge_edges(graph.edges, worker.own_shards(graph.nodes), book):
        chosen = held_out & (hashes < limit)
        found.append(np.stack([edges.dst[chosen], edges.src[chosen], (hashes[chosen] % 2).astype(np.int64)], 1))
    held = group.all_gather(torch.from_numpy(np.concatenate(found))).numpy()

    def draw(linked: int) -> Tensor:
        random = np.random.default_rng(random_key("pool"))
        return torch.from_numpy(np.sort(random.choice(linked, min(NEGATIVE_POOL, linked), replace=False)))

    pool = group.all_gather(take_at(degrees.nonzero().flatten() + book.own_span.start, draw, group)).numpy()
    halves = {name: held[held[:, 2] == half, :2] for half, name in enumerate(["val", "test"])}
    return {name: LinkEvaluator(edges, pool, degrees, book) for name, edges in halves.items() if len(edges)}
