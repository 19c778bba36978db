"""Ranks a model's features for its report, by the mean size of their contributions to some predictions."""

import collections
from dataclasses import replace

import numpy as np
import torch

from partitioning.io import log
from pipeline.config.sizing import room
from pipeline.explanations.attribution import integrate
from pipeline.explanations.references import References
from pipeline.nn.edge_inputs import MESSAGE_WIDTH
from pipeline.nn.footprint import SeedTooLargeError, sample_in_pieces
from pipeline.nn.model import Model
from pipeline.reports.budget import ANALYSIS_RATE, Budget, layer_weights
from pipeline.sampling.loader import NeighborLoader
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.subsets import take_evenly

_STEPS = 6  # of the integral
_FEATURES_KEPT = 20
_MOST_SEEDS = 128
_FEWEST_SEEDS = 4
_SECONDS_PER_VALUE = 6e-9  # of an input, in one step


def feature_importance(
    worker: Worker, model: Model, store: Store, seeds: Seeds, references: References, budget: Budget
) -> tuple[dict[str, dict[str, float]], int]:
    """Returns the top "features" and "neighbour_features", and how many of the `seeds` it took. A collective."""
    try:
        return _rank(worker, model, replace(model.layers.loader(store), disjoint=True), seeds, references, budget)
    except SeedTooLargeError:
        log.info("The report has no feature importance, because one node's tree of neighbours does not fit in memory.")
        return {}, 0


def _affordable_seeds(worker: Worker, model: Model, loader: NeighborLoader, seeds: Seeds, budget: Budget) -> int:
    """Returns how many seeds the budget allows, going by the trees of a few. A collective."""
    few = seeds[take_evenly(torch.arange(len(seeds)), _FEWEST_SEEDS, worker.group)]
    rows = 0  # of the first layer's input
    values = 0
    for batch in sample_in_pieces(model, loader, few, "attribution", room(worker.memory), worker.group):
        rows += len(batch.seeds)
        for depth, hop in enumerate(batch.blocks):
            for edge_type, block in hop.items():
                edges = int(block.counts.sum())
                if depth or not loader.averages_outer_hop:
                    rows += edges
                if model.edges and edge_type in model.edges.of_type:
                    values += edges * (MESSAGE_WIDTH + model.edges.of_type[edge_type].width)
    rows = worker.group.total(rows)
    values = worker.group.total(values) + rows * model.widest_row
    operations = 4 * rows * layer_weights(model)[0] / len(loader.fanouts)  # forward and backward
    seconds = (_STEPS + 1) * (operations / ANALYSIS_RATE + values * _SECONDS_PER_VALUE)
    affordable = int(_FEWEST_SEEDS * budget.importance / seconds) if seconds else _MOST_SEEDS
    return min(max(affordable, _FEWEST_SEEDS), _MOST_SEEDS)


def _rank(
    worker: Worker, model: Model, loader: NeighborLoader, seeds: Seeds, references: References, budget: Budget
) -> tuple[dict[str, dict[str, float]], int]:
    wanted = _affordable_seeds(worker, model, loader, seeds, budget)
    chosen = seeds[take_evenly(torch.arange(len(seeds)), wanted, worker.group)]
    sums = {name: collections.defaultdict[str, float](float) for name in ("features", "neighbour_features")}
    for sampled in sample_in_pieces(model, loader, chosen, "attribution", room(worker.memory), worker.group):
        with torch.no_grad():
            batch = model.eval().with_all_inputs(loader.fetch_features(sampled))
        if not len(batch.seeds):
            continue
        found = integrate(worker.graph, model, batch, references, _STEPS).by_column()
        for total, columns in zip(sums.values(), found, strict=True):
            for name, column in columns.items():
                total[name] += float(np.abs(np.nan_to_num(column)).sum())
    count = worker.group.total(len(chosen))
    ranked = {}
    for kind, own in sums.items():
        totals = collections.Counter[str]()
        for of_worker in worker.group.all_gather_object(dict(own)):
            totals += collections.Counter(of_worker)
        ranked[kind] = {name: total / count for name, total in totals.most_common(_FEATURES_KEPT)}
    return ranked, count
