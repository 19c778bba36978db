"""Adds up one layer's terms over many relations, at a cost that follows their edges.

Taken one by one, each relation would compute a row for every destination, and a gradient for every source, though
most of those have no edge in it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.types import EdgeType
from pipeline import kernels
from pipeline.nn.linear import sum_of_linears
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows

LinearTerm = tuple[nn.Linear, Rows]


@dataclass
class Terms:
    """What the edge types of one layer give to the nodes of one type."""

    outputs: list[Tensor] = field(default_factory=list)  # with a row for each node
    linears: list[LinearTerm] = field(default_factory=list)  # likewise, and all taken in one product
    of_compact_blocks: list[tuple[Tensor, list[LinearTerm]]] = field(default_factory=list)  # for only some nodes

    def add_linears(self, block: Block, linears: list[LinearTerm]) -> None:
        """Adds terms that have a row for each row of `block`."""
        if block.dst_rows is None:
            self.linears += linears
        elif linears:
            self.of_compact_blocks.append((block.dst_rows, linears))

    def total(self) -> Tensor:
        outputs = [*self.outputs, sum_of_linears(self.linears)] if self.linears else self.outputs
        total = functools.reduce(torch.add, outputs)
        if self.of_compact_blocks:
            total = total.to(torch.float32, copy=True)
        for dst_rows, linears in self.of_compact_blocks:
            total = kernels.on(total.device).add_rows(total, dst_rows, sum_of_linears(linears).float())
        return total


def own_rows_and_means(
    h_src: Tensor, blocks: Mapping[EdgeType, Block], num_own: int
) -> tuple[Tensor, dict[EdgeType, Tensor]]:
    """Returns the first `num_own` rows of `h_src`, and the means of its rows over each of some blocks.

    The blocks are stacked, so that `h_src` gets one gradient and not one from each.
    """
    own_and_sum = kernels.on(h_src.device).own_and_sum
    coefficients = {edge_type: kernels.mean_coefficients(block) for edge_type, block in blocks.items()}
    if len(blocks) <= 2 or any(block.unrolled is not None for block in blocks.values()):
        first, *others = blocks
        own, mean = own_and_sum(h_src, blocks[first], coefficients[first], num_own)
        means = {other: own_and_sum(h_src, blocks[other], coefficients[other], 0)[1] for other in others}
        return own, {first: mean} | means
    index = _stacked([block.index for block in blocks.values()])
    counts = [block.counts for block in blocks.values()]
    own, stacked = own_and_sum(h_src, Block(index, torch.cat(counts)), _stacked(list(coefficients.values())), num_own)
    return own, dict(zip(blocks, stacked.split(list(map(len, counts))), strict=True))


def _stacked(tables: list[Tensor]) -> Tensor:
    width = max(table.shape[1] for table in tables)
    return torch.cat([F.pad(table, (0, width - table.shape[1])) for table in tables])


def with_own_sources(h_src: Tensor, blocks: Mapping[EdgeType, Block]) -> dict[EdgeType, tuple[Tensor, Block]]:
    """Gives each of some blocks just the rows of `h_src` that it reads, since a layer may transform all it gets."""
    if len(blocks) <= 2 or any(block.unrolled is not None for block in blocks.values()):
        return {edge_type: (h_src, block) for edge_type, block in blocks.items()}
    sources = []
    renumbered = []
    for block in blocks.values():
        rows, index = block.index.unique(return_inverse=True)
        sources.append(rows)
        renumbered.append(replace(block, index=index))
    pieces = h_src.index_select(0, torch.cat(sources)).split(list(map(len, sources)))
    return dict(zip(blocks, zip(pieces, renumbered, strict=True), strict=True))
