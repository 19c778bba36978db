"""From the attributes of one edge type's edges to the inputs of their messages."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from partitioning.formats.encoding import Encoding
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.encoders.scaler import Moments, Scaler
from pipeline.encoders.table_encoder import TableEncoder, join_columns
from pipeline.runtime.process_group import ProcessGroup

_FARTHEST = 1e4  # standard deviations, so that no edge, padding included, can make a sum infinite


class EncodedEdges(NamedTuple):
    """Either is None if the relation has no such columns."""

    inputs: Tensor | None  # [edges..., width]: of numbers and ages
    word_codes: Tensor | None  # [edges..., slots]: the rows of the categories' vectors


class EdgeEncoder(nn.Module):
    """Runs a relation's column encoders in every batch, since a table of all edges' inputs would be too large.

    Each direction has its own, because it is fitted to the edges that training samples in that direction.
    """

    mean: Tensor
    scale: Tensor

    def __init__(self, schema: ColumnSchema, encoding: Encoding) -> None:
        super().__init__()
        self.table = TableEncoder(schema, encoding)
        for kind, encoder in self.table.kinds.items():
            self.add_module(kind, encoder)
        self.register_buffer("mean", torch.zeros(self.table.width(Stage.STORED), dtype=torch.float64))
        self.register_buffer("scale", torch.ones(self.table.width(Stage.STORED), dtype=torch.float64))
        self.input_names = self.table.names(Stage.STORED, Stage.TIMED)
        self.category_names = self.table.names(Stage.LEARNED)
        self.width = len(self.input_names)

    def fit(self, edata: Mapping[str, Tensor], group: ProcessGroup) -> None:
        """Takes the attributes of a sample of edges on every worker. A collective."""
        sample = Columns.of_edges(edata)
        self.table.fit(sample, group)
        if len(self.mean):
            moments = Moments.of(self.table.encode(Stage.STORED, sample).cpu())
            first, *others = group.all_gather_object(moments)
            scaler = Scaler.from_moments(sum(others, first))
            self.mean.copy_(scaler.mean)
            self.scale.copy_(scaler.scale)

    def forward(self, edata: Mapping[str, Tensor]) -> EncodedEdges:
        columns = Columns.of_edges(edata)
        parts = []
        if len(self.mean):
            scaled = (self.table.encode(Stage.STORED, columns) - self.mean).div_(self.scale)
            parts.append(scaled.float().clamp_(-_FARTHEST, _FARTHEST).nan_to_num_(0.0))
        if self.table.width(Stage.TIMED):
            parts.append(self.table.encode(Stage.TIMED, columns))
        inputs = join_columns(parts) if parts else None
        word_codes = self.table.encode(Stage.LEARNED, columns) if self.category_names else None
        return EncodedEdges(inputs, word_codes)
