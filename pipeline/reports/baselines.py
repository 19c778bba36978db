"""The baselines of a model that learnt from labels, in two halves.

The workers read a bounded number of rows while they still hold the graph. The driver fits the baselines afterwards, so
that no GPU waits for scikit-learn.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from partitioning.formats.graph import TEST, TRAIN
from partitioning.formats.manifest import Encoding, Scores
from pipeline.nn.model import Model
from pipeline.reports.budget import Budget
from pipeline.reports.evaluate import probe_of, raw_features
from pipeline.reports.probe import Probe
from pipeline.reports.trees import MAX_TREE_CLASSES, TreeBaseline
from pipeline.stores import Seeds, Store, Worker
from pipeline.tasks.labels import Labels

_MOST_LINEAR_CLASSES = 200
_FEWEST_LINEAR_ROWS, _MOST_LINEAR_ROWS, _MOST_LINEAR_VALUES = 500, 5000, 1 << 22  # of a split
_MOST_TESTED_ROWS = 100_000
_SECONDS_PER_VALUE, _SECONDS_PER_WEIGHT = 1.5e-7, 5e-9  # of a linear model, for each training row


@dataclass(frozen=True)
class BaselineRows:
    """What the baselines are fitted to. Only the first worker's has any rows."""

    trees: TreeBaseline | None
    probe: Probe | None  # the labels of the nodes that random guesses and the linear model get
    features: np.ndarray | None  # of those nodes

    @classmethod
    def gather(
        cls, worker: Worker, model: Model, labels: Labels, splits: Mapping[int, tuple[Store, Seeds]], budget: Budget
    ) -> "BaselineRows":
        """Reads some of each split's labelled seeds, from the store that goes with it. A collective."""
        trees = None
        if len(labels.classes.names) <= MAX_TREE_CLASSES:
            trees = TreeBaseline.gather(worker, model, labels.classes, splits, budget)
        encoding = replace(model.encoders[labels.node_type].encoding, degrees=False, quantiles=[])
        return cls(trees, *_linear_rows(worker, labels, encoding, budget))

    def fit(self) -> tuple[dict[str, Scores], dict[str, dict[str, int]]]:
        """Returns each baseline's test scores, and how many rows each had."""
        scores: dict[str, Scores] = {}
        sizes: dict[str, dict[str, int]] = {}
        if self.probe:
            scores |= self.probe.score_guesses(0)
            if self.features is not None:
                scores["raw_features"] = self.probe.score_vectors(self.features)
            split = self.probe.split
            sizes = {
                name: {"train": int((split == TRAIN).sum()), "test": int((split == TEST).sum())} for name in scores
            }
        if self.trees and (of_trees := self.trees.scores()):
            scores["trees"] = of_trees
            sizes["trees"] = {"train": len(self.trees.truth[TRAIN]), "test": len(self.trees.truth[TEST])}
        return scores, sizes


def _linear_rows(
    worker: Worker, labels: Labels, encoding: Encoding, budget: Budget
) -> tuple[Probe | None, np.ndarray | None]:
    """Each worker reads the raw features of its own nodes in a sample. A collective."""
    node_set, num_classes = worker.graph.node_sets[labels.node_type], len(labels.classes.names)
    width = encoding.width(node_set.num_features)
    seconds_per_row = max(width, 1) * (_SECONDS_PER_VALUE + _SECONDS_PER_WEIGHT * num_classes)
    affordable = min(int(budget.linear_model / seconds_per_row), _MOST_LINEAR_VALUES // max(width, 1))
    most = min(max(affordable, _FEWEST_LINEAR_ROWS), _MOST_LINEAR_ROWS)
    scorable = min(_MOST_LINEAR_VALUES // max(width, num_classes, 1), _MOST_TESTED_ROWS)  # they cost no fitting
    nodes, probe = probe_of(labels, most, max(most, scorable))
    if not probe.possible:
        return None, None
    if not width or num_classes > _MOST_LINEAR_CLASSES or labels.classes.multilabel:
        return probe, None
    own = torch.from_numpy(raw_features(worker.graph, node_set, nodes, encoding))
    return probe, worker.group.all_gather(own.double()).numpy()
