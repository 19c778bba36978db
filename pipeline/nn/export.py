"""A trained model as a torch module of DGL's own layers, for use in the user's code."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.manifest import Encoding
from partitioning.io import InputError
from pipeline.nn.dgl_layer import call_layer
from pipeline.nn.encoder import degree_features, one_hot, signed_log
from pipeline.nn.layer import Layer
from pipeline.nn.model import Model
from pipeline.sampling.dgl_import import import_dgl
from pipeline.settings import TrainSettings


class DglModel(nn.Module):
    """A trained model in DGL's own `layers`. `head` maps an embedding to class logits, or is None without labels."""

    mean: Tensor
    scale: Tensor

    def __init__(self, model: Model, settings: TrainSettings, weighted: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_dgl_layer(layer, settings) for layer in model.layers.stack)
        self.head = copy.deepcopy(model.head)
        self.register_buffer("mean", model.encoder.mean.clone())
        self.register_buffer("scale", model.encoder.scale.clone())
        self._encoding: Encoding = model.encoder.encoding
        self._weighted = weighted

    def forward(
        self,
        graph: Any,
        features: Tensor | None = None,
        *,
        categories: Mapping[str, Sequence[Any]] | None = None,
        degrees: Tensor | None = None,
        edge_weight: Tensor | Sequence[Tensor] | None = None,
    ) -> Tensor:
        """Returns the embeddings of all nodes of a DGL `graph`, or of the seeds of a list of blocks, one a layer.

        The graph must be as `partition` makes it: no self-loops or repeats, and an undirected edge in both directions.
        `features` are the input nodes' numeric columns as in the table, with NaN for a missing value. A model that was
        trained with them also needs `categories` (each column's values, by its name) and `edge_weight` (on blocks, a
        tensor for each). One with degree features needs the input nodes' in-`degrees` on blocks.
        """
        whole = not isinstance(graph, list | tuple)
        blocks = [graph] * len(self.layers) if whole else graph
        if len(blocks) != len(self.layers):
            raise InputError(f"The model has {len(self.layers)} layers, and was given {len(blocks)} blocks.")
        if self._weighted != (edge_weight is not None):
            raise InputError(f"The model was trained {'with' if self._weighted else 'without'} `edge_weight`.")
        edge_weights = edge_weight if isinstance(edge_weight, Sequence) else [edge_weight] * len(blocks)
        if whole and degrees is None and self._encoding.degrees:
            degrees = graph.in_degrees()
        h = ((self._encoded(features, categories or {}, degrees) - self.mean) / self.scale).nan_to_num(0.0)
        for depth, (layer, block, weight) in enumerate(zip(self.layers, blocks, edge_weights, strict=True), 1):
            h = call_layer(layer, block, h, h[: block.num_dst_nodes()], None if weight is None else weight.float())
            h = F.normalize(h if depth == len(self.layers) else h.relu())
        return h

    def _encoded(
        self, features: Tensor | None, categories: Mapping[str, Sequence[Any]], degrees: Tensor | None
    ) -> Tensor:
        encoding, parts = self._encoding, []
        if features is not None:
            parts.append(signed_log(features.float()) if encoding.log else features.float())
        for name, words in encoding.vocabularies.items():
            if name not in categories:
                raise InputError(f"The model needs `categories` with the column {name!r}.")
            numbers = {word: number for number, word in enumerate(words)}
            codes = torch.tensor([-1 if value is None else numbers.get(str(value), -1) for value in categories[name]])
            parts.append(one_hot(codes, len(words)))
        if encoding.degrees:
            if degrees is None:
                raise InputError("The model has degree features, so on blocks it needs the input nodes' `degrees`.")
            parts.append(degree_features(degrees.cpu().long()))
        if (width := sum(part.shape[1] for part in parts)) != len(self.mean):
            given = 0 if features is None else features.shape[1]
            raise InputError(f"The model needs {given + len(self.mean) - width} features, and was given {given}.")
        return torch.cat([part.to(self.mean.device) for part in parts], 1)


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
        theirs: nn.Module = import_dgl().nn.SAGEConv(layer.in_feats, layer.out_feats, settings.aggregator)
    theirs.load_state_dict(layer.state_dict())
    return theirs
