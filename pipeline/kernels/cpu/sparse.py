"""The CPU kernels for sparse features. `pipeline.runtime.sparse` describes those, and their *background* row.

Shapes: N rows, W their width, O the width of a layer's output, T the number of SIMD vectors that O values fill.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.kernels.cpu.simd import add_scaled, load, store, zeros
from pipeline.kernels.cpu.threads import FLOATS_PER_CACHE_LINE, as_array, as_arrays, kernel, run
from pipeline.runtime.memory import empty
from pipeline.runtime.sparse import SparseRows

_LANES = 64


def _unpack(rows: SparseRows) -> tuple[np.ndarray, ...]:
    """Returns sparse rows as the tuple that the kernels take."""
    table = rows.table
    return as_arrays(rows.index, rows.coefficients, table.indptr, table.columns, table.values)


def _estimate_nonzeros(rows: SparseRows) -> int:
    """Estimates how many of the table's stored values `rows` are made of."""
    values_per_row = len(rows.table.values) // max(len(rows.table), 1) + 1
    return rows.index.numel() * values_per_row


def densify(rows: SparseRows) -> Tensor:
    out = empty(*rows.shape)
    work = out.numel() + _estimate_nonzeros(rows)
    run(_densify, len(rows), work, out.numpy(), _unpack(rows), as_array(rows.table.background))
    return out


@kernel
def _densify(start: int, stop: int, out: Any, rows: Any, background: Any) -> None:
    index, coefficients, indptr, columns, values = rows
    for i in range(start, stop):
        out_row = out[i]
        coefficient_sum = coefficients[i].sum()
        for column in range(len(out_row)):
            out_row[column] = coefficient_sum * background[column]
        for slot in range(index.shape[1]):
            if coefficients[i, slot] != 0:
                source = index[i, slot]
                for entry in range(indptr[source], indptr[source + 1]):
                    out_row[columns[entry]] += coefficients[i, slot] * values[entry]


def sparse_linear(rows: SparseRows, weight: Tensor) -> Tensor:
    out: Tensor = _SparseLinear.apply(weight, rows)
    return out


class _SparseLinear(torch.autograd.Function):
    """Each stored value adds one column of the weight to its row of the result, so the weight is transposed first.

    The transposed weight is T tiles of [W + 1, lanes]. A tile's last row is its product with the background. In the
    backward pass each thread takes whole tiles, so that no two threads add to one value and results are repeatable.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: SparseRows) -> Tensor:
        ctx.rows = rows
        out_features, in_features = weight.shape
        padded_weight = _pad_to_vectors(weight.float(), dim=0)
        num_tiles = len(padded_weight) // _LANES
        tiles = empty(num_tiles, in_features + 1, _LANES)
        work = 4 * tiles.numel()
        run(_transpose_weight, num_tiles, work, tiles.numpy(), *as_arrays(padded_weight, rows.table.background))

        out = empty(len(rows), len(padded_weight))
        work = _estimate_nonzeros(rows) * len(padded_weight)
        run(_multiply, len(rows), work, out.numpy(), tiles.numpy(), _unpack(rows))
        return out[:, :out_features].contiguous()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        rows: SparseRows = ctx.rows
        in_features = rows.shape[1]
        out_features = grad_out.shape[1]
        padded_grad = _pad_to_vectors(grad_out, dim=1)
        padded_width = padded_grad.shape[1]
        tiles = empty(padded_width // _LANES, in_features + 1, _LANES)
        grad_weight = empty(padded_width, in_features)
        work = _estimate_nonzeros(rows) * padded_width + tiles.numel()
        inputs = as_array(padded_grad), _unpack(rows), as_array(rows.table.background)
        run(_weight_gradient, len(tiles), work, grad_weight.numpy(), tiles.numpy(), *inputs)
        return grad_weight[:out_features], None


def _pad_to_vectors(matrix: Tensor, dim: int) -> Tensor:
    """Pads one dimension with zeros, to a multiple of the vector length."""
    missing = -matrix.shape[dim] % _LANES
    if not missing:
        return matrix
    padding = (0, missing) if dim == 1 else (0, 0, 0, missing)
    return F.pad(matrix, padding)


@kernel
def _transpose_weight(start: int, stop: int, tiles: Any, weight: Any, background: Any) -> None:
    """Reads one cache line of each of the weight's rows at a time."""
    width = weight.shape[1]
    for tile_number in range(start, stop):
        tile = tiles[tile_number]
        background_product = zeros(_LANES)
        for first_column in range(0, width, FLOATS_PER_CACHE_LINE):
            end_column = min(first_column + FLOATS_PER_CACHE_LINE, width)
            for lane in range(_LANES):
                weight_row = weight[tile_number * _LANES + lane]
                for column in range(first_column, end_column):
                    tile[np.uint64(column), lane] = weight_row[np.uint64(column)]
            for column in range(first_column, end_column):
                weights = load(tile, column, 0, background_product)
                background_product = add_scaled(background_product, background[column], weights)
        store(tile, width, 0, background_product, 0)


@kernel
def _multiply(start: int, stop: int, out: Any, tiles: Any, rows: Any) -> None:
    index, coefficients, indptr, columns, values = rows
    for tile_number in range(len(tiles)):
        tile = tiles[tile_number]
        background_row = len(tile) - 1
        for i in range(start, stop):
            total = zeros(_LANES)
            total = add_scaled(total, coefficients[i].sum(), load(tile, background_row, 0, total))
            for slot in range(index.shape[1]):
                coefficient = coefficients[i, slot]
                if coefficient != 0:
                    source = index[i, slot]
                    for signed_entry in range(indptr[source], indptr[source + 1]):
                        entry = np.uint64(signed_entry)  # unsigned, so that numba does not test for a negative index
                        total = add_scaled(total, coefficient * values[entry], load(tile, columns[entry], 0, total))
            store(out, i, tile_number * _LANES, total, 0)


@kernel
def _weight_gradient(
    start: int, stop: int, grad_weight: Any, tiles: Any, grad_out: Any, rows: Any, background: Any
) -> None:
    index, coefficients, indptr, columns, values = rows
    width = len(background)
    for tile_number in range(start, stop):
        tile = tiles[tile_number]
        grad_background = zeros(_LANES)
        tile[:] = 0

        # Each stored value adds to the gradient of its own column.
        for i in range(len(index)):
            gradient = load(grad_out, i, tile_number * _LANES, grad_background)
            grad_background = add_scaled(grad_background, coefficients[i].sum(), gradient)
            for slot in range(index.shape[1]):
                coefficient = coefficients[i, slot]
                if coefficient != 0:
                    source = index[i, slot]
                    for signed_entry in range(indptr[source], indptr[source + 1]):
                        entry = np.uint64(signed_entry)
                        so_far = load(tile, columns[entry], 0, gradient)
                        store(tile, columns[entry], 0, add_scaled(so_far, coefficient * values[entry], gradient), 0)

        # The background adds to every column. Then the tile is transposed back.
        for first_column in range(0, width, FLOATS_PER_CACHE_LINE):
            end_column = min(first_column + FLOATS_PER_CACHE_LINE, width)
            for column in range(first_column, end_column):
                so_far = load(tile, column, 0, grad_background)
                store(tile, column, 0, add_scaled(so_far, background[column], grad_background), 0)
            for lane in range(_LANES):
                grad_row = grad_weight[tile_number * _LANES + lane]
                for column in range(first_column, end_column):
                    grad_row[np.uint64(column)] = tile[np.uint64(column), lane]
