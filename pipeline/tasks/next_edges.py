"""Scores timed link prediction as its papers do: each held-out edge against one random destination, at its own time.

A bounded sample of the edges is scored, so every worker may hold all of it.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import SPLITS, TIE, TIME, Edges, EdgeSet, NodeSet
from partitioning.formats.manifest import Scores
from pipeline.heads.similarity import SimilarityHead
from pipeline.runtime.hashing import below, mix
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import HOST, Seeds, View, Worker
from pipeline.stores.edge_splits import edge_splits
from pipeline.stores.view import WHOLE_GRAPH
from pipeline.tasks.evaluator import Computed, Evaluator
from pipeline.tasks.negatives import NodePool
from pipeline.tasks.subsets import NumberedSeeds

NEXT_EDGE_METRICS = ("average_precision", "roc_auc")
_MOST_EDGES = 16_384  # of one split


class Events(NamedTuple):
    """Some timed edges, the same on every worker."""

    src: Tensor
    dst: Tensor
    times: Tensor
    tree_keys: Tensor


class NextEdgeEvaluator(Evaluator):
    """The average precision and ROC AUC with which cosines tell some edges from as many with a random destination."""

    def __init__(self, worker: Worker, edge_set: EdgeSet, head: SimilarityHead, events: Events, pool: NodePool) -> None:
        """A collective."""
        numbers = torch.arange(len(events.src))

        def own(node_set: NodeSet, nodes: Tensor) -> Seeds:
            seeds = NumberedSeeds(node_set.type, nodes, times=events.times, tree_keys=events.tree_keys, numbers=numbers)
            return seeds[worker.books[node_set.type].owners(nodes) == worker.group.rank]

        negatives = pool.take(below(mix(events.tree_keys), pool.size))
        self._lists = [own(edge_set.src, events.src), own(edge_set.dst, events.dst), own(edge_set.dst, negatives)]
        self._head = head

    def seed_lists(self) -> list[Seeds]:
        return self._lists

    def score(self, computed: list[Computed], group: ProcessGroup) -> Scores:
        embeddings = []
        for seeds, z in computed:
            assert isinstance(seeds, NumberedSeeds)
            embeddings.append(seeds.gather_in_order(z, group).double())
        z_src, z_dst, z_negatives = embeddings
        cosines = torch.cat([self._head(z_src, z_dst), self._head(z_src, z_negatives)])
        is_edge = np.repeat([True, False], len(z_src))
        scores = self._head.metrics(cosines.numpy().round(6), is_edge)  # rounded, so that equal embeddings tie
        return {name: scores[name] for name in NEXT_EDGE_METRICS}


def held_out_events(worker: Worker, edge_set: EdgeSet, view: View) -> tuple[dict[str, Events], dict[str, float]]:
    """Returns a sample of the validation edges and of the test edges, and when each split starts. A collective."""
    group = worker.group
    samples = {split: edge_set.empty() for split in ("val", "test")}
    starts = dict.fromkeys(samples, math.inf)
    for edges, splits, _, _ in edge_splits(view, edge_set, worker.books):
        for split, sample in samples.items():
            held_out = edges.where(splits == SPLITS[split])
            starts[split] = min(starts[split], float(held_out.edata[TIME].min(initial=math.inf)))
            joined = Edges.joined([sample, held_out])
            samples[split] = joined.where(_lowest_hashes(joined.dst, joined.edata[TIE]))
    events = {}
    for split, sample in samples.items():
        own_columns = sample.src, sample.dst, sample.edata[TIME], sample.edata[TIE]
        src, dst, times, keys = (group.all_gather(torch.tensor(column)) for column in own_columns)
        chosen = torch.from_numpy(_lowest_hashes(dst.numpy(), keys.numpy()))
        if len(chosen):
            events[split] = Events(src[chosen].long(), dst[chosen].long(), times[chosen], keys[chosen])
    return events, {split: min(group.all_gather_object(starts[split])) for split in events}


def _lowest_hashes(dst: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Returns the places of the edges with the lowest hashes, which are a sample that no partitioning changes."""
    return np.lexsort((dst, hashes))[:_MOST_EDGES]


def next_edge_evaluators(
    worker: Worker, edge_set: EdgeSet, head: SimilarityHead, events: dict[str, Events], starts: dict[str, float]
) -> dict[str, NextEdgeEvaluator]:
    """Returns an evaluator for each split. Validation draws no node that first appears in the test. A collective."""
    views = {"val": WHOLE_GRAPH, "test": WHOLE_GRAPH}
    if starts.get("val", math.inf) < starts.get("test", -math.inf):
        views["val"] = replace(WHOLE_GRAPH, before=starts["test"])
    evaluators = {}
    for split, split_events in events.items():
        pool = NodePool(worker, edge_set.dst, views[split], HOST)
        evaluators[split] = NextEdgeEvaluator(worker, edge_set, head, split_events, pool)
    return evaluators
