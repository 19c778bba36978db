"""Tables of node features, dense or sparse, from which a batch gathers rows and weighted sums of rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline import kernels
from pipeline.runtime.device import to_device
from pipeline.runtime.operand import new_operand
from pipeline.runtime.sparse import Rows, SparseRows, SparseTable


class Bags(NamedTuple):
    """N weighted sums to take, each of K rows of a table, as in `embedding_bag`.

    A row whose coefficient is zero is padding, and is not read.
    """

    nodes: Tensor  # [N, K]
    coefficients: Tensor  # [N, K]

    @classmethod
    def of_one(cls, nodes: Tensor) -> "Bags":
        """Returns bags that each hold just one of `nodes`."""
        return cls(nodes[:, None], torch.ones(len(nodes), 1, device=nodes.device))


@dataclass(frozen=True)
class FeatureTable:
    """Dense features, in host or GPU memory. What is read from them arrives on `device`, in float32."""

    rows: Tensor  # [nodes, width] in float16 or float32
    device: torch.device

    def sum(self, index: Tensor, coefficients: Tensor) -> Tensor:
        """Returns [N, width]: the sum over j of `coefficients[i, j] * rows[index[i, j]]`.

        The sum is taken where the rows are. So of a table in host memory, only the result is copied to a GPU.
        """
        table_device = self.rows.device
        sums = kernels.on(table_device).sum_rows(self.rows, index.to(table_device), coefficients.to(table_device))
        return to_device(sums, self.device)

    def gather(self, index: Tensor) -> Tensor:
        """Returns `rows[index]`."""
        return self.sum(*Bags.of_one(index))

    def read(self, nodes: Tensor, bags: Bags | None) -> tuple[Tensor, Tensor | None]:
        """Returns `gather(nodes)` and `sum(*bags)`.

        If there is a bag for each node, the two are written side by side, so that a layer multiplies both at once.
        """
        if bags is None:
            return self.gather(nodes), None
        if len(nodes) != len(bags.nodes) or self.rows.device != self.device:
            return self.gather(nodes), self.sum(*bags)
        width = self.rows.shape[1]
        features, sums = new_operand(len(nodes), [width, width], self.device)
        kernels.on(self.device).sum_rows(self.rows, *Bags.of_one(nodes), features)
        kernels.on(self.device).sum_rows(self.rows, *bags, sums)
        return features, sums


@dataclass(frozen=True)
class SparseFeatureTable:
    """The same for features that are nearly all zeros. If the table is on `device`, what is read stays sparse."""

    rows: SparseTable
    device: torch.device

    def sum(self, index: Tensor, coefficients: Tensor) -> Rows:
        table_device = self.rows.device
        sums = SparseRows(self.rows, index.to(table_device), coefficients.to(table_device))
        if table_device == self.device:
            return sums
        return to_device(kernels.dense(sums), self.device)

    def read(self, nodes: Tensor, bags: Bags | None) -> tuple[Rows, Rows | None]:
        features = self.sum(*Bags.of_one(nodes))
        if bags is None:
            return features, None
        return features, self.sum(*bags)
