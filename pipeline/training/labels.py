"""The user's labels as class numbers, and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from partitioning.errors import InputError
from partitioning.graph import TRAIN, Graph
from partitioning.progress import log
from pipeline.group import Group
from pipeline.stores.cache import as_tensor

MAX_CLASSES = 20_000
_NO_AND_YES = {("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive")}
NO_CLASSES = {"classes": None, "multilabel": False, "positive_class": None}


@dataclass(frozen=True)
class Classes:
    """What a model can predict: the values of its training labels, sorted."""

    names: list[Any]
    multilabel: bool
    positive: int | None  # with two classes, the number of the one that scores are for

    @classmethod
    def of_model(cls, manifest: dict[str, Any]) -> "Classes":
        names, positive = manifest["classes"], manifest["positive_class"]
        return cls(names, manifest["multilabel"], None if positive is None else names.index(positive))

    def suit(self, graph: Graph) -> bool:
        """Whether the graph's labels are of these classes' type."""
        kind = pa.array(self.names).type
        return bool(graph.manifest["label_type"] == str(pa.list_(kind) if self.multilabel else kind))

    def describe(self) -> dict[str, Any]:
        positive = None if self.positive is None else self.names[self.positive]
        return {"classes": self.names, "multilabel": self.multilabel, "positive_class": positive}

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.multilabel else logits.float().softmax(1)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """A class number for each node, or for multi-label a row of booleans."""
        decided: np.ndarray = probabilities > 0.5 if self.multilabel else probabilities.argmax(1)
        return decided

    def names_of(self, probabilities: np.ndarray) -> pa.Array:
        decided = self.decide(probabilities)
        if not self.multilabel:
            return pa.array(self.names).take(decided)
        offsets = np.concatenate([[0], decided.sum(1).cumsum()])
        return pa.ListArray.from_arrays(offsets, pa.array(self.names).take(decided.nonzero()[1]))


@dataclass(frozen=True)
class Labels:
    """The labels of all nodes. Values that no training node has are numbered after the classes, and never predicted."""

    classes: Classes
    values: Tensor  # int32 [nodes], or for multi-label uint8 [nodes, values]
    split: Tensor  # int8 [nodes], and -1 where a node has no label

    def nodes(self, split: int) -> Tensor:
        return (self.split == split).nonzero().flatten()

    def of_unseen_classes(self, nodes: Tensor) -> Tensor:
        """Those of `nodes` whose one class the model cannot predict."""
        return nodes[:0] if self.classes.multilabel else nodes[self.values[nodes] >= len(self.classes.names)]

    def flaw_of(self, nodes: Tensor, split: str) -> str | None:
        """Why scores on these nodes cannot tell a good model from a bad one, if they cannot."""
        if not len(nodes):
            return f"No {split} node has a label"
        none = f"None of the {len(nodes):,} {split} nodes"
        if len(self.of_unseen_classes(nodes)) == len(nodes):
            return f"{none} has a class that a training node has"
        if self.classes.multilabel:
            return None if self.values[nodes].any() else f"{none} has any of the classes"
        if (positive := self.classes.positive) is not None and len((self.values[nodes] == positive).unique()) == 1:
            lacking = "negative" if self.values[nodes[0]] == positive else "positive"
            return f"{none} is {lacking} (the positive class is {self.classes.names[positive]!r})"
        return None


def read_labels(graph: Graph, shards: range, group: Group, classes: Classes | None = None) -> Labels:
    """A collective, in which each worker reads its own `shards`. Without `classes`, the training labels define them."""
    column = graph.read_column(shards, "label").combine_chunks()
    split = np.where(column.is_valid().to_numpy(False), graph.read_column(shards, "split").to_numpy(), -1)
    multilabel = pa.types.is_list(column.type)
    flat = column.flatten() if multilabel else column
    rows = pc.list_parent_indices(column).to_numpy() if multilabel else np.arange(len(column))
    rows, flat = rows[flat.is_valid().to_numpy(False)], flat.drop_null()

    everywhere = _count(flat, graph, group)
    if classes is None:
        classes = _training_classes(
            _count(flat.filter(split[rows] == TRAIN), graph, group), everywhere, multilabel, graph
        )
    names = classes.names + sorted(everywhere.keys() - set(classes.names))
    numbers = pc.index_in(flat, pa.array(names, flat.type)).to_numpy()
    values: np.ndarray
    if multilabel:
        values = np.zeros((len(column), len(names)), np.uint8)
        values[rows, numbers] = 1
    else:
        values = np.zeros(len(column), np.int32)
        values[rows] = numbers
    return Labels(classes, group.concat(as_tensor(values)), group.concat(torch.from_numpy(split.astype(np.int8))))


def _count(labels: pa.Array, graph: Graph, group: Group) -> dict[Any, int]:
    counts: dict[Any, int] = {}
    for found in group.objects(pc.value_counts(labels)[: MAX_CLASSES + 1].to_pylist()):
        for entry in found:
            counts[entry["values"]] = counts.get(entry["values"], 0) + entry["counts"]
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"The labels of {graph.folder} have more than {MAX_CLASSES:,} distinct values, which is the limit. "
            "Check --label-column, or merge rare classes."
        )
    return counts


def _training_classes(training: dict[Any, int], everywhere: dict[Any, int], multilabel: bool, graph: Graph) -> Classes:
    names = sorted(training)
    if not names:
        raise InputError(
            f"No training node of {graph.folder} has a label. Check the label and split columns of "
            f"{graph.manifest['inputs']['nodes']}."
        )
    if len(names) == 1 and not multilabel:
        if training[names[0]] > 1 or len(everywhere) == 1:
            raise InputError(
                f"The training labels in {graph.manifest['inputs']['nodes']} have a single class, {names[0]!r}. "
                "Label nodes of at least two classes, or check --label-column and --split-column."
            )
        log.warning("There is one labelled training node, so the model can only ever predict %r.", names[0])
    positive = None
    if len(names) == 2 and not multilabel:
        # True, yes and 1 say so themselves. Of any other two, the rarer is what one looks for.
        says_so = tuple(str(name).lower() for name in names) in _NO_AND_YES
        positive = 1 if says_so or training[names[1]] <= training[names[0]] else 0
    return Classes(names, multilabel, positive)
