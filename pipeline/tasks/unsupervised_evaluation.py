"""Evaluates the unsupervised objective by link prediction on held-out edges.

A bounded sample of them is scored, so every worker may hold all of it.

Shapes: E the scored edges, P the nodes of the pool.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import SPLITS, TEST, VAL, EdgeSet
from partitioning.formats.manifest import Scores
from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.hashing import random_key
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import PartitionBook, Seeds, View, Worker
from pipeline.stores.edge_splits import edge_splits
from pipeline.tasks.evaluator import Computed, Evaluator
from pipeline.tasks.repeated_relations import refuse_repeated_relations
from pipeline.tasks.subsets import own_seeds, take_at

NEGATIVE_POOL = 256  # the nodes among which a held-out edge's source is ranked
_MOST_HELD_OUT = 16_384  # edges that are scored, of both splits together


class LinkEvaluator(Evaluator):
    """Link prediction: ranks the source of each held-out edge among random nodes, by dot product with its destination.

    The same ranking by degree alone is reported as a baseline. Making one is a collective.

    Args:
        edges: [E, 2], rows of (dst, src).
        pool: [P], the random nodes, of the sources' type.
        degrees: The out-degrees of the worker's own nodes of that type, as training sees them.
        edge_type: The type of the held-out edges.
        books: Which worker owns which nodes.
    """

    def __init__(
        self,
        edges: np.ndarray,
        pool: np.ndarray,
        degrees: Tensor,
        edge_type: EdgeType,
        books: Mapping[NodeType, PartitionBook],
    ) -> None:
        src_type, _, dst_type = edge_type
        dst, src = edges.T
        self._destinations = dst
        destinations, self._dst_rows = np.unique(dst, return_inverse=True)
        sources, rows = np.unique(np.concatenate([src, pool]), return_inverse=True)
        self._src_rows = rows[: len(src)]
        self._pool_rows = rows[len(src) :]
        self._lists = [
            own_seeds(dst_type, torch.from_numpy(destinations), books[dst_type].own_span),
            own_seeds(src_type, torch.from_numpy(sources), books[src_type].own_span),
        ]
        self._is_negative = pool != src[:, None]  # [E, P]
        if src_type == dst_type:
            self._is_negative &= pool != dst[:, None]
        self._degrees = books[src_type].fetch(degrees, torch.from_numpy(sources)).numpy()

    def seed_lists(self) -> list[Seeds]:
        return self._lists

    def score(self, computed: list[Computed], group: ProcessGroup) -> Scores:
        positive, negative = self._similarities(computed, group)
        scores = self._rank(self._ahead(positive, negative))
        by_degree = self._rank(self._ahead_by_degree())
        scores |= {f"degree_{name}": value for name, value in by_degree.items()}
        losses = np.log1p((np.exp(negative - positive[:, None]) * self._is_negative).sum(1))
        return scores | {"loss": float(losses.mean())}

    def gains_over_degree(self, computed: list[Computed], group: ProcessGroup) -> tuple[np.ndarray, np.ndarray]:
        """Returns each edge's destination, and [E, P] whose mean is the ROC AUC less that by degree. A collective."""
        gains = self._ahead_by_degree() - self._ahead(*self._similarities(computed, group))
        share_of_negatives = self._is_negative.mean(1, keepdims=True)
        return self._destinations, gains / share_of_negatives.clip(min=1 / gains.shape[1])

    def _similarities(self, computed: list[Computed], group: ProcessGroup) -> tuple[np.ndarray, np.ndarray]:
        """Returns each destination's dot product with its source [E], and with the pool [E, P]."""
        z_destinations, z_sources = (_sorted_by_node(part, group) for part in computed)
        z_dst = z_destinations[self._dst_rows]
        positive = (z_dst * z_sources[self._src_rows]).sum(1)
        negative = z_dst @ z_sources[self._pool_rows].T
        return positive.round(9), negative.round(9)  # rounded, so that equal embeddings tie

    def _ahead(self, positive: np.ndarray, negative: np.ndarray) -> np.ndarray:
        """Returns [E, P]: 1 where a node of the pool is ranked ahead of the edge's source, and a half for a tie."""
        is_ahead: np.ndarray = (np.sign(negative - positive[:, None]) + 1) / 2 * self._is_negative
        return is_ahead

    def _ahead_by_degree(self) -> np.ndarray:
        return self._ahead(self._degrees[self._src_rows], self._degrees[self._pool_rows][None])

    def _rank(self, is_ahead: np.ndarray) -> Scores:
        ahead = is_ahead.sum(1)
        return {
            "roc_auc": float(1 - np.mean(ahead / self._is_negative.sum(1).clip(min=1))),
            "mrr": float(np.mean(1 / (1 + ahead))),
        }


def _sorted_by_node(computed: Computed, group: ProcessGroup) -> np.ndarray:
    """Returns all workers' embeddings of one list. A collective."""
    order = group.all_gather(computed.seeds.nodes).argsort()
    return group.all_gather(computed.outputs)[order].double().numpy()


def link_evaluators(worker: Worker, edge_set: EdgeSet, view: View, degrees: Tensor) -> dict[str, LinkEvaluator]:
    """Takes a sample of the held-out edges, by their hashes. `degrees` are the sources' out-degrees. A collective."""
    refuse_repeated_relations(worker.graph, worker.graph.predicted(edge_set.relation))
    group = worker.group
    num_marked = sum((edge_set.split or {}).get(split, 0) for split in ("val", "test"))
    # Edges that are held out by id have the lowest hashes already, so their share is one of all edges.
    share = _MOST_HELD_OUT / (num_marked or group.total(int(degrees.sum())))
    hash_limit = np.uint64(min(share, 0.999999) * 2**64)
    found = [np.empty((0, 3), np.int64)]
    for edges, splits, hashes, _ in edge_splits(view, edge_set, worker.books):
        chosen = np.isin(splits, [VAL, TEST]) & (hashes < hash_limit)
        found.append(np.stack([edges.dst[chosen], edges.src[chosen], splits[chosen]], 1))
    held_out = group.all_gather(torch.from_numpy(np.concatenate(found))).numpy()
    linked_sources = degrees.nonzero().flatten() + worker.books[edge_set.src.type].own_span.start
    pool = group.all_gather(take_at(linked_sources, _draw_pool, group)).numpy()
    evaluators = {}
    for split in ("val", "test"):
        pairs = held_out[held_out[:, 2] == SPLITS[split], :2]
        if len(pairs):
            evaluators[split] = LinkEvaluator(pairs, pool, degrees, edge_set.type, worker.books)
    return evaluators


def _draw_pool(num_nodes: int) -> Tensor:
    random = np.random.default_rng(random_key("pool"))
    return torch.from_numpy(np.sort(random.choice(num_nodes, min(NEGATIVE_POOL, num_nodes), replace=False)))
