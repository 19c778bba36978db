"""Validates the walks on held-out edges. A bounded sample of them is scored, so every worker may hold all of it."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.graph import SPLITS, TEST, VAL, EdgeSet
from partitioning.formats.manifest import Scores
from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.hashing import random_key
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import PartitionBook, Seeds, View, Worker
from pipeline.stores.edge_splits import edge_splits
from pipeline.tasks.repeated_relations import refuse_repeated_relations
from pipeline.tasks.task import own_seeds, take_at

NEGATIVE_POOL = 256  # the nodes among which a held-out edge's source is ranked
_MOST_HELD_OUT = 16_384  # edges that are scored, of both splits together


class LinkEvaluator:
    """Link prediction: ranks the source of each held-out edge among random nodes, by dot product with its destination.

    The same ranking by degree alone is reported as a baseline.
    """

    def __init__(
        self,
        edges: np.ndarray,
        pool: np.ndarray,
        degrees: Tensor,
        edge_type: EdgeType,
        books: Mapping[NodeType, PartitionBook],
    ) -> None:
        """A collective. `edges` are rows of (dst, src), and `pool` has the random nodes, of the sources' type.

        `degrees` are the out-degrees of the worker's own nodes of that type, as training sees them.
        """
        (src_type, _, dst_type), (dst, src) = edge_type, edges.T
        destinations, self._dst = np.unique(dst, return_inverse=True)
        sources, rows = np.unique(np.concatenate([src, pool]), return_inverse=True)
        lists = [(dst_type, destinations), (src_type, sources)]
        self.seeds = [own_seeds(name, torch.from_numpy(nodes), books[name].own_span) for name, nodes in lists]
        self._src, self._pool = rows[: len(src)], rows[len(src) :]
        self._is_negative = (pool != src[:, None]) & ((pool != dst[:, None]) | (src_type != dst_type))
        self._degrees = books[src_type].fetch(degrees, torch.from_numpy(sources)).numpy()

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        return z.float()

    def score(self, done: list[Seeds], group: ProcessGroup) -> Scores:
        of_dst, of_src = (
            group.all_gather(each.data["outputs"])[group.all_gather(each.nodes).argsort()].double().numpy()
            for each in done
        )
        positive, negative = (of_dst[self._dst] * of_src[self._src]).sum(1), of_dst[self._dst] @ of_src[self._pool].T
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


def link_evaluators(worker: Worker, edge_set: EdgeSet, view: View, degrees: Tensor) -> dict[str, LinkEvaluator]:
    """Takes a sample of the held-out edges, by their hashes. `degrees` are the sources' out-degrees. A collective."""
    refuse_repeated_relations(worker.graph, worker.graph.predicted(edge_set.relation))
    group, first = worker.group, worker.books[edge_set.src.type].own_span.start
    marked = sum((edge_set.split or {}).get(name, 0) for name in ("val", "test"))
    # Edges that are held out by id have the lowest hashes already.
    limit = np.uint64(min(_MOST_HELD_OUT / (marked or group.total(int(degrees.sum()))), 0.999999) * 2**64)
    found = [np.empty((0, 3), np.int64)]
    for edges, split, hashes, _ in edge_splits(view, edge_set, worker.books):
        chosen = np.isin(split, [VAL, TEST]) & (hashes < limit)
        found.append(np.stack([edges.dst[chosen], edges.src[chosen], split[chosen]], 1))
    held = group.all_gather(torch.from_numpy(np.concatenate(found))).numpy()

    def draw(linked: int) -> Tensor:
        random = np.random.default_rng(random_key("pool"))
        return torch.from_numpy(np.sort(random.choice(linked, min(NEGATIVE_POOL, linked), replace=False)))

    pool = group.all_gather(take_at(degrees.nonzero().flatten() + first, draw, group)).numpy()
    halves = {name: held[held[:, 2] == SPLITS[name], :2] for name in ("val", "test")}
    return {
        name: LinkEvaluator(edges, pool, degrees, edge_set.type, worker.books)
        for name, edges in halves.items()
        if len(edges)
    }
