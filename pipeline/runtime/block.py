"""One hop of sampled neighbours: what DGL calls a block, or message flow graph, padded to a fixed fanout.

Where PyG has an `edge_index` of [2, edges], a block has a dense table with one row for each destination and one *slot*
for each sampled neighbour. Aggregating is then a sum over a row, and needs no scatter.

Shapes: N destination nodes, K the fanout, W the width of a row of features.
"""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.runtime.hashing import mix, top_bits

_EMBEDDING_BAG_MAX = 2  # torch.embedding_bag's number for the mode "max"
_MIN_FILL = 0.5  # the share of a block's slots that must be edges, or else a compact block is cheaper
_SORTS_LAST = 2**62


@dataclass(frozen=True)
class Block:
    """The sampled in-edges of N destination nodes, as a dense [N, K] table of their sources.

    A sampler fills `index` with graph-wide node numbers. `relabel`, `expand` or `unroll` turns those into row numbers
    of the layer's input, which is what `sum` and `max` need.

    Where a graph has many relations, most nodes have no edge in any one of them. A *compact* block has rows only for
    the nodes that do.

    Attributes:
        index: [N, K] int64. The first `counts[i]` slots of row i are sources. The rest are padding: any valid number.
        counts: [N] int64.
        edata: The edges' attributes, each [N, K] or [N, K, ...].
        unrolled: If set, the sources are the N * K rows of the input from this row on, and need no gathering.
        dst_rows: If the block is compact, [N] sorted int64: which of the layer's destinations its rows are.
    """

    index: Tensor
    counts: Tensor
    edata: dict[str, Tensor] = field(default_factory=dict)
    unrolled: int | None = None
    dst_rows: Tensor | None = None

    @property
    def num_dst_nodes(self) -> int:
        return len(self.counts)

    def to(self, device: torch.device) -> "Block":
        edata = {name: values.to(device) for name, values in self.edata.items()}
        dst_rows = None if self.dst_rows is None else self.dst_rows.to(device)
        return Block(self.index.to(device), self.counts.to(device), edata, self.unrolled, dst_rows)

    def compacted(self) -> "Block":
        """Returns it without the rows that have no edges, if it is mostly padding."""
        if not is_mostly_padding(self.counts, self.index.shape[1]):
            return self
        rows = self.counts.nonzero().flatten()
        edata = {name: values[rows] for name, values in self.edata.items()}
        return Block(self.index[rows], self.counts[rows], edata, dst_rows=rows)

    def select(self, dst_values: Tensor) -> Tensor:
        """Returns the block's N rows of a tensor that has one for each of the layer's destinations."""
        if self.dst_rows is None:
            return dst_values
        return dst_values.index_select(0, self.dst_rows)

    def spread(self, values: Tensor, num_dst: int) -> Tensor:
        """Undoes `select`. Of the layer's `num_dst` destinations, those that the block leaves out get zeros."""
        if self.dst_rows is None:
            return values
        return values.new_zeros(num_dst, *values.shape[1:]).index_copy(0, self.dst_rows, values)

    def with_all_rows(self, num_dst: int) -> "Block":
        """Undoes `compacted`."""
        edata = {name: self.spread(values, num_dst) for name, values in self.edata.items()}
        return Block(self.spread(self.index, num_dst), self.spread(self.counts, num_dst), edata, self.unrolled)

    def edge_places(self) -> Tensor:
        """Returns the positions of the edges, and not of the padding, in the flattened table."""
        return self.mask().flatten().nonzero().flatten()

    def split(self, sizes: list[int]) -> list["Block"]:
        """Cuts a sampler's block into blocks of `sizes` consecutive destinations, without copying."""
        if len(sizes) == 1:
            return [self]
        indexes = self.index.split(sizes)
        counts = self.counts.split(sizes)
        attributes = {name: values.split(sizes) for name, values in self.edata.items()}
        blocks = []
        for part in range(len(sizes)):
            edata = {name: parts[part] for name, parts in attributes.items()}
            blocks.append(Block(indexes[part], counts[part], edata))
        return blocks

    def mask(self) -> Tensor:
        """Returns [N, K] booleans that are true for an edge and false for padding."""
        return torch.arange(self.index.shape[1], device=self.index.device) < self.counts[:, None]

    def sum(self, h_src: Tensor, coefficients: Tensor) -> Tensor:
        """Returns [N, W]: each destination's weighted sum of its sources' rows. Both arguments get gradients.

        Args:
            h_src: [sources, W] the layer's input.
            coefficients: [N, K] the weight of each edge, and zero for padding.
        """
        if self.unrolled is not None:
            source_rows = h_src[self.unrolled : self.unrolled + self.index.numel()]
            neighbours = source_rows.view(*self.index.shape, h_src.shape[1])
            return (neighbours * coefficients[:, :, None]).sum(1)
        if coefficients.requires_grad and not h_src.requires_grad:  # torch 2.4's embedding_bag fails on that
            h_src = h_src.detach().requires_grad_()
        return F.embedding_bag(self.index, h_src.float(), per_sample_weights=coefficients.float(), mode="sum")

    def max(self, h_src: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each destination's maximum [N, W] over its sources' rows, or zero without any, and the argmax."""
        offsets = self.counts.cumsum(0) - self.counts
        sources = self.index[self.mask()]
        maxima, _, _, argmax = torch.embedding_bag(h_src.float(), sources, offsets, mode=_EMBEDDING_BAG_MAX)
        return maxima, argmax

    def shuffle(self, dst_nodes: Tensor, key: Tensor) -> "Block":
        """Puts each node's edges in a uniformly random order, which depends only on the node and the random key."""
        node_keys = mix(dst_nodes ^ key)
        priorities = top_bits(mix(node_keys[:, None] + self.index), 62)
        priorities.masked_fill_(~self.mask(), _SORTS_LAST)
        return self._reordered(priorities.argsort(1), self.counts)

    def sorted_by_source(self) -> "Block":
        sources = self.index.masked_fill(~self.mask(), _SORTS_LAST)
        return self._reordered(sources.argsort(dim=1, stable=True), self.counts)

    def without(self, sources: Tensor) -> "Block":
        """Removes from each row i any edges whose source is `sources[i]`. The shapes stay the same."""
        fanout = self.index.shape[1]
        is_kept = self.mask() & (self.index != sources[:, None])
        old_slots = torch.arange(fanout, device=self.index.device).expand_as(is_kept)
        # The kept edges move to the front of their row. The others go to one extra slot, which is then cut off.
        new_slots = (is_kept.cumsum(1) - 1).where(is_kept, fanout)
        order = old_slots.new_zeros(len(is_kept), fanout + 1).scatter_(1, new_slots, old_slots)
        return self._reordered(order[:, :fanout], is_kept.sum(1))

    def _reordered(self, order: Tensor, counts: Tensor) -> "Block":
        """Returns the block whose slot j of row i is this one's slot `order[i, j]`."""
        rows = torch.arange(len(order), device=order.device)[:, None]
        edata = {name: values[rows, order] for name, values in self.edata.items()}
        return Block(self.index.gather(1, order), counts, edata, dst_rows=self.dst_rows)


def is_mostly_padding(counts: Tensor, fanout: int) -> bool:
    """Returns whether a block with so many edges in each row should be compact."""
    return int(counts.sum()) < _MIN_FILL * len(counts) * fanout


def relabel(dst_nodes: Tensor, blocks: list[Block]) -> tuple[Tensor, list[Block]]:
    """Gives every distinct sampled node one row of the layer's input, as `dgl.to_block` does.

    Args:
        dst_nodes: The layer's destinations of the blocks' source type. They keep the first rows.
        blocks: Blocks with sources of that one type, as graph-wide numbers.

    Returns:
        The source nodes, which are `dst_nodes` and then every other sampled node once, and the blocks with `index` as
        positions among those.
    """
    num_dst = len(dst_nodes)
    masks = [block.mask() for block in blocks]
    sampled = [block.index[mask] for block, mask in zip(blocks, masks, strict=True)]
    distinct, inverse = torch.unique(torch.cat([dst_nodes, *sampled]), return_inverse=True)

    # A node that is a destination takes its first row there. The new nodes are numbered from `num_dst` on.
    dst_rows = torch.arange(num_dst, device=dst_nodes.device)
    rows = torch.full_like(distinct, num_dst).scatter_reduce_(0, inverse[:num_dst], dst_rows, "amin")
    is_new = rows == num_dst
    rows += (is_new.cumsum(0) - 1) * is_new

    src_nodes = torch.cat([dst_nodes, distinct[is_new]])
    return src_nodes, _with_source_rows(blocks, masks, sampled, rows[inverse[num_dst:]])


def expand(dst_nodes: Tensor, blocks: list[Block]) -> tuple[Tensor, list[Block]]:
    """Like `relabel`, but gives every edge a source row of its own, so that each seed has its own tree."""
    masks = [block.mask() for block in blocks]
    sampled = [block.index[mask] for block, mask in zip(blocks, masks, strict=True)]
    src_nodes = torch.cat([dst_nodes, *sampled])
    rows = torch.arange(len(dst_nodes), len(src_nodes), device=src_nodes.device)
    return src_nodes, _with_source_rows(blocks, masks, sampled, rows)


def _with_source_rows(blocks: list[Block], masks: list[Tensor], sampled: list[Tensor], rows: Tensor) -> list[Block]:
    """Writes `rows`, which has an entry for each `sampled` edge of each block, into the blocks' tables."""
    rows_by_block = rows.split([len(sources) for sources in sampled])
    relabelled = []
    for block, mask, block_rows in zip(blocks, masks, rows_by_block, strict=True):
        index = torch.zeros_like(block.index).masked_scatter_(mask, block_rows)
        relabelled.append(replace(block, index=index))
    return relabelled


def unroll(dst_nodes: Tensor, blocks: list[Block]) -> tuple[Tensor, list[Block]]:
    """Like `expand`, but gives the padding rows too, so that all shapes are fixed as a CUDA graph needs."""
    first_row = len(dst_nodes)
    unrolled = []
    for block in blocks:
        end_row = first_row + block.index.numel()
        index = torch.arange(first_row, end_row, device=dst_nodes.device).view_as(block.index)
        unrolled.append(replace(block, index=index, unrolled=first_row))
        first_row = end_row
    src_nodes = torch.cat([dst_nodes, *(block.index.flatten() for block in blocks)])
    return src_nodes, unrolled
