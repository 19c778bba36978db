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
from pipeline.tasks.ranking import RankingEvaluator

_STEPS_PER_UNIT = 99_991  # of a score, so that the order of a sum breaks no tie
_SECONDS_PER_EDGE = 2e-10  # this and the next are for each source that is scored
_SECONDS_PER_NODE = 8e-9
_TYPICAL_WIDTH = 128  # the sources that are scored at once


def link_baselines(worker: Worker, evaluator: RankingEvaluator, budget: Budget) -> tuple[dict[str, Scores], int]:
    """Scores both baselines as `evaluator` scores the model, from the edges that the model sees. A collective.

    It also returns the number of sources that were scored: all of the model's, or as many as the budget allows.

    popularity: a destination's number of edges.

    item_cosine: the sum, over the source's destinations j, of the cosine between the sets of sources of j and of the
    candidate. That is two rounds of message passing, so no matrix of all pairs is ever made.
    """
    edge_set = worker.graph.edge_sets[evaluator.edge_type]
    num_nodes = edge_set.src.num_nodes + edge_set.dst.num_nodes
    seconds_per_source = _SECONDS_PER_EDGE * edge_set.num_edges + _SECONDS_PER_NODE * num_nodes
    affordable = max(int(budget.seconds / seconds_per_source), _TYPICAL_WIDTH)
    evaluator = replace(evaluator.of_at_most(affordable), device=HOST)
    last_known_split = evaluator.split - 1 if evaluator.view.all_splits else TRAIN

    src_book = worker.books[edge_set.src.type]
    dst_book = worker.books[edge_set.dst.type]
    view = replace(evaluator.view, pairs=True)
    in_edges = worker.edges.own(edge_set, view)
    out_edges = worker.edges.out_edges(edge_set, view).slice(src_book.own_span)
    scratch = Scratch.of(worker, HOST)
    to_src = Grid(replace(out_edges, edata={}), dst_book, scratch, [_TYPICAL_WIDTH])
    to_dst = Grid(replace(in_edges, edata={}), src_book, scratch, [_TYPICAL_WIDTH])
    degrees = in_edges.degrees().float()
    scales = degrees.clamp(min=1).rsqrt()
    # Ties go by the nodes' numbers, so that any number of workers ranks alike.
    tie_breakers = (torch.arange(len(degrees)) + in_edges.first).double() / dst_book.num_nodes
    by_popularity = degrees - tie_breakers

    def popularity(rows: slice) -> Tensor:
        return by_popularity.repeat(len(evaluator.sources[rows]), 1)

    def item_cosine(rows: slice) -> Tensor:
        row, column, split = evaluator.edges_of(rows)
        linked = torch.zeros(len(degrees), len(evaluator.sources[rows]))
        known = split <= last_known_split
        linked[column[known], row[known]] = scales[column[known]]
        sums = to_dst.aggregate(to_src.aggregate(linked, None, "sum"), None, "sum").T.contiguous()
        return sums.mul_(scales * _STEPS_PER_UNIT).round_().double().sub_(tie_breakers)

    scores = {
        "popularity": evaluator.rank(popularity, worker.group),
        "item_cosine": evaluator.rank(item_cosine, worker.group),
    }
    return scores, len(evaluator.sources)
