"""The tasks that move the nodes of a graph, which was partitioned by hash, into the parts that a method has chosen.

Within a part, nodes stay in the order of their id hashes, which also decide the shard.
"""

import collections
from dataclasses import dataclass

import numpy as np

from partitioning.construct.edges import NodeIndex, Renumbering
from partitioning.construct.node_rows import node_schema
from partitioning.construct.shuffle import BUCKET, ShuffleFile, scatter
from partitioning.formats.graph import FEATURES, ID_HASH, REMAINDERS, TIME, NodeSet, pack_remainders
from partitioning.formats.id_hashes import shard_of
from partitioning.formats.versions import feature_rows
from partitioning.io import Folder
from partitioning.io.tasks import StageRunner
from partitioning.tables.columns import NodeColumns


@dataclass(frozen=True)
class Assignment:
    """A file that has each node's part, in the narrowest unsigned type."""

    scratch: Folder
    name: str
    parts: int
    first: int = 0  # the place in it of node 0 of the type that is being moved

    @property
    def dtype(self) -> np.dtype:
        return np.min_scalar_type(self.parts - 1)

    def read(self, nodes: range) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(
            self.scratch.read(self.name, size * nodes.start, size * nodes.stop) if nodes else b"", self.dtype
        )

    def new_shards(self, first: int, id_hashes: np.ndarray, shards: int) -> np.ndarray:
        """Returns the shard that each of the nodes from `first` on moves to."""
        per_part = shards // self.parts
        parts = self.read(range(self.first + first, self.first + first + len(id_hashes)))
        return (parts.astype(np.int32) * per_part + shard_of(id_hashes, per_part)).astype(np.int32)


def move_nodes(
    name: str, assignment: Assignment, node_set: NodeSet, columns: NodeColumns, shard: int
) -> list[ShuffleFile]:
    """The task that shuffles one shard's nodes to their new shards."""
    rows = feature_rows(node_set)
    table = rows.read(shard)
    shards = len(node_set.shards)
    if FEATURES in table.column_names and REMAINDERS not in table.column_names:  # other shards may have some
        no_remainders = pack_remainders(np.empty((len(table), 0)))
        table = table.add_column(table.column_names.index(FEATURES) + 1, REMAINDERS, no_remainders)
    table = table.cast(node_schema(columns))  # Parquet has renamed the items of lists
    id_hashes = node_set.read(shard, [ID_HASH])[ID_HASH].to_numpy()
    buckets = assignment.new_shards(node_set.span(shard).start, id_hashes, shards)
    table = table.append_column(BUCKET, [buckets[rows.node_of_each_row(shard)]])
    if columns.time:  # the blank versions are added again
        table = table.filter(table[TIME].to_numpy() > -np.inf)
    return scatter(assignment.scratch, name, [table], shards)


def renumber(stages: StageRunner, stage: str, assignment: Assignment, index: NodeIndex, moved: Renumbering) -> None:
    """Writes the new number of every node of one type, into the files of `moved`."""
    tasks = [(assignment, index, group) for group in range(index.groups)]
    filled = collections.Counter[int]()
    firsts = []
    for counts in stages.run(f"count to {stage}", _count_moves, tasks):
        firsts.append([int(moved.offsets[shard]) + filled[shard] for shard, _ in counts])
        filled.update(dict(counts))
    stages.run(stage, _write_numbers, [(*task, first, moved) for task, first in zip(tasks, firsts, strict=True)])


def _new_shards(assignment: Assignment, index: NodeIndex, group: int) -> np.ndarray:
    return assignment.new_shards(index.first_node(group), index.id_hashes(group), len(index.offsets) - 1)


def _count_moves(_name: str, assignment: Assignment, index: NodeIndex, group: int) -> list[list[int]]:
    """The task that returns [shard, nodes] for each shard that some of a group's nodes move to."""
    counts: list[list[int]] = np.stack(np.unique(_new_shards(assignment, index, group), return_counts=True), 1).tolist()
    return counts


def _write_numbers(
    _name: str, assignment: Assignment, index: NodeIndex, group: int, firsts: list[int], moved: Renumbering
) -> None:
    """The task that numbers a group's nodes, given the first number that it has in each of those shards."""
    shards = _new_shards(assignment, index, group)
    _, counts = np.unique(shards, return_counts=True)
    numbers = np.empty(len(shards), np.int32)
    shifts = np.array(firsts, np.int64) - counts.cumsum() + counts
    numbers[np.argsort(shards, kind="stable")] = np.arange(len(shards)) + np.repeat(shifts, counts)
    moved.scratch.write(moved.file(group), numbers)
