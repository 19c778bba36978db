"""From one sampled hop to the next *frontier*: the hop's source nodes, whose own neighbours are sampled next.

Usually a node that is sampled twice gets one row, as in PyG and DGL. But what a node may see can depend on the seed
that it was reached from, through that seed's time or its excluded edge. Then each seed gets a *tree* of its own, which
PyG calls disjoint sampling, and each node of the tree inherits those columns from the seed.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from partitioning.formats.types import EdgeType, NodeType
from pipeline import kernels
from pipeline.runtime.block import Block, expand, relabel, unroll
from pipeline.runtime.times import VISIBLE
from pipeline.sampling.minibatch import KEY_STRIDE, Hop
from pipeline.stores import Seeds

Frontier = dict[NodeType, Seeds]


def next_frontier(
    frontier: Frontier, hop: Hop, edge_types: Sequence[EdgeType], disjoint: bool, fixed_shapes: bool
) -> tuple[Frontier, Hop]:
    """Collects a hop's source nodes, and renumbers its blocks to point at their rows.

    Args:
        frontier: The hop's destination nodes. They stay in the next frontier, as its first rows.
        hop: Blocks whose `index` has graph-wide node numbers.
        edge_types: All edge types that the loader samples. A type's position goes into the sources' tree keys.
        disjoint: Whether every sampled edge gets a source row of its own, which inherits its destination's columns.
        fixed_shapes: Whether padding gets rows too, as a CUDA graph needs.

    Returns:
        The next frontier, and the hop with `index` as row numbers in it.
    """
    if fixed_shapes:
        renumber = unroll
    elif disjoint:
        renumber = expand
    else:
        renumber = relabel

    sources = dict(frontier)
    renumbered_hop = dict(hop)
    src_types = dict.fromkeys(src_type for src_type, _, _ in hop)
    for src_type in src_types:
        blocks = {edge_type: block for edge_type, block in hop.items() if edge_type[0] == src_type}
        first_rows = _first_rows(frontier, src_type)
        nodes, renumbered_blocks = renumber(first_rows.nodes, list(blocks.values()))
        renumbered_hop.update(zip(blocks, renumbered_blocks, strict=True))
        sources[src_type] = Seeds(src_type, nodes)
        if disjoint:
            parts = [_inherited_columns(first_rows)]
            for edge_type, block in blocks.items():
                _, _, dst_type = edge_type
                parts.append(_columns_of_sources(frontier[dst_type], block, edge_types.index(edge_type), fixed_shapes))
            columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            sources[src_type] = sources[src_type].with_columns(columns)
    return sources, renumbered_hop


def without_excluded_edges(block: Block, dst: Seeds, predicted: EdgeType) -> Block:
    """Removes from a block the edge that each destination's seed is predicting, which would leak the answer.

    Args:
        block: Sampled edges of the type `predicted` or of its reverse.
        dst: The frontier of the block's destination type.
        predicted: The edge type whose source and destination are the two columns of `dst.excluded_edges`.
    """
    assert dst.excluded_edges is not None
    src_type, _, dst_type = predicted
    other_ends = torch.full_like(dst.nodes, -1)  # -1 is no node, so nothing is removed
    for end, node_type in enumerate([src_type, dst_type]):
        if node_type == dst.node_type:
            is_this_end = dst.nodes == dst.excluded_edges[:, end]
            other_ends = torch.where(is_this_end, dst.excluded_edges[:, 1 - end], other_ends)
    return block.without(block.select(other_ends))


def without_edges_of(block: Block, is_emptied: Tensor) -> Block:
    """Removes all edges of some destinations, given a boolean for each. The shapes stay the same."""
    is_kept = ~block.select(is_emptied)
    edata = dict(block.edata)
    if VISIBLE in edata:
        edata[VISIBLE] = edata[VISIBLE] * is_kept[:, None]
    return replace(block, counts=block.counts * is_kept, edata=edata)


def node_keys(nodes: Seeds) -> Tensor:
    """Returns what stands for each node in random draws: its tree key if it has one, and otherwise its number."""
    return nodes.nodes if nodes.tree_keys is None else nodes.tree_keys


def _first_rows(frontier: Frontier, node_type: NodeType) -> Seeds:
    """Returns the frontier's nodes of a type. If it has none, node 0 is a placeholder for padding to point at."""
    if node_type in frontier and len(frontier[node_type]):
        return frontier[node_type]
    any_nodes = next(iter(frontier.values()))
    placeholder = any_nodes.map(lambda column: column.new_zeros(1, *column.shape[1:]))
    return replace(placeholder, node_type=node_type)


def _inherited_columns(nodes: Seeds) -> dict[str, Tensor]:
    """Returns the columns that a node of a tree hands down to its neighbours."""
    return {name: column for name, column in nodes.columns().items() if name != "nodes"}


def _columns_of_sources(dst: Seeds, block: Block, edge_type_number: int, fixed_shapes: bool) -> dict[str, Tensor]:
    """Repeats each destination's columns for each of its sampled sources, and gives those new tree keys."""
    fanout = block.index.shape[1]
    repeats = fanout if fixed_shapes else block.counts
    columns = {
        name: block.select(column).repeat_interleave(repeats, 0) for name, column in _inherited_columns(dst).items()
    }
    if dst.tree_keys is not None:
        device = dst.nodes.device
        slot_offsets = torch.arange(fanout, device=device) + (1 + edge_type_number) * KEY_STRIDE
        parent_keys = kernels.on(device).mix(block.select(dst.tree_keys))
        tree_keys = parent_keys[:, None] + slot_offsets
        columns["tree_keys"] = tree_keys.flatten() if fixed_shapes else tree_keys[block.mask()]
    return columns
