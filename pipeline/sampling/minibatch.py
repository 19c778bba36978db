"""A batch after each stage of loading: its seeds, then their sampled neighbourhood, then the features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline import kernels
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import top_bits
from pipeline.runtime.sparse import Rows
from pipeline.stores import Seeds

Hop = dict[EdgeType, Block]
"""The sampled edges that one layer aggregates over: a block for each edge type."""

KEY_STRIDE = 0x2545F4914F6CDD1D >> 10  # an arbitrary large distance between the random keys of two edge types
_DRAW_BITS = 24


@dataclass(frozen=True)
class RandomKeys:
    """An independent random key for each random choice in one step, as int64 tensors on the device.

    `sample`, `shuffle` and `dropout` have one key for each layer. The others are scalars.
    """

    table: Tensor  # [1 + layers, 3]

    @classmethod
    def derive(cls, step_key: Tensor, num_layers: int) -> "RandomKeys":
        offsets = torch.arange(3 * (num_layers + 1), device=step_key.device)
        keys = kernels.on(step_key.device).mix(step_key + offsets)
        return cls(keys.view(-1, 3))

    @property
    def walk(self) -> Tensor:
        return self.table[0, 0]

    @property
    def walk_length(self) -> Tensor:
        return self.table[0, 1]

    @property
    def negatives(self) -> Tensor:
        return self.table[0, 2]

    @property
    def sample(self) -> Tensor:
        return self.table[1:, 0]

    @property
    def shuffle(self) -> Tensor:
        return self.table[1:, 1]

    @property
    def dropout(self) -> Tensor:
        return self.table[1:, 2]

    def keeps_id(self, node_keys: Tensor, rate: float) -> Tensor:
        """Returns which nodes are spared by a dropout of ids. Those that a lower rate drops, a higher one drops too."""
        hashes = kernels.on(node_keys.device).mix(node_keys ^ self.id_dropout)
        return top_bits(hashes, _DRAW_BITS) >= rate * 2**_DRAW_BITS

    @property
    def id_dropout(self) -> Tensor:
        """The same key as the last layer's `dropout`, which is independent because it hashes the key once more."""
        return self.table[-1, 2]


@dataclass(frozen=True)
class SeedBatch:
    """One worker's seeds for a step.

    Attributes:
        seeds: The seed nodes, with their labels or whatever else the loss needs.
        loss_weights: [seeds] One over the size of the global batch, or zero for padding.
        step_key: The step's random key, a scalar on the device.
    """

    seeds: Seeds
    loss_weights: Tensor
    step_key: Tensor


@dataclass(frozen=True)
class SampledBatch(SeedBatch):
    """Seeds with their sampled neighbourhood. As in DGL, the lists run from the input layer to the output layer.

    Attributes:
        keys: The step's random keys.
        blocks: For each layer, the edges that it aggregates over.
        dst_nodes: For each layer, the nodes that it computes. They are also the first rows of its input.
        input_nodes: The nodes whose features the first layer reads.
        node_keys: What the dropout mask of each input node is derived from: its number, or with times its tree key.
        feature_rows: Which rows of the feature tables to read: the nodes' numbers, or those of their versions.
            Under a node type they are for the input nodes. Under an edge type they are [destinations, fanout], for
            the sources of an outer hop that is averaged.
        ages: The ages of those rows' date features, under the same keys, for the node types that have any.
        history: For a model that reads it, the history of the nodes that the last layer computes, by their type.
    """

    keys: RandomKeys
    blocks: list[Hop]
    dst_nodes: list[dict[NodeType, Tensor]]
    input_nodes: dict[NodeType, Tensor]
    node_keys: dict[NodeType, Tensor]
    feature_rows: dict[NodeType | EdgeType, Tensor]
    ages: dict[NodeType | EdgeType, Tensor]
    history: dict[NodeType, Tensor]


@dataclass(frozen=True)
class MiniBatch(SampledBatch):
    """All that the model and the loss need for one step on one worker.

    Attributes:
        features: [input nodes, width] for each node type that has features.
        neighbour_means: If the loader averages the outer hop, the mean of each destination's sources' features, for
            each edge type of `blocks[0]`. The `input_nodes` are then only `dst_nodes[0]`.
    """

    features: dict[NodeType, Rows]
    neighbour_means: dict[EdgeType, Rows] | None
