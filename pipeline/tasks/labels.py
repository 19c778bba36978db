"""The classes that a model can predict, and the labels of a worker's nodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from partitioning.formats.graph import TRAIN
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest
from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import InputError, log
from partitioning.tables.values import as_float64
from pipeline.config.positive_class import choose_positive
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.stores import Seeds, as_tensor
from pipeline.tasks.examples import Examples

MAX_CLASSES = 20_000


@dataclass(frozen=True)
class Classes:
    """The classes that a model can predict, which are the sorted values of its training labels."""

    names: list[Any]
    multilabel: bool
    positive: int | None  # with two classes, the number of the one that scores are for
    threshold: float | None = None  # the score from which that one is predicted; None is the likelier class
    weights: list[float] | None = None  # of --class-weight, by which each class's probability counts in a prediction

    @classmethod
    def from_manifest(cls, manifest: ModelManifest | EmbeddingsManifest) -> "Classes":
        names, positive = manifest.classes or [], manifest.positive_class
        number = None if positive is None else names.index(positive)
        return cls(names, bool(manifest.multilabel), number, manifest.threshold, manifest.class_weights)

    def match(self, label_type: str | None) -> bool:
        """Returns whether labels of an Arrow type, as a graph's manifest names it, can be of these classes."""
        kind = pa.array(self.names).type
        return label_type == str(pa.list_(kind) if self.multilabel else kind)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.multilabel else logits.float().softmax(1)

    def tilted(self, logits: Tensor) -> Tensor:
        """Returns the logits with any class weights applied. The largest is then the predicted class's."""
        return logits if self.weights is None else logits + logits.new_tensor(self.weights).log()

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns the predicted class number of each node, or for multi-label a row of booleans."""
        if self.threshold is not None and self.positive is not None:
            flagged = probabilities[:, self.positive].astype(np.float64) >= self.threshold
            return np.where(flagged, self.positive, 1 - self.positive)
        weighted = probabilities if self.weights is None else probabilities * np.array(self.weights, np.float32)
        decided: np.ndarray = weighted > 1 - probabilities if self.multilabel else weighted.argmax(1)
        return decided

    def predicted_labels(self, probabilities: np.ndarray) -> pa.Array:
        """Returns each node's prediction as the user's own label, or for multi-label a list of them."""
        decided = self.decide(probabilities)
        if not self.multilabel:
            return pa.array(self.names).take(decided)
        offsets = np.concatenate([[0], decided.sum(1).cumsum()])
        return pa.ListArray.from_arrays(offsets, pa.array(self.names).take(decided.nonzero()[1]))


NUMBERS = Classes([], False, None)
"""Stands for labels that are numbers to predict."""


@dataclass(frozen=True)
class Labels:
    """The labels of one worker's examples, which are numbered from `first` as in `Examples`.

    Values that no training example has are numbered after the classes, and never predicted.
    """

    classes: Classes
    values: Tensor  # int32 [examples], or for multi-label uint8 [examples, values], or float64 numbers
    split: Tensor  # int8 [examples], and -1 where one has no label
    first: int = 0
    group: ProcessGroup = ALONE  # whose other workers have the other examples
    node_type: NodeType = NODE_TYPE
    rows: Seeds | None = None

    def of_split(self, split: int) -> Tensor:
        """Returns the sorted numbers of one split's labelled examples."""
        return (self.split == split).nonzero().flatten() + self.first

    def seeds(self, numbers: Tensor) -> Seeds:
        """Returns some of its examples as seeds, each with its "label"."""
        seeds = Seeds(self.node_type, numbers) if self.rows is None else self.rows[numbers]
        return replace(seeds, labels=self.values[numbers - self.first])

    def count_unseen(self, nodes: Tensor) -> int:
        """Counts the `nodes` of all workers whose single class no training node has."""
        unseen = self.values[nodes - self.first] >= len(self.classes.names)
        return 0 if self.classes.multilabel or self.classes == NUMBERS else self.group.total(int(unseen.sum()))

    def why_unscorable(self, nodes: Tensor, split: str) -> str | None:
        """Returns why scores on the `nodes` of all workers could not tell a good model from a bad one, or None."""
        values, total = self.values[nodes - self.first], self.group.total
        if not (count := total(len(nodes))):
            return f"No {split} node has a label"
        none = f"None of the {count:,} {split} nodes"
        if self.count_unseen(nodes) == count:
            return f"{none} has a class that a training node has"
        if self.classes.multilabel:
            return None if total(int(values.any())) else f"{none} has any of the classes"
        positive = self.classes.positive
        if positive is not None and (positives := total(int((values == positive).sum()))) in (0, count):
            lacking = "negative" if positives else "positive"
            return f"{none} is {lacking} (the positive class is {self.classes.names[positive]!r})"
        return None


def read_labels(
    examples: Examples, group: ProcessGroup, classes: Classes | None = None, positive_class: object = None
) -> Labels:
    """Returns the labels of a worker's examples. A collective.

    The training labels define any `classes` not given. If they are two, and one is `positive_class`, scores are for it.
    """
    column, of_examples = examples.labels, (examples.first, group, examples.node_type, examples.rows)
    split = np.where(column.is_valid().to_numpy(False), examples.split, -1)
    if classes == NUMBERS:
        return Labels(NUMBERS, torch.tensor(as_float64(column)), as_tensor(split.astype(np.int8)), *of_examples)
    multilabel = pa.types.is_list(column.type)
    flat = column.flatten() if multilabel else column
    rows = pc.list_parent_indices(column).to_numpy() if multilabel else np.arange(len(column))
    rows, flat = rows[flat.is_valid().to_numpy(False)], flat.drop_null()

    everywhere = _count(flat, examples.where, group)
    if classes is None:
        training = _count(flat.filter(split[rows] == TRAIN), examples.where, group)
        classes = _training_classes(training, everywhere, multilabel, examples.where)
        if len(classes.names) == 2 and not multilabel:
            counts = [training[name] for name in classes.names]
            classes = replace(classes, positive=choose_positive(classes.names, counts, positive_class))
    names = classes.names + sorted(everywhere.keys() - set(classes.names))
    numbers = pc.index_in(flat, pa.array(names, flat.type)).to_numpy()
    values: np.ndarray
    if multilabel:
        values = np.zeros((len(column), len(names)), np.uint8)
        values[rows, numbers] = 1
    else:
        values = np.zeros(len(column), np.int32)
        values[rows] = numbers
    return Labels(classes, as_tensor(values), as_tensor(split.astype(np.int8)), *of_examples)


def _count(labels: pa.Array, where: str, group: ProcessGroup) -> dict[Any, int]:
    """Counts each label value over all workers, and refuses too many distinct ones. A collective."""
    counts: dict[Any, int] = {}
    for found in group.all_gather_object(pc.value_counts(labels)[: MAX_CLASSES + 1].to_pylist()):
        for entry in found:
            counts[entry["values"]] = counts.get(entry["values"], 0) + entry["counts"]
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"The labels of {where} have more than {MAX_CLASSES:,} distinct values, which is the limit. "
            "Check --label-column, or merge rare classes. If they are numbers to predict, give --task regression."
        )
    return counts


def _training_classes(training: dict[Any, int], everywhere: dict[Any, int], multilabel: bool, table: str) -> Classes:
    """Returns the classes, given the counts of the labels in the training split and `everywhere`."""
    names = sorted(training)
    if not names:
        raise InputError(f"No training node of {table} has a label. Check its label and split columns.")
    if len(names) == 1 and not multilabel:
        if training[names[0]] > 1 or len(everywhere) == 1:
            raise InputError(
                f"The training labels in {table} have a single class, {names[0]!r}. "
                "Label nodes of at least two classes, or check --label-column and --split-column."
            )
        log.warning("There is one labelled training node, so the model can only ever predict %r.", names[0])
    return Classes(names, multilabel, None)


def are_numbers(examples: Examples, task: str | None) -> bool:
    """Returns whether labels are numbers to predict: by --task, or else if they were stored as such."""
    stored = examples.labels.type
    if task == "regression" and stored not in (pa.float64(), pa.int64()):
        raise InputError(
            f"--task regression needs a number for each label, and those of {examples.where} are {stored}."
        )
    if task == "classification" and stored == pa.float64():
        raise InputError(
            f"The labels of {examples.where} were read as numbers to predict, and fractions are no classes. Bin them, "
            "or leave out --task classification."
        )
    return task == "regression" or stored == pa.float64()
