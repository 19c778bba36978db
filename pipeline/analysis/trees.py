"""The baseline that users have without us: boosted trees on a node's features, its neighbours' means and their number.

The trees get the model's split, and what the model knows of times, edge features and neighbours' labels. So that they
take seconds, their rows, columns and rounds are bounded.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_selection import f_classif, f_regression
from threadpoolctl import threadpool_limits
from torch import Tensor

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.manifest import Encoding, Scores
from partitioning.formats.types import NodeType
from pipeline import kernels
from pipeline.analysis.probe import Probe
from pipeline.nn.label_inputs import NEIGHBOUR_LABELS
from pipeline.nn.model import Model
from pipeline.runtime.times import VISIBLE
from pipeline.sampling.batches import Batches
from pipeline.sampling.loader import MiniBatch
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.labels import NUMBERS, Classes
from pipeline.tasks.metrics import regression_scores
from pipeline.tasks.task import take_evenly

MAX_TREE_CLASSES = 300
_ROWS, _VALUES = 100_000, 1 << 24  # of a split
_READS = 1 << 31  # of feature values, for the means of a split; a node with more neighbours than that allows is sampled
_COLUMNS = 256  # those that go best with the training labels
_TREES, _ROUNDS = 1200, 300


@dataclass(frozen=True)
class TreeBaseline:
    """The rows and the labels of each split, on the first worker."""

    classes: Classes
    rows: dict[int, np.ndarray]
    truth: dict[int, np.ndarray]

    @classmethod
    def gather(cls, worker: Worker, model: Model, classes: Classes, splits: Mapping[int, tuple[Store, Seeds]]) -> Self:
        """Reads some of each split's labelled seeds, from the store that goes with it. A collective."""
        edge_types, group = worker.graph.edge_sets, worker.group
        width = max(max(len(encoder.mean) for encoder in model.encoders.values()) * (1 + len(edge_types)), 1)
        most, rows, truth = min(max(_VALUES // width, 2000), _ROWS), {}, {}
        for split, (store, seeds) in splits.items():
            seeds = seeds[take_evenly(torch.arange(len(seeds)), most, group)]
            first, total = group.position(len(seeds))
            seeds = replace(seeds, data=seeds.data | {"place": torch.arange(first, first + len(seeds))})
            loader, fanout = model.layers.loader(store), min(max(_READS // max(total * width, 1), 25), 4096)
            fanouts = {
                name: loader.fanouts[name][-1:] if each.timed else (min(fanout, max(store.max_degrees[name], 1)),)
                for name, each in edge_types.items()
            }
            loader = replace(loader, fanouts=fanouts, averages_outer_hop=True, shuffles_neighbours=False)
            batches = Batches(store, seeds, 512, ("trees",), shuffle=False)
            found = [_columns(worker, model, loader.load(batches[step])) for step in range(len(batches))]
            if found:
                order = group.all_gather(batches.seeds.data["place"].cpu()).argsort()
                gathered = (
                    group.all_gather(torch.cat(found))[order].numpy(),
                    group.all_gather(seeds.data["label"]).numpy(),
                )
                rows[split], truth[split] = (each[: 0 if group.rank else None] for each in gathered)
        return cls(classes, rows, truth)

    def scores(self) -> dict[str, Scores]:
        """Fits the trees, and returns their test scores, or none if there is nothing to fit or to score."""
        classes, truth = self.classes, self.truth.get(TEST, np.empty(0))
        if not len(truth) or not self.rows[TRAIN].shape[1] or len(np.unique(self.truth[TRAIN], axis=0)) < 2:
            return {}
        if classes == NUMBERS:
            return {"trees": regression_scores(truth, self._fit(lambda labels: labels))}
        if classes.multilabel:
            columns = [self._fit(lambda labels, c=c: labels[:, c])[:, 1] for c in range(len(classes.names))]  # type: ignore[misc]
            probabilities = np.stack(columns, 1)
        else:
            probabilities = self._fit(lambda labels: labels)
        return {"trees": Probe(classes, truth, np.full(len(truth), TEST)).score_probabilities(probabilities)}

    def _fit(self, target: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns the test rows' numbers or probabilities, from as many rounds as did well on validation."""
        numbers, count, known = self.classes == NUMBERS, len(self.classes.names), target(self.truth[TRAIN])
        probabilities = np.zeros((len(self.rows[TEST]), max(count, 2)))
        if known.min() == known.max():
            probabilities[:, known[0]] = 1
            return probabilities
        rounds = min(_TREES // (count if count > 2 else 1), _ROUNDS)
        threads = torch.get_num_threads() if self.rows[TRAIN].size > 1 << 20 else 1
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), threadpool_limits(threads, "openmp"):
            strengths = (f_regression if numbers else f_classif)(np.nan_to_num(self.rows[TRAIN]), known)[0]
            columns = np.sort(np.argsort(-np.nan_to_num(strengths), kind="stable")[:_COLUMNS])
            validation: dict[str, Any] = {}
            if VAL in self.rows and (seen := numbers | np.isin(checked := target(self.truth[VAL]), known)).any():
                validation = {"X_val": self.rows[VAL][seen][:, columns], "y_val": checked[seen]}
            trees = (HistGradientBoostingRegressor if numbers else HistGradientBoostingClassifier)(
                learning_rate=min(15 / rounds, 0.3),
                max_features=0.3 if len(columns) > 12 else 1.0,
                n_iter_no_change=max(rounds // 15, 5),
                max_iter=rounds if validation else min(rounds, 100),
                l2_regularization=1.0,
                max_bins=127,
                early_stopping=bool(validation),
                validation_fraction=None,
                random_state=0,
            ).fit(self.rows[TRAIN][:, columns], known, **validation)
            if numbers:
                return np.asarray(trees.predict(self.rows[TEST][:, columns]))
            probabilities[:, trees.classes_] = trees.predict_proba(self.rows[TEST][:, columns])
        return probabilities


def _columns(worker: Worker, model: Model, batch: MiniBatch) -> Tensor:
    """Returns a row for each seed of a batch of one averaged hop."""

    def plain(node_type: NodeType, rows: Tensor) -> Tensor:  # without degrees and codes, unless those are all it has
        vocabularies = model.encoders[node_type].encoding.vocabularies
        return rows[
            :, : Encoding(vocabularies=vocabularies).width(worker.graph.node_sets[node_type].num_features) or None
        ]

    seeds = batch.seeds
    parts = [batch.loss_weights[:, None][:, :0], *(plain(name, rows) for name, rows in batch.features.items())]
    parts += [plain(edge_type[0], rows) for edge_type, rows in (batch.neighbour_means or {}).items()]
    parts += [ages for name, ages in batch.ages.items() if name == seeds.node_type]
    parts += [seeds.data[NEIGHBOUR_LABELS]] if model.labels else []
    for edge_type, block in batch.blocks[0].items():
        if model.edges and edge_type in model.edges.of_type:
            inputs, _ = model.edges.of_type[edge_type](block.edata)
            parts += [] if inputs is None else [(inputs * kernels.mean_coefficients(block)[:, :, None]).sum(1)]
        parts.append(block.edata[VISIBLE][:, :1] if VISIBLE in block.edata else block.counts[:, None])
    return torch.cat([part.float() for part in parts], 1).cpu()
