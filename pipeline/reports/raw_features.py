"""Reads the features that a linear baseline gets of some nodes: encoded, but not scaled."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from partitioning.formats.graph import Graph, NodeSet
from partitioning.io.tasks import read_ahead
from pipeline.encoders.column_encoder import Stage
from pipeline.encoders.columns import Columns
from pipeline.encoders.node_encoder import NodeEncoder

_READERS = 2  # of shards
_VALUES_AT_ONCE = 1 << 20


class RawFeatures(NamedTuple):
    """The rows of some nodes, in two tables side by side. Either may have no columns."""

    dense: np.ndarray
    sparse: scipy.sparse.csr_array  # the words of texts

    @classmethod
    def joined(cls, parts: list["RawFeatures"]) -> "RawFeatures":
        """Returns the rows of all parts."""
        dense = np.concatenate([part.dense for part in parts])
        return cls(dense, scipy.sparse.vstack([part.sparse for part in parts], format="csr"))


def raw_features(graph: Graph, node_set: NodeSet, nodes: Tensor, encoder: NodeEncoder) -> RawFeatures:
    """Returns the features of sorted `nodes`."""
    shards = list(node_set.by_shard(nodes.numpy()))
    is_sparse = encoder.sparse_mask().numpy()
    step = max(_VALUES_AT_ONCE // max(len(is_sparse), 1), 1)

    def split(rows: np.ndarray) -> RawFeatures:
        return RawFeatures(rows[:, ~is_sparse], scipy.sparse.csr_array(rows[:, is_sparse], dtype=np.float32))

    def read(number: int) -> RawFeatures:
        shard, rows = shards[number]
        degrees = torch.from_numpy(graph.in_degrees(node_set.type, shard)) if encoder.encoding.degrees else None
        columns = Columns.of_shard(node_set, shard, degrees)
        chunks = (columns[rows[start : start + step]] for start in range(0, len(rows), step))
        return RawFeatures.joined([split(encoder.encode(Stage.STORED, chunk).numpy()) for chunk in chunks])

    no_rows = split(np.empty((0, len(is_sparse)), np.float32))
    return RawFeatures.joined([no_rows, *read_ahead(read, range(len(shards)), _READERS)])
