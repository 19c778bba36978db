"""The baselines of a model that learnt from labels, in two halves.

The workers read a bounded number of rows while they still hold the graph. The driver fits the baselines afterwards, so
that no GPU waits for scikit-learn.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import scipy.sparse
import torch

from partitioning.formats.graph import TEST, TRAIN
from partitioning.formats.manifest import Scores
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.heads.labels import Classes
from pipeline.nn.model import Model
from pipeline.reports.budget import Budget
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

    def fit(self) -> tuple[dict[str, Scores], dict[str, dict[str, int]]]:
        """Returns each baseline's test scores, and how many rows each had."""
        scores: dict[str, Scores] = {}
        sizes: dict[str, dict[str, int]] = {}
        if self.probe:
            scores |= self.probe.score_guesses(0)
            if self.features is not None:
                scores["raw_features"] = self.probe.score_vectors(*self.features)
            split = self.probe.split
            for name in scores:
                sizes[name] = {"train": int((split == TRAIN).sum()), "test": int((split == TEST).sum())}
        tree_scores = self.trees.scores() if self.trees else None
        if self.trees and tree_scores:
            scores["trees"] = tree_scores
            sizes["trees"] = {"train": len(self.trees.truth[TRAIN]), "test": len(self.trees.truth[TEST])}
        return scores, sizes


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
