"""Loads the tables with a row for each node that a worker reads: its encoded features and its dates."""

import torch
from torch import Tensor

from partitioning.formats.graph import TIMESTAMPS, NodeSet
from pipeline.runtime.sparse import SparseTable
from pipeline.stores.cache import Chunks
from pipeline.stores.encoded import MOST_SPARSE_DENSITY, EncodedFeatures, Encoder
from pipeline.stores.view import View
from pipeline.stores.worker import Worker


def load_features(
    worker: Worker, node_set: NodeSet, shards: range, encoder: Encoder, view: View, dtype: torch.dtype
) -> Tensor | SparseTable:
    """Returns the encoded features of some shards, memory-mapped from the cache. A collective.

    A table that is nearly all zeros is sparse and in float32, and any other is dense and of `dtype`.
    """
    in_edges = []
    view_key: object = False
    if encoder.encoding.degrees:  # the only features that depend on the view
        in_edges = worker.edges.held_into(node_set, view)
        view_key = [view.cache_key(edge_set) for edge_set in worker.graph.edges_into(node_set.type)]
    features = EncodedFeatures(node_set, encoder, in_edges, view_key, worker.cache)
    num_stored, num_values = features.count_stored(worker.own_shards(node_set))
    if worker.group.total(num_stored) < MOST_SPARSE_DENSITY * worker.group.total(num_values):
        return features.sparse(shards)
    return features.dense(shards, dtype)


def load_timestamps(worker: Worker, node_set: NodeSet, shards: range) -> Tensor:
    """Returns the date features of some shards, memory-mapped from the cache."""

    def build() -> Chunks:
        yield {"rows": node_set.read_timestamps(range(0))}  # so that the array exists even without shards
        for shard in shards:
            yield {"rows": node_set.read_timestamps(range(shard, shard + 1))}

    span = node_set.span(shards)
    size = 8 * len(node_set.timestamp_columns) * len(span)
    cache_key = [TIMESTAMPS, node_set.type, node_set.fingerprint, span.start, span.stop]
    return worker.cache.get(cache_key, size, build)["rows"]
