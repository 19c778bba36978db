"""The reader of a partitioned graph. docs/formats.md describes the files.

A graph is node sets, one for each node type, and edge sets, one for each (source type, relation, destination type), as
a DGL heterograph is. A graph made without types has one node set, and one edge set unless it has --both-directions.

The nodes of a set are numbered from 0, shard after shard. A shard's nodes fit in memory, and the edges that lead to
them are streamed. A part, in the sense of --parts, is a range of consecutive shards.
"""

from partitioning.formats.graph.columns import (
    CATEGORIES,
    FEATURES,
    ID_HASH,
    REMAINDERS,
    SPLIT,
    SPLITS,
    TEST,
    TIE,
    TIME,
    TIMESTAMPS,
    TRAIN,
    UNUSED,
    VAL,
    WEIGHT,
    category_column,
    category_entries,
    edge_columns_dtype,
    pack_remainders,
    pack_rows,
    text_column,
    unpack_remainders,
    unpack_rows,
)
from partitioning.formats.graph.edge_set import EDGES_PER_ROW_GROUP, Edges, EdgeSet, fewer_if_wide
from partitioning.formats.graph.node_set import MAX_NODES, NodeSet
from partitioning.formats.graph.reader import Graph
