"""A linear layer whose large products on a CPU go through oneDNN, which torch's default trails by a third on AMD."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# oneDNN compiles and keeps a kernel for each shape, and no two batches have the same. So it gets whole pieces only.
_PIECE_ROWS = 1024


class Linear(nn.Linear):
    """`nn.Linear`, with the faster product and the initialisation of DGL's `SAGEConv`."""

    def reset_parameters(self) -> None:
        """Initialises the weight by Xavier's rule, with ReLU's gain."""
        super().reset_parameters()
        nn.init.xavier_uniform_(self.weight, gain=nn.init.calculate_gain("relu"))

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns `F.linear(rows, weight, bias)`."""
    large = rows.dim() == 2 and len(rows) >= _PIECE_ROWS
    if large and rows.is_cpu and rows.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        out: Tensor = _OneDnnProduct.apply(rows, weight, bias)
        return out
    return F.linear(rows, weight, bias)


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return out


def _whole_and_rest(rows: Tensor) -> tuple[Tensor, Tensor]:
    whole = len(rows) - len(rows) % _PIECE_ROWS
    return rows[:whole], rows[whole:]


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    whole, rest = _whole_and_rest(rows)
    out = _onednn_linear(whole, weight, bias)
    return torch.cat([out, F.linear(rest, weight, bias)]) if len(rest) else out


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _product(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        rows, weight = context.saved_tensors
        for_rows, _, for_bias = context.needs_input_grad
        (whole, rest), (whole_gradient, rest_gradient) = _whole_and_rest(rows), _whole_and_rest(gradient)
        of_weight = _onednn_linear(whole_gradient.t(), whole.t()).addmm_(rest_gradient.t(), rest)
        return _product(gradient, weight.t()) if for_rows else None, of_weight, gradient.sum(0) if for_bias else None
