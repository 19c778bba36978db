"""The labels of a worker's examples, as tensors."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from torch import Tensor

from partitioning.formats.graph import TRAIN
from partitioning.formats.types import NODE_TYPE, NodeType
from pipeline.config.registry import HEADS
from pipeline.heads.head import TrainingLabels
from pipeline.heads.labels import Classes, LabelColumn, LabelKind, Numbers
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.stores import Seeds, as_tensor
from pipeline.tasks.examples import Examples

UNLABELLED = -1


@dataclass(frozen=True)
class Labels:
    """The labels of one worker's examples, which are numbered from `first` as in `Examples`."""

    kind: LabelKind
    values: Tensor  # a row for each example, as `kind.encode` gives them
    split: Tensor  # int8 [examples]: TRAIN, VAL, TEST, UNUSED or UNLABELLED
    first: int = 0
    group: ProcessGroup = ALONE  # whose other workers have the other examples
    node_type: NodeType = NODE_TYPE
    rows: Seeds | None = None
    where: str = "the labels"  # the table that they are from

    def of_split(self, split: int) -> Tensor:
        """Returns the sorted numbers of one split's labelled examples."""
        return (self.split == split).nonzero().flatten() + self.first

    def values_of(self, numbers: Tensor) -> Tensor:
        return self.values[numbers - self.first]

    def seeds(self, numbers: Tensor) -> Seeds:
        """Returns some of the examples as seeds, with their labels."""
        seeds = Seeds(self.node_type, numbers) if self.rows is None else self.rows[numbers]
        return replace(seeds, labels=self.values_of(numbers))

    def for_training(self) -> TrainingLabels:
        """Returns the training split's labels, which are all that a head may be fitted to."""
        return TrainingLabels(self.kind, self.values_of(self.of_split(TRAIN)), self.where, self.group)


def read_labels(examples: Examples, kind: LabelKind, group: ProcessGroup = ALONE) -> Labels:
    """Returns the labels of a worker's examples. A collective."""
    values = kind.encode(LabelColumn(examples.labels, examples.where, group))
    split = np.where(examples.labels.is_valid().to_numpy(False), examples.split, UNLABELLED).astype(np.int8)
    return Labels(
        kind, values, as_tensor(split), examples.first, group, examples.node_type, examples.rows, examples.where
    )


def fit_label_kind(examples: Examples, head: str, positive_class: object, group: ProcessGroup = ALONE) -> LabelKind:
    """Returns how a head in `HEADS` reads the labels: as numbers, or as the training split's classes. A collective."""
    if HEADS[head].labels == "numbers":
        return Numbers()
    column = LabelColumn(examples.labels, examples.where, group)
    return Classes.fit(column, examples.split == TRAIN, positive_class)


def default_head(examples: Examples) -> str:
    """Returns the head for labels of the type that `partition` stored them in."""
    return "regression" if examples.labels.type == pa.float64() else "classification"
