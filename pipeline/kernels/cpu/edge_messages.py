"""The CPU kernel that computes a message from each edge's features, `relu(linear(features))`, and sums them by node.

A message stays in registers, and the backward pass computes it again, so that no message is ever in memory. The kernels
take the linear map as one matrix: the transposed weight, with the bias as its last row.
"""

import math
from typing import Any

import numba
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.kernels import plain
from pipeline.kernels.cpu.simd import add_scaled, load, maximum, store, where_positive, zeros
from pipeline.kernels.cpu.threads import as_array, as_arrays, kernel, run

_MESSAGE_WIDTH = 32
_MAX_INPUT_WIDTH = 128  # with wider inputs, a matrix multiplication is faster
_NODES_PER_PARTIAL_SUM = 256


def sum_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor) -> Tensor:
    if not _can_fuse(weight):
        return plain.sum_messages(inputs, weight, bias, coefficients)
    counts = torch.full((len(inputs),), inputs.shape[1])
    return sum_listed_messages(inputs.flatten(0, 1), weight, bias, coefficients.flatten(), counts)


def sum_listed_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor, counts: Tensor) -> Tensor:
    if not _can_fuse(weight):
        return plain.sum_listed_messages(inputs, weight, bias, coefficients, counts)
    out: Tensor = _SumMessages.apply(inputs, weight, bias, coefficients, counts)
    return out


def _can_fuse(weight: Tensor) -> bool:
    out_features, in_features = weight.shape
    return out_features == _MESSAGE_WIDTH and in_features <= _MAX_INPUT_WIDTH


class _SumMessages(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor, counts: Tensor) -> Tensor:
        out = torch.empty(len(counts), len(weight))
        linear_map = torch.cat([weight.T, bias[None]])
        indptr = F.pad(counts.cumsum(0), (1, 0))
        ctx.arrays = as_arrays(inputs, linear_map, coefficients, indptr)
        work = 4 * inputs.numel()
        run(_sum_messages, len(out), work, out.numpy(), *ctx.arrays)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[None, Tensor, Tensor, None, None]:
        inputs, linear_map, _, _ = ctx.arrays
        num_partial_sums = math.ceil(len(grad_out) / _NODES_PER_PARTIAL_SUM)
        partial_sums = torch.zeros(num_partial_sums, *linear_map.shape)
        work = 8 * inputs.size
        run(_sum_messages_backward, num_partial_sums, work, partial_sums.numpy(), as_array(grad_out), *ctx.arrays)
        grad_map = partial_sums.sum(0)
        grad_weight = grad_map[:-1].T
        grad_bias = grad_map[-1]
        return None, grad_weight, grad_bias, None, None


@numba.njit(inline="always")
def _linear(inputs: Any, edge: int, linear_map: Any) -> Any:
    """Returns one edge's message before its ReLU."""
    bias_row = inputs.shape[1]
    total = load(linear_map, bias_row, 0, zeros(_MESSAGE_WIDTH))
    for column in range(inputs.shape[1]):
        total = add_scaled(total, inputs[edge, column], load(linear_map, column, 0, total))
    return total


@kernel
def _sum_messages(
    start: int, stop: int, out: Any, inputs: Any, linear_map: Any, coefficients: Any, indptr: Any
) -> None:
    for i in range(start, stop):
        total = zeros(_MESSAGE_WIDTH)
        for edge in range(indptr[i], indptr[i + 1]):
            if coefficients[edge] != 0:
                message = maximum(_linear(inputs, edge, linear_map), zeros(_MESSAGE_WIDTH))
                total = add_scaled(total, coefficients[edge], message)
        store(out, i, 0, total, 0)


@kernel
def _sum_messages_backward(
    start: int,
    stop: int,
    partial_sums: Any,
    grad_out: Any,
    inputs: Any,
    linear_map: Any,
    coefficients: Any,
    indptr: Any,
) -> None:
    """Each partial sum covers a fixed range of nodes, so that the result does not depend on the number of threads."""
    width = inputs.shape[1]
    like = zeros(_MESSAGE_WIDTH)
    for part in range(start, stop):
        grad_map = partial_sums[part]
        first_node = part * _NODES_PER_PARTIAL_SUM
        for i in range(first_node, min(first_node + _NODES_PER_PARTIAL_SUM, len(grad_out))):
            for edge in range(indptr[i], indptr[i + 1]):
                if coefficients[edge] != 0:
                    gradient = where_positive(_linear(inputs, edge, linear_map), load(grad_out, i, 0, like))
                    for column in range(width):
                        scale = coefficients[edge] * inputs[edge, column]
                        grad_weight = add_scaled(load(grad_map, column, 0, like), scale, gradient)
                        store(grad_map, column, 0, grad_weight, 0)
                    grad_bias = add_scaled(load(grad_map, width, 0, like), coefficients[edge], gradient)
                    store(grad_map, width, 0, grad_bias, 0)
