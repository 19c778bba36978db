"""The CPU kernels that aggregate over a sampled block: weighted sums, maxima, and their gradients."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.kernels import plain
from pipeline.kernels.cpu.simd import add_scaled, lanes_for, load, prefetch, store, zeros
from pipeline.kernels.cpu.threads import CACHE_LINE_BYTES, FLOATS_PER_CACHE_LINE, as_array, as_arrays, kernel, run
from pipeline.runtime.block import Block
from pipeline.runtime.memory import empty

# So many rows are added while the next so many are prefetched. Memory serves a few long streams faster than many short.
_ROWS_PER_GROUP = 9
_MAX_LANES = 64


def coefficients(counts: Tensor, fanout: int, edge_weights: Tensor | None) -> Tensor:
    if edge_weights is not None:
        return plain.coefficients(counts, fanout, edge_weights)
    out = torch.empty(len(counts), fanout)
    run(_uniform_coefficients, len(counts), out.numel(), out.numpy(), as_array(counts))
    return out


@kernel
def _uniform_coefficients(start: int, stop: int, out: Any, counts: Any) -> None:
    for i in range(start, stop):
        share = np.float32(1) / np.float32(max(counts[i], 1))
        for slot in range(out.shape[1]):
            out[i, slot] = share if slot < counts[i] else np.float32(0)


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
    width = table.shape[1]
    if out is None:
        out = empty(len(index), width)
    if not index.numel():  # the kernel writes a row only as it adds to it
        return out.zero_()
    # `out` may be some columns of a wider matrix. The kernel needs a contiguous array, so it gets that whole matrix.
    matrix = out.as_strided((len(out), max(out.stride(0), width)), out.stride(), 0)
    first_column = out.storage_offset()
    compiled = _compile_sum_rows(min(lanes_for(width), _MAX_LANES))
    work = index.numel() * width
    run(compiled, len(index), work, matrix.numpy(), first_column, *as_arrays(table, index, coefficients))
    return out


@functools.cache
def _compile_sum_rows(lanes: int) -> Callable[..., None]:
    """Compiles the kernel for vectors of `lanes` values. A row's last vector overlaps the one before it."""

    @kernel
    def sum_rows(start: int, stop: int, out: Any, first_column: int, table: Any, index: Any, coefficients: Any) -> None:
        width = table.shape[1]
        fanout = index.shape[1]
        values_per_line = CACHE_LINE_BYTES // table.itemsize
        sources = index.reshape(-1)
        weights = coefficients.reshape(-1)
        last_edge = stop * fanout - 1
        for i in range(start, stop):
            for first_slot in range(0, fanout, _ROWS_PER_GROUP):
                edges = range(i * fanout + first_slot, i * fanout + min(first_slot + _ROWS_PER_GROUP, fanout))
                for tile in range(0, width, lanes):
                    column = min(tile, width - lanes)
                    total = zeros(lanes)
                    if first_slot:  # go on from the sum of the earlier groups
                        total = load(out, i, first_column + column, total)
                    for signed_edge in edges:
                        edge = np.uint64(signed_edge)  # unsigned, so that numba does not test for a negative index
                        later_edge = np.uint64(min(signed_edge + _ROWS_PER_GROUP, last_edge))
                        if weights[later_edge] != 0:
                            for offset in range(0, lanes, values_per_line):
                                prefetch(table, sources[later_edge], tile + offset)
                        if weights[edge] != 0:
                            total = add_scaled(total, weights[edge], load(table, sources[edge], column, total))
                    overlap = tile - column if first_slot else 0  # these columns have this group's terms already
                    store(out, i, first_column + column, total, overlap)

    return sum_rows


def own_and_sum(h_src: Tensor, block: Block, coefficients: Tensor, num_dst: int) -> tuple[Tensor, Tensor]:
    outputs: tuple[Tensor, Tensor] = _OwnAndSum.apply(h_src.float(), block.index, coefficients, num_dst)
    return outputs


class _OwnAndSum(torch.autograd.Function):
    """Both gradients go into one matrix, where autograd would fill one matrix for each and add them up."""

    @staticmethod
    def forward(ctx: Any, h_src: Tensor, index: Tensor, coefficients: Tensor, num_dst: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(index, coefficients)
        ctx.src_shape = h_src.shape
        h_dst = empty(num_dst, h_src.shape[1]).copy_(h_src[:num_dst])
        return h_dst, sum_rows(h_src, index, coefficients)

    @staticmethod
    def backward(ctx: Any, grad_dst: Tensor, grad_sums: Tensor) -> tuple[Tensor, None, None, None]:
        index, coefficients = ctx.saved_tensors
        grad_src = empty(*ctx.src_shape)
        work = (len(grad_src) + index.numel()) * grad_src.shape[1]
        inputs = as_arrays(grad_dst, grad_sums, index, coefficients)
        run(_own_and_sum_backward, len(grad_src), work, grad_src.numpy(), *inputs)
        return grad_src, None, None, None


@kernel
def _own_and_sum_backward(
    start: int, stop: int, grad_src: Any, grad_dst: Any, grad_sums: Any, index: Any, coefficients: Any
) -> None:
    """Takes a range of the sources, and scans all edges for theirs. That way no two threads add to the same row."""
    width = grad_src.shape[1]
    for source in range(start, stop):
        grad_row = grad_src[source]
        if source < len(grad_dst):
            for column in range(width):
                grad_row[column] = grad_dst[source, column]
        else:
            grad_row[:] = 0
    for i in range(len(index)):
        for slot in range(index.shape[1]):
            if start <= index[i, slot] < stop and coefficients[i, slot] != 0:
                grad_row = grad_src[index[i, slot]]
                gradient = grad_sums[i]
                coefficient = coefficients[i, slot]
                for column in range(width):
                    grad_row[column] += coefficient * gradient[column]


def add_rows(out: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    total: Tensor = _AddRows.apply(out, index, rows)
    return total


class _AddRows(torch.autograd.Function):
    """Unlike `index_add_`, it does not save the added rows for the backward pass."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        run(_add_rows, len(index), rows.numel(), out.detach().numpy(), *as_arrays(index, rows))
        ctx.mark_dirty(out)
        ctx.save_for_backward(index)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, Tensor]:
        (index,) = ctx.saved_tensors
        grad_rows = torch.index_select(grad_out, 0, index, out=empty(len(index), grad_out.shape[1]))
        return grad_out, None, grad_rows


@kernel
def _add_rows(start: int, stop: int, out: Any, index: Any, rows: Any) -> None:
    for i in range(start, stop):
        total = out[index[i]]
        row = rows[i]
        for column in range(len(row)):
            total[column] += row[column]


def max_rows(table: Tensor, index: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    maxima = torch.zeros(len(index), table.shape[1])
    argmax = torch.zeros(maxima.shape, dtype=torch.int32)
    work = index.numel() * table.shape[1]
    run(_max_rows, len(index), work, maxima.numpy(), argmax.numpy(), *as_arrays(table, index, counts))
    return maxima, argmax


@kernel
def _max_rows(start: int, stop: int, maxima: Any, argmax: Any, table: Any, index: Any, counts: Any) -> None:
    for i in range(start, stop):
        best = maxima[i]
        best_source = argmax[i]
        for slot in range(counts[i]):
            next_source = index[i, slot + 1] if slot + 1 < counts[i] else index[min(i + 1, stop - 1), 0]
            for offset in range(0, len(best), FLOATS_PER_CACHE_LINE):
                prefetch(table, next_source, offset)
            row = table[index[i, slot]]
            source = np.int32(index[i, slot])
            for column in range(len(best)):  # without branches, so that it is vectorised
                wins = (slot == 0) | (row[column] > best[column])
                best[column] = row[column] if wins else best[column]
                best_source[column] = source if wins else best_source[column]
