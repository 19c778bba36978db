"""The model: feature encoders, GraphSAGE layers and a task's head. `GraphSAGE.forward` is the paper's Algorithm 1."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from partitioning.formats.types import EDGE_TYPE, EdgeType, NodeType
from pipeline import kernels
from pipeline.nn.dgl_layer import DglLayer, check_layer_device
from pipeline.nn.encoder import FeatureEncoder
from pipeline.nn.id_table import IdTable
from pipeline.nn.layer import AveragingLayer, InFeats, Layer
from pipeline.runtime.hashing import top_bits
from pipeline.sampling.loader import MiniBatch, NeighborLoader
from pipeline.settings import AGGREGATORS, TrainSettings, resolve
from pipeline.stores import Store
from pipeline.stores.features import Bags


class GraphSAGE(nn.ModuleList):
    """A stack of layers, with ReLU between them and L2 normalisation after each.

    At each depth every edge type has a layer of its own, and a node gets the sum of those that lead to its type, as in
    DGL's `HeteroGraphConv`. The `ModuleList` holds their `saved_module`s, so that tensors have DGL's names.
    """

    def __init__(
        self, in_feats: Mapping[NodeType, int], settings: TrainSettings, edge_types: Sequence[EdgeType] = (EDGE_TYPE,)
    ) -> None:
        widths = [in_feats] + [dict.fromkeys(in_feats, settings.dim)] * (len(settings.fanouts) - 1)
        stack = [{each: new_layer(InFeats(of[each[0]], of[each[2]]), settings) for each in edge_types} for of in widths]
        super().__init__(map(_saved_module, stack))
        self.stack, self.dim, self.dropout = stack, settings.dim, settings.dropout
        self.fanouts = {edge_type: settings.fanouts_of(edge_type[1]) for edge_type in edge_types}

    @property
    def kind(self) -> type[Layer]:
        """The class of all its layers."""
        return type(next(iter(self.stack[0].values())))

    def forward(self, batch: MiniBatch) -> Tensor:
        """Returns the embeddings of `batch.dst_nodes[-1]`, type after type. They begin with the seeds'."""
        h = batch.features
        for depth, (layers, blocks, dst_nodes) in enumerate(
            zip(self.stack, batch.blocks, batch.dst_nodes, strict=True)
        ):
            outputs: dict[NodeType, list[Tensor]] = {node_type: [] for node_type in dst_nodes}
            for edge_type, block in blocks.items():
                layer, (src, _, dst) = layers[edge_type], edge_type
                if depth == 0 and batch.neighbour_means is not None:  # the store has aggregated already
                    assert isinstance(layer, AveragingLayer)
                    outputs[dst].append(layer.combine(h[dst], batch.neighbour_means[edge_type], block.counts))
                else:
                    outputs[dst].append(layer(h[src], h[dst][: block.num_dst_nodes], block))
            h = {node_type: self.activate(terms, depth) for node_type, terms in outputs.items()}
            if self.training and self.dropout and depth < len(self.stack) - 1:
                key = batch.keys.dropout[depth]
                h = {name: keyed_dropout(rows, dst_nodes[name], key, self.dropout) for name, rows in h.items()}
        return torch.cat(list(h.values())) if len(h) > 1 else next(iter(h.values()))

    def activate(self, terms: list[Tensor], depth: int) -> Tensor:
        """Sums what the layers at `depth` give one type, applies ReLU unless they are the last, and normalises rows."""
        out: Tensor = kernels.on(terms[0].device).normalize(
            functools.reduce(torch.add, terms), depth < len(self.stack) - 1
        )
        return out

    def loader(self, store: Store) -> NeighborLoader:
        """Returns a loader of the mini-batches that these layers take."""
        fanouts = {  # more than the largest degree would be all padding
            edge_type: tuple(min(fanout, max(store.max_degrees[edge_type], 1)) for fanout in wanted)
            for edge_type, wanted in self.fanouts.items()
        }
        return NeighborLoader(store, fanouts, issubclass(self.kind, AveragingLayer), self.kind.depends_on_order)


def _saved_module(layers: dict[EdgeType, Layer]) -> nn.Module:
    if list(layers) == [EDGE_TYPE]:
        return layers[EDGE_TYPE].saved_module
    return nn.ModuleDict({":".join(edge_type): layer.saved_module for edge_type, layer in layers.items()})


class Model(nn.Module):
    """The `encoders` that the stores apply, any learned id vectors, the `layers` that embed, and the task's `head`."""

    def __init__(
        self, encoders: dict[NodeType, FeatureEncoder], layers: GraphSAGE, head: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.encoders, self.layers, self.head = encoders, layers, head
        self.id_tables: dict[NodeType, IdTable] = {}  # a worker's own rows, once it has a graph to key them by
        self.id_dropout = 0.0

    def forward(self, batch: MiniBatch) -> Tensor:
        """Returns the batch's embeddings. The task applies the head, to those that it has targets for."""
        for node_type in self.id_tables:
            batch = self._with_id_vectors(batch, node_type)
        embeddings: Tensor = self.layers(batch)
        return embeddings

    def _with_id_vectors(self, batch: MiniBatch, node_type: NodeType) -> MiniBatch:
        """Appends one type's id vectors to its features, and their means to the neighbours' means. A collective."""
        features, means, bags = dict(batch.features), dict(batch.neighbour_means or {}), dict[Any, Bags]()
        if (nodes := batch.input_nodes.get(node_type)) is not None:
            draws = top_bits(kernels.on(nodes.device).mix(nodes ^ batch.keys.id_dropout), 24)
            bags[node_type] = Bags(nodes[:, None], (draws >= self.training * self.id_dropout * 2**24).float()[:, None])
        if batch.neighbour_means is not None:
            from_here = {edge_type: block for edge_type, block in batch.blocks[0].items() if edge_type[0] == node_type}
            bags |= {each: Bags(block.index, kernels.mean_coefficients(block)) for each, block in from_here.items()}
        if not bags:
            return batch
        for name, rows in zip(bags, self.id_tables[node_type].lookup(list(bags.values()), self.training), strict=True):
            inputs: dict[Any, Tensor] = features if name == node_type else means
            inputs[name] = torch.cat([inputs[name], rows], 1) if name in inputs else rows
        return replace(batch, features=features, neighbour_means=None if batch.neighbour_means is None else means)


def new_layer(in_feats: InFeats, settings: TrainSettings) -> Layer:
    """Builds the layer that --layer or --aggregator names."""
    layer: Layer = (DglLayer if settings.layer else resolve(AGGREGATORS, settings.aggregator))(in_feats, settings)
    return layer


def try_layer(settings: TrainSettings, device: torch.device) -> Layer:
    """Builds a small layer of the settings' kind, so that a faulty --layer is refused before any real work."""
    with torch.random.fork_rng([]):
        layer = new_layer(InFeats(8, 8), settings)
    check_layer_device(settings.layer, device)
    return layer


def keyed_dropout(h: Tensor, nodes: Tensor, key: Tensor, rate: float) -> Tensor:
    """Applies dropout with a mask that depends only on the node and the random key, whichever worker has the node."""
    words, mix = torch.arange(-(-h.shape[1] // 4), device=h.device), kernels.on(h.device).mix
    draws = mix(mix(nodes ^ key)[:, None] + words).view(torch.int16)[:, : h.shape[1]]  # four from each hash
    return h * (draws >= round(rate * 2**16) - 2**15) / (1 - rate)
