"""What a job asks its workers to embed, and whether its model may be used on its graph.

This module imports no torch, so that a driver starts quickly.
"""

import fnmatch
import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from partitioning.formats.embeddings import part_file
from partitioning.formats.graph import Graph
from partitioning.formats.inventory import PARTS
from partitioning.formats.manifest import EmbeddingsManifest, ModelManifest
from partitioning.formats.types import NodeSchema, NodeType, RelationSchema
from partitioning.io import Digest, Folder, InputError, fingerprint, listed
from partitioning.tables.targets import Targets
from pipeline.config.sizing import FRACTION_FOR_GRAPH, Workload

# Reading and writing this much takes a worker about as long as starting Ray and further workers would.
_BYTES_PER_GPU = 8e9
_ABOUT_CLASSES = ("classes", "multilabel", "positive_class", "class_weights", "threshold")


@dataclass(frozen=True)
class EmbedSpec:
    """The graph, the model and the output of one inference job."""

    graph: Graph
    model_folder: Folder
    model: ModelManifest
    out: Folder
    types: list[NodeType]  # those that are written
    predictions: bool  # for the model's target type
    precision: str = "auto"
    rotations: dict[NodeType, np.ndarray] = field(default_factory=dict)  # orthogonal, to multiply the embeddings by
    space: str | None = None  # the fingerprint of the model whose space the rotations lead to
    only: np.ndarray | None = None  # sorted nodes of the one type, if not all are wanted
    splits: bool = True  # predictions come with each node's split
    finite_only: bool = True  # an embedding that is not finite is an error
    at: float | None = None  # as of when they are embedded, if anything in the graph depends on time
    targets: Targets | None = None  # in place of the nodes, its rows are embedded, each at its time
    absent: dict[NodeType, np.ndarray] = field(default_factory=dict)  # sorted nodes that are not written

    def present(self, node_type: NodeType, nodes: np.ndarray) -> np.ndarray | slice:
        """Returns what picks, from some nodes, those that are written."""
        return ~np.isin(nodes, self.absent[node_type]) if node_type in self.absent else slice(None)

    def file(self, node_type: NodeType, shard: int) -> str:
        return part_file(shard, node_type if self.graph.typed else None)

    def predicts(self, node_type: NodeType) -> bool:
        return self.predictions and node_type == self.model.target_type

    def useful_gpus(self, memory: float) -> int:
        """Returns the most GPUs that make this job faster, on machines with `memory` bytes."""
        workload = Workload.of(self.graph)
        rows = self.targets.table.rows if self.targets else workload.nodes
        layers = len(self.model.settings["fanouts"])
        values = workload.nodes * workload.in_feats + rows * self.model.settings["dim"] * layers
        size = workload.edge_bytes + 4 * values
        return math.ceil(size / min(_BYTES_PER_GPU, max(FRACTION_FOR_GRAPH * memory, 1)))

    def manifest(self, contents: dict[str, Digest]) -> EmbeddingsManifest:
        """Returns the manifest of the embeddings, given the digests of their files."""
        model, typed = self.model, self.graph.typed
        sizes = {
            name: self.graph.node_sets[name].shard_sizes if self.only is None else [len(self.only)]
            for name in self.types
        }
        files = [self.file(name, shard) for name in self.types for shard, size in enumerate(sizes[name]) if size]
        for name, absent in self.absent.items():
            sizes[name] = [sum(sizes[name]) - len(absent)]
        if self.targets:
            sizes, files = (
                {self.targets.node_type: [self.targets.table.rows]},
                sorted(fnmatch.filter(contents, f"*{PARTS}")),
            )
        return EmbeddingsManifest(
            nodes=sum(map(sum, sizes.values())),
            at=None if self.targets else self.at,
            of_targets=bool(self.targets),
            regression=self.predictions and bool(model.label_scale),
            dim=model.settings["dim"],
            files=files,
            graph=self.graph.manifest.fingerprint,
            model=model.fingerprint,
            space=self.space or model.fingerprint,
            rotated=bool(self.rotations),
            types={name: sum(each) for name, each in sizes.items()} if typed else None,
            target_type=model.target_type if typed else None,
            relation=model.relation,
            shared_space=list(dict.fromkeys(model.shared_space)),
            contents=contents,
            **(model.as_json(*_ABOUT_CLASSES) if self.predictions else {}),
        )


def check_fit(graph: Graph, folder: Folder, model: ModelManifest) -> None:
    """Refuses a graph whose types, features or edges are not of the kind that the model was trained on."""
    ours, differences = graph.manifest, []
    if (has := describe_relations(ours.typed, ours.relation_ends)) != (
        had := describe_relations(model.typed, model.relation_ends)
    ):
        differences = [f"the graph has {has}, and the model was trained with {had}"]
    else:
        for name, nodes in ours.node_types.items():
            found = _differences(_describe_nodes(nodes), _describe_nodes(model.node_types[name]))
            found += _moved_columns(_names_of_positions(nodes), _names_of_positions(model.node_types[name]))
            differences += [f"for {name}, " * ours.typed + each for each in found]
        for name, edges in ours.relations.items():
            found = _differences(_describe_edges(edges), _describe_edges(model.relations[name]))
            differences += [f"for {name}, " * ours.typed + each for each in found]
    if differences:
        raise InputError(
            f"The model {folder} does not fit the graph {graph.folder}: {'; '.join(differences)}. "
            "Partition the tables as the model's were, or train a model on this graph."
        )
    if model.settings.get("label_inputs"):
        _check_labels(graph, folder, model)
    if ours.timeline and model.timeline:
        ours.timeline.check_comparable(str(graph.folder), model.timeline, f"the graph that {folder} was trained on")


def _check_labels(graph: Graph, folder: Folder, model: ModelManifest) -> None:
    found = graph.node_sets[model.target_type].label_type
    kind = pa.array(model.classes or [0.0]).type
    fitting = [pa.list_(kind) if model.multilabel else kind, *[pa.int64()] * bool(model.label_scale)]
    if found not in [str(each) for each in fitting]:
        has = f"has labels of the type {found}" if found else "has no labels"
        raise InputError(
            f"The model {folder} reads the neighbours' training labels (--label-inputs), which were {fitting[0]}, and "
            f"{graph.folder} {has}. Give the node table its label column, with empty cells for unknown ones."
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


def describe_relations(typed: bool, ends: dict[str, tuple[NodeType, NodeType]]) -> str:
    """Names a graph's relations, each with the types that it joins."""
    relations = ", ".join(f"{name} ({src} to {dst})" for name, (src, dst) in sorted(ends.items()))
    return f"the relations {relations}" if typed else "no types"


def _differences(found: dict[str, str], wanted: dict[str, str]) -> list[str]:
    return [
        f"the graph has {found[name]}, and the model was trained with {wanted[name]} ({name})"
        for name in found
        if found[name].casefold() != wanted[name].casefold()
    ]


def _moved_columns(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [
        f"column {position} was '{theirs[position]}' in training, and is '{ours[position]}' in the graph"
        for position in ours.keys() & theirs.keys()
        if ours[position].casefold() != theirs[position].casefold()
    ]


def _names_of_positions(nodes: NodeSchema) -> dict[str, str]:
    """Returns the names of the feature columns that were given by position."""
    features = {*nodes.feature_columns, *nodes.tables.categorical_columns}
    return {position: name for table in nodes.column_names for position, name in table.items() if position in features}


def _describe_nodes(nodes: NodeSchema) -> dict[str, str]:
    """Describes, by the flag that sets it, each thing about a node type that a graph and a model must agree on."""
    widths, columns = nodes.feature_widths, [f"{name}[{width}]" for name, width in nodes.feature_columns.items()]
    digest = f" (a list whose hash is {fingerprint(str(columns).casefold())[:6]})" * (len(columns) > 20)
    categories = ", ".join(sorted(nodes.tables.categorical_columns, key=str.casefold))
    return {
        "--feature-columns": f"{sum(widths)} features from {listed(columns, 20)}{digest}" if widths else "no features",
        "--categorical-columns": f"the categories {categories}" if categories else "no categories",
        "--feature-columns of timestamps": f"the timestamps {listed(nodes.timestamp_columns)}"
        if nodes.timestamp_columns
        else "no timestamps",
    }


def _describe_edges(edges: RelationSchema) -> dict[str, str]:
    """Does the same for a relation."""
    tables, both = edges.tables, len(edges.edge_types("")) > 1
    columns = [f"{name}[{width}]" for name, width in (edges.feature_columns | edges.categorical_columns).items()]
    kinds = f" ({len(edges.categorical_columns)} categorical)" * bool(edges.categorical_columns)
    return {
        "--time-column": "edges with times" if tables.time_column else "edges without times",
        "--edge-feature-columns": f"the edge features {', '.join(every)}{kinds}"
        if (every := columns + edges.timestamp_columns)
        else "no edge features",
        "--directed": "directed edges" if not both and not edges.undirected else "undirected edges",
        "--both-directions": "weights for each direction" if both else "no weights for each direction",
        "--weight-column": f"weights from '{tables.weight_column}'" if tables.weight_column else "no weights",
    }
