"""Applies a view to a relation's edges: each is visible, held out for validation or test, or hidden."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from partitioning.formats.graph import ID_HASH, SPLIT, TEST, TIME, TRAIN, UNUSED, VAL, Edges, EdgeSet, NodeSet
from partitioning.formats.id_hashes import mix
from partitioning.formats.types import NodeType
from pipeline.stores.book import PartitionBook, held_shards
from pipeline.stores.view import View


class SplitEdges(NamedTuple):
    """Some edges, and the split that a view gives each."""

    edges: Edges
    split: np.ndarray  # TRAIN if it is visible, VAL or TEST if it is held out, and UNUSED if it is hidden otherwise
    hashes: np.ndarray  # of an edge's two ids: the same in both directions, and in tomorrow's graph
    src_hashes: np.ndarray  # 32 bits of its source's id hash


def edge_splits(view: View, edge_set: EdgeSet, books: Mapping[NodeType, PartitionBook] | None) -> Iterator[SplitEdges]:
    """Streams all edges, or with `books` those into the worker's own nodes. With books this is a collective."""
    dst_shards = held_shards(edge_set.dst, books)
    first_dst = edge_set.dst.span(dst_shards).start
    dst_tags = _node_tags(view, edge_set.dst, dst_shards)
    src_tags = dst_tags
    if edge_set.src is not edge_set.dst:
        src_tags = _node_tags(view, edge_set.src, held_shards(edge_set.src, books))

    src_book = books[edge_set.src.type] if books else None
    padding = edge_set.empty()
    batches: Iterator[Edges] = (edges for shard in dst_shards for edges in edge_set.read(shard))
    if src_book:
        batches = src_book.group.pad_to_longest(batches, padding)
    for edges in batches:
        if src_book:
            src = src_book.fetch(torch.from_numpy(src_tags), torch.tensor(edges.src)).numpy()
        else:
            src = src_tags[edges.src]
        if edges is padding:
            continue
        dst = dst_tags[edges.dst - first_dst]
        hashes = pair_hashes(src >> 1, dst >> 1)
        split = _split_of_edges(view, edge_set, edges, hashes)
        has_hidden_end = (src | dst) & 1 == 1
        split[has_hidden_end] = UNUSED
        yield SplitEdges(edges, split, hashes, src >> 1)


def pair_hashes(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """Returns a hash that is the same in both directions, from the lower 32 bits of two ends' id hashes."""
    src = src.astype(np.uint32)
    dst = dst.astype(np.uint32)
    lower = np.minimum(src, dst).astype(np.uint64)
    return mix(lower << np.uint64(32) | np.maximum(src, dst))


def _split_of_edges(view: View, edge_set: EdgeSet, edges: Edges, hashes: np.ndarray) -> np.ndarray:
    """Starts from the user's own split, and then holds out or hides training edges by their hashes and times."""
    split = np.zeros(len(hashes), np.int8)
    if edge_set.split and not view.all_splits:
        split = edges.edata[SPLIT].copy()
    hash_limit = np.uint64(view.held_out_by_id(edge_set) * 2**64)
    held_out = np.flatnonzero((hashes < hash_limit) & (split == TRAIN))
    if edge_set.split and edge_set.split.get("test"):
        split[held_out] = VAL
    else:
        split[held_out] = np.where(hashes[held_out] % 2, TEST, VAL)
    if edge_set.timed and view.held_from and edge_set.relation == view.holds_out:
        split_by_time = np.searchsorted(view.held_from, edges.edata[TIME], "right")
        split = np.where(split == TRAIN, split_by_time, split)
    if edge_set.timed and view.before is not None:
        split[(split == TRAIN) & (edges.edata[TIME] >= view.before)] = UNUSED
    return split


def _node_tags(view: View, node_set: NodeSet, shards: range) -> np.ndarray:
    """Returns for each node 32 bits of its id hash, and in the lowest bit whether the view hides it."""
    hashes: np.ndarray = node_set.read_column(ID_HASH, shards).to_numpy().astype(np.uint32).astype(np.int64)
    return hashes << 1 | view.hidden(node_set, shards)
