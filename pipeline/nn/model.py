"""The whole model. Its `forward` runs the column encoders and the layers. It holds the head, but does not apply it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from partitioning.formats.encoding import Encoding
from partitioning.formats.layout import stored_tensor_name, type_folder
from partitioning.formats.manifest import TableSchema
from partitioning.formats.types import EdgeType, NodeType
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.kernels import dense
from pipeline.nn.edge_inputs import EdgeInputs
from pipeline.nn.graphsage import GraphSAGE
from pipeline.nn.history import HistoryLayer
from pipeline.nn.id_table import IdTable
from pipeline.nn.label_inputs import LabelInputs
from pipeline.nn.pairs import PairLayer
from pipeline.runtime.sparse import Rows
from pipeline.sampling.minibatch import MiniBatch
from pipeline.stores.features import Bags
from pipeline.stores.seeds import PairSeeds

MoreInputs = dict[NodeType | EdgeType, Tensor]
"""Columns to append to the features of some node types, and to the neighbour means of some edge types."""


class Model(nn.Module):
    """Turns a mini-batch into embeddings, to which the task's objective then applies `head`.

    Args:
        encoders: Each node type's feature encoder. The stores apply its stored part, and the model the rest.
        layers: The GraphSAGE layers.
        head: The module that turns embeddings into predictions.
        edges: The weights for the edges' own features and ages, if they have any.
        labels: The weights for the neighbours' known labels, with --label-inputs.
        pairs: The layer that joins the two ends of a pair, if the labels are of pairs.

    Attributes:
        id_tables: The learned id vectors of the nodes at hand. They are loaded for each graph, by its ids.
        has_pretrained_ids: Whether this run has given those a start that leaves training little to do.
        fingerprint: The hash of the model's saved files, or None unless its weights are the ones in those files.
    """

    def __init__(
        self,
        encoders: dict[NodeType, NodeEncoder],
        layers: GraphSAGE,
        head: nn.Module | None = None,
        edges: EdgeInputs | None = None,
        labels: LabelInputs | None = None,
        pairs: PairLayer | None = None,
    ) -> None:
        super().__init__()
        self.encoders = encoders
        self.id_tables: dict[NodeType, IdTable] = {}
        self.has_pretrained_ids = False
        self.fingerprint: str | None = None
        # A checkpoint has all weights in one vector, so the order of these modules is part of its format.
        self.layers = layers
        self.head = head
        self.edges = edges
        self.labels = labels
        self.pairs = pairs
        # These are residual blocks, not sampled ones. Saved models have their weights under the name `blocks`.
        self.blocks = nn.ModuleList(_by_node_type(by_type) for by_type in layers.residuals)
        for kind, by_type in _timed_encoders(encoders).items():
            self.add_module(kind, _by_node_type(by_type))
        if edges is not None:
            layers.add_edge_inputs(edges)
        if labels is not None:
            layers.add_label_inputs(labels)
        history_layers = {}
        for node_type, encoder in encoders.items():
            if encoder.encoding.history:
                history_layers[node_type] = HistoryLayer(encoder.width(Stage.HISTORY), layers.dim)
                layers.add_history(node_type, history_layers[node_type])
        self.history_layers = _by_node_type(history_layers)

    def forward(self, batch: MiniBatch) -> Tensor:
        """Returns the embeddings [nodes, dim] of a loaded batch's query. With id vectors, this is a collective."""
        return self.embed(self.with_all_inputs(batch))

    def embed(self, batch: MiniBatch) -> Tensor:
        """Does the same for a batch that has all its inputs. Seeds that are pairs get one embedding each."""
        embeddings: Tensor = self.layers(batch)
        if self.pairs is not None and isinstance(batch.seeds, PairSeeds):
            embeddings = self.pairs(embeddings, batch)
        return embeddings

    def with_all_inputs(self, batch: MiniBatch) -> MiniBatch:
        """Encodes a batch's history, and appends to its features what no store can hold: timed inputs, id vectors."""
        history = {node_type: self.encode_history(node_type, sums) for node_type, sums in batch.history.items()}
        batch = replace(batch, history=history)
        if self.pairs is not None and isinstance(batch.seeds, PairSeeds):
            batch = replace(batch, seeds=self.pairs.encode_history(batch.seeds))
        batch = _appended(batch, self._timed_inputs(batch))
        for node_type in self.id_tables:
            batch = _appended(batch, self._id_vectors(batch, node_type))
        return batch

    def encode_history(self, node_type: NodeType, sums: Tensor) -> Tensor:
        """Returns the last layer's inputs, from rows of `read_history` on the model's device."""
        return self.encoders[node_type].encode(Stage.HISTORY, Columns(history=sums))

    def _timed_inputs(self, batch: MiniBatch) -> MoreInputs:
        inputs: MoreInputs = {}
        for name, ages in batch.ages.items():
            if isinstance(name, str):
                inputs[name] = self.encoders[name].encode(Stage.TIMED, Columns(ages=ages))
            else:  # the sources of an averaged hop
                of_sources = self.encoders[name[0]].encode(Stage.TIMED, Columns(ages=ages))
                coefficients = kernels.mean_coefficients(batch.blocks[0][name])
                inputs[name] = (of_sources * coefficients[:, :, None]).sum(1)
        return inputs

    def _id_vectors(self, batch: MiniBatch, node_type: NodeType) -> MoreInputs:
        """Looks up one type's id vectors, and their means over each averaged edge type from it. A collective."""
        bags: dict[NodeType | EdgeType, Bags] = {}
        if node_type in batch.input_nodes:
            nodes = batch.input_nodes[node_type]
            # Some nodes lose their own vector, so that the model also learns to embed a node that has none.
            rate = self.layers.settings.id_dropout if self.training else 0.0
            is_kept = batch.keys.keeps_id(batch.node_keys[node_type], rate)
            bags[node_type] = Bags(nodes[:, None], is_kept.float()[:, None])
        if batch.neighbour_means is not None:
            for edge_type, block in batch.blocks[0].items():
                if edge_type[0] == node_type:
                    bags[edge_type] = Bags(block.index, kernels.mean_coefficients(block))
        if not bags:
            return {}
        sums = self.id_tables[node_type].lookup(list(bags.values()), self.training)
        return dict(zip(bags, sums, strict=True))

    @property
    def widest_row(self) -> int:
        """The most values that a node has in any layer's input or output, by which a batch's memory is estimated."""
        return max(self.layers.dim, *(encoder.out_feats for encoder in self.encoders.values()))

    @property
    def has_timed_inputs(self) -> bool:
        """Whether any nodes have date columns."""
        return any(encoder.width(Stage.TIMED) for encoder in self.encoders.values())

    @property
    def edge_encodings(self) -> dict[str, Encoding]:
        return {} if self.edges is None else self.edges.encodings

    def trained_buffers(self) -> list[Tensor]:
        """Returns the buffers that a step may change, such as BatchNorm's statistics. The others are fitted before."""
        buffers = list(self.layers.buffers())
        if self.head is not None:
            buffers += self.head.buffers()
        return buffers

    def stored_buffers(self) -> dict[str, Tensor]:
        """Returns all buffers, under the names that files have for them."""
        return {stored_tensor_name(name): tensor for name, tensor in self.named_buffers()}

    def stored_tensors(self) -> dict[str, Tensor]:
        """Returns all that `model.safetensors` holds of it."""
        tensors = {stored_tensor_name(name): tensor for name, tensor in self.state_dict().items()}
        for node_type, encoder in self.encoders.items():
            tensors |= encoder.tensors(node_type)
        return tensors

    def load_stored_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        """Loads what `stored_tensors` gave, but for the scalers, which `NodeEncoder.from_tensors` has taken out."""
        own_names = {stored_tensor_name(name): name for name in self.state_dict()}
        self.load_state_dict({own_names.get(name, name): tensor for name, tensor in tensors.items()})

    def start_from(self, earlier: "Model") -> None:
        """Copies the weights of the model of --init-from, but for its head's. It has the same shape."""
        for name, module in self.named_children():
            if name not in ("head", "labels", "pairs"):
                module.load_state_dict(earlier.get_submodule(name).state_dict())
        if self.labels is not None and earlier.labels is not None and self.labels.reads_the_same(earlier.labels):
            self.labels.load_state_dict(earlier.labels.state_dict())
        if self.pairs is not None and earlier.pairs is not None:
            self.pairs.load_state_dict(earlier.pairs.state_dict())


def new_model(
    encoders: dict[NodeType, NodeEncoder],
    edge_encodings: Mapping[str, Encoding],
    settings: TrainSettings,
    schema: TableSchema,
    head: nn.Module,
    target_type: NodeType,
    *,
    label_fields: dict[str, Any],
    labelled_relation: str | None = None,
) -> Model:
    """Builds a model with random weights.

    Args:
        encoders: Each node type's feature encoder.
        edge_encodings: How the edges become inputs, for each relation whose edges have times or features.
        schema: The training graph's node types, relations and columns.
        head: The model's head. Its weights are drawn anew, with the rest.
        target_type: The type that the head is for.
        label_fields: The fields of `ModelManifest` that describe the labels, such as `classes`.
        labelled_relation: The relation whose pairs the head is for, if it is not for nodes.
    """
    in_feats = {node_type: encoder.out_feats for node_type, encoder in encoders.items()}
    layers = GraphSAGE(in_feats, settings, schema.edge_types)
    head.reset_parameters()  # type: ignore[operator]
    edges = None
    if edge_encodings:
        edges = EdgeInputs(schema.relations, edge_encodings, settings, encoders[target_type].schema.future_dates)
    labels = None
    if settings.label_inputs:
        labels = LabelInputs(schema, target_type, settings.dim, label_fields)
    pairs = None
    if labelled_relation:
        edge_type = schema.relations[labelled_relation].edge_types(labelled_relation)[0]
        pairs = PairLayer(edge_type, encoders, settings)
    return Model(encoders, layers, head, edges, labels, pairs)


def _timed_encoders(encoders: Mapping[NodeType, NodeEncoder]) -> dict[str, dict[NodeType, nn.Module]]:
    """Returns, by kind, the column encoders that run on the device. Their buffers are saved with the weights."""
    by_kind: dict[str, dict[NodeType, nn.Module]] = {}
    for node_type, encoder in encoders.items():
        for kind, column_encoder in encoder.kinds.items():
            if column_encoder in encoder.encoders(Stage.TIMED, Stage.HISTORY):
                by_kind.setdefault(kind, {})[node_type] = column_encoder
    return by_kind


def _by_node_type(modules: Mapping[NodeType, nn.Module]) -> nn.ModuleDict:
    return nn.ModuleDict({type_folder(node_type): module for node_type, module in modules.items()})


def _appended(batch: MiniBatch, more: MoreInputs) -> MiniBatch:
    features = dict(batch.features)
    means = dict(batch.neighbour_means or {})
    for name, rows in more.items():
        inputs: dict[Any, Rows] = features if isinstance(name, str) else means
        if name in inputs:
            inputs[name] = torch.cat([dense(inputs[name]), rows], 1)
        else:
            inputs[name] = rows
    return replace(batch, features=features, neighbour_means=None if batch.neighbour_means is None else means)
