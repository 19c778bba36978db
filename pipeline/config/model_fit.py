"""Refuses a model that may not be used on a graph: one of other types or columns, or whose --layer is not named."""

import pyarrow as pa

from partitioning.formats.graph import Graph
from partitioning.formats.manifest import GraphManifest, ModelManifest, TableSchema
from partitioning.formats.types import NodeSchema, NodeType, RelationSchema, TextModel
from partitioning.io import Folder, InputError, fingerprint, listed
from partitioning.io.settings import Names

_LISTED_COLUMNS = 20


def check_fit(graph: Graph, folder: Folder, model: ModelManifest) -> None:
    """Refuses a graph whose types, features or edges are not of the kind that the model in `folder` was trained on."""
    check_manifest_fit(graph.manifest, f"the graph {graph.folder}", folder, model)


def check_manifest_fit(graph: GraphManifest, where: str, folder: Folder, model: ModelManifest) -> None:
    """Does the same for a manifest, which the message calls `where`."""
    differences = schema_differences(graph, model)
    if differences:
        raise InputError(
            f"The model {folder} does not fit {where}: {'; '.join(differences)}. "
            "Partition the tables as the model's were, or train a model on this graph."
        )
    if model.settings.get("label_inputs"):
        check_label_type(graph.node_types[model.target_type].label_type, where, folder, model)
    if graph.timeline and model.timeline:
        graph.timeline.check_comparable(where, model.timeline, f"the graph that {folder} was trained on")


def check_layer_named(layer: str | None, folder: Folder, model: ModelManifest) -> None:
    """Refuses a model whose --layer the user has not named again, because importing that class would run its code."""
    if model.layer is None and layer is not None:
        raise InputError(f"The model {folder} was not made with --layer. Leave that flag out.")
    if layer != model.layer:
        named = f" You named {layer!r}." if layer else ""
        raise InputError(
            f"The model {folder} was made with the layer {model.layer!r}, whose code would run. If you trust it, name "
            f"it again with --layer (in Python, layer=).{named}"
        )


def describe_relations(typed: bool, ends: dict[str, tuple[NodeType, NodeType]]) -> str:
    """Names a graph's relations, each with the types that it joins."""
    if not typed:
        return "no types"
    relations = ", ".join(f"{name} ({src} to {dst})" for name, (src, dst) in sorted(ends.items()))
    return f"the relations {relations}"


def schema_differences(graph: TableSchema, model: ModelManifest) -> list[str]:
    """Lists, in words, how the types and columns of some tables differ from those that a model was trained on."""
    graph_relations = describe_relations(graph.typed, graph.relation_ends)
    model_relations = describe_relations(model.typed, model.relation_ends)
    if graph_relations != model_relations:
        return [f"the graph has {graph_relations}, and the model was trained with {model_relations}"]
    if _revision(graph.text_model) != _revision(model.text_model):
        has = _describe_text_model(graph.text_model)
        return [f"the graph has {has}, and the model was trained with {_describe_text_model(model.text_model)}"]
    by_table = []
    for name, nodes in graph.node_types.items():
        trained = model.node_types[name]
        by_table.append((name, _differences(_describe_nodes(nodes), _describe_nodes(trained))))
        by_table.append((name, _moved_columns(_names_of_positions(nodes), _names_of_positions(trained))))
    for name, edges in graph.relations.items():
        by_table.append((name, _differences(_describe_edges(edges), _describe_edges(model.relations[name]))))
    return [f"for {name}, {text}" if graph.typed else text for name, found in by_table for text in found]


def check_label_type(found: str | None, where: object, folder: object, model: ModelManifest) -> None:
    """Refuses the type of labels that was `found` in `where`, unless a model with --label-inputs can read it."""
    trained_type = pa.array(model.classes or [0.0]).type
    if model.multilabel:
        trained_type = pa.list_(trained_type)
    fitting = [str(trained_type)]
    if model.label_scale:
        fitting.append(str(pa.int64()))
    if found not in fitting:
        has = f"has labels of the type {found}" if found else "has no labels"
        raise InputError(
            f"The model {folder} reads the neighbours' training labels (--label-inputs), which were {trained_type}, "
            f"and {where} {has}. Give the node table its label column, with empty cells for unknown ones."
        )


def _differences(found: dict[str, str], trained: dict[str, str]) -> list[str]:
    return [
        f"the graph has {found[name]}, and the model was trained with {trained[name]} ({name})"
        for name in found
        if found[name].casefold() != trained[name].casefold()
    ]


def _moved_columns(found: dict[str, str], trained: dict[str, str]) -> list[str]:
    return [
        f"column {position} was '{trained[position]}' in training, and is '{found[position]}' in the graph"
        for position in found.keys() & trained.keys()
        if found[position].casefold() != trained[position].casefold()
    ]


def _names_of_positions(nodes: NodeSchema) -> dict[str, str]:
    """Returns the names of the feature columns that were given by position."""
    features = {*nodes.feature_columns, *nodes.tables.categorical_columns, *nodes.tables.text_columns}
    return {position: name for table in nodes.column_names for position, name in table.items() if position in features}


def _describe_nodes(nodes: NodeSchema) -> dict[str, str]:
    """Describes, by the flag that sets it, each thing about a node type that a graph and a model must agree on."""
    features = "no features"
    if nodes.feature_widths:
        columns = [f"{name}[{width}]" for name, width in nodes.feature_columns.items()]
        features = f"{sum(nodes.feature_widths)} features from {listed(columns, _LISTED_COLUMNS)}"
        if len(columns) > _LISTED_COLUMNS:
            features += f" (a list whose hash is {fingerprint(str(columns).casefold())[:6]})"
    categories = ", ".join(sorted(nodes.tables.categorical_columns, key=str.casefold))
    timestamps = listed(nodes.timestamp_columns)
    return {
        "--feature-columns": features,
        "--categorical-columns": f"the categories {categories}" if categories else "no categories",
        "--text-columns": _describe_text(nodes.tables.text_columns),
        "--feature-columns of timestamps": f"the timestamps {timestamps}" if timestamps else "no timestamps",
    }


def _revision(model: TextModel | None) -> str | None:
    """Only this must agree, so a text model's folder may move."""
    return model.revision if model else None


def _describe_text_model(model: TextModel | None) -> str:
    return f"--text-model {model.name}@{model.revision}" if model else "no --text-model"


def _describe_text(columns: Names) -> str:
    return f"the text {', '.join(sorted(columns, key=str.casefold))}" if columns else "no text"


def _describe_edges(edges: RelationSchema) -> dict[str, str]:
    """Does the same for a relation."""
    tables = edges.tables
    columns = [f"{name}[{width}]" for name, width in (edges.feature_columns | edges.categorical_columns).items()]
    columns += edges.timestamp_columns
    features = f"the edge features {', '.join(columns)}" if columns else "no edge features"
    if edges.categorical_columns:
        features += f" ({len(edges.categorical_columns)} categorical)"
    has_reverse = len(edges.edge_types("")) > 1
    return {
        "--time-column": "edges with times" if tables.time_column else "edges without times",
        "--edge-feature-columns": features,
        "--edge-text-columns": _describe_text(tables.edge_text_columns),
        "--directed": "undirected edges" if has_reverse or edges.undirected else "directed edges",
        "--both-directions": "weights for each direction" if has_reverse else "no weights for each direction",
        "--weight-column": f"weights from '{tables.weight_column}'" if tables.weight_column else "no weights",
    }
