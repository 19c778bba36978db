"""What a column encoder reads: the names of a table's columns, and their values in some rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self, TypeAlias

import numpy as np
import pyarrow as pa
from torch import Tensor

from partitioning.formats.graph import CATEGORIES, FEATURES, NodeSet, category_column, text_column
from partitioning.formats.types import NodeSchema, RelationSchema
from pipeline.runtime.times import AGES
from pipeline.stores import as_tensor

Strings: TypeAlias = pa.Array | pa.ChunkedArray
"""A text or categorical column: a string for each row, or in the latter perhaps a list of them."""


@dataclass(frozen=True)
class ColumnSchema:
    """The user's names for the feature columns of one node type or relation."""

    numbers: list[str] = field(default_factory=list)  # a name for each value, so several for a column of lists
    categories: list[str] = field(default_factory=list)
    ages: list[str] = field(default_factory=list)  # of dates, after an edge's own time
    # Only edges have this. They store hashes in place of strings, in so many slots for each categorical column.
    hash_slots: list[int] | None = None
    # Whether a date after the time that is asked about is an input. Where training rows have times of their own, such a
    # date would tell them what is to come, and so it counts as missing.
    future_dates: bool = False
    texts: list[str] = field(default_factory=list)  # that are read word by word. Those of edges are categories too.

    @classmethod
    def of_nodes(cls, nodes: NodeSchema, future_dates: bool = False) -> Self:
        numbers = []
        for name, width in nodes.feature_columns.items():
            if width == 1 or name in nodes.tables.text_columns:  # one value of a text's vector means nothing
                numbers += [name] * width
            else:
                numbers += [f"{name}[{place}]" for place in range(width)]
        return cls(
            numbers=numbers,
            categories=list(nodes.tables.categorical_columns),
            ages=nodes.timestamp_columns,
            future_dates=future_dates,
            texts=nodes.word_columns,
        )

    @classmethod
    def of_edges(cls, relation: RelationSchema, future_dates: bool = False) -> Self:
        dates = list(relation.timestamp_columns)
        if relation.tables.time_column:
            dates.insert(0, relation.tables.time_column)
        return cls(
            numbers=relation.column_of_each_value,
            categories=list(relation.categorical_columns),
            ages=[f"{name} (age)" for name in dates],
            hash_slots=list(relation.categorical_columns.values()),
            future_dates=future_dates,
            texts=[name for name in relation.tables.edge_text_columns if name in relation.categorical_columns],
        )

    @property
    def is_of_edges(self) -> bool:
        return self.hash_slots is not None


@dataclass(frozen=True)
class Columns:
    """The values of some nodes or edges. A tensor is None where the table has no such column. NaN is a missing value.

    For sampled edges the tensors have two leading dimensions, [destinations, fanout], in place of the rows.
    """

    numbers: Tensor | None = None  # [rows, numbers]
    ages: Tensor | None = None  # [rows, dates], at the time that is asked about
    categories: Mapping[str, Strings] = field(default_factory=dict)  # of nodes, by casefolded name
    category_hashes: Tensor | None = None  # of edges: [rows, slots], with 0 in an empty slot
    degrees: Tensor | None = None  # of nodes: [rows]
    id_vectors: Tensor | None = None  # of nodes: [rows, width]
    texts: Mapping[str, Strings] = field(default_factory=dict)  # of nodes, by casefolded name
    history: Tensor | None = None  # of nodes: [rows, sums], at the time that is asked about

    @classmethod
    def of_shard(cls, node_set: NodeSet, shard: int, degrees: Tensor | None = None) -> Self:
        """Reads the columns of a shard's nodes that do not depend on the time."""
        categories = {}
        for name in node_set.categorical_columns:
            categories[name.casefold()] = node_set.read(shard, [category_column(name)])[0]
        texts = {name.casefold(): node_set.read(shard, [text_column(name)])[0] for name in node_set.text_columns}
        return cls(
            numbers=as_tensor(node_set.read_features(shard)), categories=categories, degrees=degrees, texts=texts
        )

    @classmethod
    def of_nodes(cls, node_set: NodeSet, nodes: np.ndarray) -> Self:
        """Reads the numbers, categories and text of some sorted nodes."""
        categories = {}
        for name in node_set.categorical_columns:
            categories[name.casefold()] = node_set.take(nodes, category_column(name))
        texts = {name.casefold(): node_set.take(nodes, text_column(name)) for name in node_set.text_columns}
        return cls(numbers=as_tensor(node_set.take_features(nodes)), categories=categories, texts=texts)

    @classmethod
    def of_edges(cls, edata: Mapping[str, Tensor]) -> Self:
        """Takes the attributes of some edges, with ages in place of their times."""
        return cls(numbers=edata.get(FEATURES), ages=edata.get(AGES), category_hashes=edata.get(CATEGORIES))

    def category(self, name: str) -> Strings:
        return self.categories[name.casefold()]

    def text(self, name: str) -> Strings:
        return self.texts[name.casefold()]

    def __getitem__(self, rows: slice | np.ndarray) -> "Columns":
        tensors = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return Columns(categories=_take(self.categories, rows), texts=_take(self.texts, rows), **tensors)


def _take(columns: Mapping[str, Strings], rows: slice | np.ndarray) -> dict[str, Strings]:
    return {name: column[rows] if isinstance(rows, slice) else column.take(rows) for name, column in columns.items()}
