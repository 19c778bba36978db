"""From one worker's seeds to its mini-batch, in three stages: weigh and pad the seeds, sample, fetch features.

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
from pipeline import kernels
from pipeline.runtime.block import Block, expand, relabel, unroll
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import When, ages_at, with_ages
from pipeline.sampling.batches import LocalBatch
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store
from pipeline.stores.seeds import concatenate

_KEY_STRIDE = 0x2545F4914F6CDD1D >> 10  # between the random keys of two edge types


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
    id_dropout = property(lambda self: self.table[-1, 2])  # shared with the last `dropout`, which hashes it once more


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
    blocks: list[dict[EdgeType, Block]]
    dst_nodes: list[dict[NodeType, Tensor]]  # those that each layer computes; they are also the first rows of its input
    input_nodes: dict[NodeType, Tensor]  # those whose features are fetched
    node_keys: dict[NodeType, Tensor]  # for their dropout masks: those nodes again, or in a timed batch their keys
    # The next two are by node type for the input nodes, and by edge type for the sources of an averaged hop.
    feature_rows: dict[NodeType | EdgeType, Tensor]  # those nodes again, or with versions the rows that count for them
    ages: dict[NodeType | EdgeType, Tensor]  # of their date features


@dataclass(frozen=True)
class MiniBatch(SampledBatch):
    """All that the model and the loss need for one step on one worker. A type with no features has none here."""

    features: dict[NodeType, Rows]  # of `input_nodes`
    neighbour_means: dict[EdgeType, Rows] | None  # over `blocks[0]`; with these, `input_nodes` are `dst_nodes[0]`


class Meter(Protocol):
    """Follows the growth of a batch, and may stop it by raising. `pipeline.nn.footprint` implements it."""

    def expect_block(self, depth: int, edge_type: EdgeType, num_dst: int, fanout: int) -> None:
        """Is called before a block is sampled."""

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
class _Neighbourhood:
    """A batch that is being sampled. Its `frontier` has the nodes whose neighbours come next."""

    batch: SeedBatch
    keys: RandomKeys
    query: Query
    frontier: dict[NodeType, Seeds]
    blocks: list[dict[EdgeType, Block]] = field(default_factory=list)
    dst_nodes: list[dict[NodeType, Tensor]] = field(default_factory=list)


@dataclass(frozen=True)
class NeighborLoader:
    """Loads mini-batches from a store by neighbour sampling, like PyG's class of that name."""

    store: Store
    fanouts: dict[EdgeType, tuple[int, ...]]  # input layer first
    # The outer hop is most of a batch. If the first layer needs only its mean, that is taken straight from the feature
    # table, and the hop is never copied or relabelled.
    averages_outer_hop: bool = False
    shuffles_neighbours: bool = False
    # From the seeds to all nodes whose embeddings the loss needs. Without it, those are just the seeds.
    nodes_to_embed: Callable[[Store, Seeds, RandomKeys], Query] | None = None
    padded_size: int = 0  # if set, seeds are padded to this many and blocks unrolled, so that all shapes are fixed
    meter: Meter | None = None
    trees: bool = False  # no nodes are merged, so that each seed has its own tree even without times
    compacts: bool = False  # a block that would be mostly padding is compact, unless shapes are fixed
    # These two apply if edges or seeds have times. A seed's own time holds at every hop, so it then has its own tree.
    recent: bool = True  # a node's latest timed edges are taken, and not uniform ones
    random: bool = True  # or else evenly spaced edges stand in for uniform ones, as inference needs

    @property
    def num_layers(self) -> int:
        return max(map(len, self.fanouts.values()))

    def load(self, batch: LocalBatch) -> MiniBatch:
        """Runs all three stages."""
        return self.fetch_features(self.sample(self.take_seeds(batch)))

    def take_seeds(self, batch: LocalBatch) -> SeedBatch:
        """Weighs this worker's seeds so that the sum of all workers' losses is the global batch's mean."""
        seeds, device = batch.seeds, batch.seeds.nodes.device
        loss_weights = torch.full((self.padded_size or len(seeds),), 1 / batch.global_size, device=device)
        if len(seeds) < self.padded_size:
            loss_weights[len(seeds) :].zero_()
        if self.padded_size:
            seeds = seeds.map(self._padded)
        return SeedBatch(seeds, loss_weights, torch.full((), batch.key, device=device))

    def _padded(self, rows: Tensor) -> Tensor:
        """Returns a copy with rows of zeros added."""
        return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, self.padded_size - len(rows)))

    def sample(self, batch: SeedBatch) -> SampledBatch:
        """Samples outward from the seeds, one hop for each layer. A block's sources are the next hop's destinations."""
        return self.sample_together([batch])[0]

    def sample_together(self, batches: list[SeedBatch]) -> list[SampledBatch]:
        """Samples several batches, with one call of each sampler for each hop.

        That call has the first batch's random key. So more than one batch suits only a sampler that draws afresh for
        every node that it is given, as DGL's does.
        """
        growing = [self._start(batch) for batch in batches]
        for layer in reversed(range(self.num_layers)):
            hops: list[dict[EdgeType, Block]] = [{} for _ in growing]
            for edge_type in self.fanouts:
                if edge_type[2] in growing[0].frontier:
                    for hop, block in zip(hops, self._sample_edges(growing, layer, edge_type), strict=True):
                        hop[edge_type] = block
            for neighbourhood, hop in zip(growing, hops, strict=True):
                self._add_hop(neighbourhood, layer, hop)
        return [self._finished(neighbourhood) for neighbourhood in growing]

    def _start(self, batch: SeedBatch) -> _Neighbourhood:
        seeds, keys = batch.seeds, RandomKeys.derive(batch.step_key, self.num_layers)
        if self.nodes_to_embed:
            query = self.nodes_to_embed(self.store, seeds, keys)
        else:
            query = Query((seeds.bare(),))
        return _Neighbourhood(batch, keys, query, query.nodes_by_type())

    def _sample_edges(self, growing: list[_Neighbourhood], layer: int, edge_type: EdgeType) -> list[Block]:
        """Returns a block for each neighbourhood, of one type of edges into its frontier."""
        seeds, key = growing[0].batch.seeds, growing[0].keys.sample[layer]
        if number := list(self.fanouts).index(edge_type):
            key = key + number * _KEY_STRIDE
        frontiers = [neighbourhood.frontier[edge_type[2]] for neighbourhood in growing]
        dst = frontiers[0] if len(frontiers) == 1 else concatenate([nodes.bare() for nodes in frontiers])
        assigned = dst.nodes is seeds.nodes and dst.node_type == seeds.node_type
        when = self._when(dst, edge_type)
        compacts = self.compacts and not self.padded_size and len(growing) == 1
        sample = self.store.sample_compact if compacts else self.store.sample
        fanout = self.fanouts[edge_type][layer]
        if self.meter:
            self.meter.expect_block(layer, edge_type, len(dst), fanout)
        block = sample(edge_type, dst.nodes, fanout, key, assigned, when)
        if self.meter:
            self.meter.add_block(layer, edge_type, block)
        if self.store.at is not None:
            block = replace(block, edata=with_ages(block.edata, block.select(self._times(dst))[:, None, None]))
        return block.split([len(nodes) for nodes in frontiers])

    def _add_hop(self, neighbourhood: _Neighbourhood, layer: int, hop: dict[EdgeType, Block]) -> None:
        """Hides any predicted edges from a sampled hop, and makes its sources the new frontier."""
        frontier, predicted = neighbourhood.frontier, neighbourhood.query.exclude
        for edge_type, block in hop.items():
            dst = frontier[edge_type[2]]
            if edge_type in predicted:
                hop[edge_type] = block.without(block.select(_other_ends(dst, predicted[0])))
            if self.shuffles_neighbours:
                hop[edge_type] = hop[edge_type].shuffle(block.select(dst.nodes), neighbourhood.keys.shuffle[layer])
        neighbourhood.dst_nodes.insert(0, {node_type: dst.nodes for node_type, dst in frontier.items()})
        if layer > 0 or not self.averages_outer_hop:
            have_own_times = any(dst.times is not None for dst in frontier.values())
            as_trees = self.trees or have_own_times or (bool(predicted) and layer > 0)
            neighbourhood.frontier, hop = self._sources(frontier, hop, as_trees)
        neighbourhood.blocks.insert(0, hop)
        if self.meter:
            self.meter.add_hop(layer, hop, _lengths(frontier), _lengths(neighbourhood.frontier))

    def _finished(self, neighbourhood: _Neighbourhood) -> SampledBatch:
        batch = neighbourhood.batch
        frontier = neighbourhood.frontier
        averaged = neighbourhood.blocks[0] if self.averages_outer_hop else {}
        feature_rows, ages = self._rows_and_ages(frontier, averaged)
        return SampledBatch(
            seeds=batch.seeds if neighbourhood.query.seeds is None else neighbourhood.query.seeds,
            loss_weights=batch.loss_weights,
            step_key=batch.step_key,
            keys=neighbourhood.keys,
            blocks=neighbourhood.blocks,
            dst_nodes=neighbourhood.dst_nodes,
            input_nodes={node_type: inputs.nodes for node_type, inputs in frontier.items()},
            node_keys={node_type: _random_keys(inputs) for node_type, inputs in frontier.items()},
            feature_rows=feature_rows,
            ages=ages,
        )

    def _times(self, nodes: Seeds) -> Tensor:
        """Returns the nodes' own times, or else the store's for each."""
        if nodes.times is not None:
            return nodes.times
        return torch.full_like(nodes.nodes, self.store.at or 0.0, dtype=torch.float64)

    def _when(self, dst: Seeds, edge_type: EdgeType) -> When | None:
        """Returns as of when the in-edges of some nodes are sampled, or None if no node or edge has a time."""
        if dst.times is None and not self.store.delays:
            return None
        before = visible_before(self._times(dst), self.store.delays.get(edge_type, 0))
        keys = _random_keys(dst) if self.random else None
        return When(before, keys, self.recent)

    def _rows_and_ages(
        self, inputs: dict[NodeType, Seeds], averaged: dict[EdgeType, Block]
    ) -> tuple[dict[NodeType | EdgeType, Tensor], dict[NodeType | EdgeType, Tensor]]:
        """Returns the `feature_rows` and the `ages` of a `SampledBatch`."""
        store = self.store
        rows: dict[NodeType | EdgeType, Tensor] = {node_type: seeds.nodes for node_type, seeds in inputs.items()}
        for edge_type, block in averaged.items():
            rows[edge_type] = block.index
        ages = {}
        for name in rows:
            node_type = name if isinstance(name, str) else name[0]
            if node_type not in store.versions and node_type not in store.timestamps:
                continue
            if isinstance(name, str):
                times = self._times(inputs[name])
            else:
                times = averaged[name].select(self._times(inputs[name[2]]))[:, None]
            if node_type in store.versions:
                rows[name] = store.find_versions(node_type, rows[name], times)
            if node_type in store.timestamps:
                ages[name] = ages_at(times[..., None], store.read_timestamps(node_type, rows[name]))
        return rows, ages

    def _sources(
        self, dst: dict[NodeType, Seeds], hop: dict[EdgeType, Block], as_trees: bool
    ) -> tuple[dict[NodeType, Seeds], dict[EdgeType, Block]]:
        """Returns a hop's source nodes, and its blocks with positions among those.

        `as_trees` merges no nodes, and hands each destination's data down to its sources.
        """
        sources, numbered = dict(dst), dict(hop)
        number = unroll if self.padded_size else expand if as_trees else relabel
        for node_type in dict.fromkeys(edge_type[0] for edge_type in hop):
            blocks = {edge_type: block for edge_type, block in hop.items() if edge_type[0] == node_type}
            first = dst.get(node_type) or _placeholder(node_type, next(iter(dst.values())))
            nodes, relabelled = number(first.nodes, list(blocks.values()))
            data = (
                [_inherited(first), *(self._of_each_edge(dst[each[2]], each, blocks[each]) for each in blocks)]
                if as_trees
                else [{}]
            )
            sources[node_type] = Seeds(node_type, nodes).with_columns(
                {name: torch.cat([d[name] for d in data]) for name in data[0]}
            )
            numbered.update(zip(blocks, relabelled, strict=True))
        return sources, numbered

    def _of_each_edge(self, dst: Seeds, edge_type: EdgeType, block: Block) -> dict[str, Tensor]:
        """Repeats each destination's data for each of its sources, which get keys of their own."""
        repeats = block.index.shape[1] if self.padded_size else block.counts
        data = {name: block.select(rows).repeat_interleave(repeats, 0) for name, rows in _inherited(dst).items()}
        if dst.tree_keys is not None:
            places = (
                torch.arange(block.index.shape[1], device=dst.nodes.device)
                + (1 + list(self.fanouts).index(edge_type)) * _KEY_STRIDE
            )
            keys = kernels.on(dst.nodes.device).mix(block.select(dst.tree_keys))[:, None] + places
            data["tree_keys"] = keys.flatten() if self.padded_size else keys[block.mask()]
        return data

    def fetch_features(self, batch: SampledBatch) -> MiniBatch:
        """Reads the first layer's input from the store."""
        features, means, nothing = {}, {}, batch.seeds.nodes[:0]
        for node_type in self.store.features:
            averaged = [each for each in batch.blocks[0] if each[0] == node_type and self.averages_outer_hop]
            blocks = {name: replace(batch.blocks[0][name], index=batch.feature_rows[name]) for name in averaged}
            if node_type in batch.input_nodes:  # its own rows come with the first of its means
                first = averaged.pop(0) if averaged else None
                rows = batch.feature_rows[node_type]
                features[node_type], means[first] = self.store.gather(node_type, rows, blocks[first] if first else None)
            means |= {name: self.store.gather(node_type, nothing, blocks[name])[1] for name in averaged}
        found = {edge_type: mean for edge_type, mean in means.items() if edge_type and mean is not None}
        return MiniBatch(**vars(batch), features=features, neighbour_means=found if self.averages_outer_hop else None)


def _random_keys(nodes: Seeds) -> Tensor:
    """Returns what stands for each node in random draws."""
    return nodes.nodes if nodes.tree_keys is None else nodes.tree_keys


def _lengths(nodes: Mapping[NodeType, Seeds]) -> dict[NodeType, int]:
    return {node_type: len(of_type) for node_type, of_type in nodes.items()}


def _inherited(nodes: Seeds) -> dict[str, Tensor]:
    """Returns the columns that a node of a tree hands down to its neighbours."""
    return {name: column for name, column in nodes.columns().items() if name != "nodes"}


def _placeholder(node_type: NodeType, like: Seeds) -> Seeds:
    """Returns node 0 of a type, so that a block's padding has a row to point at even if nothing was sampled."""
    return replace(like.map(lambda column: column.new_zeros(1, *column.shape[1:])), node_type=node_type)


def _other_ends(nodes: Seeds, predicted: EdgeType) -> Tensor:
    """Returns, for each node that is an end of its root's predicted edge, the other end, and -1 for the rest."""
    edges = nodes.excluded_edges
    assert edges is not None
    others = torch.full_like(nodes.nodes, -1)
    for end, node_type in enumerate([predicted[0], predicted[2]]):
        if node_type == nodes.node_type:
            others = torch.where(nodes.nodes == edges[:, end], edges[:, 1 - end], others)
    return others
