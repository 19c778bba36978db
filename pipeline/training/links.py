"""Validation without labels: do the embeddings find edges that training never saw?

The source of each held-out edge is ranked among a pool of random nodes, by its dot product with the destination.
"""

import numpy as np
import torch
from torch import Tensor

from partitioning.progress import track
from pipeline.hashing import key_of
from pipeline.model.sage import Sage
from pipeline.stores.view import View
from pipeline.training.scores import Scores
from pipeline.worker import Worker

POOL = 256
_MOST_EDGES = 16_384  # of both splits together


class LinkJudge:
    def __init__(self, edges: np.ndarray, pool: np.ndarray, degrees: Tensor) -> None:
        """`edges` are rows of (dst, src), and `degrees` those that training sees."""
        nodes, places = np.unique(np.concatenate([edges.ravel(), pool]), return_inverse=True)
        self.nodes = torch.from_numpy(nodes)
        (self._dst, self._src), self._pool = places[: edges.size].reshape(-1, 2).T, places[edges.size :]
        self._rivals = (self._pool != self._dst[:, None]) & (self._pool != self._src[:, None])
        self._degrees = degrees[self.nodes].numpy()

    def observe(self, network: Sage, z: Tensor, nodes: Tensor) -> Tensor:
        return z.float()

    def score(self, observed: np.ndarray) -> Scores:
        z = observed.astype(np.float64)
        true, others = (z[self._dst] * z[self._src]).sum(1), z[self._dst] @ z[self._pool].T
        by_degree = self._ranks(self._degrees[self._src], self._degrees[self._pool][None])
        loss = np.log1p((np.exp(others - true[:, None]) * self._rivals).sum(1)).mean()
        return {
            **self._ranks(true.round(9), others.round(9)),  # so that equal embeddings tie
            **{f"degree_{name}": value for name, value in by_degree.items()},
            "loss": float(loss),
        }

    def _ranks(self, true: np.ndarray, others: np.ndarray) -> Scores:
        ahead = ((np.sign(others - true[:, None]) + 1) / 2 * self._rivals).sum(1)  # a tie counts half
        return {
            "roc_auc": float(1 - np.mean(ahead / self._rivals.sum(1).clip(min=1))),
            "mrr": float(np.mean(1 / (1 + ahead))),
        }


def link_judges(worker: Worker, view: View, degrees: Tensor) -> dict[str, LinkJudge]:
    """A collective: judges of the validation and test halves of the held-out edges, where there are any."""
    below = np.uint64(min(_MOST_EDGES / int(degrees.sum()), 0.5) * 2**64)
    found = [np.empty((0, 3), np.int64)]
    for shard in track(worker.shards, "hold out edges", len(worker.shards)):
        for edges in map(view.held_out_edges, worker.graph.read_edges(shard)):
            hashes = view.pair_hashes(edges)
            found.append(np.stack([edges.dst, edges.src, (hashes % 2).astype(np.int64)], 1)[hashes < below])
    held = worker.group.concat(torch.from_numpy(np.concatenate(found))).numpy()
    linked = degrees.nonzero().flatten().numpy()
    pool = np.random.default_rng(key_of("pool")).choice(linked, min(POOL, len(linked)), replace=False)
    halves = {name: held[held[:, 2] == half, :2] for half, name in enumerate(["val", "test"])}
    return {name: LinkJudge(edges, pool, degrees) for name, edges in halves.items() if len(edges)}
