"""The baselines of a model that learnt from labels, in two halves.

The workers read a bounded number of rows while they still hold the graph. The driver fits the baselines afterwards, so
that no GPU waits for scikit-learn.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch

from partitioning.formats.graph import TEST, TRAIN
from partitioning.formats.manifest import Scores
from pipeline.config.registry import LOWER_IS_BETTER
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.heads.labels import Classes
from pipeline.nn.model import Model
from pipeline.reports.budget import Budget
from pipeline.reports.evidence import Comparison, Evidence
from pipeline.reports.intervals import compare_by_jackknife
from pipeline.reports.probe import Probe, probe_of
from pipeline.reports.raw_features import RawFeatures, raw_features
from pipeline.reports.trees import TreeBaseline
from pipeline.stores import Seeds, Store, Worker
from pipeline.stores.seeds import PairSeeds
from pipeline.tasks.labels import Labels

_MOST_LINEAR_CLASSES = 200
_MOST_TREE_CLASSES = 300
_FEWEST_LINEAR_ROWS = 500  # this and the next three are of a split
_MOST_LINEAR_ROWS = 5000
_MOST_LINEAR_VALUES = 1 << 22
_MOST_TESTED_ROWS = 100_000
_SPARSE_VALUES = 200  # dense ones that cost about as much as the words of a text
_SECONDS_PER_VALUE = 1.5e-7  # this and the next are of a linear model, for each training row
_SECONDS_PER_WEIGHT = 5e-9


class FittedBaselines(NamedTuple):
    scores: dict[str, Scores]  # on the test
    sizes: dict[str, dict[str, int]]  # the rows that each had
    comparison: Comparison | None


@dataclass(frozen=True)
class BaselineRows:
    """What the baselines are fitted to. Only the first worker's has any rows."""

    trees: TreeBaseline | None
    probe: Probe | None  # the labels of the nodes that random guesses and the linear model get
    features: RawFeatures | None  # of those nodes

    @classmethod
    def gather(
        cls, worker: Worker, model: Model, labels: Labels, splits: Mapping[int, tuple[Store, Seeds]], budget: Budget
    ) -> "BaselineRows":
        """Reads some of each split's labelled seeds, from the store that goes with it. A collective."""
        trees = None
        if _num_classes(labels) <= _MOST_TREE_CLASSES:
            trees = TreeBaseline.gather(worker, model, labels.kind, splits, budget)
        encoder = model.encoders[labels.node_type].without_derived()
        return cls(trees, *_linear_rows(worker, labels, encoder, budget))

    @property
    def num_compared(self) -> int:
        """The number of test rows that the trees have. They are evenly spaced among all."""
        return len(self.trees.truth.get(TEST, ())) if self.trees else 0

    def fit(self, evidence: Evidence) -> FittedBaselines:
        """Fits and scores the baselines, and compares the model with the strongest."""
        scores: dict[str, Scores] = {}
        sizes: dict[str, dict[str, int]] = {}
        if self.probe:
            scores |= self.probe.score_guesses(0)
            if self.features is not None:
                scores["raw_features"] = self.probe.score_vectors(*self.features)
            split = self.probe.split
            for name in scores:
                sizes[name] = {"train": int((split == TRAIN).sum()), "test": int((split == TEST).sum())}
        predictions = self.trees.predictions() if self.trees else None
        if self.trees and predictions is not None:
            scores["trees"] = self.trees.kind.scores(predictions, self.trees.truth[TEST])
            sizes["trees"] = {"train": len(self.trees.truth[TRAIN]), "test": len(self.trees.truth[TEST])}
        return FittedBaselines(scores, sizes, self._compare(evidence, scores, predictions))

    def _compare(self, evidence: Evidence, scores: dict[str, Scores], of_trees: np.ndarray | None) -> Comparison | None:
        """Takes the strongest. The trees have the model's own rows, and another baseline's score is taken as it is."""
        ours = evidence.jackknife
        metric = evidence.metric
        if ours is None or metric is None:
            return None
        known = {name: score for name, of_baseline in scores.items() if (score := of_baseline.get(metric)) is not None}
        if not known:
            return None
        best = (min if metric in LOWER_IS_BETTER else max)(known, key=known.__getitem__)
        if best != "trees":
            return compare_by_jackknife(metric, ours, best, lambda _rows: known[best])
        assert self.trees and of_trees is not None
        kind = self.trees.kind
        labels = self.trees.truth[TEST]
        return compare_by_jackknife(
            metric, ours, best, lambda rows: kind.scores(of_trees[rows], labels[rows]).get(metric)
        )


def _num_classes(labels: Labels) -> int:
    return len(labels.kind.names) if isinstance(labels.kind, Classes) else 0


def _linear_rows(
    worker: Worker, labels: Labels, encoder: NodeEncoder, budget: Budget
) -> tuple[Probe | None, RawFeatures | None]:
    """Each worker reads the raw features of its own nodes in a sample. A collective."""
    node_set = worker.graph.node_sets[labels.node_type]
    num_classes = _num_classes(labels)
    is_sparse = encoder.sparse_mask()
    width = int((~is_sparse).sum()) + min(int(is_sparse.sum()), _SPARSE_VALUES)
    seconds_per_row = max(width, 1) * (_SECONDS_PER_VALUE + _SECONDS_PER_WEIGHT * num_classes)
    affordable = min(int(budget.linear_model / seconds_per_row), _MOST_LINEAR_VALUES // max(width, 1))
    most = min(max(affordable, _FEWEST_LINEAR_ROWS), _MOST_LINEAR_ROWS)
    scorable = min(_MOST_LINEAR_VALUES // max(width, num_classes, 1), _MOST_TESTED_ROWS)  # they cost no fitting
    nodes, probe = probe_of(labels, most, max(most, scorable))
    if not probe.possible:
        return None, None
    multilabel = isinstance(labels.kind, Classes) and labels.kind.multilabel
    if not width or isinstance(labels.rows, PairSeeds) or num_classes > _MOST_LINEAR_CLASSES or multilabel:
        return probe, None
    own = raw_features(worker.graph, node_set, nodes, encoder)
    dense = worker.group.all_gather(torch.from_numpy(own.dense).double()).numpy()
    sparse = scipy.sparse.vstack(worker.group.all_gather_object(own.sparse), format="csr")
    return probe, RawFeatures(dense, sparse)
