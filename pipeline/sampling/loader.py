"""From one worker's seeds to its mini-batch, in three stages: `take_seeds`, `sample` and `fetch_features`.

The stages are separate so that, on a GPU, some can run ahead of the step and the rest inside its CUDA graph.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.times import visible_before
from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import When
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.frontier import Frontier, next_frontier, node_keys, without_edges_of, without_excluded_edges
from pipeline.sampling.minibatch import KEY_STRIDE, Hop, MiniBatch, RandomKeys, SampledBatch, SeedBatch
from pipeline.sampling.query import Query
from pipeline.sampling.temporal import feature_rows_and_ages, query_times, with_edge_ages
from pipeline.stores import Seeds, Store
from pipeline.stores.seeds import concatenate


class Meter(Protocol):
    """Watches a batch grow, and may stop it by raising. `pipeline.nn.footprint` implements it."""

    def expect_block(self, depth: int, edge_type: EdgeType, num_dst: int, fanout: int) -> None:
        """Is called before a block is sampled for the layer at `depth`."""

    def add_block(self, depth: int, edge_type: EdgeType, block: Block) -> None:
        """Is called after that."""

    def add_hop(
        self,
        depth: int,
        hop: Mapping[EdgeType, Block],
        num_dst: Mapping[NodeType, int],
        num_src: Mapping[NodeType, int],
    ) -> None:
        """Is called once a layer has all its blocks, with the numbers of rows in its output and its input."""


@dataclass
class _Subgraph:
    """A batch while it is being sampled. Each new hop goes to the front of the lists."""

    batch: SeedBatch
    keys: RandomKeys
    query: Query
    history: dict[NodeType, Tensor]  # of the query's nodes, which their neighbours do not inherit
    frontier: Frontier  # the nodes whose neighbours are sampled next
    blocks: list[Hop] = field(default_factory=list)
    dst_nodes: list[dict[NodeType, Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class NeighborLoader:
    """Loads mini-batches from a store by neighbour sampling, like PyG's class of that name.

    Attributes:
        store: The graph, as this worker sees it.
        fanouts: For each edge type, how many neighbours each layer samples, starting with the input layer.
        averages_outer_hop: The first layer needs only the mean of its neighbours' features. The store then sums that
            straight from the feature table, so the outer hop, which is most of a batch, is never copied or relabelled.
        shuffles_neighbours: Each node's neighbours come in a random order, as an LSTM aggregator needs.
        nodes_to_embed: Turns the seeds into all nodes whose embeddings the loss needs, such as both ends of an edge
            and some negatives. Without it, those are just the seeds.
        padded_size: If not 0, the seeds are padded to this many and the blocks keep their padding. Every batch then
            has the same shapes, as a CUDA graph needs.
        meter: An observer that is told how large a batch grows.
        disjoint: Each seed gets its own tree of neighbours, as in PyG. Seeds with times always do.
        drops_empty_rows: A block that would be mostly padding gets rows only for the nodes with edges, unless shapes
            are fixed.
        recent: Where edges have times, a node's latest are taken, like PyG's `temporal_strategy="last"`.
        random: Where times apply, uniform samples are drawn at random. Otherwise evenly spaced edges are taken, so
            that inference is deterministic.
    """

    store: Store
    fanouts: dict[EdgeType, tuple[int, ...]]
    averages_outer_hop: bool = False
    shuffles_neighbours: bool = False
    nodes_to_embed: Callable[[Store, Seeds, RandomKeys], Query] | None = None
    padded_size: int = 0
    meter: Meter | None = None
    disjoint: bool = False
    drops_empty_rows: bool = False
    recent: bool = True
    random: bool = True

    @property
    def num_layers(self) -> int:
        return max(len(fanouts) for fanouts in self.fanouts.values())

    def load(self, batch: LocalBatch) -> MiniBatch:
        """Runs all three stages. A collective."""
        seed_batch = self.take_seeds(batch)
        sampled_batch = self.sample(seed_batch)
        return self.fetch_features(sampled_batch)

    def take_seeds(self, batch: LocalBatch) -> SeedBatch:
        """Pads this worker's seeds, and weights them so that all workers' losses add up to the global batch's mean."""
        seeds = batch.seeds
        device = seeds.nodes.device
        num_rows = self.padded_size or len(seeds)
        loss_weights = torch.full((num_rows,), 1 / batch.global_size, device=device)
        if len(seeds) < num_rows:
            loss_weights[len(seeds) :].zero_()
        if self.padded_size:
            seeds = seeds.map(lambda column: _pad_rows(column, num_rows))
        step_key = torch.full((), batch.key, device=device)
        return SeedBatch(seeds, loss_weights, step_key)

    def sample(self, batch: SeedBatch) -> SampledBatch:
        """Samples outward from the seeds, one hop for each layer. A hop's sources are the next hop's destinations."""
        return self.sample_together([batch])[0]

    def sample_together(self, batches: list[SeedBatch]) -> list[SampledBatch]:
        """Samples several batches, with one call of each sampler for each hop.

        That call has the first batch's random key. So more than one batch suits only a sampler that draws afresh for
        every node that it is given, as DGL's does.
        """
        subgraphs = [self._start(batch) for batch in batches]
        for layer in reversed(range(self.num_layers)):
            hops = self._sample_hops(subgraphs, layer)
            for subgraph, hop in zip(subgraphs, hops, strict=True):
                self._add_hop(subgraph, layer, hop)
        return [self._finish(subgraph) for subgraph in subgraphs]

    def fetch_features(self, batch: SampledBatch) -> MiniBatch:
        """Reads the first layer's input from the store."""
        features: dict[NodeType, Rows] = {}
        neighbour_means: dict[EdgeType, Rows] = {}
        for node_type in self.store.features:
            own_features, means = self._fetch_node_type(batch, node_type)
            if own_features is not None:
                features[node_type] = own_features
            neighbour_means |= means
        if not self.averages_outer_hop:
            return MiniBatch(**vars(batch), features=features, neighbour_means=None)
        return MiniBatch(**vars(batch), features=features, neighbour_means=neighbour_means)

    def _start(self, batch: SeedBatch) -> _Subgraph:
        """Returns a subgraph without edges, whose frontier is the nodes to embed."""
        keys = RandomKeys.derive(batch.step_key, self.num_layers)
        if self.nodes_to_embed:
            query = self.nodes_to_embed(self.store, batch.seeds, keys)
        else:
            query = Query.of(batch.seeds)
        ends = query.nodes_by_type()
        history = {node_type: seeds.history for node_type, seeds in ends.items() if seeds.history is not None}
        frontier = {node_type: replace(seeds, history=None) for node_type, seeds in ends.items()}
        return _Subgraph(batch, keys, query, history, frontier)

    def _sample_hops(self, subgraphs: list[_Subgraph], layer: int) -> list[Hop]:
        """Returns for each subgraph the sampled edges, of all types, that lead into its frontier."""
        hops: list[Hop] = [{} for _ in subgraphs]
        for edge_type in self.fanouts:
            _, _, dst_type = edge_type
            if dst_type not in subgraphs[0].frontier:
                continue
            blocks = self._sample_blocks(subgraphs, layer, edge_type)
            for hop, block in zip(hops, blocks, strict=True):
                hop[edge_type] = block
        return hops

    def _sample_blocks(self, subgraphs: list[_Subgraph], layer: int, edge_type: EdgeType) -> list[Block]:
        """Returns for each subgraph the sampled edges of one type, from a single call of the store."""
        _, _, dst_type = edge_type
        frontiers = [subgraph.frontier[dst_type] for subgraph in subgraphs]
        dst = frontiers[0]
        if len(frontiers) > 1:
            dst = concatenate([frontier.bare() for frontier in frontiers])

        key = subgraphs[0].keys.sample[layer]
        edge_type_number = list(self.fanouts).index(edge_type)
        if edge_type_number:  # adding zero would cost a GPU a kernel launch
            key = key + edge_type_number * KEY_STRIDE
        seeds = subgraphs[0].batch.seeds
        nodes_are_seeds = dst.nodes is seeds.nodes and dst.node_type == seeds.node_type
        when = self._time_filter(dst, edge_type)
        fanout = self.fanouts[edge_type][layer]
        may_compact = self.drops_empty_rows and not self.padded_size and len(subgraphs) == 1
        sample = self.store.sample_compact if may_compact else self.store.sample

        if self.meter:
            self.meter.expect_block(layer, edge_type, len(dst), fanout)
        block = sample(edge_type, dst.nodes, fanout=fanout, key=key, nodes_are_seeds=nodes_are_seeds, when=when)
        if self.meter:
            self.meter.add_block(layer, edge_type, block)
        block = with_edge_ages(self.store, block, dst)
        return block.split([len(frontier) for frontier in frontiers])

    def _time_filter(self, dst: Seeds, edge_type: EdgeType) -> When | None:
        """Returns which of the nodes' in-edges may be sampled, or None if no node or edge has a time."""
        if dst.times is None and not self.store.delays:
            return None
        delay = self.store.delays.get(edge_type, 0)
        cutoffs = visible_before(query_times(self.store, dst), delay)
        keys = node_keys(dst) if self.random else None
        return When(cutoffs, keys, self.recent)

    def _add_hop(self, subgraph: _Subgraph, layer: int, hop: Hop) -> None:
        """Removes any predicted edges from a sampled hop, and makes its sources the subgraph's new frontier."""
        frontier = subgraph.frontier
        excluded_types = subgraph.query.exclude
        cold_start = subgraph.query.cold_start
        for edge_type, block in hop.items():
            _, _, dst_type = edge_type
            dst = frontier[dst_type]
            if edge_type in excluded_types:
                block = without_excluded_edges(block, dst, excluded_types[0])
            if cold_start and edge_type == cold_start.edge_type:
                block = without_edges_of(block, ~subgraph.keys.keeps_id(node_keys(dst), cold_start.rate))
            if self.shuffles_neighbours:
                block = block.shuffle(block.select(dst.nodes), subgraph.keys.shuffle[layer])
            hop[edge_type] = block

        is_averaged = layer == 0 and self.averages_outer_hop
        if not is_averaged:
            has_own_times = any(dst.times is not None for dst in frontier.values())
            excludes_at_next_hop = bool(excluded_types) and layer > 0
            disjoint = self.disjoint or has_own_times or excludes_at_next_hop
            subgraph.frontier, hop = next_frontier(
                frontier, hop, list(self.fanouts), disjoint=disjoint, fixed_shapes=bool(self.padded_size)
            )

        subgraph.dst_nodes.insert(0, _node_numbers(frontier))
        subgraph.blocks.insert(0, hop)
        if self.meter:
            self.meter.add_hop(layer, hop, _node_counts(frontier), _node_counts(subgraph.frontier))

    def _finish(self, subgraph: _Subgraph) -> SampledBatch:
        """Returns the sampled batch, whose input nodes are the last frontier."""
        batch = subgraph.batch
        inputs = subgraph.frontier
        averaged_hop = subgraph.blocks[0] if self.averages_outer_hop else {}
        feature_rows, ages = feature_rows_and_ages(self.store, inputs, averaged_hop)
        return SampledBatch(
            seeds=batch.seeds if subgraph.query.seeds is None else subgraph.query.seeds,
            loss_weights=batch.loss_weights,
            step_key=batch.step_key,
            keys=subgraph.keys,
            blocks=subgraph.blocks,
            dst_nodes=subgraph.dst_nodes,
            input_nodes=_node_numbers(inputs),
            node_keys={node_type: node_keys(nodes) for node_type, nodes in inputs.items()},
            feature_rows=feature_rows,
            ages=ages,
            history=subgraph.history,
        )

    def _fetch_node_type(self, batch: SampledBatch, node_type: NodeType) -> tuple[Rows | None, dict[EdgeType, Rows]]:
        """Reads one feature table. Returns the input nodes' rows, if any, and the means of the averaged edge types."""
        averaged_hop = batch.blocks[0] if self.averages_outer_hop else {}
        blocks = {
            edge_type: replace(block, index=batch.feature_rows[edge_type])
            for edge_type, block in averaged_hop.items()
            if edge_type[0] == node_type
        }
        own_features = None
        means: dict[EdgeType, Rows | None] = {}
        if node_type in batch.input_nodes:
            own_rows = batch.feature_rows[node_type]
            if blocks:  # one read gives the nodes' own rows and the first of the means, side by side
                edge_type = next(iter(blocks))
                first_block = blocks.pop(edge_type)
                own_features, first_mean = self.store.gather(node_type, own_rows, first_block)
                means[edge_type] = first_mean
            else:
                own_features, _ = self.store.gather(node_type, own_rows)
        no_nodes = batch.seeds.nodes[:0]
        for edge_type, block in blocks.items():
            _, means[edge_type] = self.store.gather(node_type, no_nodes, block)
        return own_features, {edge_type: mean for edge_type, mean in means.items() if mean is not None}


def _pad_rows(column: Tensor, num_rows: int) -> Tensor:
    """Returns a copy with rows of zeros added, up to `num_rows`."""
    other_dimensions = (0, 0) * (column.dim() - 1)  # F.pad lists the last dimension first
    return F.pad(column, (*other_dimensions, 0, num_rows - len(column)))


def _node_numbers(frontier: Frontier) -> dict[NodeType, Tensor]:
    return {node_type: seeds.nodes for node_type, seeds in frontier.items()}


def _node_counts(frontier: Frontier) -> dict[NodeType, int]:
    return {node_type: len(seeds) for node_type, seeds in frontier.items()}
