"""The CPU kernel that fuses ReLU with L2 normalisation, so that forward and backward each take one pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.kernels.cpu.threads import as_array, as_arrays, reordering_kernel, run
from pipeline.kernels.plain import MIN_NORM
from pipeline.runtime.memory import empty


def normalize(rows: Tensor, relu: bool) -> Tensor:
    out: Tensor = _Normalize.apply(rows.float(), relu)
    return out


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, relu: bool) -> Tensor:
        out = empty(*rows.shape)
        norms = torch.empty(len(rows))
        work = 2 * rows.numel()
        run(_normalize, len(rows), work, out.numpy(), norms.numpy(), as_array(rows), relu)
        ctx.save_for_backward(out, norms)
        ctx.relu = relu
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        out, norms = ctx.saved_tensors
        grad_rows = empty(*grad_out.shape)
        work = 2 * grad_out.numel()
        run(_normalize_backward, len(grad_out), work, grad_rows.numpy(), *as_arrays(grad_out, out, norms), ctx.relu)
        return grad_rows, None


@reordering_kernel
def _normalize(start: int, stop: int, out: Any, norms: Any, rows: Any, relu: bool) -> None:
    floor = np.float32(0 if relu else -np.inf)
    for i in range(start, stop):
        row = rows[i]
        out_row = out[i]
        squared_norm = np.float32(0)
        for column in range(len(row)):
            value = floor if row[column] < floor else row[column]  # keeps a NaN, so that it reaches the loss
            out_row[column] = value
            squared_norm += value * value
        norm = np.sqrt(squared_norm)
        norms[i] = np.float32(MIN_NORM) if norm < MIN_NORM else norm
        scale = np.float32(1) / norms[i]
        for column in range(len(row)):
            out_row[column] *= scale


@reordering_kernel
def _normalize_backward(start: int, stop: int, grad_rows: Any, grad_out: Any, out: Any, norms: Any, relu: bool) -> None:
    """The gradient is that of the output, less its projection on the unit vector, over the norm."""
    floor = np.float32(0 if relu else -np.inf)
    for i in range(start, stop):
        grad_row = grad_rows[i]
        gradient = grad_out[i]
        unit = out[i]
        projection = np.float32(0)
        for column in range(len(unit)):
            projection += gradient[column] * unit[column]
        scale = np.float32(1) / norms[i]
        for column in range(len(unit)):
            value = (gradient[column] - projection * unit[column]) * scale
            grad_row[column] = np.float32(0) if unit[column] <= floor else value
