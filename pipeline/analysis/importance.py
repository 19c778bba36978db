"""Ranks a model's features for its report, by the mean size of their contributions to some predictions."""

import collections
from dataclasses import replace

import numpy as np
import torch

from partitioning.formats.manifest import LabelScale
from pipeline.analysis.attribution import integrate
from pipeline.nn.model import Model
from pipeline.sampling.batches import Batches
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.labels import Classes
from pipeline.tasks.task import take_evenly

_SEEDS, _STEPS, _KEPT = 128, 6, 20
_VALUES_AT_ONCE = 1 << 23


def feature_importance(
    worker: Worker, model: Model, store: Store, seeds: Seeds, labels: Classes | LabelScale
) -> dict[str, dict[str, float]]:
    """Returns the top "features" and "neighbour_features", from some of all workers' `seeds`. A collective."""
    loader, values = model.layers.loader(store), model.widest_row
    for depth in range(loader.averages_outer_hop, len(model.layers)):
        values *= 1 + sum(fanouts[depth] for fanouts in loader.fanouts.values())
    size = min(max(_VALUES_AT_ONCE // values, 1), _SEEDS)
    chosen = seeds[take_evenly(torch.arange(len(seeds)), min(_SEEDS, 8 * size), worker.group)]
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
    return ranked
