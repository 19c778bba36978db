"""The stores that training samples from. They stay open for the steps after it, since opening one takes long."""

from dataclasses import replace

import torch
from torch import Tensor

from partitioning.io import log
from pipeline.config.resources import PAIRS_NEED_TREES
from pipeline.inference.known_labels import neighbour_labels
from pipeline.inference.own_history import with_history
from pipeline.nn.model import Model
from pipeline.sampling.samplers import choose_sampler
from pipeline.stores import Seeds, Store, View, open_store
from pipeline.training.run import TrainingRun


class OpenStores:
    """Opens a store for each view of the graph, the first time that it is asked for."""

    def __init__(self, run: TrainingRun, model: Model) -> None:
        worker = run.worker
        settings = run.spec.settings
        most_edges = max(edge_set.num_edges for edge_set in worker.graph.edge_sets.values())
        timed = run.has_own_times or worker.graph.manifest.timed
        self.sampler = choose_sampler(settings.sampler, worker.device, most_edges, worker.partitioned, timed)
        if run.task.labelled_relation:
            self.sampler = self.sampler._replace(reason=PAIRS_NEED_TREES)
        log.info("Sampler: %s, because %s.", *self.sampler)
        self._worker = worker
        self._model = model
        self._dtype = torch.float32 if settings.precision == "float32" else torch.float16
        self._stores: dict[View, Store] = {}
        self._neighbour_labels: dict[View, Tensor] = {}  # of the worker's own nodes, for --label-inputs

    def in_view(self, view: View, seeds: Seeds) -> tuple[Store, Seeds]:
        """Returns a view's store, and some of the worker's own seeds with any labels and history that they see there.

        A collective.
        """
        if view not in self._stores:
            self._open(view)
        if self._model.labels:
            rows = seeds.nodes - self._worker.books[seeds.node_type].own_span.start
            seeds = replace(seeds, neighbour_labels=self._neighbour_labels[view][rows])
        return self._stores[view], with_history(self._model, self._worker, view, seeds)

    def close(self) -> None:
        """Frees their memory."""
        self._stores.clear()
        self._neighbour_labels.clear()

    def _open(self, view: View) -> None:
        model = self._model
        first = next(iter(self._stores.values()), None)  # with which it shares what the views have in common
        self._stores[view] = open_store(
            self._worker, view, model.encoders, self.sampler.new_sampler, self._dtype, first
        )
        if model.labels:
            # More folds show more labels, but fewer nodes then miss the same, and id vectors learn those by heart.
            folds = 2 if model.id_tables else 3
            self._neighbour_labels[view] = neighbour_labels(model.labels, self._worker, view, folds)
