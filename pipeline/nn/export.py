"""A trained model as a torch module of DGL's own layers, for use in the user's code."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.inventory import type_folder
from partitioning.formats.manifest import ModelManifest
from partitioning.formats.types import EDGE_TYPE, NODE_TYPE, NodeType
from partitioning.io import InputError
from pipeline.config.settings import TrainSettings
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns
from pipeline.nn.dgl_layer import call_layer, one_head, weight_argument
from pipeline.nn.layer import Layer
from pipeline.nn.model import Model
from pipeline.sampling.dgl_import import import_dgl


class DglModel(nn.Module):
    """A trained model in DGL's own `layers`. `head` maps an embedding to class logits or the predicted number.

    With several edge types, each of the `layers` is a `HeteroGraphConv`, whose modules go by canonical edge type.
    """

    def __init__(
        self,
        model: Model,
        manifest: ModelManifest,
        head: nn.Module | None,
        id_vectors: Callable[[NodeType, Any], Tensor],
    ) -> None:
        """`head` is what the model's own exports, and `id_vectors` returns those of some ids of one type."""
        super().__init__()
        if model.edges or model.has_timed_inputs or model.labels:
            raise InputError(
                "DGL's layers have nothing like this model's times, edge features or label inputs. Use `embed`."
            )
        self._one_edge_type = manifest.edge_types == [EDGE_TYPE]
        self._typed = manifest.typed
        self._weighted = any(relation.tables.weight_column for relation in manifest.relations.values())
        self._encoders = model.encoders
        self.layers = nn.ModuleList()
        for layers in model.layers.stack:
            copies = {edge_type: _dgl_layer(layer, model.layers.settings) for edge_type, layer in layers.items()}
            if self._one_edge_type:
                self.layers.append(copies[EDGE_TYPE])
            else:
                self.layers.append(import_dgl().nn.HeteroGraphConv(copies, "sum"))
        self.blocks = copy.deepcopy(model.blocks)  # of --architecture residual
        self.head = head
        self.id_vectors = id_vectors
        for node_type, encoder in model.encoders.items():
            self.register_buffer(_buffer("mean", node_type), encoder.scaler.mean.clone())
            self.register_buffer(_buffer("scale", node_type), encoder.scaler.scale.clone())

    def forward(
        self,
        graph: Any,
        features: Any = None,
        *,
        categories: Any = None,
        degrees: Any = None,
        edge_weight: Any = None,
        ids: Any = None,
    ) -> Any:
        """Returns the embeddings of all nodes of a DGL `graph`, or of the seeds of a list of blocks, one a layer.

        The graph must be as `partition` makes it: no self-loops or repeats, and an undirected edge in both directions.
        `features` are the input nodes' numeric columns as in the table, with NaN for a missing value. A model that was
        trained with them also needs `categories` (each column's values, by its name), `edge_weight` (on blocks, one
        for each) and, for id vectors, the nodes' `ids`. One with degree features needs their in-`degrees` on blocks.

        For a typed graph each of these, and the result, is a dict by node type, and `edge_weight` one by edge type.
        The reverse of the relation (user, bought, item) is the edge type (item, rev_bought, user).
        """
        is_whole = not isinstance(graph, list | tuple)
        blocks = [graph] * len(self.layers) if is_whole else graph
        if len(blocks) != len(self.layers):
            raise InputError(f"The model has {len(self.layers)} layers, and was given {len(blocks)} blocks.")
        if self._weighted != (edge_weight is not None):
            raise InputError(f"The model was trained {'with' if self._weighted else 'without'} `edge_weight`.")
        edge_weights = edge_weight if isinstance(edge_weight, Sequence) else [edge_weight] * len(blocks)

        h = {}
        for node_type, encoder in self._encoders.items():
            its_degrees = self._of_type(degrees, node_type)
            if is_whole and its_degrees is None and encoder.encoding.degrees:
                its_degrees = self._degrees(graph, node_type, edge_weight)
            h[node_type] = self._input(
                node_type,
                self._of_type(features, node_type),
                self._of_type(categories, node_type) or {},
                its_degrees,
                self._of_type(ids, node_type),
            )
        for depth, (layer, block, weight) in enumerate(zip(self.layers, blocks, edge_weights, strict=True)):
            outputs = self._call(layer, block, h, weight)
            h = {name: self._update(depth, name, rows, h[name][: len(rows)]) for name, rows in outputs.items()}
        return h if self._typed else h[NODE_TYPE]

    def _of_type(self, argument: Any, node_type: NodeType) -> Any:
        if self._typed and argument is not None:
            return argument.get(node_type)
        return argument

    def _degrees(self, graph: Any, node_type: NodeType, edge_weight: Any) -> Any:
        edge_types = [name for name in graph.canonical_etypes if self._one_edge_type or name[2] == node_type]
        return sum(_in_degrees(graph, edge_type, edge_weight) for edge_type in edge_types)

    def _update(self, depth: int, node_type: NodeType, rows: Tensor, h_dst: Tensor) -> Tensor:
        is_last = depth == len(self.layers) - 1
        if not self.blocks:
            return F.normalize(rows if is_last else rows.relu())
        rows = self.blocks[depth].get_submodule(type_folder(node_type))(h_dst, rows)
        return F.normalize(rows) if is_last else rows

    def _call(self, layer: nn.Module, block: Any, h: dict[NodeType, Tensor], weight: Any) -> dict[NodeType, Tensor]:
        if self._one_edge_type:
            h_src = h[NODE_TYPE]
            weight = None if weight is None else weight.float()
            return {NODE_TYPE: call_layer(layer, block, h_src, h_src[: block.num_dst_nodes()], weight)}
        arguments = {}
        for name, values in (weight or {}).items():
            edge_type = block.to_canonical_etype(name)
            arguments[edge_type[1]] = weight_argument(block[edge_type], values.float())
        h_dst = {name: rows[: block.num_dst_nodes(name)] for name, rows in h.items()}
        return {name: one_head(rows) for name, rows in layer(block, (h, h_dst), mod_kwargs=arguments).items()}

    def _input(
        self,
        node_type: NodeType,
        features: Tensor | None,
        categories: Mapping[str, Sequence[Any]],
        degrees: Tensor | None,
        ids: Any,
    ) -> Tensor:
        """Returns the first layer's input for the nodes of one type."""
        encoder = self._encoders[node_type]
        whose = f" for {node_type}" if self._typed else ""
        for column in [*encoder.encoding.vocabularies, *encoder.schema.texts]:
            if column not in categories:
                raise InputError(f"The model needs `categories` with the column {column!r}{whose}.")
        if encoder.encoding.degrees and degrees is None:
            raise InputError("The model has degree features, so on blocks it needs the input nodes' `degrees`.")
        num_given = 0 if features is None else features.shape[1]
        if num_given != len(encoder.schema.numbers):
            raise InputError(
                f"The model needs {len(encoder.schema.numbers)} features{whose}, and was given {num_given}."
            )
        if encoder.encoding.id_dim and ids is None:
            raise InputError(f"The model has learned id vectors, so it needs the input nodes' `ids`{whose}.")

        # The scaler is this module's own, so that it follows it to another device and into its state dict.
        mean = self.get_buffer(_buffer("mean", node_type))
        scale = self.get_buffer(_buffer("scale", node_type))
        parts = []
        if len(mean):
            strings = {name.casefold(): _as_words(values) for name, values in categories.items()}
            columns = Columns(
                numbers=None if features is None else features.to(mean.dtype),
                categories=strings,
                texts=strings,
                degrees=None if degrees is None else degrees.cpu().long(),
            )
            unscaled = encoder.encode(Stage.STORED, columns).to(mean.device)
            parts.append(((unscaled - mean) / scale).float().nan_to_num(0.0))
        if encoder.encoding.id_dim:
            parts.append(self.id_vectors(node_type, ids).to(mean.device))
        return torch.cat(parts, 1)


def _as_words(values: Sequence[Any]) -> pa.Array:
    if any(isinstance(value, list | tuple) for value in values):
        return pa.array([value and list(map(str, value)) for value in values], pa.list_(pa.string()))
    return pa.array([None if value is None else str(value) for value in values], pa.string())


def _in_degrees(graph: Any, edge_type: Any, edge_weight: Any) -> Tensor:
    """Counts no edge whose weight is 0, as `partition` keeps none."""
    if isinstance(edge_weight, Mapping):
        edge_weight = {graph.to_canonical_etype(name): values for name, values in edge_weight.items()}.get(edge_type)
    _, dst = graph.edges(etype=edge_type)
    if isinstance(edge_weight, Tensor):
        dst = dst[edge_weight > 0]
    return torch.bincount(dst, minlength=graph.num_nodes(edge_type[2]))


def _buffer(name: str, node_type: NodeType) -> str:
    return name if node_type == NODE_TYPE else f"{name}_{node_type}"


def _dgl_layer(layer: Layer, settings: TrainSettings) -> nn.Module:
    """Returns a copy of a layer as a `dgl.nn.SAGEConv`, or as the class of --layer."""
    if settings.layer:
        return copy.deepcopy(layer.saved_module)
    if settings.aggregator not in ("mean", "gcn", "pool") and (settings.aggregator, settings.lstm_dim) != ("lstm", 0):
        raise InputError(
            f"DGL's SAGEConv has nothing like this model's {settings.aggregator} layers. Train with mean, gcn or pool, "
            "with lstm and --lstm-dim 0, or with --layer."
        )
    with torch.random.fork_rng([]):
        theirs: nn.Module = import_dgl().nn.SAGEConv(tuple(layer.in_feats), layer.out_feats, settings.aggregator)
    theirs.load_state_dict(layer.state_dict())
    return theirs
