"""What a recommender must beat: the most popular destinations, and item-to-item collaborative filtering."""

from dataclasses import replace

import torch
from torch import Tensor

from partitioning.formats.graph import TRAIN
from partitioning.formats.manifest import Scores
from pipeline.inference.grid import Grid
from pipeline.inference.scratch import Scratch
from pipeline.reports.budget import Budget
from pipeline.stores import HOST, Worker
from pipeline.tasks.link import LinkPrediction

_STEPS_PER_UNIT = 99_991  # of a score, so that the order of a sum breaks no tie
_SECONDS_PER_EDGE, _SECONDS_PER_NODE = 2e-10, 8e-9  # for each source that is scored
_TYPICAL_WIDTH = 128  # the sources that are scored at once


def link_baselines(worker: Worker, task: LinkPrediction, budget: Budget) -> tuple[dict[str, Scores], int]:
    """Scores both on the model's test edges, or else its validation edges, from the edges that it sees. A collective.

    It also returns the number of sources that were scored: all of the model's, or as many as the budget allows.

    popularity: a destination's number of edges.

    item_cosine: the sum, over the source's destinations j, of the cosine between the sets of sources of j and of the
    candidate. That is two rounds of message passing, so no matrix of all pairs is ever made.
    """
    if not (evaluator := task.rankings.get("test") or task.rankings.get("val")):
        return {}, 0
    edge_set, scratch = task.edge_set, Scratch.of(worker, HOST)
    nodes = edge_set.src.num_nodes + edge_set.dst.num_nodes
    seconds_per_source = _SECONDS_PER_EDGE * edge_set.num_edges + _SECONDS_PER_NODE * nodes
    evaluator = evaluator.of_at_most(max(int(budget.seconds / seconds_per_source), _TYPICAL_WIDTH))
    of_src, of_dst = worker.books[edge_set.src.type], worker.books[edge_set.dst.type]
    view, last_known = replace(evaluator.view, pairs=True), evaluator.split - 1 if evaluator.view.all_splits else TRAIN
    in_edges, out_edges = (
        worker.edges.own(edge_set, view),
        worker.edges.out_edges(edge_set, view).slice(of_src.own_span),
    )
    to_src, to_dst = (
        Grid(replace(edges, edata={}), book, scratch, [_TYPICAL_WIDTH])
        for edges, book in ((out_edges, of_dst), (in_edges, of_src))
    )
    degrees = in_edges.degrees().float()
    scales = degrees.clamp(min=1).rsqrt()

    # Ties go by the nodes' numbers, so that any number of workers ranks alike.
    ties = (torch.arange(len(degrees)) + in_edges.first).double() / of_dst.num_nodes
    by_popularity = degrees - ties

    def popularity(rows: slice) -> Tensor:
        return by_popularity.repeat(len(evaluator.sources[rows]), 1)

    def item_cosine(rows: slice) -> Tensor:
        row, column, split = evaluator.edges_of(rows)
        linked = torch.zeros(len(degrees), len(evaluator.sources[rows]))
        known = split <= last_known
        linked[column[known], row[known]] = scales[column[known]]
        sums = to_dst.aggregate(to_src.aggregate(linked, None, "sum"), None, "sum").T.contiguous()
        return sums.mul_(scales * _STEPS_PER_UNIT).round_().double().sub_(ties)

    on_host = replace(evaluator, device=HOST)
    return {each.__name__: on_host.rank(each, worker.group) for each in (popularity, item_cosine)}, len(
        evaluator.sources
    )
