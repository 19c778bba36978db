"""Learned id vectors: a sparse embedding table, sharded over the workers as the nodes are.

A step reads and updates only the rows of its batch. They are no parameters of the model, and so no part of its
all-reduce: a row's gradient goes to the one worker that owns it. The optimizer is row-wise Adagrad, as in DLRM, whose
state is one number for each row.

Shapes: D the width of a vector.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline import kernels
from pipeline.kernels.plain import SortedReads
from pipeline.runtime.exchange import Addressed
from pipeline.runtime.hashing import mix
from pipeline.stores.book import PartitionBook
from pipeline.stores.features import Bags, FeatureTable

_START = 0.02  # the largest value in a new vector
_VALUES_AT_ONCE = 1 << 20


class IdTable:
    """The vectors of the nodes of one type that this worker owns. A node that the model does not know has zeros."""

    def __init__(self, vectors: Tensor, book: PartitionBook, learning_rate: float = 0.0) -> None:
        """`book` must use the process group of the step itself, since rows are read as late as they can be."""
        self.vectors = vectors
        self.squares = vectors.new_zeros(len(vectors))  # Adagrad's sum of each row's squared gradients
        self._book = book
        self.learning_rate = learning_rate
        self.looked_up: list[Tensor] = []  # the results of this step's lookup, to be differentiated
        self._reads: SortedReads | None = None

    @property
    def capturable(self) -> bool:
        """Whether a lookup and an update have fixed shapes and never wait for the host, as a CUDA graph needs."""
        return self.vectors.is_cuda and self._book.group.size == 1

    def lookup(self, bags: list[Bags], training: bool) -> list[Tensor]:
        """Returns [N, D] sums for each of `bags`. A collective. In `training`, `update` must follow."""
        device = bags[0].nodes.device
        bags = [Bags(bag.nodes.to(self.vectors.device), bag.coefficients.to(self.vectors.device)) for bag in bags]
        is_sharded = self._book.group.size > 1
        if training or is_sharded:
            self._reads = _sorted_reads(bags, padded=self.capturable)
        table = self.vectors
        if is_sharded:  # the rows are fetched from their owners, and one more is there for the padding
            assert self._reads
            wanted = self._reads.rows.unique_consecutive().long()
            table = torch.cat([self._book.fetch(self.vectors, wanted), table.new_zeros(1, table.shape[1])])
            bags = [Bags(torch.searchsorted(wanted, bag.nodes.contiguous()), bag.coefficients) for bag in bags]
        features = FeatureTable(table, device)
        sums = [features.sum(bag.nodes, bag.coefficients).requires_grad_(training) for bag in bags]
        self.looked_up = sums if training else []
        return sums

    @torch.no_grad()
    def update(self, gradients: Sequence[Tensor]) -> None:
        """Applies the gradients of `looked_up`. A collective."""
        assert self._reads
        book = self._book
        reads = self._reads
        self.looked_up = []
        table = torch.cat(list(gradients)).to(self.vectors.device)
        if book.group.size > 1:  # each row's gradient is summed here, and sent to the row's owner
            nodes, counts = reads.rows.unique_consecutive(return_counts=True)
            starts = counts.cumsum(0) - counts
            sums = F.embedding_bag(reads.outputs, table, starts, mode="sum", per_sample_weights=reads.coefficients)
            nodes, table = book.exchange.send(Addressed(book.owners(nodes), [nodes, sums]))
            own_rows = Bags(nodes[:, None] - book.own_span.start, table.new_ones(len(nodes), 1))
            reads = _sorted_reads([own_rows], padded=False)
        kernels.on(table.device).adagrad_rows(self.vectors, self.squares, reads, table, self.learning_rate)


def _sorted_reads(bags: list[Bags], padded: bool) -> SortedReads:
    """Sorts the lookups by row, so that each row's gradient is one sum, taken in an order that repeats.

    Those with a coefficient of zero are dropped, unless the result must be `padded` to a fixed length.
    """
    rows = torch.cat([bag.nodes.flatten() for bag in bags]).int()
    coefficients = torch.cat([bag.coefficients.flatten() for bag in bags])
    outputs = []
    first = 0
    for bag in bags:
        numbers = torch.arange(first, first + len(bag.nodes), device=rows.device)
        outputs.append(numbers[:, None].expand_as(bag.nodes).flatten())
        first += len(bag.nodes)
    if padded:
        rows, order = rows.masked_fill(coefficients == 0, -1).sort(stable=True)
    else:
        used = coefficients.nonzero().flatten()
        rows, among_used = rows[used].sort(stable=True)
        order = used[among_used]
    return SortedReads(rows, torch.cat(outputs)[order], coefficients[order])


def new_vectors(id_hashes: Tensor, dim: int, seed: int) -> Tensor:
    """Returns small random vectors, each of which depends only on its node's id hash and the seed."""
    vectors = torch.empty(len(id_hashes), dim)
    hash_numbers = torch.arange(-(-dim // 4))  # one 64-bit hash gives four 16-bit draws
    step = max(_VALUES_AT_ONCE // dim, 1)
    for hashes, rows in zip(id_hashes.split(step), vectors.split(step), strict=True):
        draws = mix(mix(hashes ^ seed)[:, None] + hash_numbers).view(torch.int16)[:, :dim]
        rows.copy_(draws).mul_(_START / 2**15)
    return vectors
