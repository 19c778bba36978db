"""From one worker's seeds to its mini-batch, in three stages: weigh and pad the seeds, sample, fetch features.

The stages are separate so that, on a GPU, some can run ahead of the step and the rest inside its CUDA graph.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.graph import EDGE_TYPE, EdgeType
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.sampling.batches import LocalBatch
from pipeline.stores import Seeds, Store


@dataclass(frozen=True)
class RandomKeys:
    """Independent random keys for each use in one step, as int64 tensors on the device.

    `sample`, `shuffle` and `dropout` have one key for each layer.
    """

    table: Tensor  # [1 + layers, 3]

    @classmethod
    def derive(cls, step_key: Tensor, num_layers: int) -> "RandomKeys":
        numbers = torch.arange(3 * (num_layers + 1), device=step_key.device)
        return cls(kernels.on(step_key.device).mix(step_key + numbers).view(-1, 3))

    walk = property(lambda self: self.table[0, 0])
    walk_length = property(lambda self: self.table[0, 1])
    negatives = property(lambda self: self.table[0, 2])
    sample = property(lambda self: self.table[1:, 0])
    shuffle = property(lambda self: self.table[1:, 1])
    dropout = property(lambda self: self.table[1:, 2])


@dataclass(frozen=True)
class SeedBatch:
    """One worker's seeds for a step."""

    seeds: Seeds
    loss_weights: Tensor  # of each seed: one over the size of the global batch, or zero for padding
    step_key: Tensor


@dataclass(frozen=True)
class SampledBatch(SeedBatch):
    """Seeds with their sampled neighbourhood. As in DGL, the lists run from the input layer to the output layer."""

    keys: RandomKeys
    blocks: list[Block]
    dst_nodes: list[Tensor]  # those that each layer computes; they are also the first rows of its input
    input_nodes: Tensor  # those whose features are fetched


@dataclass(frozen=True)
class MiniBatch(SampledBatch):
    """All that the model and the loss need for one step on one worker."""

    features: Tensor  # of `input_nodes`
    neighbour_means: Tensor | None  # over `blocks[0]`; with these, `input_nodes` are just `dst_nodes[0]`


@dataclass(frozen=True)
class NeighborLoader:
    """Loads mini-batches from a store by neighbour sampling, like PyG's class of that name."""

    store: Store
    fanouts: tuple[int, ...]  # input layer first
    # The outer hop is most of a batch. If the first layer needs only its mean, that is taken straight from the feature
    # table, and the hop is never copied or relabelled.
    averages_outer_hop: bool = False
    shuffles_neighbours: bool = False
    # From the seeds to all nodes whose embeddings the loss needs. Without it, those are just the seeds.
    nodes_to_embed: Callable[[Store, Seeds, RandomKeys], Tensor] | None = None
    padded_size: int = 0  # if set, seeds are padded to this many and blocks unrolled, so that all shapes are fixed
    edge_type: EdgeType = EDGE_TYPE

    def load(self, batch: LocalBatch) -> MiniBatch:
        """Runs all three stages."""
        return self.fetch_features(self.sample(self.take_seeds(batch)))

    def take_seeds(self, batch: LocalBatch) -> SeedBatch:
        """Weighs this worker's seeds so that the sum of all workers' losses is the global batch's mean."""
        seeds, device = batch.seeds, batch.seeds.nodes.device
        loss_weights = torch.full((len(seeds),), 1 / batch.global_size, device=device)
        if self.padded_size:
            seeds, loss_weights = seeds.map(self._padded), self._padded(loss_weights)
        return SeedBatch(seeds, loss_weights, torch.full((), batch.key, device=device))

    def _padded(self, rows: Tensor) -> Tensor:
        """Returns a copy with rows of zeros added."""
        return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, self.padded_size - len(rows)))

    def sample(self, batch: SeedBatch) -> SampledBatch:
        """Samples outward from the seeds, one hop for each layer. A block's sources are the next hop's destinations."""
        keys = RandomKeys.derive(batch.step_key, len(self.fanouts))
        nodes = self.nodes_to_embed(self.store, batch.seeds, keys) if self.nodes_to_embed else batch.seeds.nodes
        blocks, dst_nodes = list[Block](), list[Tensor]()
        for layer in reversed(range(len(self.fanouts))):
            block = self.store.sample(
                self.edge_type, nodes, self.fanouts[layer], keys.sample[layer], nodes is batch.seeds.nodes
            )
            if self.shuffles_neighbours:
                block = block.shuffle(nodes, keys.shuffle[layer])
            dst_nodes.insert(0, nodes)
            if layer > 0 or not self.averages_outer_hop:
                nodes, block = block.unroll(nodes) if self.padded_size else block.relabel(nodes)
            blocks.insert(0, block)
        return SampledBatch(**vars(batch), keys=keys, blocks=blocks, dst_nodes=dst_nodes, input_nodes=nodes)

    def fetch_features(self, batch: SampledBatch) -> MiniBatch:
        """Reads the first layer's input from the store."""
        averaged = batch.blocks[0] if self.averages_outer_hop else None
        features, means = self.store.gather(self.edge_type[0], batch.input_nodes, averaged)
        return MiniBatch(**vars(batch), features=features, neighbour_means=means)
