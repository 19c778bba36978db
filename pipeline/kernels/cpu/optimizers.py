"""The CPU kernel for row-wise Adagrad, which updates the learned id vectors."""

from typing import Any

import numpy as np
from torch import Tensor

from pipeline.kernels.cpu.simd import prefetch
from pipeline.kernels.cpu.threads import FLOATS_PER_CACHE_LINE, as_array, as_arrays, reordering_kernel, run
from pipeline.kernels.plain import TINY, SortedReads

_PREFETCH_DISTANCE = 4  # reads


def adagrad_rows(table: Tensor, squares: Tensor, reads: SortedReads, gradients: Tensor, rate: float) -> None:
    num_reads = len(reads.rows)
    work = num_reads * table.shape[1]
    inputs = as_arrays(*reads), as_array(gradients), np.float32(rate)
    run(_adagrad_rows, num_reads, work, table.numpy(), squares.numpy(), *inputs)


@reordering_kernel
def _adagrad_rows(start: int, stop: int, table: Any, squares: Any, reads: Any, gradients: Any, rate: Any) -> None:
    """Updates the rows whose first read is in the range. Only one row's gradient exists at a time."""
    rows, outputs, coefficients = reads
    width = table.shape[1]
    row_gradient = np.empty(width, np.float32)
    for first_read in range(start, stop):
        row = rows[first_read]
        if row < 0 or (first_read > 0 and rows[first_read - 1] == row):
            continue
        for offset in range(0, width, FLOATS_PER_CACHE_LINE):
            prefetch(table, row, offset)
            prefetch(table, rows[min(first_read + _PREFETCH_DISTANCE, stop - 1)], offset)

        row_gradient[:] = 0
        read = first_read
        while read < len(rows) and rows[read] == row:
            output_gradient = gradients[outputs[read]]
            coefficient = coefficients[read]
            for column in range(width):
                row_gradient[column] += coefficient * output_gradient[column]
            read += 1

        squared_norm = np.float32(0)
        for column in range(width):
            squared_norm += row_gradient[column] * row_gradient[column]
        squares[row] += squared_norm / np.float32(width)

        weights = table[row]
        step_size = rate / np.sqrt(max(squares[row], np.float32(TINY)))
        for column in range(width):
            weights[column] -= step_size * row_gradient[column]
