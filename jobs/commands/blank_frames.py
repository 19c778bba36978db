"""Makes the frames that `TrainedModel.embed` needs and was not given.

Their columns are null, and are read with the kinds that they had in training.
"""

from typing import Any

import pyarrow as pa

from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType


def no_edges(model: ModelManifest, name: str) -> pa.Table:
    """Returns a relation's table with no rows."""
    relation = model.relations[name]
    tables = relation.tables
    names = [tables.src_column, tables.dst_column, *filter(None, [tables.weight_column, tables.time_column])]
    names += [*relation.feature_columns, *relation.categorical_columns, *relation.timestamp_columns]
    return pa.table({relation.column_names.get(column, column): pa.nulls(0) for column in names})


def one_blank_node(model: ModelManifest, node_type: NodeType) -> pa.Table:
    """Returns a table of one node that has no values. It stands in for a type of which no node is needed."""
    nodes = model.node_types[node_type]
    tables = nodes.tables
    names = [*nodes.feature_columns, *tables.categorical_columns, *nodes.timestamp_columns]
    names += filter(None, [tables.label_column, tables.split_column])
    columns: dict[str, Any] = {tables.id_column: [0]} | dict.fromkeys(names, pa.nulls(1))
    if tables.node_time_column and model.timeline:
        columns[tables.node_time_column] = [model.timeline.show(model.timeline.latest)]
    return pa.table(columns)
