"""The stack of GraphSAGE layers. `GraphSAGE.forward` is Algorithm 1 of the paper (Hamilton, Ying and Leskovec 2017)."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from partitioning.formats.types import EDGE_TYPE, EdgeType, NodeType
from pipeline import kernels
from pipeline.config.registry import AGGREGATORS, resolve
from pipeline.config.settings import TrainSettings
from pipeline.kernels import dense
from pipeline.nn.aggregation import Neighbours, Terms
from pipeline.nn.dgl_layer import DglLayer, check_layer_device
from pipeline.nn.dropout import keyed_dropout, with_input_dropout
from pipeline.nn.edge_inputs import EdgeInputs, EdgeTerm, by_edge_type
from pipeline.nn.history import HistoryLayer
from pipeline.nn.label_inputs import LabelInputs
from pipeline.nn.layer import AdditiveLayer, AveragingLayer, FullGraph, InFeats, Layer, LazyRows
from pipeline.nn.residual import ResidualBlock
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows
from pipeline.sampling.loader import NeighborLoader
from pipeline.sampling.minibatch import MiniBatch
from pipeline.stores import Store

Dropout = Callable[[Tensor], Tensor]


class GraphSAGE(nn.ModuleList):
    """Layers with ReLU between them and L2 normalisation after each, or else with residual blocks.

    At each depth every edge type has a layer of its own, and a node gets the sum of those that lead to its type, as in
    DGL's `HeteroGraphConv` and PyG's `HeteroConv`. A graph without types has one node type and one edge type.

    Args:
        in_feats: The width of each node type's input.
        settings: The model's settings. Their `fanouts` has an entry for each layer.
        edge_types: All edge types that messages flow along.

    Attributes:
        stack: For each depth, the layer of each edge type. The `ModuleList` holds them under DGL's names.
        residuals: For each depth, the residual block of each node type. Empty with the paper's architecture.
    """

    def __init__(
        self, in_feats: Mapping[NodeType, int], settings: TrainSettings, edge_types: Sequence[EdgeType] = (EDGE_TYPE,)
    ) -> None:
        super().__init__()
        self.settings = settings
        self.dim = settings.dim
        self.dropout = settings.dropout
        self.input_dropout = settings.input_dropout
        self.recent = settings.neighbours == "recent"
        self.fanouts = {edge_type: settings.fanouts_of(edge_type[1]) for edge_type in edge_types}

        self.stack: list[dict[EdgeType, Layer]] = []
        widths = in_feats
        for _ in settings.fanouts:
            layers = {}
            for src, relation, dst in edge_types:
                layers[src, relation, dst] = new_layer(InFeats(widths[src], widths[dst]), settings)
            self.stack.append(layers)
            self.append(_saved_module(layers))
            widths = dict.fromkeys(in_feats, settings.dim)

        self.residuals: list[dict[NodeType, ResidualBlock]] = []
        if settings.architecture == "residual":
            self.residuals.append({name: ResidualBlock(width, settings.dim) for name, width in in_feats.items()})
            for _ in settings.fanouts[1:]:
                self.residuals.append({name: ResidualBlock(None, settings.dim) for name in in_feats})

        # The `Model` owns the weights of these three, which are no part of what DGL's layers have.
        self._edge_terms: dict[tuple[int, EdgeType], EdgeTerm] = {}
        self._label_terms: dict[tuple[int, NodeType], LabelInputs] = {}
        self._history_terms: dict[tuple[int, NodeType], HistoryLayer] = {}

    def add_edge_inputs(self, edges: EdgeInputs) -> None:
        """Gives each layer a term for the features and ages of its edges."""
        for depth, layers in enumerate(edges.stack):
            for edge_type, layer in layers.items():
                fanout = self.fanouts[edge_type][depth]
                self._edge_terms[depth, edge_type] = EdgeTerm(edges.of_type[edge_type], layer, fanout)

    def add_label_inputs(self, labels: LabelInputs) -> None:
        """Gives the last layer a term for the labels near a node."""
        self._label_terms[len(self.stack) - 1, labels.node_type] = labels

    def add_history(self, node_type: NodeType, layer: HistoryLayer) -> None:
        """Gives the last layer a term for the history of one type's nodes."""
        self._history_terms[len(self.stack) - 1, node_type] = layer

    def forward(self, batch: MiniBatch) -> Tensor:
        """Embeds a mini-batch.

        For each depth k, and each node v that the next depth reads:

            a(v)  = sum over edge types of  layer_k(h(v), {h(u) for the sampled neighbours u of v})
            h'(v) = normalize(relu(a(v)))

        Returns:
            [nodes, dim] for `batch.dst_nodes[-1]`, type after type. The seeds come first.
        """
        if self.training and self.input_dropout:
            batch = with_input_dropout(batch, self.input_dropout)
        h: Mapping[NodeType, Rows] = batch.features
        for depth in range(len(self.stack)):
            h_dst, neighbours = self._neighbour_inputs(batch, depth, h)
            sums = self._apply_layers(depth, h_dst, neighbours)
            h_next = {}
            for node_type, total in sums.items():
                h_next[node_type] = self.update(
                    depth,
                    node_type,
                    [total],
                    h_dst[node_type],
                    neighbour_labels=batch.seeds.neighbour_labels,
                    history=batch.history.get(node_type),
                    dropout=self._dropout(batch, depth, node_type),
                )
            h = h_next
        embeddings = [dense(rows) for rows in h.values()]
        return torch.cat(embeddings) if len(embeddings) > 1 else embeddings[0]

    def _neighbour_inputs(
        self, batch: MiniBatch, depth: int, h: Mapping[NodeType, Rows]
    ) -> tuple[dict[NodeType, Rows], dict[EdgeType, Neighbours]]:
        """Returns the rows of one depth's destination nodes, and what each edge type's layer reads of their sources."""
        blocks = batch.blocks[depth]
        # As in DGL, the destinations are the first of the sources.
        h_dst = {node_type: h[node_type][: len(nodes)] for node_type, nodes in batch.dst_nodes[depth].items()}
        if depth == 0 and batch.neighbour_means is not None:  # the store has averaged the outer hop already
            means = batch.neighbour_means
            return h_dst, {edge_type: Neighbours(means[edge_type], block) for edge_type, block in blocks.items()}
        neighbours: dict[EdgeType, Neighbours] = {}
        for src, blocks_from_src in _by_source(blocks).items():
            own_rows, gathered = self.layer_class.gather(dense(h[src]), h_dst.get(src), blocks_from_src)
            neighbours |= gathered
            if own_rows is not None:
                h_dst[src] = own_rows
        return h_dst, {edge_type: neighbours[edge_type] for edge_type in blocks}

    def _apply_layers(
        self, depth: int, h_dst: Mapping[NodeType, Rows], neighbours: Mapping[EdgeType, Neighbours]
    ) -> dict[NodeType, Tensor]:
        """Applies the layer of each edge type, and returns their sum a(v) for the destination nodes of each type."""
        terms = {node_type: Terms() for node_type in h_dst}
        for edge_type, sampled in neighbours.items():
            dst = edge_type[2]
            self.stack[depth][edge_type].add_to(terms[dst], h_dst[dst], sampled)
            if (depth, edge_type) in self._edge_terms:
                self._edge_terms[depth, edge_type].add_to(terms[dst], h_dst[dst], sampled)
        return {node_type: of_type.total() for node_type, of_type in terms.items()}

    def aggregate_all(
        self,
        depth: int,
        edge_type: EdgeType,
        h_src: Tensor,
        h_dst: Tensor,
        graph: FullGraph,
        at: float | None,
        without_self: bool = False,
    ) -> list[LazyRows]:
        """Returns one edge type's terms of a(v) over all edges, for layer-wise inference.

        Args:
            h_src: The source nodes' rows.
            h_dst: The destination nodes' rows.
            at: The time at which the edges' ages are taken.
            without_self: Leaves out the `fc_self` of an `AdditiveLayer`, which is the same with or without edges.
        """
        layer = self.stack[depth][edge_type]
        fanout = self.fanouts[edge_type][depth]
        if without_self:
            assert isinstance(layer, AdditiveLayer)
            terms = [layer.infer_neighbours(h_src, h_dst, graph, fanout)]
        else:
            terms = [layer.infer(h_src, h_dst, graph, fanout)]
        if (depth, edge_type) in self._edge_terms:
            terms.append(self._edge_terms[depth, edge_type].infer(graph, at))
        return terms

    def update(
        self,
        depth: int,
        node_type: NodeType,
        terms: list[Tensor],
        h_dst: Rows | None,
        neighbour_labels: Tensor | None = None,
        history: Tensor | None = None,
        dropout: Dropout | None = None,
    ) -> Tensor:
        """Applies the activation, normalisation and dropout, and so returns h'(v) for some nodes of one type.

        Training and inference both call it.

        Args:
            terms: The summands of a(v), each [nodes, dim].
            h_dst: The nodes' rows before this depth. Only residual blocks read them.
            neighbour_labels: The nodes' summary of --label-inputs. It is read only where `reads_labels`.
            history: The nodes' encoded history. It is read only where `reads_history`.
        """
        if self.reads_labels(depth, node_type):
            terms = [*terms, self._label_terms[depth, node_type](neighbour_labels)]
        total = functools.reduce(torch.add, terms)
        if self.reads_history(depth, node_type):
            total = total + self._history_terms[depth, node_type](history, dropout)
        is_hidden = depth < len(self.stack) - 1
        normalize = kernels.on(total.device).normalize
        if self.is_residual:
            h: Tensor = self.residuals[depth][node_type](h_dst, total, dropout)
            return h if is_hidden else normalize(h, relu=False)
        h = normalize(total, relu=is_hidden)
        if dropout and is_hidden:
            return dropout(h)
        return h

    def edge_term(self, depth: int, edge_type: EdgeType) -> EdgeTerm | None:
        """Returns the term for the features and ages of one type's edges, if they have any."""
        return self._edge_terms.get((depth, edge_type))

    def reads_labels(self, depth: int, node_type: NodeType) -> bool:
        return (depth, node_type) in self._label_terms

    def reads_history(self, depth: int, node_type: NodeType) -> bool:
        return (depth, node_type) in self._history_terms

    def _dropout(self, batch: MiniBatch, depth: int, node_type: NodeType) -> Dropout | None:
        if not self.training or not self.dropout:
            return None
        nodes = batch.node_keys[node_type]
        key = batch.keys.dropout[depth]
        return lambda rows: keyed_dropout(rows, nodes[: len(rows)], key, self.dropout)

    @property
    def is_residual(self) -> bool:
        """Whether it has residual blocks in place of the paper's ReLU and normalisation."""
        return bool(self.residuals)

    @property
    def layer_class(self) -> type[Layer]:
        """The class of all its layers."""
        return type(next(iter(self.stack[0].values())))

    @property
    def has_many_relations(self) -> bool:
        """Whether it has more edge types than one relation and its reverse."""
        return len(self.fanouts) > 2

    def loader(self, store: Store) -> NeighborLoader:
        """Returns a loader of the mini-batches that these layers take."""
        fanouts = {}
        for edge_type, wanted in self.fanouts.items():
            largest = max(store.max_degrees[edge_type], 1)  # any more would be padding
            fanouts[edge_type] = tuple(min(fanout, largest) for fanout in wanted)
        return NeighborLoader(
            store,
            fanouts,
            averages_outer_hop=issubclass(self.layer_class, AveragingLayer),
            shuffles_neighbours=self.layer_class.depends_on_order,
            drops_empty_rows=self.has_many_relations,
            recent=self.recent,
        )


def _by_source(blocks: Mapping[EdgeType, Block]) -> dict[NodeType, dict[EdgeType, Block]]:
    grouped: dict[NodeType, dict[EdgeType, Block]] = {}
    for edge_type, block in blocks.items():
        grouped.setdefault(edge_type[0], {})[edge_type] = block
    return grouped


def _saved_module(layers: dict[EdgeType, Layer]) -> nn.Module:
    if list(layers) == [EDGE_TYPE]:
        return layers[EDGE_TYPE].saved_module
    return by_edge_type({edge_type: layer.saved_module for edge_type, layer in layers.items()})


def new_layer(in_feats: InFeats, settings: TrainSettings) -> Layer:
    """Builds the layer that --layer or --aggregator names."""
    if settings.layer:
        return DglLayer(in_feats, settings)
    layer: Layer = resolve(AGGREGATORS, settings.aggregator)(in_feats, settings)
    return layer


def try_layer(settings: TrainSettings, device: torch.device) -> Layer:
    """Builds a small layer of the settings' kind, so that a faulty --layer is refused before any real work."""
    with torch.random.fork_rng([]):
        layer = new_layer(InFeats(8, 8), settings)
    check_layer_device(settings.layer, device)
    return layer
