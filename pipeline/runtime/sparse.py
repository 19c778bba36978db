"""Features that are nearly all zeros, such as a bag of words, without those zeros.

Standardising would fill every zero in. So a row is stored as its difference from a *background*, the row that zeros are
standardised to, and a layer multiplies the background only once.

Shapes: N rows, K the rows of the table that each is a sum of, W their width.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def background_of(zeros: Tensor) -> Tensor:
    """Takes the row that zeros are standardised to, and returns it with 0 for any column that is far from its mean.

    Most values of such a column are stored anyway, and subtracting a large background would cost them precision.
    """
    return zeros.where(zeros.abs() <= 1, 0)


def compressed(rows: Tensor, background: Tensor) -> dict[str, np.ndarray]:
    """Returns the "lengths", "columns" and "values" of some dense rows, which it overwrites."""
    differences = rows.sub_(background).numpy().ravel()
    nonzeros = np.flatnonzero(differences != 0)
    row_numbers, columns = np.divmod(nonzeros, len(background))
    lengths = np.bincount(row_numbers, minlength=len(rows))
    return {"lengths": lengths, "columns": columns.astype(np.int32), "values": differences[nonzeros]}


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

    @classmethod
    def of_chunks(cls, chunks: Iterable[Tensor], background: Tensor) -> "SparseTable":
        """Builds a table from dense rows that come a few at a time."""
        pieces = [compressed(rows, background) for rows in chunks]
        arrays = {name: torch.from_numpy(np.concatenate([piece[name] for piece in pieces])) for name in pieces[0]}
        return cls.of_lengths(arrays["lengths"], arrays["columns"], arrays["values"], background)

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
