"""The two kinds of label, `Classes` and `Numbers`: how a column of them becomes a tensor, and how it is scored.

Shapes: N examples, C classes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest, Scores
from partitioning.io import InputError, log
from partitioning.tables.values import as_float64
from pipeline.config.positive_class import choose_positive
from pipeline.heads.metrics import classification_scores, regression_scores
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.stores import as_tensor

MAX_CLASSES = 20_000


class LabelColumn(NamedTuple):
    """One worker's part of a column of labels, as the user wrote them."""

    values: pa.Array  # null where an example has no label
    where: str  # the table that they are from, for messages
    group: ProcessGroup = ALONE  # whose other workers have the rest of the column


@dataclass(frozen=True)
class Numbers:
    """Labels that are amounts to predict."""

    def encode(self, column: LabelColumn) -> Tensor:
        """Returns the labels as float64 [N]."""
        return torch.tensor(as_float64(column.values))

    def scores(self, predictions: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        """Returns the errors of predicted numbers [N]. A collective."""
        return regression_scores(labels, predictions, group)

    def why_unscorable(self, labels: Tensor, split: str, group: ProcessGroup) -> str | None:
        """Returns why scores on all workers' labels could not tell a good model from a bad one, or None."""
        return None if group.total(len(labels)) else f"No {split} node has a label"


@dataclass(frozen=True)
class Classes:
    """Labels that are classes. A model can predict those that its training labels have."""

    names: list[Any]  # sorted
    multilabel: bool = False  # an example has any number of them
    positive: int | None = None  # with two classes, the number of the one that scores are for
    threshold: float | None = None  # the score from which that one is predicted; None is the likelier class
    weights: list[float] | None = None  # of --class-weight, by which each class's probability counts in a prediction

    @classmethod
    def fit(cls, column: LabelColumn, is_training: np.ndarray, positive_class: object = None) -> Self:
        """Finds the classes of the training examples, or refuses too few or too many. A collective.

        Args:
            column: The labels of all of the worker's examples.
            is_training: Booleans [N].
            positive_class: If there are two classes and this is one of them, scores are for it.
        """
        multilabel = pa.types.is_list(column.values.type)
        counts = _count(column._replace(values=column.values.filter(is_training)))
        names = sorted(counts)
        if not names:
            raise InputError(f"No training node of {column.where} has a label. Check its label and split columns.")
        if multilabel:
            return cls(names, multilabel=True)
        if len(names) == 2:
            return cls(names, positive=choose_positive(names, [counts[name] for name in names], positive_class))
        if len(names) == 1:
            if counts[names[0]] > 1 or len(_count(column)) == 1:
                raise InputError(
                    f"The training labels in {column.where} have a single class, {names[0]!r}. "
                    "Label nodes of at least two classes, or check --label-column and --split-column."
                )
            log.warning("There is one labelled training node, so the model can only ever predict %r.", names[0])
        return cls(names)

    @classmethod
    def from_manifest(cls, manifest: ModelManifest | EmbeddingsManifest) -> Self:
        names = manifest.classes or []
        positive = None if manifest.positive_class is None else names.index(manifest.positive_class)
        return cls(names, bool(manifest.multilabel), positive, manifest.threshold, manifest.class_weights)

    def match(self, label_type: str | None) -> bool:
        """Returns whether labels of an Arrow type, as a graph's manifest names it, can be of these classes."""
        name_type = pa.array(self.names).type
        return label_type == str(pa.list_(name_type) if self.multilabel else name_type)

    def encode(self, column: LabelColumn) -> Tensor:
        """Returns int32 class numbers [N], or for multi-label rows of uint8 flags. A collective.

        Values that no training example has are numbered after the classes, and never predicted.
        """
        labels = column.values
        multilabel = pa.types.is_list(labels.type)
        flat = labels.flatten() if multilabel else labels
        rows = pc.list_parent_indices(labels).to_numpy() if multilabel else np.arange(len(labels))
        rows = rows[flat.is_valid().to_numpy(False)]
        names = self.names + sorted(_count(column).keys() - set(self.names))
        numbers = pc.index_in(flat.drop_null(), pa.array(names, flat.type)).to_numpy()
        if multilabel:
            flags = np.zeros((len(labels), len(names)), np.uint8)
            flags[rows, numbers] = 1
            return as_tensor(flags)
        codes = np.zeros(len(labels), np.int32)
        codes[rows] = numbers
        return as_tensor(codes)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns the predicted class numbers [N] of probabilities [N, C], or for multi-label rows of booleans."""
        if self.threshold is not None and self.positive is not None:
            flagged = probabilities[:, self.positive].astype(np.float64) >= self.threshold
            return np.where(flagged, self.positive, 1 - self.positive)
        weighted = probabilities
        if self.weights is not None:
            weighted = probabilities * np.array(self.weights, np.float32)
        decided: np.ndarray = weighted > 1 - probabilities if self.multilabel else weighted.argmax(1)
        return decided

    def predicted_labels(self, probabilities: np.ndarray) -> pa.Array:
        """Returns each prediction as the user's own label, or for multi-label a list of them."""
        decided = self.decide(probabilities)
        if not self.multilabel:
            return pa.array(self.names).take(decided)
        offsets = np.concatenate([[0], decided.sum(1).cumsum()])
        return pa.ListArray.from_arrays(offsets, pa.array(self.names).take(decided.nonzero()[1]))

    def scores(self, predictions: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        """Returns the F1 and ranking scores of predicted probabilities [N, C]. A collective."""
        confidence = predictions[:, self.positive or 0]
        return classification_scores(labels, self.decide(predictions), self.positive, confidence, group)

    def count_unseen(self, labels: Tensor, group: ProcessGroup) -> int:
        """Counts the labels of all workers whose single class no training example has."""
        if self.multilabel:
            return 0
        return group.total(int((labels >= len(self.names)).sum()))

    def why_unscorable(self, labels: Tensor, split: str, group: ProcessGroup) -> str | None:
        """Returns why scores on all workers' labels could not tell a good model from a bad one, or None."""
        count = group.total(len(labels))
        if not count:
            return f"No {split} node has a label"
        none = f"None of the {count:,} {split} nodes"
        if self.count_unseen(labels, group) == count:
            return f"{none} has a class that a training node has"
        if self.multilabel and not group.total(int(labels.any())):
            return f"{none} has any of the classes"
        if self.positive is not None:
            positives = group.total(int((labels == self.positive).sum()))
            if positives in (0, count):
                lacking = "negative" if positives else "positive"
                return f"{none} is {lacking} (the positive class is {self.names[self.positive]!r})"
        return None


LabelKind = Classes | Numbers


def _count(column: LabelColumn) -> dict[Any, int]:
    """Counts each label value over all workers, and refuses too many distinct ones. A collective."""
    flat = column.values.flatten() if pa.types.is_list(column.values.type) else column.values
    own_counts = pc.value_counts(flat.drop_null())[: MAX_CLASSES + 1].to_pylist()
    counts: dict[Any, int] = {}
    for worker_counts in column.group.all_gather_object(own_counts):
        for entry in worker_counts:
            counts[entry["values"]] = counts.get(entry["values"], 0) + entry["counts"]
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"The labels of {column.where} have more than {MAX_CLASSES:,} distinct values, which is the limit. "
            "Check --label-column, or merge rare classes. If they are numbers to predict, give --task regression."
        )
    return counts
