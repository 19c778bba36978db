"""What a node learns from its edges themselves: their features, their ages, and how many it had at the time.

Each layer gets one more term for each edge type that has any of those, beside that of its aggregator:

    m(e) = relu(W_message x(e) + b)          x(e) has an edge's encoded features and ages
    term(v) = W_edges mean(m(e) for the edges e of v)

The ReLU lets features and age act together, as in "the amounts of the last week". With times, the mean is followed by
the sum over the fanout, and by the logarithm of the number of visible edges.

Shapes: N destination nodes, K the fanout, H the width of a message.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.graph import CATEGORIES, FEATURES, WEIGHT
from partitioning.formats.manifest import AGE_CODES, Encoding
from partitioning.formats.types import EdgeType, RelationSchema
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.config.sizing import MAX_VOCABULARY
from pipeline.kernels.plain import TINY, sum_segments
from pipeline.nn.ages import AgeEncoder
from pipeline.nn.encoder import FeatureEncoder, Moments, signed_log
from pipeline.nn.layer import LazyRows
from pipeline.nn.linear import Linear
from pipeline.runtime.block import Block
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.times import AGES, VISIBLE, with_ages
from pipeline.stores import Adjacency

MESSAGE_WIDTH = 32
_FARTHEST = 1e4  # standard deviations, so that no edge, padding included, can make a sum infinite
_TYPICAL_LOG_COUNT = 4.0
_NO_WORD = 2**63 - 1
_VALUES_AT_ONCE = 1 << 24


class EdgeEncoder(nn.Module):
    """Encodes the attributes of one edge type, as nodes' columns are. It is fitted to edges that training samples."""

    mean: Tensor
    scale: Tensor
    words: Tensor  # [categorical columns, MAX_VOCABULARY] sorted hashes of their known values

    def __init__(self, relation: RelationSchema, log: bool) -> None:
        super().__init__()
        numbers, ages = (
            sum(relation.feature_columns.values()),
            bool(relation.tables.time_column) + len(relation.timestamp_columns),
        )
        self.timed, self.width = bool(relation.tables.time_column), numbers + AGE_CODES * ages
        self._log, self._slots, self.ages = log, list(relation.categorical_columns.values()), AgeEncoder(ages)
        self.register_buffer("mean", torch.zeros(numbers, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(numbers, dtype=torch.float64))
        self.register_buffer("words", torch.full((len(self._slots), MAX_VOCABULARY), _NO_WORD))

    def fit(self, edata: dict[str, Tensor], group: ProcessGroup) -> None:
        """Takes the attributes of a sample of edges on every worker. A collective."""
        if FEATURES in edata:
            first, *others = group.all_gather_object(Moments.of(self._numbers(edata).cpu()))
            scaler = FeatureEncoder.from_moments(Encoding(), sum(others, first))
            self.mean.copy_(scaler.mean)
            self.scale.copy_(scaler.scale)
        if AGES in edata:
            self.ages.fit(edata[AGES], group)
        if CATEGORIES in edata:
            for words, hashes in zip(self.words, edata[CATEGORIES].cpu().split(self._slots, 1), strict=True):
                values, counts = group.all_gather(hashes[hashes != 0]).unique(return_counts=True)
                common = values[
                    counts.argsort(descending=True, stable=True)[: min(int((counts > 1).sum()), len(words))]
                ]
                words[: len(common)] = common.sort().values

    def _numbers(self, edata: dict[str, Tensor]) -> Tensor:
        return signed_log(edata[FEATURES]) if self._log else edata[FEATURES]

    def forward(self, edata: dict[str, Tensor]) -> tuple[Tensor | None, Tensor | None]:
        """Returns [..., width] inputs, and the numbers of the edges' words from 1, with 0 for an unknown one."""
        parts, codes = [], []
        if FEATURES in edata:
            parts.append(
                (self._numbers(edata) - self.mean)
                .div_(self.scale)
                .float()
                .clamp_(-_FARTHEST, _FARTHEST)
                .nan_to_num_(0.0)
            )
        if AGES in edata:
            parts.append(self.ages(edata[AGES]))
        for column, hashes in enumerate(edata[CATEGORIES].split(self._slots, -1) if self._slots else ()):
            places = torch.searchsorted(words := self.words[column], hashes.contiguous()).clamp_(max=len(words) - 1)
            codes.append((1 + column * len(words) + places) * (words[places] == hashes))
        inputs = torch.cat(parts, -1) if parts[1:] else next(iter(parts), None)
        return inputs, torch.cat(codes, -1) if codes else None


class EdgeLayer(nn.Module):
    """The weights of one edge type at one depth. A word's vector is the column that its one-hot code would pick."""

    def __init__(self, encoder: EdgeEncoder, dim: int) -> None:
        super().__init__()
        self.fc_message = nn.Linear(encoder.width, MESSAGE_WIDTH) if encoder.width else None
        self.words = (
            nn.Parameter(0.1 * torch.randn(1 + encoder.words.numel(), MESSAGE_WIDTH)) if len(encoder.words) else None
        )
        self.fc_edges = Linear(2 * MESSAGE_WIDTH + 1 if encoder.timed else MESSAGE_WIDTH, dim, bias=False)

    def messages(self, inputs: Tensor | None, codes: Tensor | None) -> Tensor:
        """Returns [edges, H] for what `EdgeEncoder` gave. `codes` in floats are the words' summed vectors already."""
        terms = [self.fc_message(inputs.flatten(0, -2))] if self.fc_message and inputs is not None else []
        if codes is not None and codes.is_floating_point():
            terms.append(codes.flatten(0, -2))
        elif self.words is not None and codes is not None:
            terms.append(F.embedding_bag(codes.flatten(0, -2), self.words.float(), mode="sum", padding_idx=0))
        out: Tensor = sum(terms[1:], terms[0]).relu()
        return out

    def mean(self, inputs: Tensor | None, codes: Tensor | None, coefficients: Tensor) -> Tensor:
        """Returns [N, H] for the edges of a block, each of which has its part in `coefficients` [N, K]."""
        if codes is not None or inputs is None or inputs.requires_grad or not self.fc_message:
            return (
                self.messages(inputs, codes).view(*coefficients.shape, MESSAGE_WIDTH) * coefficients[:, :, None]
            ).sum(1)
        out: Tensor = kernels.on(coefficients.device).sum_messages(
            inputs, self.fc_message.weight, self.fc_message.bias, coefficients
        )
        return out

    def listed_mean(self, inputs: Tensor | None, codes: Tensor | None, coefficients: Tensor, counts: Tensor) -> Tensor:
        """Does the same for edges without padding: node after node, with `counts` [N] for each."""
        if codes is not None or inputs is None or inputs.requires_grad or not self.fc_message:
            return sum_segments(self.messages(inputs, codes) * coefficients[:, None], counts)
        out: Tensor = kernels.on(counts.device).sum_listed_messages(
            inputs, self.fc_message.weight, self.fc_message.bias, coefficients, counts
        )
        return out


def _at_places(values: Tensor, places: Tensor) -> Tensor:
    """Returns some places of a block's [N, K] or [N, K, ...] values."""
    if values.shape[2:] == (1,):  # torch selects single numbers several times as fast as rows of one
        return values.flatten().index_select(0, places)[:, None]
    return values.flatten(0, 1).index_select(0, places)


def _summary(mean: Tensor, visible: Tensor | None, fanout: int) -> Tensor:
    """Returns the input of `fc_edges`, from the mean message [N, H] and for timed edges how many were `visible`."""
    if visible is None:
        return mean
    return torch.cat([mean, mean * (visible / fanout).clamp(max=1), visible.log1p() / _TYPICAL_LOG_COUNT], 1)


class EdgeInputs(nn.Module):
    """The `encoders` and `layers` of all edge types that have times or features. Most graphs have none."""

    def __init__(self, relations: Mapping[str, RelationSchema], settings: TrainSettings) -> None:
        super().__init__()
        self.of_type = {
            edge_type: EdgeEncoder(relation, settings.feature_transform == "log")
            for name, relation in relations.items()
            for edge_type in relation.edge_types(name)
            if relation.has_inputs
        }
        self.stack = [
            {each: EdgeLayer(encoder, settings.dim) for each, encoder in self.of_type.items()} for _ in settings.fanouts
        ]
        self.encoders, self.layers = _by_name(self.of_type), nn.ModuleList(map(_by_name, self.stack))
        self._fanouts = {edge_type: settings.fanouts_of(edge_type[1]) for edge_type in self.of_type}

    def forward(self, depth: int, edge_type: EdgeType, block: Block) -> tuple[nn.Linear, Tensor]:
        """Returns the term of a sampled block, as a linear map and the rows to apply it to.

        The encoder gets all places of a block, but of a compact one only its `edge_places`.
        """
        layer = self.stack[depth][edge_type]
        encoder = self.of_type[edge_type]
        coefficients = kernels.mean_coefficients(block)
        if block.dst_rows is None:
            inputs, codes = encoder(block.edata)
            mean = layer.mean(inputs, codes, coefficients)
        else:
            places = block.edge_places()
            edata = {name: _at_places(values, places) for name, values in block.edata.items()}
            inputs, codes = encoder(edata)
            mean = layer.listed_mean(inputs, codes, _at_places(coefficients, places), block.counts)
        visible = block.edata[VISIBLE][:, :1] if VISIBLE in block.edata else None
        return layer.fc_edges, _summary(mean.float(), visible, self._fanouts[edge_type][depth])

    def infer(
        self, depth: int, edge_type: EdgeType, edges: Adjacency, at: float | None, device: torch.device
    ) -> LazyRows:
        """Computes the same over all of some `edges`, a piece at a time."""
        layer, encoder = self.stack[depth][edge_type], self.of_type[edge_type]
        step = max(_VALUES_AT_ONCE // (encoder.width + MESSAGE_WIDTH), 1)

        def term(rows: slice) -> Tensor:
            sums = torch.zeros(rows.stop - rows.start, MESSAGE_WIDTH + 1, dtype=torch.float64, device=device)
            visible = torch.zeros(len(sums), 1, device=device) if encoder.timed else None
            for chunk, all_dst in edges.edge_chunks(rows):
                for start, dst in zip(
                    range(chunk.start, chunk.stop, step), (all_dst - rows.start).to(device).split(step), strict=True
                ):
                    edata = {name: values[start : start + len(dst)].to(device) for name, values in edges.edata.items()}
                    messages = F.pad(layer.messages(*encoder(with_ages(edata, at or 0.0))), (0, 1), value=1).double()
                    sums.index_add_(0, dst, messages * edata[WEIGHT][:, None] if WEIGHT in edata else messages)
                    if visible is not None:
                        visible[dst] = edata[VISIBLE][:, None]
            mean = sums[:, :-1] / sums[:, -1:].clamp(min=TINY)
            out: Tensor = layer.fc_edges(_summary(mean.float(), visible, self._fanouts[edge_type][depth]))
            return out

        return term


def _by_name(modules: Mapping[EdgeType, nn.Module]) -> nn.Module:
    return nn.ModuleDict({":".join(edge_type): module for edge_type, module in modules.items()})
