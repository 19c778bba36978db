"""From seeds to all that the model needs for them: sample outward, hop by hop, then read the features."""

from dataclasses import dataclass

from torch import Tensor

from pipeline.sampling.block import Block
from pipeline.sampling.keys import Keys
from pipeline.stores.store import Store


@dataclass(frozen=True)
class Sample:
    """Lists run from the input layer to the output. A layer's own nodes are the first rows of its input."""

    nodes: list[Tensor]  # those that each layer computes; the last are the seeds
    blocks: list[Block]
    inputs: Tensor  # the nodes whose own features the first layer reads


@dataclass(frozen=True)
class Batch(Sample):
    """A sample with its features."""

    features: Tensor  # of `inputs`
    means: Tensor | None  # of the first layer's neighbours; if given, `inputs` are that layer's own nodes alone


@dataclass(frozen=True)
class Recipe:
    """How a model wants its batches."""

    fanouts: tuple[int, ...]
    means_suffice: bool  # the first layer needs only the mean of its neighbours
    fixed_shapes: bool = False
    shuffled: bool = False

    def load(self, store: Store, seeds: Tensor, keys: Keys) -> Batch:
        return self.read(store, self.sample(store, seeds, keys))

    def sample(self, store: Store, seeds: Tensor, keys: Keys) -> Sample:
        nodes = seeds
        layers: list[Tensor] = []
        blocks: list[Block] = []
        for layer in reversed(range(len(self.fanouts))):
            block = store.sample(nodes, self.fanouts[layer], keys.sample[layer])
            if self.shuffled:
                block = block.shuffle(nodes, keys.order[layer])
            layers.insert(0, nodes)
            # The outer hop is most of a batch. Reduced straight from the table, it is never copied or relabelled.
            if layer > 0 or not self.means_suffice:
                nodes, block = block.unroll(nodes) if self.fixed_shapes else block.relabel(nodes)
            blocks.insert(0, block)
        return Sample(layers, blocks, nodes)

    def read(self, store: Store, sample: Sample) -> Batch:
        features = store.gather(sample.inputs)
        means = store.reduce(sample.blocks[0]) if self.means_suffice else None
        return Batch(sample.nodes, sample.blocks, sample.inputs, features, means)
