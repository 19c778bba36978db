"""The model: a feature encoder, GraphSAGE layers and a task's head. `GraphSAGE.forward` is the paper's Algorithm 1."""

import torch
from torch import Tensor, nn

from pipeline import kernels
from pipeline.nn.dgl_layer import DglLayer, check_layer_device
from pipeline.nn.encoder import FeatureEncoder
from pipeline.nn.layer import AveragingLayer, Layer
from pipeline.sampling.loader import MiniBatch, NeighborLoader
from pipeline.settings import AGGREGATORS, TrainSettings, resolve
from pipeline.stores import Store


class GraphSAGE(nn.ModuleList):
    """A stack of layers, with ReLU between them and L2 normalisation after each.

    The `ModuleList` holds each layer's `saved_module`, so that tensors are saved under the names that DGL gives them.
    """

    def __init__(self, in_feats: int, settings: TrainSettings) -> None:
        widths = [in_feats] + [settings.dim] * (len(settings.fanouts) - 1)
        stack = [new_layer(width, settings) for width in widths]
        super().__init__(layer.saved_module for layer in stack)
        self.stack, self.fanouts, self.dim, self.dropout = stack, settings.layer_fanouts, settings.dim, settings.dropout

    def forward(self, batch: MiniBatch) -> Tensor:
        """Returns the embeddings of `batch.dst_nodes[-1]`, which begins with the seeds."""
        h = batch.features
        for depth, (layer, block) in enumerate(zip(self.stack, batch.blocks, strict=True)):
            if depth == 0 and batch.neighbour_means is not None:  # the store has aggregated already
                assert isinstance(layer, AveragingLayer)
                h = layer.combine(h, batch.neighbour_means, block.counts)
            else:
                h = layer(h, h[: block.num_dst_nodes], block)
            h = self.activate(h, depth)
            if self.training and self.dropout and depth < len(self.stack) - 1:
                h = keyed_dropout(h, batch.dst_nodes[depth], batch.keys.dropout[depth], self.dropout)
        return h

    def activate(self, h: Tensor, depth: int) -> Tensor:
        """Applies ReLU, unless the layer at `depth` is the last, and scales each row to unit length."""
        out: Tensor = kernels.on(h.device).normalize(h, depth < len(self.stack) - 1)
        return out

    def loader(self, store: Store) -> NeighborLoader:
        """Returns a loader of the mini-batches that these layers take."""
        fanouts = tuple(min(fanout, max(store.max_degree, 1)) for fanout in self.fanouts)  # more would be all padding
        return NeighborLoader(store, fanouts, isinstance(self.stack[0], AveragingLayer), self.stack[0].depends_on_order)


class Model(nn.Module):
    """The `encoder` that the stores apply, the `layers` that embed, and the task's `head`, if it has one."""

    def __init__(self, encoder: FeatureEncoder, layers: GraphSAGE, head: nn.Module | None = None) -> None:
        super().__init__()
        self.encoder, self.layers, self.head = encoder, layers, head

    def forward(self, batch: MiniBatch) -> Tensor:
        """Returns the batch's embeddings. The task applies the head, to those that it has targets for."""
        embeddings: Tensor = self.layers(batch)
        return embeddings


def new_layer(in_feats: int, settings: TrainSettings) -> Layer:
    """Builds the layer that --layer or --aggregator names."""
    layer: Layer = (DglLayer if settings.layer else resolve(AGGREGATORS, settings.aggregator))(in_feats, settings)
    return layer


def try_layer(settings: TrainSettings, device: torch.device) -> Layer:
    """Builds a small layer of the settings' kind, so that a faulty --layer is refused before any real work."""
    with torch.random.fork_rng([]):
        layer = new_layer(8, settings)
    check_layer_device(settings.layer, device)
    return layer


def keyed_dropout(h: Tensor, nodes: Tensor, key: Tensor, rate: float) -> Tensor:
    """Applies dropout with a mask that depends only on the node and the random key, whichever worker has the node."""
    words, mix = torch.arange(-(-h.shape[1] // 4), device=h.device), kernels.on(h.device).mix
    draws = mix(mix(nodes ^ key)[:, None] + words).view(torch.int16)[:, : h.shape[1]]  # four from each hash
    return h * (draws >= round(rate * 2**16) - 2**15) / (1 - rate)
