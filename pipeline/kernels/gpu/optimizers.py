"""The Triton kernels for AdamW, which updates the weights, and row-wise Adagrad, which updates the id vectors."""

import math

import triton
import triton.language as tl
from torch import Tensor

from pipeline.kernels import plain
from pipeline.kernels.gpu.launch import tile_constants

_TINY = tl.constexpr(plain.TINY)
_BETA_1 = tl.constexpr(plain.ADAM_BETA_1)
_BETA_2 = tl.constexpr(plain.ADAM_BETA_2)
_EPSILON = tl.constexpr(plain.ADAM_EPSILON)
_LOG_BETA_1 = tl.constexpr(math.log(plain.ADAM_BETA_1))
_LOG_BETA_2 = tl.constexpr(math.log(plain.ADAM_BETA_2))
_WEIGHTS_PER_PROGRAM = 1024


def adamw(state: plain.AdamState, rate: float | Tensor, weight_decay: float) -> None:
    """torch's fused Adam gives one thread block 65,536 values, which leaves most of a GPU idle on our small models."""
    state.steps.add_(1)
    num_weights = len(state.weights)
    grid = (triton.cdiv(num_weights, _WEIGHTS_PER_PROGRAM),)
    constants = {"SCHEDULED": isinstance(rate, Tensor), "VALUES": _WEIGHTS_PER_PROGRAM}
    adamw_kernel[grid](*state, rate, float(weight_decay), num_weights, **constants)


@triton.jit
def adamw_kernel(
    weights: tl.tensor, gradients: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, steps: tl.tensor,
    rate: tl.tensor, weight_decay: tl.tensor, num_weights: tl.tensor, SCHEDULED: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """If SCHEDULED, `rate` points to the learning rate, so that a CUDA graph sees it change."""
    i = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    step = tl.load(steps)
    step_size = tl.load(rate) if SCHEDULED else rate
    in_bounds = i < num_weights
    gradient = tl.load(gradients + i, mask=in_bounds, other=0.0)
    mean = _BETA_1 * tl.load(exp_avg + i, mask=in_bounds, other=0.0) + (1 - _BETA_1) * gradient
    square = _BETA_2 * tl.load(exp_avg_sq + i, mask=in_bounds, other=0.0) + (1 - _BETA_2) * gradient * gradient
    unbiased_mean = mean / (1 - tl.exp(step * _LOG_BETA_1))
    unbiased_square = square / (1 - tl.exp(step * _LOG_BETA_2))
    decayed = tl.load(weights + i, mask=in_bounds, other=0.0) * (1 - step_size * weight_decay)
    update = step_size * unbiased_mean / (tl.sqrt(unbiased_square) + _EPSILON)
    tl.store(weights + i, decayed - update, mask=in_bounds)
    tl.store(exp_avg + i, mean, mask=in_bounds)
    tl.store(exp_avg_sq + i, square, mask=in_bounds)


def adagrad_rows(table: Tensor, squares: Tensor, reads: plain.SortedReads, gradients: Tensor, rate: float) -> None:
    num_reads = len(reads.rows)
    if num_reads:
        inputs = *reads, gradients.contiguous(), float(rate), num_reads
        adagrad_kernel[(num_reads,)](table, squares, *inputs, **tile_constants(table.shape[1]))


@triton.jit
def adagrad_kernel(
    table: tl.tensor, squares: tl.tensor, rows: tl.tensor, outputs: tl.tensor, coefficients: tl.tensor,
    gradients: tl.tensor, rate: tl.tensor, num_reads: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """There is one program for each read. That of a row's first read handles all its reads, and the others exit."""
    read = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    row = tl.load(rows + read).to(tl.int64)
    if (row >= 0) & (tl.load(rows + read - 1, mask=read > 0, other=-1) != row):
        partial_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        while tl.load(rows + read, mask=read < num_reads, other=-1) == row:
            reads = read + tl.arange(0, ROWS)
            is_same_row = tl.load(rows + reads, mask=reads < num_reads, other=-1) == row
            output_rows = tl.load(outputs + reads, mask=is_same_row, other=0).to(tl.int64)
            cells = output_rows[:, None] * WIDTH + columns[None, :]
            values = tl.load(gradients + cells, mask=is_same_row[:, None] & (columns[None, :] < WIDTH), other=0.0)
            weights = tl.load(coefficients + reads, mask=is_same_row, other=0.0)
            partial_sums += weights[:, None] * values.to(tl.float32)
            read += ROWS
        gradient = tl.sum(partial_sums, 0)
        row_pointers = table + row * WIDTH + columns
        square = tl.load(squares + row) + tl.sum(gradient * gradient, 0) / WIDTH
        old_row = tl.load(row_pointers, mask=columns < WIDTH)
        new_row = old_row - gradient * (rate / tl.sqrt(tl.maximum(square, _TINY)))
        tl.debug_barrier()  # every thread must have read the old values
        tl.store(squares + row, square)
        tl.store(row_pointers, new_row, mask=columns < WIDTH)
