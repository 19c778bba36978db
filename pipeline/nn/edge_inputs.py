"""What a node learns from its edges themselves: their features, their ages, and how many it had at the time.

Each layer gets one more term for each edge type that has any of those, beside that of its aggregator:

    m(e) = relu(W_message x(e) + b)          x(e) has an edge's encoded features and ages
    term(v) = W_edges mean(m(e) for the edges e of v)

The ReLU lets features and age act together, as in "the amounts of the last week". With times, the mean is followed by
the sum over the fanout, and by the logarithm of the number of visible edges.

Shapes: N destination nodes, K the fanout, H the width of a message.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.encoding import Encoding
from partitioning.formats.graph import WEIGHT
from partitioning.formats.types import EdgeType, RelationSchema
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.config.sizing import MAX_VOCABULARY
from pipeline.encoders.columns import ColumnSchema
from pipeline.encoders.edge_encoder import EdgeEncoder, EncodedEdges
from pipeline.kernels.plain import TINY, sum_segments
from pipeline.nn.aggregation import Neighbours, Terms
from pipeline.nn.layer import FullGraph, LazyRows
from pipeline.nn.linear import Linear
from pipeline.runtime.sparse import Rows
from pipeline.runtime.times import VISIBLE, with_ages

MESSAGE_WIDTH = 32
_TYPICAL_LOG_COUNT = 4.0
_VALUES_AT_ONCE = 1 << 24


class EdgeLayer(nn.Module):
    """The weights of one edge type at one depth. A category's vector is the column that its one-hot code would pick."""

    def __init__(self, encoder: EdgeEncoder, dim: int, timed: bool) -> None:
        super().__init__()
        self.timed = timed
        self.fc_message = nn.Linear(encoder.width, MESSAGE_WIDTH) if encoder.width else None
        num_words = len(encoder.category_names) * MAX_VOCABULARY
        self.words = nn.Parameter(0.1 * torch.randn(1 + num_words, MESSAGE_WIDTH)) if num_words else None
        self.fc_edges = Linear(2 * MESSAGE_WIDTH + 1 if timed else MESSAGE_WIDTH, dim, bias=False)

    def messages(self, edges: EncodedEdges) -> Tensor:
        """Returns [edges, H]. An explanation passes the categories' summed vectors, as floats, for their codes."""
        inputs, codes = edges
        terms = []
        if self.fc_message is not None and inputs is not None:
            terms.append(self.fc_message(inputs.flatten(0, -2)))
        if codes is not None and codes.is_floating_point():
            terms.append(codes.flatten(0, -2))
        elif codes is not None and self.words is not None:
            terms.append(F.embedding_bag(codes.flatten(0, -2), self.words.float(), mode="sum", padding_idx=0))
        messages: Tensor = sum(terms[1:], terms[0]).relu()
        return messages

    def padded_mean(self, edges: EncodedEdges, coefficients: Tensor) -> Tensor:
        """Returns the mean messages [N, H] of a block, in which each edge has its share in `coefficients` [N, K]."""
        if self.fc_message is not None and _can_fuse(edges):
            sum_messages = kernels.on(coefficients.device).sum_messages
            mean: Tensor = sum_messages(edges.inputs, self.fc_message.weight, self.fc_message.bias, coefficients)
            return mean
        messages = self.messages(edges).view(*coefficients.shape, MESSAGE_WIDTH)
        return (messages * coefficients[:, :, None]).sum(1)

    def listed_mean(self, edges: EncodedEdges, coefficients: Tensor, counts: Tensor) -> Tensor:
        """Does the same for edges without padding: node after node, with `counts` [N] for each."""
        if self.fc_message is not None and _can_fuse(edges):
            sum_messages = kernels.on(counts.device).sum_listed_messages
            weight = self.fc_message.weight
            mean: Tensor = sum_messages(edges.inputs, weight, self.fc_message.bias, coefficients, counts)
            return mean
        return sum_segments(self.messages(edges) * coefficients[:, None], counts)


def _can_fuse(edges: EncodedEdges) -> bool:
    """Returns whether one kernel can make and sum the messages, so that they are never in memory."""
    return edges.word_codes is None and edges.inputs is not None and not edges.inputs.requires_grad


@dataclass(frozen=True)
class EdgeTerm:
    """The term of one edge type at one depth. It is used as a `Layer` is."""

    encoder: EdgeEncoder
    layer: EdgeLayer
    fanout: int

    def add_to(self, terms: Terms, h_dst: Rows, neighbours: Neighbours) -> None:
        """The encoder gets all places of a block, but of a compact one only its `edge_places`."""
        block = neighbours.block
        coefficients = kernels.mean_coefficients(block)
        if block.dst_rows is None:
            mean = self.layer.padded_mean(self.encoder(block.edata), coefficients)
        else:
            places = block.edge_places()
            edata = {name: _at_places(values, places) for name, values in block.edata.items()}
            mean = self.layer.listed_mean(self.encoder(edata), _at_places(coefficients, places), block.counts)
        visible = block.edata[VISIBLE][:, :1] if VISIBLE in block.edata else None
        terms.add_linear(self.layer.fc_edges, self._summary(mean.float(), visible), block.dst_rows)

    def infer(self, graph: FullGraph, at: float | None) -> LazyRows:
        """Computes the same over all of a graph's edges, with their ages `at` one time."""

        def term(rows: slice) -> Tensor:
            num_rows = rows.stop - rows.start
            # The last column adds up the weights.
            sums = torch.zeros(num_rows, MESSAGE_WIDTH + 1, dtype=torch.float64, device=graph.device)
            visible = torch.zeros(num_rows, 1, device=graph.device) if self.layer.timed else None
            for dst, edata in self._pieces(graph, rows):
                messages = self.layer.messages(self.encoder(with_ages(edata, at or 0.0)))
                messages = F.pad(messages, (0, 1), value=1).double()
                if WEIGHT in edata:
                    messages = messages * edata[WEIGHT][:, None]
                sums.index_add_(0, dst, messages)
                if visible is not None:
                    visible[dst] = edata[VISIBLE][:, None]
            mean = sums[:, :-1] / sums[:, -1:].clamp(min=TINY)
            out: Tensor = self.layer.fc_edges(self._summary(mean.float(), visible))
            return out

        return term

    def _pieces(self, graph: FullGraph, rows: slice) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Yields the edges into some rows a few at a time: their destinations among those, and their attributes."""
        step = max(_VALUES_AT_ONCE // (self.encoder.width + MESSAGE_WIDTH), 1)
        edges = graph.adjacency
        for chunk, destinations in edges.edge_chunks(rows):
            pieces = (destinations - rows.start).to(graph.device).split(step)
            for start, dst in zip(range(chunk.start, chunk.stop, step), pieces, strict=True):
                piece = slice(start, start + len(dst))
                yield dst, {name: values[piece].to(graph.device) for name, values in edges.edata.items()}

    def _summary(self, mean: Tensor, visible: Tensor | None) -> Tensor:
        """Returns the input of `fc_edges`, from the mean message [N, H] and for timed edges how many were `visible`."""
        if visible is None:
            return mean
        sum_over_fanout = mean * (visible / self.fanout).clamp(max=1)
        return torch.cat([mean, sum_over_fanout, visible.log1p() / _TYPICAL_LOG_COUNT], 1)


def _at_places(values: Tensor, places: Tensor) -> Tensor:
    """Returns some places of a block's [N, K] or [N, K, ...] values."""
    if values.shape[2:] == (1,):  # torch selects single numbers several times as fast as rows of one
        return values.flatten().index_select(0, places)[:, None]
    return values.flatten(0, 1).index_select(0, places)


class EdgeInputs(nn.Module):
    """The encoders and weights of all edge types that have times or features. Most graphs have none.

    Args:
        relations: All relations of the graph.
        encodings: How the edges become inputs, for each relation that has any.
        future_dates: As in `ColumnSchema`.
    """

    def __init__(
        self,
        relations: Mapping[str, RelationSchema],
        encodings: Mapping[str, Encoding],
        settings: TrainSettings,
        future_dates: bool = False,
    ) -> None:
        super().__init__()
        self.encodings = dict(encodings)
        self.of_type: dict[EdgeType, EdgeEncoder] = {}
        is_timed = {}
        for name, relation in relations.items():
            if not relation.has_inputs:
                continue
            for edge_type in relation.edge_types(name):
                self.of_type[edge_type] = EdgeEncoder(ColumnSchema.of_edges(relation, future_dates), encodings[name])
                is_timed[edge_type] = bool(relation.tables.time_column)

        self.stack: list[dict[EdgeType, EdgeLayer]] = []
        for _ in settings.fanouts:
            layers = {}
            for edge_type, encoder in self.of_type.items():
                layers[edge_type] = EdgeLayer(encoder, settings.dim, is_timed[edge_type])
            self.stack.append(layers)
        self.encoders = by_edge_type(self.of_type)
        self.layers = nn.ModuleList(by_edge_type(layers) for layers in self.stack)


def by_edge_type(modules: Mapping[EdgeType, nn.Module]) -> nn.Module:
    """Returns a module that holds others under the names that their tensors are saved with."""
    return nn.ModuleDict({":".join(edge_type): module for edge_type, module in modules.items()})
