"""Scores timed link prediction as its papers do: each held-out edge against one random destination, at its own time.

A bounded sample of the edges is scored, so every worker may hold all of it.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.graph import SPLITS, TIE, TIME, Edges, EdgeSet, NodeSet
from partitioning.formats.manifest import Scores
from pipeline.runtime.hashing import below, mix
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import HOST, PartitionBook, Seeds, View, Worker
from pipeline.stores.edge_splits import edge_splits
from pipeline.stores.view import WHOLE_GRAPH
from pipeline.tasks.metrics import classification_scores

_MOST_EDGES = 16_384  # of one split


class NodePool:
    """The nodes of one type that have an edge in a view, numbered from 0. Negatives are drawn from them."""

    def __init__(self, worker: Worker, node_set: NodeSet, view: View, device: torch.device) -> None:
        """A collective."""
        book = worker.books[node_set.type]
        own = worker.edges.has_edges(node_set, view).nonzero().flatten() + book.own_span.start
        offsets = [0, *itertools.accumulate(worker.group.all_gather_int(len(own)))]
        spans, self.size = list(itertools.starmap(range, itertools.pairwise(offsets))), offsets[-1]
        self._book = PartitionBook(spans, book.group) if worker.partitioned else None
        self._nodes = (own if worker.partitioned else worker.group.all_gather(own)).to(device)

    def take(self, numbers: Tensor) -> Tensor:
        """Returns the nodes that have some numbers. A collective."""
        flat = numbers.flatten()
        return (self._book.fetch(self._nodes, flat) if self._book else self._nodes[flat]).view_as(numbers)


class NextEdgeEvaluator:
    """The average precision and ROC AUC with which cosines tell some edges from as many with a random destination."""

    def __init__(self, worker: Worker, edge_set: EdgeSet, events: Seeds, pool: NodePool) -> None:
        """A collective. `events` are the sources of all scored edges, with their "dst", times and keys."""
        assert events.tree_keys is not None
        dst = events.data["dst"]
        numbered = replace(events, data={"number": torch.arange(len(events))})
        ends = [
            (edge_set.src, events.nodes),
            (edge_set.dst, dst),
            (edge_set.dst, pool.take(below(mix(events.tree_keys), pool.size))),
        ]
        self.seeds = [
            replace(numbered, node_type=each.type, nodes=nodes)[
                worker.books[each.type].owners(nodes) == worker.group.rank
            ]
            for each, nodes in ends
        ]

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        return z.float()

    def score(self, done: list[Seeds], group: ProcessGroup) -> Scores:
        of_src, *others = (
            group.all_gather(each.data["outputs"])[group.all_gather(each.data["number"]).argsort()] for each in done
        )
        cosines = torch.cat([(of_src.double() * each).sum(1) for each in others]).numpy().round(6)  # so that equals tie
        truth = np.repeat([1, 0], len(of_src))
        scores = classification_scores(truth, truth, 1, cosines)
        return {name: scores[name] for name in ("average_precision", "roc_auc")}


def held_out_events(worker: Worker, edge_set: EdgeSet, view: View) -> tuple[dict[str, Seeds], dict[str, float]]:
    """Returns a sample of the validation edges and of the test edges, and when each split starts. A collective."""
    found = {name: [edge_set.empty()] for name in ("val", "test")}
    starts, group = dict.fromkeys(found, math.inf), worker.group
    for edges, split, _, _ in edge_splits(view, edge_set, worker.books):
        for name, held in ((name, edges.where(split == SPLITS[name])) for name in found):
            starts[name] = min(starts[name], float(held.edata[TIME].min(initial=math.inf)))
            found[name] = [_lowest(Edges.joined([*found[name], held]))]
    events = {}
    for name, (own,) in found.items():
        columns = (
            group.all_gather(torch.tensor(each)).numpy() for each in (own.dst, own.src, own.edata[TIME], own.edata[TIE])
        )
        dst, src, times, keys = columns
        if len(chosen := torch.from_numpy(np.lexsort((dst, keys))[:_MOST_EDGES])):
            events[name] = Seeds(
                edge_set.src.type,
                torch.from_numpy(src).long(),
                {"dst": torch.from_numpy(dst).long()},
                times=torch.from_numpy(times),
                tree_keys=torch.from_numpy(keys),
            )[chosen]
    return events, {name: min(group.all_gather_object(starts[name])) for name in events}


def _lowest(edges: Edges) -> Edges:
    """Keeps the edges with the lowest hashes, which are a sample that no partitioning changes."""
    return edges.where(np.lexsort((edges.dst, edges.edata[TIE]))[:_MOST_EDGES])


def next_edge_evaluators(
    worker: Worker, edge_set: EdgeSet, events: dict[str, Seeds], starts: dict[str, float]
) -> dict[str, NextEdgeEvaluator]:
    """Returns an evaluator for each split. Validation draws no node that first appears in the test. A collective."""
    views = {"test": WHOLE_GRAPH, "val": WHOLE_GRAPH}
    if starts.get("val", math.inf) < starts.get("test", -math.inf):
        views["val"] = replace(WHOLE_GRAPH, before=starts["test"])
    return {
        name: NextEdgeEvaluator(worker, edge_set, each, NodePool(worker, edge_set.dst, views[name], HOST))
        for name, each in events.items()
    }
