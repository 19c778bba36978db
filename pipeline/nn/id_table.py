"""Learned id vectors: a sparse embedding table, sharded over the workers as the nodes are.

A step reads and updates only the rows of its batch. They are no parameters of the model, and so no part of its
all-reduce: a row's gradient goes to the one worker that owns it. The optimizer is row-wise Adagrad, as in DLRM, whose
state is one number for each row.

Shapes: D the width of a vector.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline import kernels
from pipeline.kernels.plain import SortedBags
from pipeline.runtime.exchange import Addressed
from pipeline.runtime.hashing import mix
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import Bags, FeatureTable

_START = 0.02  # the largest value in a new vector
_VALUES_AT_ONCE = 1 << 20


class _Reads(NamedTuple):
    """Which rows a lookup has read, sorted by node, and for which of its outputs."""

    nodes: Tensor  # distinct
    offsets: Tensor  # of each node's reads, and then their number
    outputs: Tensor
    coefficients: Tensor


class IdTable:
    """The vectors of the nodes of one type that this worker owns. A node that the model does not know has zeros."""

    def __init__(self, vectors: Tensor, book: PartitionBook, learning_rate: float = 0.0) -> None:
        """`book` must use the process group of the step itself, since rows are read as late as they can be."""
        self.vectors, self.squares, self._book = vectors, vectors.new_zeros(len(vectors)), book
        self._rate = learning_rate
        self.looked_up: list[Tensor] = []  # the results of this step's lookup, to be differentiated
        self._reads: _Reads | None = None

    def lookup(self, bags: list[Bags], training: bool) -> list[Tensor]:
        """Returns [N, D] sums for each of `bags`. A collective. In `training`, `update` must follow."""
        device, home, alone = bags[0].nodes.device, self.vectors.device, self._book.group.size == 1
        bags, table = [Bags(each.nodes.to(home), each.coefficients.to(home)) for each in bags], self.vectors
        if training or not alone:
            self._reads = reads = _sorted_reads(bags)
        if not alone:
            table = torch.cat([self._book.fetch(self.vectors, reads.nodes), table.new_zeros(1, table.shape[1])])
            bags = [Bags(torch.searchsorted(reads.nodes, nodes.contiguous()), factors) for nodes, factors in bags]
        sums = [FeatureTable(table, device).sum(*each).requires_grad_(training) for each in bags]
        self.looked_up = sums if training else []
        return sums

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor]) -> None:
        """Applies the gradients of `looked_up`. A collective."""
        assert self._reads
        book, reads, self.looked_up = self._book, self._reads, []
        table = torch.cat(list(gradients)).to(self.vectors.device)
        of_rows = SortedBags(table, reads.outputs, reads.coefficients, reads.offsets)
        if book.group.size > 1:
            nodes, table = book.exchange.send(Addressed(book.owners(reads.nodes), [reads.nodes, of_rows.sums()]))
            reads = _sorted_reads([Bags(nodes[:, None], table.new_ones(len(nodes), 1))])
            of_rows = SortedBags(table, reads.outputs, reads.coefficients, reads.offsets)
        kernels.on(table.device).adagrad_rows(
            self.vectors, self.squares, reads.nodes - book.own_span.start, of_rows, self._rate
        )


def _sorted_reads(bags: list[Bags]) -> _Reads:
    """Turns the bags round, so that each row's gradient is one sum, taken in an order that repeats."""
    factors = torch.cat([each.coefficients.flatten() for each in bags])
    outputs = torch.cat(
        [
            torch.arange(start, start + len(each.nodes), device=factors.device).repeat_interleave(each.nodes.shape[1])
            for start, each in zip(
                itertools.accumulate([len(each.nodes) for each in bags], initial=0), bags, strict=False
            )
        ]
    )
    used = factors.nonzero().flatten()
    nodes, order = torch.cat([each.nodes.flatten() for each in bags])[used].int().sort(stable=True)
    distinct, counts = nodes.unique_consecutive(return_counts=True)
    return _Reads(distinct.long(), F.pad(counts.cumsum(0), (1, 0)), outputs[used := used[order]], factors[used])


def new_vectors(id_hashes: Tensor, dim: int, seed: int) -> Tensor:
    """Returns small random vectors, each of which depends only on its node's id hash and the seed."""
    vectors, words = torch.empty(len(id_hashes), dim), torch.arange(-(-dim // 4))
    for hashes, rows in zip(
        *(each.split(max(_VALUES_AT_ONCE // dim, 1)) for each in (id_hashes, vectors)), strict=True
    ):
        rows.copy_(mix(mix(hashes ^ seed)[:, None] + words).view(torch.int16)[:, :dim]).mul_(_START / 2**15)
    return vectors
