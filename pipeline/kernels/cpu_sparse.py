"""The CPU's kernels for sparse features. `pipeline.runtime.sparse` describes those.

Shapes: N rows, W their width, O the width of a layer's output, T the number of vectors that O values take.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.kernels.simd import add_scaled, load, store, zeros
from pipeline.kernels.threads import as_array, kernel, run
from pipeline.runtime.memory import empty
from pipeline.runtime.sparse import SparseRows

_LANES = 64
_TRANSPOSED_AT_ONCE = 16  # columns of the weight: one cache line of each of its rows


def _arrays(rows: SparseRows) -> tuple[np.ndarray, ...]:
    table = rows.table
    return tuple(map(as_array, (rows.index, rows.coefficients, table.indptr, table.columns, table.values)))


def _values_read(rows: SparseRows) -> int:
    """Estimates how many of the table's values `rows` are made of."""
    return rows.index.numel() * (len(rows.table.values) // max(len(rows.table), 1) + 1)


def densify(rows: SparseRows) -> Tensor:
    out = empty(*rows.shape)
    work = out.numel() + _values_read(rows)
    run(_densify, len(rows), work, out.numpy(), _arrays(rows), as_array(rows.table.background))
    return out


@kernel
def _densify(start: int, stop: int, out: Any, rows: Any, background: Any) -> None:
    index, coefficients, indptr, columns, values = rows
    for i in range(start, stop):
        row, total = out[i], coefficients[i].sum()
        for column in range(len(row)):
            row[column] = total * background[column]
        for j in range(index.shape[1]):
            if coefficients[i, j] != 0:
                for entry in range(indptr[index[i, j]], indptr[index[i, j] + 1]):
                    row[columns[entry]] += coefficients[i, j] * values[entry]


def sparse_linear(rows: SparseRows, weight: Tensor) -> Tensor:
    out: Tensor = _SparseLinear.apply(weight, rows)
    return out


class _SparseLinear(torch.autograd.Function):
    """Each stored value adds one column of the weight to its row of the result, so the weight is transposed first.

    The transposed weight is [T, W + 1, lanes]. Its last row is the product with the background. In the backward pass
    each thread takes whole tiles of the T, so that no two add to one place and the sums repeat.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: SparseRows) -> Tensor:
        ctx.rows = rows
        out_features, width = weight.shape
        padded = _padded(weight.float(), dim=0)
        tiles = empty(len(padded) // _LANES, width + 1, _LANES)
        background = as_array(rows.table.background)
        run(_transpose, len(tiles), 4 * tiles.numel(), tiles.numpy(), as_array(padded), background)
        out = empty(len(rows), len(padded))
        run(_multiply, len(rows), _values_read(rows) * len(padded), out.numpy(), tiles.numpy(), _arrays(rows))
        return out[:, :out_features].contiguous()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        rows: SparseRows = ctx.rows
        padded = _padded(grad_out, dim=1)
        tiles = empty(padded.shape[1] // _LANES, rows.shape[1] + 1, _LANES)
        grad_weight = empty(padded.shape[1], rows.shape[1])
        arrays = grad_weight.numpy(), tiles.numpy(), as_array(padded), _arrays(rows), as_array(rows.table.background)
        run(_weight_gradient, len(tiles), _values_read(rows) * padded.shape[1] + tiles.numel(), *arrays)
        return grad_weight[: grad_out.shape[1]], None


def _padded(matrix: Tensor, dim: int) -> Tensor:
    """Pads one dimension with zeros, to whole vectors."""
    missing = -matrix.shape[dim] % _LANES
    if not missing:
        return matrix
    return F.pad(matrix, (0, missing) if dim else (0, 0, 0, missing))


@kernel
def _transpose(start: int, stop: int, tiles: Any, weight: Any, background: Any) -> None:
    width = weight.shape[1]
    for number in range(start, stop):
        tile, total = tiles[number], zeros(_LANES)
        for first in range(0, width, _TRANSPOSED_AT_ONCE):
            last = min(first + _TRANSPOSED_AT_ONCE, width)
            for lane in range(_LANES):
                source = weight[number * _LANES + lane]
                for column in range(first, last):
                    tile[np.uint64(column), lane] = source[np.uint64(column)]
            for column in range(first, last):
                total = add_scaled(total, background[column], load(tile, column, 0, total))
        store(tile, width, 0, total, 0)


@kernel
def _multiply(start: int, stop: int, out: Any, tiles: Any, rows: Any) -> None:
    index, coefficients, indptr, columns, values = rows
    for number in range(len(tiles)):
        tile = tiles[number]
        for i in range(start, stop):
            total = zeros(_LANES)
            total = add_scaled(total, coefficients[i].sum(), load(tile, len(tile) - 1, 0, total))
            for j in range(index.shape[1]):
                factor = coefficients[i, j]
                if factor != 0:
                    for entry in range(indptr[index[i, j]], indptr[index[i, j] + 1]):
                        at = np.uint64(entry)  # unsigned, so that numba does not test for a negative index
                        total = add_scaled(total, factor * values[at], load(tile, columns[at], 0, total))
            store(out, i, number * _LANES, total, 0)


@kernel
def _weight_gradient(
    start: int, stop: int, grad_weight: Any, tiles: Any, grad_out: Any, rows: Any, background: Any
) -> None:
    index, coefficients, indptr, columns, values = rows
    width = len(background)
    for number in range(start, stop):
        tile, of_background = tiles[number], zeros(_LANES)
        tile[:] = 0
        for i in range(len(index)):
            gradient = load(grad_out, i, number * _LANES, of_background)
            of_background = add_scaled(of_background, coefficients[i].sum(), gradient)
            for j in range(index.shape[1]):
                factor = coefficients[i, j]
                if factor != 0:
                    for entry in range(indptr[index[i, j]], indptr[index[i, j] + 1]):
                        at = np.uint64(entry)
                        before = load(tile, columns[at], 0, gradient)
                        store(tile, columns[at], 0, add_scaled(before, factor * values[at], gradient), 0)
        for first in range(0, width, _TRANSPOSED_AT_ONCE):
            last = min(first + _TRANSPOSED_AT_ONCE, width)
            for column in range(first, last):
                before = load(tile, column, 0, of_background)
                store(tile, column, 0, add_scaled(before, background[column], of_background), 0)
            for lane in range(_LANES):
                target = grad_weight[number * _LANES + lane]
                for column in range(first, last):
                    target[np.uint64(column)] = tile[np.uint64(column), lane]
