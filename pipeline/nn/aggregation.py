"""The steps of a layer on a mini-batch: read the neighbours' rows or means, and add up the terms of all edge types.

Every model runs through this, even with one edge type. With many, the cost follows their edges: taken one by one, each
would compute a row for every destination, and a gradient for every source, though most of those have no edge in it.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.types import EdgeType
from pipeline import kernels
from pipeline.nn.linear import sum_of_linears
from pipeline.runtime.block import Block
from pipeline.runtime.sparse import Rows

LinearTerm = tuple[nn.Linear, Rows]


class Neighbours(NamedTuple):
    """What one edge type's layer reads in a mini-batch."""

    rows: Rows  # of the sources that the block points at; for an `AveragingLayer`, each destination's mean of those
    block: Block


class Terms:
    """Collects what the edge types of one depth give to the nodes of one type, and adds that up."""

    def __init__(self) -> None:
        self._outputs: list[Tensor] = []
        self._linears: list[LinearTerm] = []  # all taken in one matrix multiplication
        self._partial: list[tuple[Tensor, list[LinearTerm]]] = []  # likewise, for each compact block's nodes

    def add(self, output: Tensor) -> None:
        """Adds a term that has a row for each node."""
        self._outputs.append(output)

    def add_linear(self, linear: nn.Linear, inputs: Rows, dst_rows: Tensor | None = None) -> None:
        """Adds `linear(inputs)`, to all nodes or to the `dst_rows` of a compact block."""
        if dst_rows is None:
            self._linears.append((linear, inputs))
        elif self._partial and self._partial[-1][0] is dst_rows:
            self._partial[-1][1].append((linear, inputs))
        else:
            self._partial.append((dst_rows, [(linear, inputs)]))

    def total(self) -> Tensor:
        outputs = list(self._outputs)
        if self._linears:
            outputs.append(sum_of_linears(self._linears))
        total = functools.reduce(torch.add, outputs)
        if self._partial:
            total = total.to(torch.float32, copy=True)
        for dst_rows, linears in self._partial:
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


def with_own_sources(h_src: Tensor, blocks: Mapping[EdgeType, Block]) -> dict[EdgeType, Neighbours]:
    """Gives each of some blocks just the rows of `h_src` that it reads, since a layer may transform all it gets."""
    if len(blocks) <= 2 or any(block.unrolled is not None for block in blocks.values()):
        return {edge_type: Neighbours(h_src, block) for edge_type, block in blocks.items()}
    sources = []
    renumbered = []
    for block in blocks.values():
        rows, index = block.index.unique(return_inverse=True)
        sources.append(rows)
        renumbered.append(replace(block, index=index))
    pieces = h_src.index_select(0, torch.cat(sources)).split(list(map(len, sources)))
    return dict(zip(blocks, map(Neighbours, pieces, renumbered), strict=True))
