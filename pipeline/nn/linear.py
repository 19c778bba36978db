"""Linear layers that take sparse rows too, and run large matrix multiplications on the CPU's fastest backend."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline import kernels
from pipeline.nn.matmul import LARGE_ROWS
from pipeline.nn.matmul_backends import backend_linear
from pipeline.runtime.operand import as_operand
from pipeline.runtime.sparse import Rows, SparseRows


class Linear(nn.Linear):
    """`nn.Linear`, with the faster matrix multiplication and the initialisation of DGL's `SAGEConv`."""

    def reset_parameters(self) -> None:
        """Initialises the weight by Xavier's rule, with ReLU's gain."""
        super().reset_parameters()
        nn.init.xavier_uniform_(self.weight, gain=nn.init.calculate_gain("relu"))

    def forward(self, rows: Rows) -> Tensor:
        return linear(rows, self.weight, self.bias)


def linear(rows: Rows, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(rows, weight, bias)`, on the backend of the enclosing `using_backend`."""
    if isinstance(rows, SparseRows):
        out: Tensor = kernels.on(rows.device).sparse_linear(rows, weight)
        return out if bias is None else out + bias
    if not rows.is_cpu or rows.dim() != 2 or len(rows) < LARGE_ROWS:
        return F.linear(rows, weight, bias)
    return backend_linear(rows, weight, bias)


def sum_of_linears(terms: Sequence[tuple[nn.Linear, Rows]]) -> Tensor:
    """Returns `sum(layer(rows) for layer, rows in terms)` in few matrix multiplications, by [x, y] @ [W; V] = xW + yV.

    The weights of terms that have the same rows are added up first. Then the dense rows that need a gradient are put
    side by side, and so are those that need none. Sparse rows stay apart.
    """
    by_rows: dict[int, tuple[Rows, Tensor]] = {}
    for layer, rows in terms:
        weight: Tensor = layer.weight
        if id(rows) in by_rows:
            weight = weight + by_rows[id(rows)][1]
        by_rows[id(rows)] = (rows, weight)
    biases: list[Tensor] = [layer.bias for layer, _ in terms if layer.bias is not None]
    bias = functools.reduce(torch.add, biases) if biases else None

    factors: list[tuple[Rows, Tensor]] = []
    hidden: list[tuple[Tensor, Tensor]] = []
    features: list[tuple[Tensor, Tensor]] = []
    for rows, weight in by_rows.values():
        if isinstance(rows, SparseRows):
            factors.append((rows, weight))
        elif rows.requires_grad:
            hidden.append((rows, weight))
        else:
            features.append((rows, weight))
    if hidden:
        factors.append((_joined([rows for rows, _ in hidden]), _joined([weight for _, weight in hidden])))
    if features:
        operand = as_operand([rows for rows, _ in features])  # which has a column of ones, and so takes the bias too
        columns = [weight for _, weight in features]
        if bias is not None:
            columns.append(bias[:, None])
            bias = None
        num_padding = operand.shape[1] - sum(weight.shape[1] for weight in columns)
        columns.append(columns[0].new_zeros(len(columns[0]), num_padding))
        factors.append((operand, _joined(columns)))

    outputs = [linear(*factors[0], bias)]
    outputs += [linear(rows, weight, None) for rows, weight in factors[1:]]
    return functools.reduce(torch.add, outputs)


def _joined(matrices: list[Tensor]) -> Tensor:
    return torch.cat(matrices, 1) if len(matrices) > 1 else matrices[0]
