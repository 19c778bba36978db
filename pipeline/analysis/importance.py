"""Ranks a model's features for its report, by the mean size of their contributions to some predictions."""

import collections
from dataclasses import replace

import numpy as np
import torch

from partitioning.formats.manifest import LabelScale
from pipeline.analysis.attribution import integrate
from pipeline.analysis.budget import ANALYSIS_RATE, Budget, layer_weights
from pipeline.nn.model import Model
from pipeline.sampling.batches import Batches
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.labels import Classes
from pipeline.tasks.task import take_evenly

_SEEDS, _STEPS, _KEPT = 128, 6, 20
_FEWEST_SEEDS = 4
_SECONDS_PER_VALUE = 6e-9  # of an input, in one step
_VALUES_AT_ONCE = 1 << 23


def feature_importance(
    worker: Worker, model: Model, store: Store, seeds: Seeds, labels: Classes | LabelScale, budget: Budget
) -> tuple[dict[str, dict[str, float]], int]:
    """Returns the top "features" and "neighbour_features", and how many of the `seeds` it took. A collective."""
    loader, rows = model.layers.loader(store), 1  # the rows of one seed's input
    for depth in range(loader.averages_outer_hop, len(model.layers)):
        rows *= 1 + sum(fanouts[depth] for fanouts in loader.fanouts.values())
    values = rows * model.widest_row
    operations = 4 * rows * layer_weights(model)[0] / len(loader.fanouts)  # forward and backward
    seconds_per_seed = (_STEPS + 1) * (operations / ANALYSIS_RATE + values * _SECONDS_PER_VALUE)
    wanted = min(max(int(budget.importance / seconds_per_seed), _FEWEST_SEEDS), _SEEDS)
    size = min(max(_VALUES_AT_ONCE // values, 1), wanted)
    chosen = seeds[take_evenly(torch.arange(len(seeds)), wanted, worker.group)]
    batches = Batches(store, chosen, size, ("importance",), shuffle=False)
    sums = {name: collections.defaultdict[str, float](float) for name in ("features", "neighbour_features")}
    for local in map(batches.__getitem__, range(len(batches))):
        with torch.no_grad():
            batch = model.eval().with_all_inputs(replace(loader, padded_size=max(len(local.seeds), 1)).load(local))
        found = integrate(worker.graph, model, batch, labels, _STEPS).by_column()
        for total, columns in zip(sums.values(), found, strict=True):
            for name, column in columns.items():
                total[name] += float(np.abs(np.nan_to_num(column[: len(local.seeds)])).sum())
    count, ranked = worker.group.total(len(chosen)), {}
    for kind, own in sums.items():
        of_all = sum(map(collections.Counter, worker.group.all_gather_object(dict(own))), collections.Counter[str]())
        ranked[kind] = {name: total / count for name, total in of_all.most_common(_KEPT)}
    return ranked, count
