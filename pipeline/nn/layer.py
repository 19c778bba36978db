"""The base classes of GraphSAGE layers.

To add an aggregator, subclass `Layer` in a new file and name it in `AGGREGATORS` in `pipeline/config/registry.py`.

Shapes: N destination nodes, S source nodes, I and O the widths of an input and the output.
"""

import abc
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from partitioning.formats.types import EdgeType
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.kernels import dense
from pipeline.nn.aggregation import Neighbours, Terms, own_rows_and_means, with_own_sources
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows
from pipeline.stores import Adjacency

LazyRows = Callable[[slice], Tensor]
"""Computes a slice of a table's rows on demand, on the device, so that the whole table need never exist."""
Gathered = tuple[Rows | None, dict[EdgeType, Neighbours]]


class InFeats(NamedTuple):
    """The widths of a layer's inputs, which differ where a relation joins two types of node."""

    src: int
    dst: int


class FullGraph(Protocol):
    """Message passing over all edges, from which a layer builds its `infer`. `FullBlock` implements it.

    A *table* is a tensor with one row for each source, or each destination, that this worker owns. It may be too large
    for the device, so it is touched only through these methods. Those that pass messages are collectives.
    """

    adjacency: Adjacency
    degrees: Tensor
    device: torch.device  # on which the layers compute

    def read(self, table: Tensor) -> LazyRows:
        """Returns a lazy reader of `table`."""

    def map(self, function: Callable[[Tensor], Tensor], table: Tensor, width: int) -> Tensor:
        """Returns a new table, `width` wide, of `function` applied to the rows."""

    def mean(self, table: Tensor, edge_weights: Tensor | None = None) -> LazyRows:
        """Returns each node's mean over its neighbours, by `edge_weights` or else the graph's own; 0 if it has none."""

    def linear_of_mean(self, linear: nn.Linear, table: Tensor, edge_weights: Tensor | None = None) -> LazyRows:
        """Returns `linear(mean(table))` for a map without bias. If the map narrows the rows, it is applied first."""

    def relu_max(self, table: Tensor) -> LazyRows:
        """Returns ReLU of each node's maximum over its neighbours, column by column."""

    def edge_exp(self, logit: Callable[[Tensor, Tensor], Tensor], src_scores: Tensor, dst_scores: Tensor) -> Tensor:
        """Returns edge weights with which `mean` is a softmax of `logit(src_scores[u], dst_scores[v])`."""

    def over_sample(
        self, function: Callable[[Tensor, Block], Tensor], table: Tensor, fanout: int, width: int
    ) -> LazyRows:
        """Returns `function(h_src, block)` over a sample of each node's neighbours that depends only on their ids."""

    def over_neighbours(
        self, function: Callable[[Tensor, Tensor, Adjacency], Tensor], h_src: Tensor, h_dst: Tensor, width: int
    ) -> LazyRows:
        """Returns `function(h_src, h_dst, adjacency)`, called for a few nodes at a time with all their neighbours."""


class Layer(nn.Module, abc.ABC):
    """One round of aggregating and combining, before the non-linearity, on a sampled block or on the full graph."""

    takes_edge_weights = False
    takes_sparse_rows = False  # it passes the first layer's input to nothing but a `Linear`, so that can stay sparse
    depends_on_order = False  # of the neighbours, which the loader then shuffles
    uses_torch_rng = False  # as nn.Dropout does, so that each step must seed it

    def __init__(self, in_feats: InFeats, settings: TrainSettings) -> None:
        super().__init__()
        self.in_feats = in_feats
        self.out_feats = settings.dim
        self.scratch_width = 2 * self.out_feats  # the total width of `infer`'s temporary tables, to plan memory
        self.edge_width = 0  # the values that `forward` and its gradient hold for each sampled edge, to plan memory

    @functools.cached_property
    def source_width(self) -> int:
        """Estimates the values that `forward` and its gradient hold for each source node, to plan memory.

        By default, a layer is taken to apply all its weights to each source.
        """
        return 5 * sum(weight.numel() for weight in self.saved_module.parameters()) // max(self.in_feats.src, 1)

    @property
    def saved_module(self) -> nn.Module:
        """The module whose parameters and buffers are trained, and saved under their names in it."""
        return self

    @abc.abstractmethod
    def forward(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        """Maps `h_src` [S, I] and `h_dst` [N, I] to [N, O], over the block's sampled edges."""

    @abc.abstractmethod
    def infer(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        """Computes the same from two tables, for all of a worker's nodes and over all their edges."""

    # Training calls `gather` and then `add_to`. By default those run `forward`, but a subclass may take a faster route.

    @classmethod
    def gather(cls, h_src: Tensor, h_own: Rows | None, blocks: Mapping[EdgeType, Block]) -> Gathered:
        """Prepares what the layers of some edge types read of one type's rows.

        Args:
            h_src: The rows of all of that type's nodes.
            h_own: The first rows of `h_src`, which are destinations too. None if the type has no destinations.
            blocks: The sampled blocks whose sources are of that type.

        Returns:
            The rows to use for `h_own`, and the `Neighbours` of each block.
        """
        return h_own, {edge_type: Neighbours(h_src, block) for edge_type, block in blocks.items()}

    def add_to(self, terms: Terms, h_dst: Rows, neighbours: Neighbours) -> None:
        """Adds its output to the `terms` of all destinations, from what `gather` gave."""
        block = neighbours.block.with_all_rows(len(h_dst))
        terms.add(self(dense(neighbours.rows), dense(h_dst), block))


class AdditiveLayer(Layer):
    """A layer of the form h'(v) = W_self h(v) + b + W_neigh aggregate(v), whose aggregate of no neighbours is zero.

    So with many relations, the W_self of all are added up first, and each aggregates only for the nodes that it has
    edges to. The model then calls neither `forward` nor `infer`, so a subclass must leave those as they are.
    """

    fc_self: nn.Linear
    fc_neigh: nn.Linear  # without a bias

    @abc.abstractmethod
    def infer_neighbours(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        """Returns the output of `fc_neigh`, over all edges."""

    def infer(self, h_src: Tensor, h_dst: Tensor, graph: FullGraph, fanout: int) -> LazyRows:
        own = graph.read(h_dst)
        neighbours = self.infer_neighbours(h_src, h_dst, graph, fanout)
        return lambda rows: self.fc_self(own(rows)) + neighbours(rows)


class PerNeighbourLayer(AdditiveLayer):
    """An `AdditiveLayer` whose aggregate needs the row of each neighbour, and not just their mean."""

    @abc.abstractmethod
    def aggregate(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        """Returns the input of `fc_neigh`, for each row of the block. `h_dst` has all of the layer's destinations."""

    def forward(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        out: Tensor = self.fc_self(h_dst) + self.fc_neigh(self.aggregate(h_src, h_dst, block))
        return out

    @classmethod
    def gather(cls, h_src: Tensor, h_own: Rows | None, blocks: Mapping[EdgeType, Block]) -> Gathered:
        return h_own, with_own_sources(h_src, blocks)

    def add_to(self, terms: Terms, h_dst: Rows, neighbours: Neighbours) -> None:
        aggregate = self.aggregate(dense(neighbours.rows), dense(h_dst), neighbours.block)
        terms.add_linear(self.fc_self, h_dst)
        terms.add_linear(self.fc_neigh, aggregate, neighbours.block.dst_rows)


class AveragingLayer(Layer):
    """A layer that sees its neighbours only through their mean, which a store can take without copying their rows."""

    takes_edge_weights = True
    source_width = 0

    def readable(self, rows: Rows) -> Rows:
        """Returns `rows` as `combine` takes them."""
        return rows if self.takes_sparse_rows else dense(rows)

    @abc.abstractmethod
    def combine(self, h_dst: Rows, mean: Rows, counts: Tensor) -> Tensor:
        """Maps the nodes' own rows [N, I], their neighbours' mean [N, I] and the number of those [N] to [N, O]."""

    def forward(self, h_src: Tensor, h_dst: Tensor, block: Block) -> Tensor:
        return self.combine(h_dst, block.sum(h_src, kernels.mean_coefficients(block)), block.counts)

    @classmethod
    def gather(cls, h_src: Tensor, h_own: Rows | None, blocks: Mapping[EdgeType, Block]) -> Gathered:
        num_own = 0 if h_own is None else len(h_own)
        own_rows, means = own_rows_and_means(h_src, blocks, num_own)
        neighbours = {edge_type: Neighbours(means[edge_type], block) for edge_type, block in blocks.items()}
        return (own_rows if num_own else h_own), neighbours

    def add_to(self, terms: Terms, h_dst: Rows, neighbours: Neighbours) -> None:
        mean, block = neighbours
        if block.dst_rows is not None:
            mean = block.spread(dense(mean), len(h_dst))
        counts = block.spread(block.counts, len(h_dst))
        terms.add(self.combine(self.readable(h_dst), self.readable(mean), counts))
