"""Features that are nearly all zeros, such as a bag of words, without those zeros.

Standardising would fill every zero in. So a row is stored as its difference from a *background*, the row that zeros are
standardised to, and a layer multiplies the background only once.

Shapes: N rows, K the rows of the table that each is a sum of, W their width.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class SparseTable:
    """A matrix in compressed sparse row (CSR) form. Row i is `background` plus its `values` in its `columns`."""

    indptr: Tensor  # int64
    columns: Tensor  # int32
    values: Tensor  # float32
    background: Tensor  # [W]
    longest: int  # the most values that a row has

    @classmethod
    def of_lengths(cls, lengths: Tensor, columns: Tensor, values: Tensor, background: Tensor) -> "SparseTable":
        """Builds a table from each row's number of values."""
        longest = int(lengths.max()) if len(lengths) else 0
        indptr = F.pad(lengths.cumsum(0), (1, 0))
        return cls(indptr, columns, values, background, longest)

    def __len__(self) -> int:
        return len(self.indptr) - 1

    @property
    def device(self) -> torch.device:
        return self.indptr.device

    @property
    def nbytes(self) -> int:
        return self.indptr.nbytes + self.columns.nbytes + self.values.nbytes

    def to(self, device: torch.device) -> "SparseTable":
        return SparseTable(
            indptr=self.indptr.to(device),
            columns=self.columns.to(device),
            values=self.values.to(device),
            background=self.background.to(device),
            longest=self.longest,
        )

    def all_rows(self) -> "SparseRows":
        index = torch.arange(len(self), device=self.device)[:, None]
        return SparseRows(self, index, torch.ones(index.shape, device=self.device))


@dataclass(frozen=True)
class SparseRows:
    """A lazy matrix [N, W]. Row i is the sum over j of `coefficients[i, j] * table[index[i, j]]`."""

    table: SparseTable
    index: Tensor  # [N, K]
    coefficients: Tensor  # [N, K]

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice | Tensor) -> "SparseRows":
        return SparseRows(self.table, self.index[rows], self.coefficients[rows])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), len(self.table.background)

    @property
    def device(self) -> torch.device:
        return self.index.device

    def to(self, device: torch.device) -> "SparseRows":
        return SparseRows(self.table.to(device), self.index.to(device), self.coefficients.to(device))


Rows = Tensor | SparseRows
"""A matrix that `pipeline.nn.linear.linear` can multiply. `pipeline.kernels.dense` makes either kind a tensor."""
