"""The layer that makes one embedding of a pair, to which the head of any labels is then applied."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.history import History
from partitioning.formats.types import EdgeType, NodeType
from pipeline.config.settings import TrainSettings
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.encoders.history import HistoryEncoder
from pipeline.encoders.node_encoder import NodeEncoder
from pipeline.nn.dropout import keyed_dropout
from pipeline.sampling.minibatch import MiniBatch
from pipeline.stores.seeds import PairSeeds


class PairLayer(nn.Module):
    """z(u, v) = gelu(W [z(u), z(v), z(u) * z(v), x(u), x(v), x(u, v)] + b), with dropout before and after.

    x is the encoded history of an end, or of the pair. The ends' is in z too, but there it has lost its size.

    Attributes:
        edge_type: The labelled relation, from its sources to its destinations.
        sums: What is summed over the pair's own earlier edges: from source to destination, and within one type then
            also back. It is None if the relation has no times.
        history: The encoder of those.
    """

    def __init__(self, edge_type: EdgeType, encoders: Mapping[NodeType, NodeEncoder], settings: TrainSettings) -> None:
        super().__init__()
        self.edge_type = edge_type
        self.dropout = settings.dropout
        sums = _pair_history(edge_type, encoders[edge_type[2]].encoding.history)
        self.history = HistoryEncoder(ColumnSchema(), sums) if sums else None
        self.sums = sums
        history_width = len(self.history.names) if self.history else 0
        history_width += encoders[edge_type[0]].width(Stage.HISTORY) + encoders[edge_type[2]].width(Stage.HISTORY)
        self.fc_hidden = nn.Linear(3 * settings.dim + history_width, settings.dim)

    def encode_history(self, pairs: PairSeeds) -> PairSeeds:
        """Returns the pairs with inputs in place of the sums of their own history."""
        if self.history is None:
            return pairs
        return replace(pairs, pair_history=self.history(Columns(history=pairs.pair_history)))

    def forward(self, z: Tensor, batch: MiniBatch) -> Tensor:
        """Returns [pairs, dim], from the embeddings [2 * pairs, dim] of the sources and then of the destinations."""
        pairs = batch.seeds
        assert isinstance(pairs, PairSeeds) and pairs.tree_keys is not None
        z = z * z.shape[1] ** 0.5  # a unit vector's values are then as large as the standardised history's
        z_src = z[: len(pairs)]
        z_dst = z[len(pairs) :]
        inputs = [z_src, z_dst, z_src * z_dst]
        for history in batch.history.values():  # within one type, it has the rows of both ends
            inputs += [history[: len(pairs)], history[len(pairs) :]] if pairs.node_type == pairs.dst_type else [history]
        if pairs.pair_history is not None:
            inputs.append(pairs.pair_history)
        key = batch.keys.dropout[-1]
        # The tree keys of the two ends are these plus 0 and 1, so all four masks differ.
        dropped = self._dropout(torch.cat(inputs, 1).float(), pairs.tree_keys + 2, key)
        return self._dropout(F.gelu(self.fc_hidden(dropped)).float(), pairs.tree_keys + 3, key)

    def _dropout(self, rows: Tensor, row_keys: Tensor, key: Tensor) -> Tensor:
        if not self.training or not self.dropout:
            return rows
        return keyed_dropout(rows, row_keys, key, self.dropout)


def _pair_history(edge_type: EdgeType, of_destinations: History | None) -> History | None:
    """Returns the sums of a pair, which are those that a destination has of the relation."""
    if of_destinations is None:
        return None
    for edges in of_destinations.edges:
        if tuple(edges.edge_type) == edge_type:
            names = ["src to dst", "dst to src"] if edge_type[0] == edge_type[2] else ["src to dst"]
            return replace(of_destinations, edges=[replace(edges, name=name) for name in names])
    return None
