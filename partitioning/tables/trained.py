"""The kinds that columns had in training. They hold for a model's later tables, whose cells may be few or empty."""

import pyarrow as pa

from partitioning.formats.manifest import ModelManifest, TableSchema
from partitioning.formats.times import TimeKind
from partitioning.formats.types import NodeType
from partitioning.tables.features import FeatureColumns
from partitioning.tables.types import is_list, is_text


def trained_node_features(model: TableSchema, node_type: NodeType) -> FeatureColumns:
    nodes = model.node_types[node_type]
    return FeatureColumns(
        features=nodes.feature_columns,
        categories=list(nodes.tables.categorical_columns),
        texts=list(nodes.tables.text_columns),
        timestamps=_with_kind(model, nodes.timestamp_columns),
        plain_codes=nodes.plain_codes,
    )


def trained_edge_features(model: TableSchema, name: str) -> FeatureColumns:
    relation = model.relations[name]
    texts = list(relation.tables.edge_text_columns)
    categories = {column: slots for column, slots in relation.categorical_columns.items() if column not in texts}
    return FeatureColumns(
        features=relation.feature_columns,
        categories=list(categories),
        lists=[column for column, most_values in categories.items() if most_values > 1],
        texts=texts,
        timestamps=_with_kind(model, relation.timestamp_columns),
        plain_codes=relation.plain_codes,
    )


def _with_kind(model: TableSchema, columns: list[str]) -> dict[str, TimeKind]:
    return dict.fromkeys(columns, model.timeline.kind) if model.timeline else {}


def has_local_times(model: TableSchema | None) -> bool:
    return bool(model and model.timeline and model.timeline.kind == "local")


def input_label_type(model: TableSchema | None, node_type: NodeType) -> pa.DataType | None:
    """Returns the type of the labels that a model with --label-inputs reads of one node type, and otherwise None."""
    if not isinstance(model, ModelManifest) or not model.settings.get("label_inputs") or node_type != model.target_type:
        return None
    if not model.classes:
        return pa.float64()
    kind = pa.array(model.classes).type
    return pa.list_(kind) if model.multilabel else kind


def can_be_read_as(found: pa.DataType | None, trained: pa.DataType) -> bool:
    """Returns whether labels that look like the type `found`, or are all missing, convert to the type of training."""
    if found is None:
        return True
    return not is_list(found) and not is_list(trained) and (is_text(trained) or not is_text(found))
