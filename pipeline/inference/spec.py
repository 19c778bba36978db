"""What a job asks its workers to embed, and whether its model may be used on its graph.

This module imports no torch, so that a driver starts quickly.
"""

from dataclasses import dataclass

import numpy as np

from partitioning.formats.embeddings import part_file
from partitioning.formats.graph import Graph
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest, TableSchema
from partitioning.io import Digest, Folder, InputError, fingerprint, listed


@dataclass(frozen=True)
class EmbedSpec:
    """The graph, the model and the output of one inference job."""

    graph: Graph
    model_folder: Folder
    model: ModelManifest
    out: Folder
    predictions: bool
    precision: str = "auto"
    rotation: np.ndarray | None = None  # an orthogonal matrix to multiply the embeddings by
    space: str | None = None  # the fingerprint of the model whose space the rotation leads to
    only: np.ndarray | None = None  # sorted nodes, if not all are wanted
    finite_only: bool = True  # an embedding that is not finite is an error

    def manifest(self, contents: dict[str, Digest]) -> EmbeddingsManifest:
        """Returns the manifest of the embeddings, given the digests of their files."""
        nodes, model = self.graph.nodes, self.model
        shards = [shard for shard in nodes.shards if nodes.shard_sizes[shard]] if self.only is None else [0]
        return EmbeddingsManifest(
            nodes=nodes.num_nodes if self.only is None else len(self.only),
            dim=model.settings["dim"],
            files=[part_file(shard) for shard in shards],
            graph=self.graph.manifest.fingerprint,
            model=model.fingerprint,
            space=self.space or model.fingerprint,
            rotated=self.rotation is not None,
            contents=contents,
            **(model.as_json("classes", "multilabel", "positive_class") if self.predictions else {}),
        )


def check_fit(graph: Graph, folder: Folder, model: ModelManifest) -> None:
    """Refuses a graph whose features or edges are not of the kind that the model was trained on."""
    found, wanted = _describe_inputs(graph.manifest), _describe_inputs(model)
    differences = [
        f"the graph has {found[name]}, and the model was trained with {wanted[name]} ({name})"
        for name in found
        if found[name].casefold() != wanted[name].casefold()
    ]
    ours, theirs = _names_of_positions(graph.manifest), _names_of_positions(model)
    differences += [
        f"column {position} was '{theirs[position]}' in training, and is '{ours[position]}' in the graph"
        for position in ours.keys() & theirs.keys()
        if ours[position].casefold() != theirs[position].casefold()
    ]
    if differences:
        raise InputError(
            f"The model {folder} does not fit the graph {graph.folder}: {'; '.join(differences)}. "
            "Partition the tables as the model's were, or train a model on this graph."
        )


def check_layer_named(layer: str | None, folder: Folder, model: ModelManifest) -> None:
    """Refuses a model whose --layer the user has not named again, because importing that class would run its code."""
    needed = model.layer
    if needed is None and layer is not None:
        raise InputError(f"The model {folder} was not made with --layer. Leave that flag out.")
    if layer != needed:
        raise InputError(
            f"The model {folder} was made with the layer {needed!r}, whose code would run. If you trust it, name it "
            "again with --layer (in Python, layer=)." + f" You named {layer!r}." * bool(layer)
        )


def _names_of_positions(schema: TableSchema) -> dict[str, str]:
    """Returns the names of the feature columns that were given by position."""
    tables, names = schema.tables, schema.column_names or {"nodes": []}
    features = {*schema.feature_columns, *tables.categorical_columns}
    return {position: name for table in names["nodes"] for position, name in table.items() if position in features}


def _describe_inputs(schema: TableSchema) -> dict[str, str]:
    """Describes, by the flag that sets it, each thing that a graph and a model must agree on."""
    tables, widths = schema.tables, schema.feature_widths
    columns = [f"{name}[{width}]" for name, width in schema.feature_columns.items()]
    digest = f" (a list whose hash is {fingerprint(str(columns).casefold())[:6]})" * (len(columns) > 20)
    categories = ", ".join(sorted(tables.categorical_columns, key=str.casefold))
    return {
        "--feature-columns": f"{sum(widths)} features from {listed(columns, 20)}{digest}" if widths else "no features",
        "--categorical-columns": f"the categories {categories}" if categories else "no categories",
        "--directed": "directed edges" if tables.directed else "undirected edges",
        "--weight-column": f"weights from '{tables.weight_column}'" if tables.weight_column else "no weights",
    }
