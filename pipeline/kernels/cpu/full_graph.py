"""The CPU kernel of layer-wise inference: it aggregates over all of each node's neighbours, without sampling."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.kernels.cpu.simd import add_scaled, lanes_for, load, maximum, prefetch, store, zeros
from pipeline.kernels.cpu.threads import CACHE_LINE_BYTES, FLOATS_PER_CACHE_LINE, as_array, as_arrays, kernel, run
from pipeline.kernels.plain import TINY, EdgeCursor, Reduction

# The sources are taken in ranges that fit the last-level cache, if a node has enough edges into each to pay for that.
_BYTES_PER_RANGE = 6 << 20
_MIN_EDGES_PER_RANGE = 6
_PREFETCH_DISTANCE = 4  # edges
# A hub's edges go through partial sums. Otherwise its terms would become tiny beside the total, and rounding biased.
_HUB_DEGREE = 1024
_INT16_MAX = 32767
_ALL_BUT_SIGN_BIT = 0x7FFFFFFF


def accumulate(out: Tensor, table: Tensor, first_source: int, edges: EdgeCursor, reduction: Reduction) -> None:
    if not len(out) or not len(table):
        return
    width = out.shape[1]
    num_edges = int(edges.indptr[-1] - edges.indptr[0])
    quantizes = reduction == "rounded sum"

    table_bytes = table.nbytes // 2 if quantizes else table.nbytes
    num_ranges = math.ceil(table_bytes / _BYTES_PER_RANGE)
    if num_edges < _MIN_EDGES_PER_RANGE * num_ranges * len(out):
        num_ranges = 1
    rows_per_range = math.ceil(len(table) / num_ranges)

    # An empty array stands for None, so that one compiled kernel serves both cases.
    absent = torch.empty(0)
    edge_weights = absent if edges.edge_weights is None else edges.edge_weights
    lists = as_arrays(edges.cursor, edges.indptr, edges.indices, edge_weights)
    compiled = _compile_accumulate(lanes_for(width), reduction == "max")
    work = num_edges * width * rows_per_range // len(table)
    for start in range(0, len(table), rows_per_range):
        rows = table[start : start + rows_per_range]
        scales = absent
        if quantizes:
            rows, scales = _quantize(rows)
        run(compiled, len(out), work, out.numpy(), as_array(rows), as_array(scales), first_source + start, lists)


def _quantize(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int16 rows and a scale for each row. With a scale for each column, one outlier would blur all rows."""
    quantized = torch.empty(rows.shape, dtype=torch.int16)
    scales = torch.empty(len(rows))
    work = 4 * rows.numel()
    run(_quantize_rows, len(rows), work, quantized.numpy(), scales.numpy(), as_array(rows))
    return quantized, scales


@kernel
def _quantize_rows(start: int, stop: int, quantized: Any, scales: Any, rows: Any) -> None:
    bits = rows.view(np.int32)  # the magnitudes of floats are ordered as their bits are, with NaN the largest
    for i in range(start, stop):
        largest_bits = np.int32(0)
        for column in range(rows.shape[1]):
            largest_bits = max(largest_bits, np.int32(bits[i, column] & _ALL_BUT_SIGN_BIT))
        largest = np.int32(largest_bits).view(np.float32)
        scales[i] = max(largest / np.float32(_INT16_MAX), np.float32(TINY))
        inverse_scale = np.float32(1) / scales[i]
        for column in range(rows.shape[1]):
            quantized[i, column] = np.int32(np.rint(rows[i, column] * inverse_scale))


@functools.cache
def _compile_accumulate(lanes: int, takes_max: bool) -> Callable[..., None]:
    """Compiles the kernel. It adds a node's edges in order, so the ranges of sources do not change the result."""

    @kernel
    def accumulate(start: int, stop: int, out: Any, table: Any, scales: Any, first_source: int, lists: Any) -> None:
        cursor, indptr, indices, edge_weights = lists
        width = out.shape[1]
        source_limit = first_source + len(table)
        indices_2d = indices.reshape(1, -1)  # `prefetch` takes a matrix
        values_per_line = CACHE_LINE_BYTES // table.itemsize
        for i in range(start, stop):
            for line in range(3):  # the neighbour list of a later node
                prefetch(indices_2d, 0, cursor[min(i + 4, stop - 1)] + line * FLOATS_PER_CACHE_LINE)
            begin = cursor[i]
            end = begin
            while end < indptr[i + 1] and indices[end] < source_limit:
                end += 1
            cursor[i] = end
            is_hub = not takes_max and indptr[i + 1] - indptr[i] > _HUB_DEGREE
            for offset in range(0, width, FLOATS_PER_CACHE_LINE):  # the output row of a later node
                prefetch(out, i + 2, offset)

            for first_edge in range(begin, end, _HUB_DEGREE):
                for tile in range(0, width, lanes):
                    column = min(tile, width - lanes)  # a row's last vector overlaps the one before it
                    total = zeros(lanes)
                    if not is_hub:
                        total = load(out, i, column, total)
                    for signed_edge in range(first_edge, min(first_edge + _HUB_DEGREE, end)):
                        edge = np.uint64(signed_edge)  # unsigned, so that numba does not test for a negative index
                        source = np.uint64(indices[edge] - first_source)
                        later_edge = np.uint64(min(signed_edge + _PREFETCH_DISTANCE, end - 1))
                        later_source = indices[later_edge] - first_source
                        for offset in range(0, lanes, values_per_line):
                            prefetch(table, later_source, column + offset)
                        if takes_max:
                            total = maximum(total, load(table, source, column, total))
                        else:
                            weight = edge_weights[edge] if len(edge_weights) else np.float32(1)
                            weight = weight * scales[source] if len(scales) else weight
                            total = add_scaled(total, weight, load(table, source, column, total))
                    if is_hub:
                        total = add_scaled(total, np.float32(1), load(out, i, column, total))
                    store(out, i, column, total, tile - column)

    return accumulate
