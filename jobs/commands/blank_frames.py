"""Makes the frames that `TrainedModel.embed` needs and was not given, with the columns that the model expects."""

from typing import Any

import pyarrow as pa

from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import NodeType

_TIME_TYPES = {
    "zoned": pa.timestamp("us", "UTC"),
    "local": pa.timestamp("us"),
    "date": pa.date32(),
    "number": pa.float64(),
}


def no_edges(model: ModelManifest, name: str) -> pa.Table:
    """Returns a relation's table with no rows."""
    relation = model.relations[name]
    tables = relation.tables
    types = {tables.src_column: pa.string(), tables.dst_column: pa.string()}
    types |= _number_types(relation.feature_columns)
    for column, most_values in relation.categorical_columns.items():
        types[column] = pa.list_(pa.string()) if most_values > 1 else pa.string()
    if tables.weight_column:
        types[tables.weight_column] = pa.float64()
    for column in filter(None, [tables.time_column, *relation.timestamp_columns]):
        types[column] = _time_type(model)
    return pa.schema(types).empty_table()


def one_blank_node(model: ModelManifest, node_type: NodeType) -> pa.Table:
    """Returns a table of one node that has no values. It stands in for a type of which no node is needed."""
    nodes = model.node_types[node_type]
    columns: dict[str, Any] = {nodes.tables.id_column: [0]}
    for column, width in nodes.feature_columns.items():
        columns[column] = [[float("nan")] * width] if width > 1 else [float("nan")]
    for column in nodes.tables.categorical_columns:
        columns[column] = pa.nulls(1, pa.string())
    for column in nodes.timestamp_columns:
        columns[column] = pa.nulls(1, _time_type(model))
    if nodes.tables.node_time_column and model.timeline:
        columns[nodes.tables.node_time_column] = [model.timeline.show(model.timeline.latest)]
    return pa.table(columns)


def _number_types(widths: dict[str, int]) -> dict[str, pa.DataType]:
    return {column: pa.list_(pa.float64(), width) if width > 1 else pa.float64() for column, width in widths.items()}


def _time_type(model: ModelManifest) -> pa.DataType:
    return _TIME_TYPES[model.timeline.kind if model.timeline else "local"]
