"""One hop of sampled neighbours: what DGL calls a block, or message flow graph, padded to a fixed fanout.

Shapes: N destination nodes, S source nodes, K the fanout, W the width of a row of features.
"""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.runtime.hashing import mix, top_bits

_MAX = 2  # torch.embedding_bag's number for that mode
_LEAST_FILL = 0.5  # of a block's places; with fewer edges, a compact block is the cheaper


@dataclass(frozen=True)
class Block:
    """The sampled in-edges of N destination nodes, as a dense [N, K] table of their sources.

    A sampler fills `index` with graph-wide node numbers. `relabel`, `expand` or `unroll` turns those into row numbers
    of the layer's input, which is what `sum` and `max` need.

    Where a graph has many relations, most nodes have no edge in any one of them. A *compact* block has rows only for
    the nodes that do, and `dst_rows` says which of the layer's destinations those are.
    """

    index: Tensor  # [N, K] int64: the first `counts[i]` of row i are sources, and the rest any valid number
    counts: Tensor  # [N] int64
    edata: dict[str, Tensor] = field(default_factory=dict)  # the edges' attributes, each [N, K] or [N, K, ...]
    unrolled: int | None = None  # the sources are N * K rows of the input from this one on, and need no gathering
    dst_rows: Tensor | None = None  # [N] int64, sorted, if it is compact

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

    def select(self, of_dst: Tensor) -> Tensor:
        """Returns the block's own rows of a tensor that has one for each of the layer's destinations."""
        return of_dst if self.dst_rows is None else of_dst.index_select(0, self.dst_rows)

    def spread(self, own_rows: Tensor, num_dst: int) -> Tensor:
        """Undoes `select`. Of the layer's `num_dst` destinations, those that the block leaves out get zeros."""
        if self.dst_rows is None:
            return own_rows
        return own_rows.new_zeros(num_dst, *own_rows.shape[1:]).index_copy(0, self.dst_rows, own_rows)

    def with_all_rows(self, num_dst: int) -> "Block":
        """Undoes `compacted`."""
        edata = {name: self.spread(values, num_dst) for name, values in self.edata.items()}
        return Block(self.spread(self.index, num_dst), self.spread(self.counts, num_dst), edata, self.unrolled)

    def edge_places(self) -> Tensor:
        """Returns the places of the edges, and not of the padding, in the flattened table."""
        return self.mask().flatten().nonzero().flatten()

    def split(self, sizes: list[int]) -> list["Block"]:
        """Cuts a sampler's block into those of consecutive destinations, without copying."""
        if len(sizes) == 1:
            return [self]
        edata = {name: values.split(sizes) for name, values in self.edata.items()}
        pieces = enumerate(zip(self.index.split(sizes), self.counts.split(sizes), strict=True))
        return [Block(*piece, {name: values[number] for name, values in edata.items()}) for number, piece in pieces]

    def mask(self) -> Tensor:
        """Returns [N, K] booleans that are true for an edge and false for padding."""
        return torch.arange(self.index.shape[1], device=self.index.device) < self.counts[:, None]

    def sum(self, h_src: Tensor, coefficients: Tensor) -> Tensor:
        """Returns [N, W]: each node's sum of its sources' rows times `coefficients` [N, K]. Both get gradients."""
        if self.unrolled is not None:
            neighbours = h_src[self.unrolled : self.unrolled + self.index.numel()].view(
                *self.index.shape, h_src.shape[1]
            )
            return (neighbours * coefficients[:, :, None]).sum(1)
        if coefficients.requires_grad and not h_src.requires_grad:  # torch 2.4's embedding_bag fails on that
            h_src = h_src.detach().requires_grad_()
        return F.embedding_bag(self.index, h_src.float(), per_sample_weights=coefficients.float(), mode="sum")

    def max(self, h_src: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [N, W] twice: each node's maximum over its sources' rows (zero if it has none), and its argmax."""
        starts = self.counts.cumsum(0) - self.counts
        largest, _, _, argmax = torch.embedding_bag(h_src.float(), self.index[self.mask()], starts, mode=_MAX)
        return largest, argmax

    def shuffle(self, dst_nodes: Tensor, key: Tensor) -> "Block":
        """Puts each node's edges in a uniformly random order, which depends only on the node and the random key."""
        priorities = top_bits(mix(mix(dst_nodes ^ key)[:, None] + self.index), 62).masked_fill_(~self.mask(), 2**62)
        return self._reordered(priorities.argsort(1), self.counts)

    def sorted_by_source(self) -> "Block":
        return self._reordered(self.index.masked_fill(~self.mask(), 2**62).argsort(dim=1, stable=True), self.counts)

    def without(self, sources: Tensor) -> "Block":
        """Removes any edges of each node from the one of `sources` [N]. The shapes stay."""
        kept, fanout = self.mask() & (self.index != sources[:, None]), self.index.shape[1]
        columns = torch.arange(fanout, device=self.index.device).expand_as(kept)
        order = columns.new_zeros(len(kept), fanout + 1).scatter_(1, (kept.cumsum(1) - 1).where(kept, fanout), columns)
        return self._reordered(order[:, :fanout], kept.sum(1))

    def _reordered(self, order: Tensor, counts: Tensor) -> "Block":
        rows = torch.arange(len(order), device=order.device)[:, None]
        edata = {name: values[rows, order] for name, values in self.edata.items()}
        return Block(self.index.gather(1, order), counts, edata, dst_rows=self.dst_rows)


def is_mostly_padding(counts: Tensor, fanout: int) -> bool:
    """Returns whether a block with so many edges in each row had better be compact."""
    return int(counts.sum()) < _LEAST_FILL * len(counts) * fanout


def relabel(dst_nodes: Tensor, blocks: list[Block]) -> tuple[Tensor, list[Block]]:
    """Returns the source nodes of some blocks, and those with `index` as positions among them, as `dgl.to_block` does.

    The blocks' sources are of one type. They are that type's `dst_nodes`, followed by every other sampled node once.
    """
    masks, count = [block.mask() for block in blocks], len(dst_nodes)
    sampled = [block.index[mask] for block, mask in zip(blocks, masks, strict=True)]
    distinct, which = torch.unique(torch.cat([dst_nodes, *sampled]), return_inverse=True)
    own = torch.arange(count, device=dst_nodes.device)
    positions = torch.full_like(distinct, count).scatter_reduce_(0, which[:count], own, "amin")
    is_new = positions == count
    positions += (is_new.cumsum(0) - 1) * is_new
    return torch.cat([dst_nodes, distinct[is_new]]), _with_positions(blocks, masks, positions[which[count:]], sampled)


def expand(dst_nodes: Tensor, blocks: list[Block]) -> tuple[Tensor, list[Block]]:
    """Does what `relabel` does, but gives every edge a source of its own, so that each seed has its own tree."""
    masks = [block.mask() for block in blocks]
    sampled = [block.index[mask] for block, mask in zip(blocks, masks, strict=True)]
    nodes = torch.cat([dst_nodes, *sampled])
    return nodes, _with_positions(blocks, masks, torch.arange(len(dst_nodes), len(nodes), device=nodes.device), sampled)


def _with_positions(blocks: list[Block], masks: list[Tensor], positions: Tensor, sampled: list[Tensor]) -> list[Block]:
    pieces = zip(blocks, masks, positions.split(list(map(len, sampled))), strict=True)
    return [
        replace(block, index=torch.zeros_like(block.index).masked_scatter_(mask, own)) for block, mask, own in pieces
    ]


def unroll(dst_nodes: Tensor, blocks: list[Block]) -> tuple[Tensor, list[Block]]:
    """Does what `expand` does, but keeps the padding, so that shapes are fixed as a CUDA graph needs."""
    first, unrolled = len(dst_nodes), []
    for block in blocks:
        index = torch.arange(first, first + block.index.numel(), device=dst_nodes.device).view_as(block.index)
        unrolled.append(replace(block, index=index, unrolled=first))
        first += index.numel()
    return torch.cat([dst_nodes, *(block.index.flatten() for block in blocks)]), unrolled
