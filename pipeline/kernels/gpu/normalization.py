"""The Triton kernel that fuses ReLU with L2 normalisation. The backward pass computes the forward pass again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.kernels import plain
from pipeline.kernels.gpu.launch import launch_over_rows

_MIN_NORM = tl.constexpr(plain.MIN_NORM)


def normalize(rows: Tensor, relu: bool) -> Tensor:
    out: Tensor = _Normalize.apply(rows.contiguous(), relu)
    return out


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, relu: bool) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.relu = relu
        out = torch.empty_like(rows, dtype=torch.float32)
        launch_over_rows(normalize_kernel, rows.shape, out, rows, None, RELU=relu, BACKWARD=False)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        grad_rows = torch.empty_like(rows)
        grad_out = grad_out.contiguous()
        launch_over_rows(normalize_kernel, rows.shape, grad_rows, rows, grad_out, RELU=ctx.relu, BACKWARD=True)
        return grad_rows, None


@triton.jit
def normalize_kernel(
    out: tl.tensor, rows: tl.tensor, grad_out: tl.tensor, num_rows: tl.tensor,
    RELU: tl.constexpr, BACKWARD: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    cells = i[:, None] * WIDTH + columns
    in_bounds = (i[:, None] < num_rows) & (columns < WIDTH)
    x = tl.load(rows + cells, mask=in_bounds, other=0.0).to(tl.float32)
    if RELU:
        x = tl.where(x < 0, 0.0, x)  # keeps a NaN, so that it reaches the loss
    norms = tl.maximum(tl.sqrt(tl.sum(x * x, 1)), _MIN_NORM)[:, None]
    result = x / norms
    if BACKWARD:
        gradient = tl.load(grad_out + cells, mask=in_bounds, other=0.0)
        projection = tl.sum(gradient * result, 1)[:, None]
        result = (gradient - result * projection) / norms
        if RELU:
            result = tl.where(x > 0, result, 0.0)
    tl.store(out + cells, result.to(out.dtype.element_ty), mask=in_bounds)
