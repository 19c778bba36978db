"""The model: feature encoders, GraphSAGE layers and a task's head. `GraphSAGE.forward` is the paper's Algorithm 1."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from partitioning.formats.inventory import type_folder
from partitioning.formats.manifest import TableSchema
from partitioning.formats.types import EDGE_TYPE, EdgeType, NodeType
from pipeline import kernels
from pipeline.config.registry import AGGREGATORS, resolve
from pipeline.config.settings import TrainSettings
from pipeline.kernels import dense
from pipeline.nn.ages import AgeEncoder
from pipeline.nn.dgl_layer import DglLayer, check_layer_device
from pipeline.nn.edge_inputs import EdgeInputs
from pipeline.nn.encoder import FeatureEncoder
from pipeline.nn.id_table import IdTable
from pipeline.nn.label_inputs import LabelInputs
from pipeline.nn.layer import AdditiveLayer, AveragingLayer, InFeats, Layer
from pipeline.nn.relations import LinearTerm, Terms, own_rows_and_means, with_own_sources
from pipeline.nn.residual import ResidualBlock
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import top_bits
from pipeline.runtime.sparse import Rows
from pipeline.sampling.loader import MiniBatch, NeighborLoader
from pipeline.stores import Store
from pipeline.stores.features import Bags


class GraphSAGE(nn.ModuleList):
    """A stack of layers, with ReLU between them and L2 normalisation after each, or else with residual `blocks`.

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
        self.settings = settings
        self.input_dropout = settings.input_dropout
        self.blocks = [
            {name: ResidualBlock(None if depth else width, settings.dim) for name, width in of.items()}
            for depth, of in enumerate(widths if settings.architecture == "residual" else ())
        ]
        self.recent = settings.neighbours == "recent"
        self.fanouts = {edge_type: settings.fanouts_of(edge_type[1]) for edge_type in edge_types}

    @property
    def kind(self) -> type[Layer]:
        """The class of all its layers."""
        return type(next(iter(self.stack[0].values())))

    @property
    def has_many_relations(self) -> bool:
        """Whether it has more edge types than one relation and its reverse."""
        return len(self.fanouts) > 2

    def forward(self, batch: MiniBatch, edges: EdgeInputs | None = None, of_seeds: Tensor | None = None) -> Tensor:
        """Returns the embeddings of `batch.dst_nodes[-1]`, type after type. They begin with the seeds'.

        `of_seeds` is one more term of the last layer, for a batch that embeds only its seeds.
        """
        if self.training and self.input_dropout:
            batch = _with_dropout(batch, self.input_dropout)
        h: Mapping[NodeType, Rows] = batch.features
        for depth, blocks in enumerate(batch.blocks):
            own, means = self._own_rows_and_means(batch, depth, h)
            sources = self._sources(blocks, h)
            terms = {name: Terms() for name in own}
            for edge_type, block in blocks.items():
                layer = self.stack[depth][edge_type]
                src, _, dst = edge_type
                num_dst = len(own[dst])
                linears: list[LinearTerm] = []
                if isinstance(layer, AdditiveLayer):
                    if edge_type in means:
                        aggregate = means[edge_type]
                    else:
                        h_src, renumbered = sources[edge_type]
                        aggregate = layer.aggregate(h_src, dense(own[dst]), renumbered)
                    terms[dst].linears.append((layer.fc_self, own[dst]))
                    linears.append((layer.fc_neigh, aggregate))
                elif isinstance(layer, AveragingLayer):
                    mean = (
                        means[edge_type] if block.dst_rows is None else block.spread(dense(means[edge_type]), num_dst)
                    )
                    counts = block.spread(block.counts, num_dst)
                    terms[dst].outputs.append(layer.combine(layer.readable(own[dst]), layer.readable(mean), counts))
                else:
                    terms[dst].outputs.append(layer(dense(h[src]), dense(own[dst]), block.with_all_rows(num_dst)))
                if edges and edge_type in edges.of_type:
                    linears.append(edges(depth, edge_type, block))
                terms[dst].add_linears(block, linears)
            outputs = {name: [of_type.total()] for name, of_type in terms.items()}
            if of_seeds is not None and depth == len(self.stack) - 1:
                outputs[batch.seeds.node_type].append(of_seeds)
            h = {
                name: self.activate(depth, name, of_type, own[name], self._dropout(batch, depth, name))
                for name, of_type in outputs.items()
            }
        embeddings = list(map(dense, h.values()))
        return torch.cat(embeddings) if len(embeddings) > 1 else embeddings[0]

    def _own_rows_and_means(
        self, batch: MiniBatch, depth: int, h: Mapping[NodeType, Rows]
    ) -> tuple[dict[NodeType, Rows], Mapping[EdgeType, Rows]]:
        """Returns the rows of one layer's destination nodes, and for averaging layers their neighbours' means."""
        own = {name: h[name][: len(nodes)] for name, nodes in batch.dst_nodes[depth].items()}
        if depth == 0 and batch.neighbour_means is not None:  # the store has aggregated already
            return own, batch.neighbour_means
        means: dict[EdgeType, Rows] = {}
        if issubclass(self.kind, AveragingLayer):
            for src, blocks in _by_source(batch.blocks[depth]).items():
                num_own = len(own[src]) if src in own else 0
                first_rows, of_blocks = own_rows_and_means(dense(h[src]), blocks, num_own)
                means |= of_blocks
                if num_own:
                    own[src] = first_rows
        return own, means

    def _sources(
        self, blocks: Mapping[EdgeType, Block], h: Mapping[NodeType, Rows]
    ) -> dict[EdgeType, tuple[Tensor, Block]]:
        """Returns what each edge type's `aggregate` reads, if the layers need that called."""
        sources: dict[EdgeType, tuple[Tensor, Block]] = {}
        if issubclass(self.kind, AdditiveLayer) and not issubclass(self.kind, AveragingLayer):
            for src, from_here in _by_source(blocks).items():
                sources |= with_own_sources(dense(h[src]), from_here)
        return sources

    def activate(
        self,
        depth: int,
        node_type: NodeType,
        terms: list[Tensor],
        h_dst: Rows | None,
        dropout: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Turns what the layers at `depth` give one type into its next rows. Only residual blocks read `h_dst`."""
        out, hidden = functools.reduce(torch.add, terms), depth < len(self.stack) - 1
        normalize = kernels.on(out.device).normalize
        if self.blocks:
            out = self.blocks[depth][node_type](h_dst, out, dropout)
            return out if hidden else normalize(out, False)
        out = normalize(out, hidden)
        return dropout(out) if dropout and hidden else out

    def _dropout(self, batch: MiniBatch, depth: int, node_type: NodeType) -> Callable[[Tensor], Tensor] | None:
        if not self.training or not self.dropout:
            return None
        nodes, key = batch.node_keys[node_type], batch.keys.dropout[depth]
        return lambda rows: keyed_dropout(rows, nodes[: len(rows)], key, self.dropout)

    def loader(self, store: Store) -> NeighborLoader:
        """Returns a loader of the mini-batches that these layers take."""
        fanouts = {  # more than the largest degree would be all padding
            edge_type: tuple(min(fanout, max(store.max_degrees[edge_type], 1)) for fanout in wanted)
            for edge_type, wanted in self.fanouts.items()
        }
        return NeighborLoader(
            store,
            fanouts,
            averages_outer_hop=issubclass(self.kind, AveragingLayer),
            shuffles_neighbours=self.kind.depends_on_order,
            compacts=self.has_many_relations,
            recent=self.recent,
        )


def _by_source(blocks: Mapping[EdgeType, Block]) -> dict[NodeType, dict[EdgeType, Block]]:
    grouped: dict[NodeType, dict[EdgeType, Block]] = {}
    for edge_type, block in blocks.items():
        grouped.setdefault(edge_type[0], {})[edge_type] = block
    return grouped


def _with_dropout(batch: MiniBatch, rate: float) -> MiniBatch:
    """Drops some of the features, and of any neighbour means."""
    nodes, key, means = batch.node_keys, batch.keys.dropout[0], batch.neighbour_means
    return replace(
        batch,
        features={name: keyed_dropout(dense(rows), nodes[name], ~key, rate) for name, rows in batch.features.items()},
        neighbour_means=means
        and {
            each: keyed_dropout(dense(rows), batch.blocks[0][each].select(nodes[each[2]])[: len(rows)], key // 2, rate)
            for each, rows in means.items()
        },
    )


def _saved_module(layers: dict[EdgeType, Layer]) -> nn.Module:
    if list(layers) == [EDGE_TYPE]:
        return layers[EDGE_TYPE].saved_module
    return nn.ModuleDict({":".join(edge_type): layer.saved_module for edge_type, layer in layers.items()})


class Model(nn.Module):
    """The `encoders` that the stores apply, the `layers` that embed, and the task's `head`.

    Some graphs need more: learned id vectors, the `ages` of timestamp features, and the terms of the `edges`
    and of the neighbours' `labels`.
    """

    def __init__(
        self,
        encoders: dict[NodeType, FeatureEncoder],
        layers: GraphSAGE,
        head: nn.Module | None = None,
        edges: EdgeInputs | None = None,
        labels: LabelInputs | None = None,
    ) -> None:
        super().__init__()
        self.encoders, self.layers, self.head = encoders, layers, head
        self.edges = edges if edges and edges.of_type else None
        self.labels = labels
        self.blocks = nn.ModuleList(  # here, since `layers` has only what DGL's layers have
            nn.ModuleDict({type_folder(name): block for name, block in of_depth.items()}) for of_depth in layers.blocks
        )
        self.age_encoders = {
            name: AgeEncoder(each.encoding.ages) for name, each in encoders.items() if each.encoding.ages
        }
        self.ages = nn.ModuleDict({type_folder(name): each for name, each in self.age_encoders.items()})
        self.id_tables: dict[NodeType, IdTable] = {}  # a worker's own rows, once it has a graph to key them by
        self.id_dropout = 0.0
        self.fingerprint: str | None = None  # of its saved files, while it is as they are

    def forward(self, batch: MiniBatch) -> Tensor:
        """Returns the batch's embeddings. The task applies the head, to those that it has targets for."""
        return self.embed(self.with_all_inputs(batch))

    def with_all_inputs(self, batch: MiniBatch) -> MiniBatch:
        """Appends the ages and the id vectors to a loaded batch's features. A collective."""
        batch = _appended(batch, {name: self._age_codes(batch, name) for name in batch.ages})
        for node_type in self.id_tables:
            batch = _appended(batch, self._id_vectors(batch, node_type))
        return batch

    def embed(self, batch: MiniBatch) -> Tensor:
        """Runs the layers on a batch that has all its inputs."""
        of_labels = self.labels(batch.seeds.neighbour_labels) if self.labels else None
        embeddings: Tensor = self.layers(batch, self.edges, of_labels)
        return embeddings

    @property
    def widest_row(self) -> int:
        """The most values that a node has in any layer's input or output, by which a batch's memory is estimated."""
        return max(self.layers.dim, *(encoder.out_feats for encoder in self.encoders.values()))

    def trained_buffers(self) -> list[Tensor]:
        """Returns the buffers that a step may change, such as BatchNorm's statistics. The others are fitted before."""
        return [*self.layers.buffers(), *(self.head.buffers() if self.head else ())]

    def _age_codes(self, batch: MiniBatch, name: NodeType | EdgeType) -> Tensor:
        """Returns the codes of one type's timestamp features, or their means over the sources of one edge type."""
        codes: Tensor = self.age_encoders[name if isinstance(name, str) else name[0]](batch.ages[name])
        return (
            codes
            if isinstance(name, str)
            else (codes * kernels.mean_coefficients(batch.blocks[0][name])[:, :, None]).sum(1)
        )

    def _id_vectors(self, batch: MiniBatch, node_type: NodeType) -> dict[NodeType | EdgeType, Tensor]:
        """Returns one type's id vectors, and their means over each averaged edge type from it. A collective."""
        bags = dict[NodeType | EdgeType, Bags]()
        if (nodes := batch.input_nodes.get(node_type)) is not None:
            draws = top_bits(kernels.on(nodes.device).mix(batch.node_keys[node_type] ^ batch.keys.id_dropout), 24)
            bags[node_type] = Bags(nodes[:, None], (draws >= self.training * self.id_dropout * 2**24).float()[:, None])
        if batch.neighbour_means is not None:
            from_here = {edge_type: block for edge_type, block in batch.blocks[0].items() if edge_type[0] == node_type}
            bags |= {each: Bags(block.index, kernels.mean_coefficients(block)) for each, block in from_here.items()}
        return (
            dict(zip(bags, self.id_tables[node_type].lookup(list(bags.values()), self.training), strict=True))
            if bags
            else {}
        )


def new_model(
    encoders: dict[NodeType, FeatureEncoder],
    settings: TrainSettings,
    schema: TableSchema,
    new_head: Callable[[int, int], nn.Module | None],
    target_type: NodeType,
    learnt: dict[str, Any],
) -> Model:
    """Builds a model with random weights. `learnt` has those fields of `ModelManifest` that say what it predicts."""
    layers = GraphSAGE({name: encoder.out_feats for name, encoder in encoders.items()}, settings, schema.edge_types)
    head, edges = new_head(settings.dim, len(learnt.get("classes") or ())), EdgeInputs(schema.relations, settings)
    labels = LabelInputs(schema, target_type, settings.dim, learnt) if settings.label_inputs else None
    model = Model(encoders, layers, head, edges, labels)
    for module in model.modules():
        if isinstance(module, AgeEncoder):
            module.reads_future = learnt["future_dates"]
    return model


def _appended(batch: MiniBatch, more: dict[NodeType | EdgeType, Tensor]) -> MiniBatch:
    """Appends columns to some node types' features, and to some edge types' neighbour means."""
    features, means = dict(batch.features), dict(batch.neighbour_means or {})
    for name, rows in more.items():
        inputs: dict[Any, Rows] = features if isinstance(name, str) else means
        inputs[name] = torch.cat([dense(inputs[name]), rows], 1) if name in inputs else rows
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
    return h.mul(draws >= round(rate * 2**16) - 2**15).div_(1 - rate)
