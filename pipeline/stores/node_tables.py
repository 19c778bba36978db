"""Loads the tables with a row for each node that a worker reads: its encoded features and its dates."""

import torch
from torch import Tensor

from partitioning.formats.graph import TIMESTAMPS, NodeSet
from pipeline.runtime.sparse import SparseTable
from pipeline.stores.encoded import MOST_SPARSE_DENSITY, EncodedFeatures, Encoder
from pipeline.stores.view import View
from pipeline.stores.worker import Worker


def load_features(
    worker: Worker, node_set: NodeSet, shards: range, encoder: Encoder, view: View, dtype: torch.dtype
) -> Tensor | SparseTable:
    """Returns the encoded features of some shards, memory-mapped from the cache. A collective.

    A table that is nearly all zeros is sparse and in float32, and any other is dense and of `dtype`.
    """
    degrees = encoder.encoding.degrees
    in_edges = worker.edges.held_into(node_set, view) if degrees else []
    by_view = degrees and [view.cache_key(edge_set) for edge_set in worker.graph.edges_into(node_set.type)]
    features = EncodedFeatures(node_set, encoder, in_edges, by_view, worker.cache)
    stored, values = features.count_stored(worker.own_shards(node_set))
    if worker.group.total(stored) < MOST_SPARSE_DENSITY * worker.group.total(values):
        return features.sparse(shards)
    return features.dense(shards, dtype)


def load_timestamps(worker: Worker, node_set: NodeSet, shards: range) -> Tensor:
    """Returns the date features of some shards, memory-mapped from the cache."""
    span = node_set.span(shards)
    size = 8 * len(node_set.timestamp_columns) * len(span)
    pieces = [range(0), *(range(shard, shard + 1) for shard in shards)]
    cache_key = [TIMESTAMPS, node_set.type, node_set.fingerprint, span.start, span.stop]
    arrays = worker.cache.get(cache_key, size, lambda: ({"rows": node_set.read_timestamps(piece)} for piece in pieces))
    return arrays["rows"]
