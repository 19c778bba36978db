"""A few nodes that are read as a stored node set is, so that the encoders need not know where rows come from."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from partitioning.formats.graph import REMAINDERS, NodeSet
from partitioning.formats.inventory import Inventory
from partitioning.formats.types import NodeSchema, NodeType
from partitioning.io import Folder

_NO_FILES = Inventory(Folder("memory://"), {}, "")


@dataclass(frozen=True)
class NodesInMemory(NodeSet):
    """A node set whose one shard is a table."""

    rows: pa.Table

    @classmethod
    def of(cls, node_type: NodeType, schema: NodeSchema, rows: pa.Table) -> Self:
        """`rows` has the columns of a stored shard."""
        if REMAINDERS in rows.column_names and not len(pc.list_flatten(rows[REMAINDERS])):
            rows = rows.drop_columns(REMAINDERS)
        return cls(
            inventory=_NO_FILES,
            fingerprint="",
            table="",
            shard_sizes=[len(rows)],
            type=node_type,
            feature_columns=schema.feature_columns,
            categorical_columns=list(schema.tables.categorical_columns),
            text_columns=schema.word_columns,
            timestamp_columns=schema.timestamp_columns,
            label_type=str(rows["label"].type) if "label" in rows.column_names else None,
            clusters=1,
            version_counts=None,
            delay=0,
            rows=rows,
        )

    def read(self, shard: int, columns: list[str] | None = None) -> pa.Table:
        if columns is None:
            return self.rows
        return self.rows.select([name for name in columns if name in self.rows.column_names])
