"""Compares the versions in a node table by id. Such a table shows for itself how much its columns usually change."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from partitioning.formats.findings import Finding
from partitioning.formats.graph import ID_HASH, NodeSet
from partitioning.formats.versions import Versions
from pipeline.nights.node_columns import NodeRows, NodeSample, column_changes, read_columns

_EARLIER_UPDATES = 3


@dataclass(frozen=True)
class VersionRows:
    """The row that counts at one time, for each of some nodes."""

    versions: Versions
    id_hashes: np.ndarray
    first: np.ndarray  # each node's first version, which follows its blank row
    rows: np.ndarray

    @classmethod
    def at(cls, node_set: NodeSet, nodes: np.ndarray, time: float) -> Self:
        versions = Versions.of(node_set)
        first = [np.empty(0, np.int64)]
        rows = [np.empty(0, np.int64)]
        for shard, places in node_set.by_shard(nodes):
            first.append(versions.offsets[shard] + versions.first_rows(shard)[places] + 1)
            rows.append(versions.offsets[shard] + versions.rows_at(shard, time)[places])
        return cls(versions, node_set.take(nodes, ID_HASH).to_numpy(), np.concatenate(first), np.concatenate(rows))

    @property
    def exist(self) -> np.ndarray:
        """Which nodes have a version by then."""
        return self.rows >= self.first

    def read(self) -> NodeRows:
        return NodeRows(self.id_hashes[self.exist], list(read_columns(self.versions, self.rows[self.exist])))


def beyond_earlier_updates(changes: dict[str, Finding], now: VersionRows, then: VersionRows) -> dict[str, Finding]:
    """Takes from each column's change the least that it changed in the last few updates of the same nodes."""
    updated = (now.rows != then.rows) & then.exist
    earlier = []
    for _ in range(_EARLIER_UPDATES):
        has_older = updated & (then.rows > then.first)
        if not changes or 2 * has_older.sum() <= updated.sum():
            break
        older = replace(then, rows=then.rows - has_older)
        earlier.append(column_changes(then.read(), NodeSample.of(older.read()), None, None))
        then = older
    remaining = {}
    for column, change in changes.items():
        usual = min((update.get(column, Finding()).value for update in earlier), default=0)
        if change.value > usual:
            remaining[column] = replace(change, value=change.value - usual)
    return remaining
