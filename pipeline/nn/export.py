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
from pipeline.nn.dgl_layer import call_layer, one_head, weight_argument
from pipeline.nn.encoder import degree_features, one_hot, signed_log
from pipeline.nn.layer import Layer
from pipeline.nn.model import Model
from pipeline.nn.quantile_codes import quantile_codes
from pipeline.sampling.dgl_import import import_dgl


class DglModel(nn.Module):
    """A trained model in DGL's own `layers`. `head` maps an embedding to class logits or the predicted number.

    With several edge types, each of the `layers` is a `HeteroGraphConv`, whose modules go by canonical edge type.
    """

    def __init__(self, model: Model, manifest: ModelManifest, id_vectors: Callable[[NodeType, Any], Tensor]) -> None:
        """`id_vectors` returns those of some ids of one type."""
        super().__init__()
        if model.edges or model.age_encoders or model.labels:
            raise InputError(
                "DGL's layers have nothing like this model's times, edge features or label inputs. Use `embed`."
            )
        settings, self._plain = TrainSettings(**manifest.settings), manifest.edge_types == [EDGE_TYPE]
        stack = [{each: _dgl_layer(layer, settings) for each, layer in layers.items()} for layers in model.layers.stack]
        self.layers = nn.ModuleList(
            layers[EDGE_TYPE] if self._plain else import_dgl().nn.HeteroGraphConv(layers, "sum") for layers in stack
        )
        self.blocks = copy.deepcopy(model.blocks)  # of --architecture residual
        self.head, self.id_vectors = copy.deepcopy(model.head), id_vectors
        if manifest.label_scale and isinstance(self.head, nn.Linear):
            self.head.weight.detach().mul_(manifest.label_scale.scale)
            self.head.bias.detach().mul_(manifest.label_scale.scale).add_(manifest.label_scale.center)
        self._encodings, self._typed = manifest.encodings, manifest.typed
        for node_type, encoder in model.encoders.items():
            self.register_buffer(_buffer("mean", node_type), encoder.mean.clone())
            self.register_buffer(_buffer("scale", node_type), encoder.scale.clone())
        self._weighted = any(relation.tables.weight_column for relation in manifest.relations.values())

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
        whole = not isinstance(graph, list | tuple)
        blocks = [graph] * len(self.layers) if whole else graph
        if len(blocks) != len(self.layers):
            raise InputError(f"The model has {len(self.layers)} layers, and was given {len(blocks)} blocks.")
        if self._weighted != (edge_weight is not None):
            raise InputError(f"The model was trained {'with' if self._weighted else 'without'} `edge_weight`.")
        edge_weights = edge_weight if isinstance(edge_weight, Sequence) else [edge_weight] * len(blocks)
        h = {}
        for name, encoding in self._encodings.items():
            x, words, counts, own_ids = (
                (each or {}).get(name) if self._typed else each for each in (features, categories, degrees, ids)
            )
            if whole and counts is None and encoding.degrees:
                counts = sum(
                    _in_degrees(graph, edge_type, edge_weight)
                    for edge_type in graph.canonical_etypes
                    if self._plain or edge_type[2] == name
                )
            h[name] = self._input(name, x, words or {}, counts, own_ids)
        for depth, (layer, block, weight) in enumerate(zip(self.layers, blocks, edge_weights, strict=True), 1):
            outputs = self._call(layer, block, h, weight)
            h = {name: self._activate(depth, name, rows, h[name][: len(rows)]) for name, rows in outputs.items()}
        return h if self._typed else h[NODE_TYPE]

    def _activate(self, depth: int, node_type: NodeType, rows: Tensor, h_dst: Tensor) -> Tensor:
        if not self.blocks:
            return F.normalize(rows if depth == len(self.layers) else rows.relu())
        rows = self.blocks[depth - 1].get_submodule(type_folder(node_type))(h_dst, rows)
        return F.normalize(rows) if depth == len(self.layers) else rows

    def _call(self, layer: nn.Module, block: Any, h: dict[NodeType, Tensor], weight: Any) -> dict[NodeType, Tensor]:
        if self._plain:
            rows = h[NODE_TYPE]
            return {
                NODE_TYPE: call_layer(
                    layer, block, rows, rows[: block.num_dst_nodes()], None if weight is None else weight.float()
                )
            }
        weights = {block.to_canonical_etype(each): values.float() for each, values in (weight or {}).items()}
        arguments = {each[1]: weight_argument(block[each], values) for each, values in weights.items()}
        h_dst = {name: rows[: block.num_dst_nodes(name)] for name, rows in h.items()}
        return {name: one_head(rows) for name, rows in layer(block, (h, h_dst), mod_kwargs=arguments).items()}

    def _input(
        self,
        name: NodeType,
        features: Tensor | None,
        categories: Mapping[str, Sequence[Any]],
        degrees: Tensor | None,
        ids: Any,
    ) -> Tensor:
        """Returns the first layer's input for the nodes of one type."""
        encoding, parts, of_type = self._encodings[name], [], f" for {name}" * self._typed
        mean, scale = (self.get_buffer(_buffer(each, name)) for each in ("mean", "scale"))
        if features is not None:
            parts.append(signed_log(features.to(mean.dtype)) if encoding.log else features.to(mean.dtype))
        for column, words in encoding.vocabularies.items():
            if column not in categories:
                raise InputError(f"The model needs `categories` with the column {column!r}{of_type}.")
            parts.append(one_hot(_as_words(categories[column]), pa.array(words, pa.string())))
        if encoding.degrees:
            if degrees is None:
                raise InputError("The model has degree features, so on blocks it needs the input nodes' `degrees`.")
            parts.append(degree_features(degrees.cpu().long()))
        if (given := 0 if features is None else features.shape[1]) != (needed := len(mean) - encoding.width(0)):
            raise InputError(f"The model needs {needed} features{of_type}, and was given {given}.")
        parts += [] if features is None else quantile_codes(features, encoding.quantiles)
        if parts:
            parts = [((torch.cat([part.to(mean.device) for part in parts], 1) - mean) / scale).float().nan_to_num(0.0)]
        if encoding.id_dim:
            if ids is None:
                raise InputError(f"The model has learned id vectors, so it needs the input nodes' `ids`{of_type}.")
            parts.append(self.id_vectors(name, ids).to(mean.device))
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
