"""Lists of different lengths, as a sparse matrix in compressed sparse row (CSR) form."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.runtime.hashing import mix, top_bits


def places_in_rows(counts: Tensor) -> Tensor:
    """Returns 0, 1, ..., count - 1 for each of `counts`, one after another."""
    firsts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    return torch.arange(len(firsts), device=counts.device) - firsts


def entries_of_rows(indptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the positions of the entries of some rows, one row after another, and how many each row has."""
    starts = indptr[rows]
    counts = indptr[rows + 1] - starts
    return starts.repeat_interleave(counts) + places_in_rows(counts), counts


@dataclass(frozen=True)
class Ragged:
    """Row i has the columns `indices[indptr[i] : indptr[i + 1]]`, and as many float32 `values`."""

    indptr: Tensor
    indices: Tensor
    values: Tensor

    @classmethod
    def from_counts(cls, counts: Tensor, indices: Tensor, values: Tensor) -> "Ragged":
        return cls(F.pad(counts.cumsum(0), (1, 0)), indices, values)

    @classmethod
    def from_keys(cls, keys: Tensor, num_rows: int, values: Tensor) -> "Ragged":
        """Takes the entries as `row << 32 | column`, sorted by row."""
        return cls.from_counts((keys >> 32).bincount(minlength=num_rows), keys.int(), values)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    def counts(self) -> Tensor:
        return self.indptr.diff()

    def rows(self) -> Tensor:
        """Returns the row of each entry."""
        return torch.repeat_interleave(self.counts())

    def keys(self) -> Tensor:
        """Returns `row << 32 | column` for each entry."""
        return self.rows() << 32 | self.indices

    def take(self, rows: Tensor) -> "Ragged":
        entries, counts = entries_of_rows(self.indptr, rows)
        return Ragged.from_counts(counts, self.indices[entries], self.values[entries])

    def where(self, is_kept: Tensor) -> "Ragged":
        """Keeps the entries that a boolean mask selects."""
        return Ragged.from_keys(self.keys()[is_kept], len(self), self.values[is_kept])

    def largest(self, limit: int) -> "Ragged":
        """Keeps each row's entries with the largest values, which must not be negative, in their order.

        Among equal values a hash of the column and the row's length decides, so that long rows keep different ones.
        """
        counts = self.counts()
        long_rows = (counts > limit).nonzero().flatten()
        if not len(long_rows):
            return self
        entries, lengths = entries_of_rows(self.indptr, long_rows)
        rows = torch.repeat_interleave(lengths)
        shuffled = top_bits(mix(lengths[rows] << 32 | self.indices[entries]), 62).argsort()
        value_bits = self.values[entries[shuffled]].view(torch.int32)  # which sort as the values do
        order = shuffled[((rows[shuffled] << 32) - value_bits).argsort(stable=True)]
        is_kept = torch.ones(len(self.indices), dtype=torch.bool)
        is_kept[entries[order]] = places_in_rows(lengths) < limit
        return self.where(is_kept)

    def padded(self) -> Tensor:
        """Returns the columns as [rows, longest], with -1 for padding."""
        counts = self.counts()
        columns = torch.full((len(self), int(counts.max()) if len(self) else 0), -1)
        columns[self.rows(), places_in_rows(counts)] = self.indices.long()
        return columns
