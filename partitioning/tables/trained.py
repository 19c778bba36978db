"""The kinds that columns had in training. They hold for a model's later tables, whose cells may be few or empty."""

import pyarrow as pa

from partitioning.formats.manifest import ModelManifest, TableSchema
from partitioning.formats.times import TimeKind
from partitioning.formats.types import NodeType
from partitioning.tables.features import FeatureColumns


def trained_node_features(model: TableSchema, node_type: NodeType) -> FeatureColumns:
    nodes = model.node_types[node_type]
    return FeatureColumns(
        features=nodes.feature_columns,
        categories=list(nodes.tables.categorical_columns),
        timestamps=_with_kind(model, nodes.timestamp_columns),
    )


def trained_edge_features(model: TableSchema, name: str) -> FeatureColumns:
    relation = model.relations[name]
    return FeatureColumns(
        features=relation.feature_columns,
        categories=list(relation.categorical_columns),
        lists=[column for column, most_values in relation.categorical_columns.items() if most_values > 1],
        timestamps=_with_kind(model, relation.timestamp_columns),
    )


def _with_kind(model: TableSchema, columns: list[str]) -> dict[str, TimeKind]:
    return dict.fromkeys(columns, model.timeline.kind) if model.timeline else {}


def input_label_type(model: TableSchema | None, node_type: NodeType) -> pa.DataType | None:
    """Returns the type of the labels that a model with --label-inputs reads of one node type, and otherwise None."""
    if not isinstance(model, ModelManifest) or not model.settings.get("label_inputs") or node_type != model.target_type:
        return None
    if not model.classes:
        return pa.float64()
    kind = pa.array(model.classes).type
    return pa.list_(kind) if model.multilabel else kind
