"""The baseline that users have without us: boosted trees on a node's features, its neighbours' means and their number.

The trees get the model's split, and what the model knows of times, edge features and neighbours' labels. Their rows,
columns, leaves and rounds are as many as the budget allows.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_selection import f_classif, f_regression
from threadpoolctl import threadpool_limits
from torch import Tensor

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.formats.manifest import Encoding, Scores
from partitioning.formats.types import NodeType
from partitioning.io.machine import cores
from pipeline import kernels
from pipeline.nn.model import Model
from pipeline.reports.budget import Budget
from pipeline.reports.probe import Probe
from pipeline.reports.thinning import thin_by_class
from pipeline.runtime.times import VISIBLE
from pipeline.sampling.batches import Batches
from pipeline.sampling.loader import MiniBatch
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.labels import NUMBERS, Classes
from pipeline.tasks.metrics import regression_scores
from pipeline.tasks.task import take_evenly

MAX_TREE_CLASSES = 300
_ROWS, _VALUES = 100_000, 1 << 24  # the most of a split
_MOST_TREES = 1200
_FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS = 25, 4096  # a node with more than the budget allows has its mean from a sample
_SECONDS_PER_EDGE, _SECONDS_PER_READ_VALUE = 2e-8, 1.5e-10
_SECONDS_PER_FIT = 0.01  # whatever its size
_BINS = 127


class TreeSize(NamedTuple):
    """What decides how long boosting takes."""

    rounds: int
    leaves: int
    columns: int  # those that go best with the training labels
    rows: int  # for training, and at most as many for validation

    def seconds(self, trees_per_round: int) -> float:
        """Estimates scikit-learn's time on one core, if it does not stop early."""
        values = self.rows * self.columns
        of_tree = 3e-4 + self.leaves * (5e-5 + 4e-9 * self.columns * _BINS) + 1.2e-9 * values * math.log2(self.leaves)
        return self.rounds * trees_per_round * of_tree + 1e-7 * values

    def within(self, seconds: float, trees_per_round: int, least: "TreeSize") -> "TreeSize":
        """Shrinks the sizes until boosting fits in `seconds`, but none below that of `least`.

        Each shrinks in proportion to what that saves, so a small table keeps its rows, which cost next to nothing.
        """
        size, floor = self, TreeSize(*map(min, self, least))
        while (cost := size.seconds(trees_per_round)) > seconds and size != floor:
            smaller = {}
            for name, value in size._asdict().items():
                saved = 1 - size._replace(**{name: value / 2}).seconds(trees_per_round) / cost
                smaller[name] = max(value * (1 - 0.1 * saved), getattr(floor, name))
            size = TreeSize(**smaller)
        return TreeSize(*map(int, size))


_LEAST = TreeSize(rounds=8, leaves=4, columns=32, rows=1000)
_MOST = TreeSize(rounds=300, leaves=31, columns=256, rows=_ROWS)


@dataclass(frozen=True)
class TreeBaseline:
    """The rows and the labels of each split, on the first worker."""

    classes: Classes
    rows: dict[int, np.ndarray]
    truth: dict[int, np.ndarray]
    budget: Budget
    class_factors: np.ndarray | None = None  # of the training rows, as in `Thinned`

    @classmethod
    def gather(
        cls, worker: Worker, model: Model, classes: Classes, splits: Mapping[int, tuple[Store, Seeds]], budget: Budget
    ) -> Self:
        """Reads some of each split's labelled seeds, from the store that goes with it. A collective."""
        edge_sets, group = worker.graph.edge_sets, worker.group
        in_feats = max(_plain_width(worker, model, name) for name in model.encoders) or 1
        width = in_feats * (1 + len(edge_sets))
        most = min(max(_VALUES // width, 2000), _ROWS)
        totals = {split: min(group.total(len(seeds)), most) for split, (_, seeds) in splits.items()}
        training_rows = _affordable(classes, totals[TRAIN], width, budget).rows
        counts = {TRAIN: training_rows, VAL: min(totals[VAL], max(training_rows // 2, _LEAST.rows)), TEST: totals[TEST]}
        edge_seconds = sum(counts.values()) * len(edge_sets) * (_SECONDS_PER_EDGE + _SECONDS_PER_READ_VALUE * in_feats)
        fanout = min(max(int(budget.neighbour_means / edge_seconds), _FEWEST_NEIGHBOURS), _MOST_NEIGHBOURS)
        rows, truth = {}, {}
        class_factors = {}
        for split, (store, seeds) in splits.items():
            if counts[split]:
                if split == TEST:
                    places = take_evenly(torch.arange(len(seeds)), counts[split], group)
                else:
                    places, class_factors[split] = thin_by_class(seeds.known_labels, classes, counts[split], group)
                chosen = seeds[places]
                kept = slice(0) if group.rank else slice(None)
                rows[split] = _read_rows(worker, model, store, chosen, fanout)[kept]
                truth[split] = group.all_gather(chosen.known_labels).numpy()[kept]
        return cls(classes, rows, truth, budget, class_factors.get(TRAIN))

    def scores(self) -> Scores | None:
        """Fits the trees, and returns their test scores, or None if there is nothing to fit or to score."""
        classes, truth = self.classes, self.truth.get(TEST, np.empty(0))
        if not len(truth) or not self.rows[TRAIN].shape[1] or len(np.unique(self.truth[TRAIN], axis=0)) < 2:
            return None
        if classes == NUMBERS:
            return regression_scores(truth, self._fit(lambda labels: labels))
        if classes.multilabel:
            columns = [self._fit(lambda labels, c=c: labels[:, c])[:, 1] for c in range(len(classes.names))]  # type: ignore[misc]
            probabilities = np.stack(columns, 1)
        else:
            probabilities = self._fit(lambda labels: labels)
        return Probe(classes, truth, np.full(len(truth), TEST), self.class_factors).score_probabilities(probabilities)

    def _fit(self, target: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Returns the test rows' numbers or probabilities, from as many rounds as did well on validation."""
        numbers, known = self.classes == NUMBERS, target(self.truth[TRAIN])
        probabilities = np.zeros((len(self.rows[TEST]), max(len(self.classes.names), 2)))
        if known.min() == known.max():
            probabilities[:, known[0]] = 1
            return probabilities
        num_rows, num_columns = self.rows[TRAIN].shape
        size = _affordable(self.classes, num_rows, num_columns, self.budget, keeps_rows=True)
        threads = cores() if size.rows * size.columns > 1 << 21 else 1
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), threadpool_limits(threads, "openmp"):
            columns = np.arange(self.rows[TRAIN].shape[1])
            if len(columns) > size.columns:
                strengths = (f_regression if numbers else f_classif)(np.nan_to_num(self.rows[TRAIN]), known)[0]
                columns = np.sort(np.argsort(-np.nan_to_num(strengths), kind="stable")[: size.columns])
            validation: dict[str, Any] = {}
            if VAL in self.rows and (seen := numbers | np.isin(checked := target(self.truth[VAL]), known)).any():
                validation = {"X_val": self.rows[VAL][:, columns][seen], "y_val": checked[seen]}
            trees = (HistGradientBoostingRegressor if numbers else HistGradientBoostingClassifier)(
                learning_rate=min(15 / size.rounds, 0.3),
                max_leaf_nodes=size.leaves,
                max_features=0.3 if len(columns) > 12 else 1.0,
                n_iter_no_change=max(size.rounds // 15, 5),
                max_iter=size.rounds if validation else min(size.rounds, 100),
                l2_regularization=1.0,
                max_bins=_BINS,
                early_stopping=bool(validation),
                validation_fraction=None,
                random_state=0,
            ).fit(self.rows[TRAIN][:, columns], known, **validation)
            if numbers:
                return np.asarray(trees.predict(self.rows[TEST][:, columns]))
            probabilities[:, trees.classes_] = trees.predict_proba(self.rows[TEST][:, columns])
        return probabilities


def _affordable(classes: Classes, rows: int, columns: int, budget: Budget, keeps_rows: bool = False) -> TreeSize:
    """Returns the largest trees that the budget allows for a table. With `keeps_rows`, they get all of its rows."""
    fits = len(classes.names) if classes.multilabel else 1
    trees_per_round = len(classes.names) if not classes.multilabel and len(classes.names) > 2 else 1
    rounds = min(max(_MOST_TREES // (fits * trees_per_round), _LEAST.rounds), _MOST.rounds)
    wanted = TreeSize(rounds, _MOST.leaves, min(columns, _MOST.columns), rows)
    seconds = budget.fitting_trees / fits - _SECONDS_PER_FIT
    return wanted.within(seconds, trees_per_round, _LEAST._replace(rows=rows) if keeps_rows else _LEAST)


def _read_rows(worker: Worker, model: Model, store: Store, seeds: Seeds, fanout: int) -> np.ndarray:
    """Returns the rows of all workers' seeds, in their order. A collective."""
    first, _ = worker.group.position(len(seeds))
    seeds = replace(seeds, data=seeds.data | {"place": torch.arange(first, first + len(seeds))})
    loader = model.layers.loader(store)
    fanouts = {
        name: loader.fanouts[name][-1:] if edge_set.timed else (min(fanout, max(store.max_degrees[name], 1)),)
        for name, edge_set in worker.graph.edge_sets.items()
    }
    loader = replace(loader, fanouts=fanouts, averages_outer_hop=True, shuffles_neighbours=False, compacts=False)
    batches = Batches(store, seeds, 512, ("trees",), shuffle=False)
    found = [_columns(worker, model, loader.load(batches[step])) for step in range(len(batches))]
    order = worker.group.all_gather(batches.seeds.data["place"].cpu()).argsort()
    return worker.group.all_gather(torch.cat(found))[order].numpy()


def _plain_width(worker: Worker, model: Model, node_type: NodeType) -> int:
    """Returns how many of a type's inputs the trees get: none for degrees and codes, unless those are all it has."""
    encoder, num_features = model.encoders[node_type], worker.graph.node_sets[node_type].num_features
    return Encoding(vocabularies=encoder.encoding.vocabularies).width(num_features) or len(encoder.mean)


def _columns(worker: Worker, model: Model, batch: MiniBatch) -> Tensor:
    """Returns a row for each seed of a batch of one averaged hop."""

    def plain(node_type: NodeType, rows: Tensor) -> Tensor:
        return rows[:, : _plain_width(worker, model, node_type)]

    seeds = batch.seeds
    parts = [
        batch.loss_weights[:, None][:, :0],
        *(plain(name, kernels.dense(rows)) for name, rows in batch.features.items()),
    ]
    parts += [plain(edge_type[0], kernels.dense(rows)) for edge_type, rows in (batch.neighbour_means or {}).items()]
    parts += [model.age_encoders[name].known(ages) for name, ages in batch.ages.items() if name == seeds.node_type]
    parts += [] if seeds.neighbour_labels is None else [seeds.neighbour_labels]
    for edge_type, block in batch.blocks[0].items():
        if model.edges and edge_type in model.edges.of_type:
            inputs, _ = model.edges.of_type[edge_type](block.edata)
            parts += [] if inputs is None else [(inputs * kernels.mean_coefficients(block)[:, :, None]).sum(1)]
        parts.append(block.edata[VISIBLE][:, :1] if VISIBLE in block.edata else block.counts[:, None])
    return torch.cat([part.float() for part in parts], 1).cpu()
