"""GraphSAGE: the paper's Algorithm 1, on a sampled batch and on the whole graph."""

from typing import Any

import torch
from torch import Tensor, nn

from partitioning.errors import InputError
from partitioning.progress import track
from pipeline import kernels
from pipeline.inference.sweep import Rows, Sweep
from pipeline.model.attention import Attention
from pipeline.model.gcn import Gcn
from pipeline.model.imported import ImportedLayer, check_layer_device
from pipeline.model.layer import AveragingLayer, Layer
from pipeline.model.lstm import Lstm
from pipeline.model.mean import Mean
from pipeline.model.meanpool import MeanPool
from pipeline.model.pool import Pool
from pipeline.sampling.batch import Batch, Recipe
from pipeline.sampling.keys import Keys
from pipeline.settings import TrainSettings

AGGREGATORS: dict[str, type[Layer]] = {
    "mean": Mean,
    "gcn": Gcn,
    "pool": Pool,
    "meanpool": MeanPool,
    "lstm": Lstm,
    "attention": Attention,
}


def new_layer(inputs: int, settings: TrainSettings) -> Layer:
    return (ImportedLayer if settings.layer else AGGREGATORS[settings.aggregator])(inputs, settings)


def try_layer(settings: TrainSettings, device: torch.device) -> Layer:
    """A small layer of the settings' kind. Making one refuses a --layer that cannot work, before any real work."""
    with torch.random.fork_rng([]):
        layer = new_layer(8, settings)
    check_layer_device(settings, device)
    return layer


class Sage(nn.Module):
    def __init__(self, settings: TrainSettings, inputs: int, classes: int) -> None:
        super().__init__()
        self.fanouts, self.dim, self.dropout = settings.layer_fanouts, settings.dim, settings.dropout
        widths = [inputs] + [settings.dim] * (len(self.fanouts) - 1)
        self.stack = [new_layer(width, settings) for width in widths]
        self.layers = nn.ModuleList(layer.tensors for layer in self.stack)
        self.head = nn.Linear(settings.dim, classes) if classes else None

    @property
    def inference_width(self) -> int:
        """The most floats that whole-graph inference holds for a node: a layer's input, working tables and output."""
        return max(layer.inputs + layer.working_width + layer.outputs for layer in self.stack)

    @torch.no_grad()
    def inherit(self, other: "Sage", classes: list[Any], its_classes: list[Any]) -> None:
        """Takes the layers of a network of the same shape, and its head's rows for the classes that both have."""
        try:
            self.layers.load_state_dict(other.layers.state_dict())
        except RuntimeError as error:
            raise InputError(f"The tensors of --init-from do not fit --layer. {error}") from None
        rows = {name: row for row, name in enumerate(its_classes)}
        for row, name in enumerate(classes):
            if self.head and other.head and name in rows:
                self.head.weight[row], self.head.bias[row] = other.head.weight[rows[name]], other.head.bias[rows[name]]

    def recipe(self, max_degree: int) -> Recipe:
        fanouts = tuple(min(fanout, max(max_degree, 1)) for fanout in self.fanouts)  # more would be all padding
        return Recipe(fanouts, isinstance(self.stack[0], AveragingLayer), shuffled=self.stack[0].reads_in_order)

    def forward(self, batch: Batch, keys: Keys | None = None) -> Tensor:
        """The seeds' embeddings. `keys` turns dropout on."""
        if self.training != (keys is not None):
            self.train(keys is not None)
        h = batch.features
        for depth, (layer, block) in enumerate(zip(self.stack, batch.blocks, strict=True)):
            if depth == 0 and batch.means is not None:
                assert isinstance(layer, AveragingLayer)
                h = layer.combine(h, batch.means, block.counts)
            else:
                h = layer(h, block)
            h = self._activate(h, depth)
            if keys is not None and self.dropout and depth < len(self.stack) - 1:
                h = keyed_dropout(h, batch.nodes[depth], keys.dropout[depth], self.dropout)
        return h

    @torch.no_grad()
    def infer(self, h: Tensor, sweep: Sweep) -> Rows:
        """A collective: the embeddings of a worker's nodes, over all neighbours. Read them with gradients off."""
        self.eval()
        for depth in track(range(len(self.stack)), "infer layers", len(self.stack)):
            rows = self._infer_layer(h, sweep, depth)
            if depth < len(self.stack) - 1:
                h = sweep.table(rows, self.dim, h.shape[1])
                del rows  # and with it the tables that the layer worked in
        return rows

    def _infer_layer(self, h: Tensor, sweep: Sweep, depth: int) -> Rows:
        outputs = self.stack[depth].infer(h, sweep, self.fanouts[depth])
        return lambda rows: self._activate(outputs(rows), depth)

    def _activate(self, h: Tensor, depth: int) -> Tensor:
        out: Tensor = kernels.on(h.device).normalize(h, depth < len(self.stack) - 1)
        return out


def keyed_dropout(h: Tensor, nodes: Tensor, key: Tensor, rate: float) -> Tensor:
    """Dropout whose mask belongs to the node, so that it does not matter which worker has it."""
    words, mix = torch.arange(-(-h.shape[1] // 4), device=h.device), kernels.on(h.device).mix
    draws = mix(mix(nodes ^ key)[:, None] + words).view(torch.int16)[:, : h.shape[1]]  # four from each hash
    return h * (draws >= round(rate * 2**16) - 2**15) / (1 - rate)
