"""Reads a node table that holds versions: many rows for an id, each of which counts from its time until the next.

The node shards have each node's last version. Beside each lies a shard of all versions, sorted by node and then by
time. A node's first row there is blank and at minus infinity, so at any time exactly one row counts.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pyarrow as pa

from partitioning.formats.graph import TIME, NodeSet
from partitioning.formats.layout import version_table
from partitioning.formats.times import visible_before


def _fields_of(node_set: NodeSet) -> dict[str, Any]:
    return {field.name: getattr(node_set, field.name) for field in fields(NodeSet)}


@dataclass(frozen=True)
class Versions(NodeSet):
    """All versions of one type's `nodes`. Its rows are numbered and read as a node set's are."""

    nodes: NodeSet

    @classmethod
    def of(cls, nodes: NodeSet) -> Self:
        own: dict[str, Any] = {
            "table": version_table(nodes.table),
            "shard_sizes": nodes.version_counts,
            "version_counts": None,
            "fingerprint": f"{nodes.fingerprint} versions",
        }
        return cls(**_fields_of(nodes) | own, nodes=nodes)

    def times(self, shard: int) -> np.ndarray:
        times: np.ndarray = self.read(shard, [TIME])[TIME].to_numpy()
        return times

    def first_rows(self, shard: int) -> np.ndarray:
        """Returns the row in a shard of each node's blank version."""
        return np.flatnonzero(self.times(shard) == -np.inf)

    def rows_at(self, shard: int, time: float) -> np.ndarray:
        """Returns, for each node of a shard, the row that counts at `time`."""
        first_rows = self.first_rows(shard)
        if not len(first_rows):
            return first_rows
        visible = self.times(shard) < visible_before(time, self.delay)
        rows: np.ndarray = first_rows + np.add.reduceat(visible, first_rows, dtype=np.int64) - 1
        return rows

    def node_span(self, shard: int) -> range:
        return self.nodes.span(shard)

    def node_of_each_row(self, shard: int) -> np.ndarray | slice:
        return np.cumsum(self.times(shard) == -np.inf) - 1


@dataclass(frozen=True)
class _NodesAt(NodeSet):
    """Nodes whose columns are those of the versions that count at one `time`."""

    versions: Versions
    time: float

    def read(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        return self.versions.read(shard, columns).take(self.versions.rows_at(shard, self.time))


def as_of(nodes: NodeSet, time: float | None) -> NodeSet:
    """Returns the nodes with the features that they had at `time`. Without versions, those never change."""
    if nodes.version_counts is None or time is None:
        return nodes
    own: dict[str, Any] = {"version_counts": None, "fingerprint": f"{nodes.fingerprint} at {time!r}"}
    return _NodesAt(**_fields_of(nodes) | own, versions=Versions.of(nodes), time=time)


def feature_rows(nodes: NodeSet) -> NodeSet:
    """Returns the rows that hold a type's features at all times: its versions, or else the nodes themselves."""
    return nodes if nodes.version_counts is None else Versions.of(nodes)
