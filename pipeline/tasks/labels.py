"""The classes that a model can predict, and the labels of a worker's nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from partitioning.formats.graph import TRAIN, Graph, NodeSet
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest
from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import InputError, log
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.stores import Seeds, as_tensor

MAX_CLASSES = 20_000
_NO_AND_YES = {("0", "1"), ("false", "true"), ("no", "yes"), ("n", "y"), ("negative", "positive")}


@dataclass(frozen=True)
class Classes:
    """The classes that a model can predict, which are the sorted values of its training labels."""

    names: list[Any]
    multilabel: bool
    positive: int | None  # with two classes, the number of the one that scores are for

    @classmethod
    def from_manifest(cls, manifest: ModelManifest | EmbeddingsManifest) -> "Classes":
        names, positive = manifest.classes or [], manifest.positive_class
        return cls(names, bool(manifest.multilabel), None if positive is None else names.index(positive))

    def match(self, label_type: str | None) -> bool:
        """Returns whether labels of an Arrow type, as a graph's manifest names it, can be of these classes."""
        kind = pa.array(self.names).type
        return label_type == str(pa.list_(kind) if self.multilabel else kind)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.multilabel else logits.float().softmax(1)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Returns the predicted class number of each node, or for multi-label a row of booleans."""
        decided: np.ndarray = probabilities > 0.5 if self.multilabel else probabilities.argmax(1)
        return decided

    def predicted_labels(self, probabilities: np.ndarray) -> pa.Array:
        """Returns each node's prediction as the user's own label, or for multi-label a list of them."""
        decided = self.decide(probabilities)
        if not self.multilabel:
            return pa.array(self.names).take(decided)
        offsets = np.concatenate([[0], decided.sum(1).cumsum()])
        return pa.ListArray.from_arrays(offsets, pa.array(self.names).take(decided.nonzero()[1]))


@dataclass(frozen=True)
class Labels:
    """The labels of one worker's nodes, of which `first` is the first.

    Values that no training node has are numbered after the classes, and never predicted.
    """

    classes: Classes
    values: Tensor  # int32 [nodes], or for multi-label uint8 [nodes, values]
    split: Tensor  # int8 [nodes], and -1 where a node has no label
    first: int = 0
    group: ProcessGroup = ALONE  # whose other workers have the other nodes
    node_type: NodeType = NODE_TYPE

    def nodes(self, split: int) -> Tensor:
        """Returns the sorted labelled nodes of one split."""
        return (self.split == split).nonzero().flatten() + self.first

    def seeds(self, nodes: Tensor) -> Seeds:
        """Returns some of its nodes as seeds, each with its "label"."""
        return Seeds(self.node_type, nodes, {"label": self.values[nodes - self.first]})

    def count_unseen(self, nodes: Tensor) -> int:
        """Counts the `nodes` of all workers whose class no training node has. For multi-label that is none."""
        unseen = self.values[nodes - self.first] >= len(self.classes.names)
        return 0 if self.classes.multilabel else self.group.total(int(unseen.sum()))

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
    graph: Graph, node_set: NodeSet, shards: range, group: ProcessGroup, classes: Classes | None = None
) -> Labels:
    """Returns the labels of a worker's `shards`. A collective. The training labels define any `classes` not given."""
    column = node_set.read_column("label", shards).combine_chunks()
    split = np.where(column.is_valid().to_numpy(False), node_set.read_column("split", shards).to_numpy(), -1)
    multilabel = pa.types.is_list(column.type)
    flat = column.flatten() if multilabel else column
    rows = pc.list_parent_indices(column).to_numpy() if multilabel else np.arange(len(column))
    rows, flat = rows[flat.is_valid().to_numpy(False)], flat.drop_null()

    everywhere = _count(flat, graph, group)
    if classes is None:
        classes = _training_classes(
            _count(flat.filter(split[rows] == TRAIN), graph, group),
            everywhere,
            multilabel,
            graph.manifest.node_types[node_set.type].inputs,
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
    return Labels(
        classes, as_tensor(values), as_tensor(split.astype(np.int8)), node_set.span(shards).start, group, node_set.type
    )


def _count(labels: pa.Array, graph: Graph, group: ProcessGroup) -> dict[Any, int]:
    """Counts each label value over all workers, and refuses too many distinct ones. A collective."""
    counts: dict[Any, int] = {}
    for found in group.all_gather_object(pc.value_counts(labels)[: MAX_CLASSES + 1].to_pylist()):
        for entry in found:
            counts[entry["values"]] = counts.get(entry["values"], 0) + entry["counts"]
    if len(counts) > MAX_CLASSES:
        raise InputError(
            f"The labels of {graph.folder} have more than {MAX_CLASSES:,} distinct values, which is the limit. "
            "Check --label-column, or merge rare classes."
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
    positive = None
    if len(names) == 2 and not multilabel:
        # True, yes and 1 say so themselves. Of any other two, the rarer is what one looks for.
        says_so = tuple(str(name).lower() for name in names) in _NO_AND_YES
        positive = 1 if says_so or training[names[1]] <= training[names[0]] else 0
    return Classes(names, multilabel, positive)
