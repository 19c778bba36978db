"""From the columns of one node type to the first layer's input.

The stored inputs are encoded and standardised once, as a store fills its table of features. The model appends the timed
inputs and any id vector in every batch.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from partitioning.formats.encoding import Encoding
from partitioning.formats.graph import TIME, NodeSet
from partitioning.formats.layout import input_tensor
from partitioning.formats.types import NODE_TYPE, NodeType
from partitioning.io import log, track
from pipeline.encoders.column_encoder import ColumnEncoder, Stage, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.encoders.scaler import Moments, Scaler
from pipeline.encoders.table_encoder import TableEncoder, choose_encoding, join_columns
from pipeline.runtime.sparse import Rows, SparseTable, background_of
from pipeline.runtime.times import ages_at
from pipeline.stores import Adjacency, total_degrees

_VALUES_AT_ONCE = 1 << 18
_DATES_AT_ONCE = 1 << 16


class NodeEncoder(TableEncoder):
    """The encoders of one node type, with the `scaler` of its stored inputs. It implements the stores' `Encoder`."""

    def __init__(self, schema: ColumnSchema, encoding: Encoding, scaler: Scaler | None = None) -> None:
        """Without a `scaler`, the inputs keep their scale until `fit_scaler`."""
        super().__init__(schema, encoding)
        self.scaler = scaler or Scaler.identity(self.width(Stage.STORED))

    @classmethod
    def from_tensors(
        cls, schema: ColumnSchema, encoding: Encoding, node_type: NodeType, tensors: dict[str, Tensor]
    ) -> Self:
        """Takes the scaler out of the `tensors` of a saved model or a checkpoint."""
        mean = tensors.pop(input_tensor(node_type, "mean"))
        scale = tensors.pop(input_tensor(node_type, "scale"))
        return cls(schema, encoding, Scaler(mean, scale))

    def tensors(self, node_type: NodeType) -> dict[str, Tensor]:
        """Returns the scaler's tensors, under the names that they are saved with."""
        return {input_tensor(node_type, "mean"): self.scaler.mean, input_tensor(node_type, "scale"): self.scaler.scale}

    def fit_scaler(self, table: TrainingTable, in_edges: list[Adjacency]) -> None:
        """Fits the scaler to the training rows. A collective. Any degrees come from `in_edges`."""
        encoders = [encoder for encoder in self.encoders(Stage.STORED) if not encoder.is_sparse]
        width = sum(len(encoder.names) for encoder in encoders)
        if not width:
            return
        no_rows = Moments.of(torch.empty(0, width))
        moments = no_rows
        for node_set, shard, mask in track(table.masks(), "fit scaler", len(table.shards)):
            for places, rows in self._unscaled_chunks(node_set, shard, in_edges, encoders):
                if not mask[places].all():
                    rows = rows[mask[places]]
                moments += Moments.of(rows)
        fitted = Scaler.from_moments(sum(table.group.all_gather_object(moments), no_rows))
        self.scaler = fitted.spread(~self.sparse_mask())

    def sparse_mask(self) -> Tensor:
        """Returns which stored inputs are those of sparse encoders."""
        flags = [encoder.is_sparse for encoder in self.encoders(Stage.STORED) for _ in encoder.names]
        return torch.tensor(flags, dtype=torch.bool)

    @property
    def out_feats(self) -> int:
        """The width of the first layer's input."""
        return self.width()

    @property
    def cache_key(self) -> list[object]:
        scaler_bytes = torch.cat([self.scaler.mean, self.scaler.scale]).numpy().data
        return [repr(self.encoding), hashlib.sha256(scaler_bytes).hexdigest()]

    def stored_inputs(self, columns: Columns) -> Tensor:
        """Returns the standardised float32 rows that a table of features holds."""
        return self.scaler.standardize(self.encode(Stage.STORED, columns))

    def standardized_zeros(self) -> Tensor:
        return self.scaler.standardize(torch.zeros(1, self.width(Stage.STORED)))[0]

    def encode_shard(self, node_set: NodeSet, shard: int, in_edges: list[Adjacency]) -> Iterator[Tensor]:
        chunks = self._unscaled_chunks(node_set, shard, in_edges, self.encoders(Stage.STORED))
        return (self.scaler.standardize(rows) for _, rows in chunks)

    def _unscaled_chunks(
        self, node_set: NodeSet, shard: int, in_edges: list[Adjacency], encoders: list[ColumnEncoder]
    ) -> Iterator[tuple[slice, Tensor]]:
        """Reads a shard at once, and returns an iterator over slices of it, each with some encoders' outputs."""
        degrees = None
        if self.encoding.degrees:
            untimed = [edges for edges in in_edges if TIME not in edges.edata]  # the others would tell of the future
            degrees = total_degrees(untimed, node_set.node_span(shard))[node_set.node_of_each_row(shard)]
        columns = Columns.of_shard(node_set, shard, degrees)
        step = max(_VALUES_AT_ONCE // sum(len(encoder.names) for encoder in encoders), 1)
        chunks = [slice(start, start + step) for start in range(0, len(node_set.span(shard)), step)]
        return ((rows, join_columns([encoder(columns[rows]) for encoder in encoders])) for rows in chunks)

    def all_inputs(self, columns: Columns, num_rows: int) -> Rows:
        """Returns the first layer's whole input for some rows. With the words of texts, it is sparse."""
        if self.sparse_mask().any() and not self.width(Stage.TIMED, Stage.LEARNED):
            step = max(_VALUES_AT_ONCE // self.width(Stage.STORED), 1)
            chunks = (self.stored_inputs(columns[start : start + step]) for start in range(0, num_rows, step))
            return SparseTable.of_chunks(chunks, background_of(self.standardized_zeros())).all_rows()
        parts = []
        if self.width(Stage.STORED):
            parts.append(self.stored_inputs(columns))
        if self.width(Stage.TIMED):
            assert columns.ages is not None
            parts.append(self._timed_inputs(columns.ages))
        if self.width(Stage.LEARNED):
            parts.append(self.encode(Stage.LEARNED, columns))
        return join_columns(parts)

    def _timed_inputs(self, ages: Tensor) -> Tensor:
        """Encodes ages on the model's device, and returns the result on theirs."""
        device = next(self.kinds["ages"].buffers()).device
        return self.encode(Stage.TIMED, Columns(ages=ages.to(device))).to(ages.device)

    def input_tables(
        self,
        stored: Callable[[], Rows],
        timestamps: Callable[[], Tensor],
        id_vectors: Callable[[], Tensor],
        at: float | None,
        zeros: Callable[[int, int], Tensor],
    ) -> list[Rows]:
        """Returns tables that, side by side, are the first layer's input for many nodes at one time.

        Args:
            stored: Reads their `stored_inputs`. This and the next two are called only if the nodes have any.
            timestamps: Reads their date columns.
            id_vectors: Reads their id vectors.
            at: The time at which ages are taken.
            zeros: Allocates a table of some rows and columns.
        """
        tables = []
        if self.width(Stage.STORED):
            tables.append(stored())
        if self.width(Stage.TIMED):
            dates = timestamps()
            table = zeros(len(dates), self.width(Stage.TIMED))
            for chunk, out in zip(dates.split(_DATES_AT_ONCE), table.split(_DATES_AT_ONCE), strict=True):
                out.copy_(self._timed_inputs(ages_at(at or 0.0, chunk)))
            tables.append(table)
        if self.width(Stage.LEARNED):
            tables.append(self.encode(Stage.LEARNED, Columns(id_vectors=id_vectors())))
        return tables

    def baseline_columns(self) -> list[int]:
        """Returns which stored inputs a baseline gets: not the derived ones, unless there are no others."""
        is_derived = [encoder.is_derived for encoder in self.encoders(Stage.STORED) for _ in encoder.names]
        return [place for place, derived in enumerate(is_derived) if not derived or all(is_derived)]

    def without_derived(self) -> "NodeEncoder":
        """Returns an unscaled encoder of the user's own columns alone."""
        states = self.encoding.states()
        kept = {kind: states[kind] for kind, encoder in self.kinds.items() if not encoder.is_derived}
        return NodeEncoder(self.schema, Encoding.from_states(kept))


def choose_node_encoding(table: TrainingTable, node_type: NodeType, has_edge_inputs: bool = False) -> Encoding:
    """Chooses the inputs of a node type. Nodes that would have none get their degrees. A collective.

    Args:
        has_edge_inputs: Whether their edges have times or features, so that a lack of their own is no cause to warn.
    """
    encoding = choose_encoding(table)
    without_degrees = TableEncoder(table.schema, replace(encoding, degrees=False))
    if without_degrees.width():
        return encoding
    if not has_edge_inputs:
        whose = "" if node_type == NODE_TYPE else f" of {node_type}"
        log.warning(
            "There are no features%s, so node degrees are used instead. Degrees do not show which community a node is "
            "in. To learn that, give --id-embeddings on.",
            whose,
        )
    return replace(encoding, degrees=True)
