"""The protocol that turns one kind of column, of nodes or of edges, into inputs of the model.

To add a kind, subclass `ColumnEncoder` in a new file and name it in `ENCODERS` in `pipeline/config/registry.py`.

An encoder's life has three steps:

1. `choose` looks at the training rows, and returns a JSON *state*, such as a vocabulary. The manifest keeps that.
2. `build` makes the encoder from the state, for a new model or a saved one.
3. `forward` encodes rows. Its `stage` says when that happens.
"""

import abc
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from partitioning.formats.graph import NodeSet
from partitioning.formats.history import History
from pipeline.config.settings import TrainSettings
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.runtime.process_group import ALONE, ProcessGroup

FitMask = Callable[[int], np.ndarray]
"""From a shard to a boolean for each of its rows: whether training may know of it."""


class Stage(enum.IntEnum):
    """When an encoder runs. A row's inputs come in this order, and within a stage in that of `ENCODERS`."""

    STORED = 0  # It depends on the row alone. The outputs are standardised, and those of nodes are cached.
    TIMED = 1  # It reads `Columns.ages`, so it runs in every batch, on the device. The outputs are used as they are.
    LEARNED = 2  # It stands for a lookup of trained vectors.
    HISTORY = 3  # It reads `Columns.history`, of the nodes that are asked about alone, and feeds the last layer.


FIRST_LAYER_STAGES = (Stage.STORED, Stage.TIMED, Stage.LEARNED)


@dataclass(frozen=True)
class TrainingTable:
    """One node type or relation, as `ColumnEncoder.choose` may see it.

    Edges have no rows here, since which of them training may see depends on each seed's time. Their encoders get a
    sample in `ColumnEncoder.fit`.
    """

    schema: ColumnSchema
    settings: TrainSettings
    group: ProcessGroup = ALONE
    node_set: NodeSet | None = None
    shards: range = range(0)  # those of `node_set` that this worker reads
    fit_mask: FitMask | None = None
    id_dim: int = 0  # the width of the id vectors that the plan gives these nodes
    takes_sparse_rows: bool = True  # a batch can keep these nodes' stored inputs sparse, so many are cheap
    history: History | None = None  # the sums over earlier edges that these nodes get

    def masks(self) -> Iterator[tuple[NodeSet, int, np.ndarray]]:
        """Yields each of this worker's shards, with the mask of the rows that training may know of."""
        for shard in self.shards:
            assert self.node_set is not None and self.fit_mask is not None
            yield self.node_set, shard, self.fit_mask(shard)

    def rows(self) -> Iterator[Columns]:
        """Yields this worker's training rows, a shard at a time."""
        for node_set, shard, mask in self.masks():
            yield Columns.of_shard(node_set, shard)[np.flatnonzero(mask)]


class ColumnEncoder(nn.Module, abc.ABC):
    """Encodes all of a table's columns of one kind."""

    stage: ClassVar[Stage] = Stage.STORED
    # It only restates other inputs, or the graph, for a neural network's sake. Baselines and nights leave it out.
    is_derived: ClassVar[bool] = False

    names: list[str]  # for each output, what explanations and reports call it. Several may share a name.
    is_sparse = False  # its outputs are many and nearly all zeros. Those of nodes are not standardised.

    @classmethod
    @abc.abstractmethod
    def choose(cls, table: TrainingTable) -> Any:
        """Returns the state for a new model, or None if the table has no such column. A collective."""

    @classmethod
    def build(cls, schema: ColumnSchema, state: Any) -> "ColumnEncoder":
        return cls(schema, state)

    def __init__(self, schema: ColumnSchema, state: Any) -> None:
        super().__init__()

    def fit(self, sample: Columns, group: ProcessGroup) -> None:
        """Fills any buffers from what some training batches have sampled. A collective.

        All encoders of edges get this call, and of nodes those of `Stage.TIMED` and `Stage.HISTORY`.
        """

    @abc.abstractmethod
    def forward(self, columns: Columns) -> Tensor:
        """Returns [rows, len(names)], with NaN for a missing value."""

    def profile(self, columns: Columns) -> tuple[list[str], np.ndarray]:
        """Returns the values [rows, columns] whose distribution a night must keep, after their names."""
        return self.names, self(columns).numpy()

    @property
    def is_profiled(self) -> bool:
        """Whether nights are checked by its `profile`. Dates and edges have checks of their own."""
        return bool(self.names) and not self.is_derived and self.stage not in (Stage.TIMED, Stage.HISTORY)
