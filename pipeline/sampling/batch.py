"""From seeds to all that the model needs for them: sample outward, hop by hop, then read the features."""

from dataclasses import dataclass

from torch import Tensor

from pipeline.hashing import Keys
from pipeline.sampling.block import Block
from pipeline.stores.store import Store


@dataclass(frozen=True)
class Batch:
    """Lists run from the input layer to the output. A layer's own nodes are the first rows of its input."""

    nodes: list[Tensor]  # those that each layer computes; the last are the seeds
    blocks: list[Block]
    features: Tensor
    means: Tensor | None  # of the first layer's neighbours; if given, `features` has that layer's own nodes alone


@dataclass(frozen=True)
class Recipe:
    """How a model wants its batches."""

    fanouts: tuple[int, ...]
    means_suffice: bool  # the first layer needs only the mean of its neighbours
    fixed_shapes: bool = False
    shuffled: bool = False

    def load(self, store: Store, seeds: Tensor, keys: Keys) -> Batch:
        nodes = seeds
        layers: list[Tensor] = []
        blocks: list[Block] = []
        for layer in reversed(range(len(self.fanouts))):
            block = store.sample(nodes, self.fanouts[layer], keys.sample[layer])
            if self.shuffled:
                block = block.shuffle(nodes, keys.order[layer])
            layers.insert(0, nodes)
            if layer == 0 and self.means_suffice:
                # The outer hop is most of a batch. Reduced straight from the table, it is never copied or relabelled.
                return Batch(layers, [block, *blocks], store.gather(nodes), store.reduce(block))
            nodes, block = block.unroll(nodes) if self.fixed_shapes else block.relabel(nodes)
            blocks.insert(0, block)
        return Batch(layers, blocks, store.gather(nodes), None)
