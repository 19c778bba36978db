"""Fits scikit-learn's boosted trees to a table, with as many rows, columns, leaves and rounds as a budget allows."""

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_selection import f_classif, f_regression
from threadpoolctl import threadpool_limits

from partitioning.formats.graph import TEST, TRAIN, VAL
from partitioning.io.machine import cores
from pipeline.heads.labels import Classes, LabelKind

_MOST_TREES = 1200
_SECONDS_PER_FIT = 0.01  # whatever its size
_BINS = 127
_THREADS_FROM = 1 << 21  # values in the table

BySplit = Mapping[int, np.ndarray]


class TreeSize(NamedTuple):
    """What decides how long boosting takes."""

    rounds: int
    leaves: int
    columns: int  # those that go best with the training labels
    rows: int  # for training, and at most as many for validation

    def seconds(self, trees_per_round: int) -> float:
        """Estimates scikit-learn's time on one core, if it does not stop early."""
        values = self.rows * self.columns
        per_leaf = 5e-5 + 4e-9 * self.columns * _BINS
        per_tree = 3e-4 + self.leaves * per_leaf + 1.2e-9 * values * math.log2(self.leaves)
        return self.rounds * trees_per_round * per_tree + 1e-7 * values

    def within(self, seconds: float, trees_per_round: int, least: "TreeSize") -> "TreeSize":
        """Shrinks the sizes until boosting fits in `seconds`, but none below that of `least`.

        Each shrinks in proportion to what that saves, so a small table keeps its rows, which cost next to nothing.
        """
        size = self
        floor = TreeSize(*map(min, self, least))
        while size.seconds(trees_per_round) > seconds and size != floor:
            cost = size.seconds(trees_per_round)
            smaller = {}
            for name, value in size._asdict().items():
                saved = 1 - size._replace(**{name: value / 2}).seconds(trees_per_round) / cost
                smaller[name] = max(value * (1 - 0.1 * saved), getattr(floor, name))
            size = TreeSize(**smaller)
        return TreeSize(*map(int, size))


SMALLEST = TreeSize(rounds=8, leaves=4, columns=32, rows=1000)
LARGEST = TreeSize(rounds=300, leaves=31, columns=256, rows=100_000)


def affordable_size(kind: LabelKind, rows: int, columns: int, seconds: float, keeps_rows: bool = False) -> TreeSize:
    """Returns the largest trees that `seconds` allow for a table. With `keeps_rows`, they get all of its rows."""
    num_fits = 1
    trees_per_round = 1
    if isinstance(kind, Classes) and kind.multilabel:
        num_fits = len(kind.names)
    elif isinstance(kind, Classes) and len(kind.names) > 2:
        trees_per_round = len(kind.names)
    rounds = min(max(_MOST_TREES // (num_fits * trees_per_round), SMALLEST.rounds), LARGEST.rounds)
    wanted = TreeSize(rounds, LARGEST.leaves, min(columns, LARGEST.columns), rows)
    least = SMALLEST._replace(rows=rows) if keeps_rows else SMALLEST
    return wanted.within(seconds / num_fits - _SECONDS_PER_FIT, trees_per_round, least)


def boosted_numbers(x: BySplit, y: BySplit, size: TreeSize, is_median: bool = False) -> np.ndarray:
    """Returns the predicted mean or median of each test row. `x` has each split's rows, and `y` their labels."""
    known = [y[split] for split in (TRAIN, VAL) if len(y.get(split, ()))]
    if is_median:
        loss = "absolute_error"
    elif all(labels.min() >= 0 and labels.max() > 0 for labels in known):
        loss = "poisson"
    else:
        loss = "squared_error"
    regressor = functools.partial(HistGradientBoostingRegressor, loss=loss)
    trees, columns = _fit(regressor, f_regression, x, y, size)
    with threadpool_limits(_threads(size), "openmp"):
        return np.asarray(trees.predict(x[TEST][:, columns]))


def boosted_probabilities(x: BySplit, y: BySplit, size: TreeSize, num_classes: int) -> np.ndarray:
    """Returns the probabilities [test rows, classes]. `x` has each split's rows, and `y` their class numbers."""
    probabilities = np.zeros((len(x[TEST]), num_classes))
    if y[TRAIN].min() == y[TRAIN].max():
        probabilities[:, y[TRAIN][0]] = 1
        return probabilities
    if VAL in x:  # scikit-learn refuses a validation row of a class that it has not been trained on
        seen = np.isin(y[VAL], y[TRAIN])
        x = {**x, VAL: x[VAL][seen]}
        y = {**y, VAL: y[VAL][seen]}
    trees, columns = _fit(HistGradientBoostingClassifier, f_classif, x, y, size)
    with threadpool_limits(_threads(size), "openmp"):
        probabilities[:, trees.classes_] = trees.predict_proba(x[TEST][:, columns])
    return probabilities


def _threads(size: TreeSize) -> int:
    return cores() if size.rows * size.columns > _THREADS_FROM else 1


def _fit(estimator: Any, column_test: Any, x: BySplit, y: BySplit, size: TreeSize) -> tuple[Any, np.ndarray]:
    """Returns trees of as many rounds as did well on validation, and the columns that they read."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        columns = np.flatnonzero(~np.isnan(x[TRAIN]).all(0))  # scikit-learn cannot bin one without any value
        if len(columns) > size.columns:
            strengths, _ = column_test(np.nan_to_num(x[TRAIN][:, columns]), y[TRAIN])
            columns = np.sort(columns[np.argsort(-np.nan_to_num(strengths), kind="stable")[: size.columns]])
        validation = {}
        if VAL in x and len(x[VAL]):
            validation = {"X_val": x[VAL][:, columns], "y_val": y[VAL]}
        trees = estimator(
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
        )
        with threadpool_limits(_threads(size), "openmp"):
            return trees.fit(x[TRAIN][:, columns], y[TRAIN], **validation), columns
