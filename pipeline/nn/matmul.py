"""Three backends for a large linear map of float32 rows on a CPU, with gradients. `matmul_backends.py` picks one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.runtime.memory import empty

LARGE_ROWS = 1024  # with fewer, plain `F.linear` is as fast
_PIECE_ROWS = 2048  # so few that their casts stay in the CPU's cache
_PADDED_TO = 128


class TorchLinear(torch.autograd.Function):
    """A linear map in float32 through torch's own BLAS, whose large results go into reused memory."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        out = empty(len(rows), len(weight))
        if bias is None:
            return torch.mm(rows, weight.T, out=out)
        return torch.addmm(bias, rows, weight.T, out=out)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        grad_rows = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_rows = torch.mm(grad_out, weight, out=empty(*rows.shape))
        if ctx.needs_input_grad[1]:  # transposed, since MKL shares that shape out better among its threads
            grad_weight = torch.mm(rows.T, grad_out, out=empty(*weight.T.shape)).T
        if ctx.needs_input_grad[2]:
            grad_bias = grad_out.sum(0)
        return grad_rows, grad_weight, grad_bias


def _padded_bfloat16(rows: Tensor) -> Tensor:
    """Casts rows, and pads them with zeros. oneDNN compiles a kernel for each shape, and this leaves few."""
    padded = empty(-(-len(rows) // _PADDED_TO) * _PADDED_TO, rows.shape[1], dtype=torch.bfloat16)
    padded[: len(rows)] = rows
    padded[len(rows) :] = 0
    return padded


class Bfloat16Linear(torch.autograd.Function):
    """A linear map of float32 tensors that multiplies in bfloat16, as under autocast."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.bfloat16()
        bias = None if bias is None else bias.bfloat16()
        needs_weight_grad = ctx.needs_input_grad[1]
        out = empty(len(rows), len(weight))
        saved_inputs = []
        for piece, out_piece in zip(rows.split(_PIECE_ROWS), out.split(_PIECE_ROWS), strict=True):
            padded = _padded_bfloat16(piece)
            out_piece.copy_(F.linear(padded, weight, bias)[: len(piece)])
            if needs_weight_grad:
                saved_inputs.append(padded)
        ctx.save_for_backward(weight, *saved_inputs)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        weight, *saved_inputs = ctx.saved_tensors
        needs_rows_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        grad_rows = grad_out.new_empty(len(grad_out), weight.shape[1]) if needs_rows_grad else None
        grad_weight = grad_out.new_zeros(weight.T.shape)  # transposed, which oneDNN computes faster
        for number, piece in enumerate(grad_out.split(_PIECE_ROWS)):
            padded = _padded_bfloat16(piece)
            if needs_weight_grad:
                grad_weight += saved_inputs[number].T @ padded
            if grad_rows is not None:
                start = number * _PIECE_ROWS
                grad_rows[start : start + len(piece)] = (padded @ weight)[: len(piece)]
        grad_bias = grad_out.sum(0) if needs_bias_grad else None
        return grad_rows, grad_weight.T, grad_bias


def _onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return out


def _whole_and_rest(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Splits off a multiple of `LARGE_ROWS` for oneDNN, which would otherwise compile a kernel for every batch."""
    whole = len(rows) - len(rows) % LARGE_ROWS
    return rows[:whole], rows[whole:]


def _onednn_product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    whole, rest = _whole_and_rest(rows)
    out = _onednn_linear(whole, weight, bias)
    return torch.cat([out, F.linear(rest, weight, bias)]) if len(rest) else out


class OneDnnLinear(torch.autograd.Function):
    """A linear map in float32, through oneDNN."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return _onednn_product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        needs_rows_grad, _, needs_bias_grad = ctx.needs_input_grad
        whole_rows, other_rows = _whole_and_rest(rows)
        whole_grad, other_grad = _whole_and_rest(grad_out)
        grad_weight = _onednn_linear(whole_grad.t(), whole_rows.t()).addmm_(other_grad.t(), other_rows)
        grad_rows = _onednn_product(grad_out, weight.t()) if needs_rows_grad else None
        grad_bias = grad_out.sum(0) if needs_bias_grad else None
        return grad_rows, grad_weight, grad_bias
