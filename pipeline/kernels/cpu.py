"""The kernels of `plain`, compiled by numba for the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from partitioning.formats.id_hashes import GOLDEN, MIX_1, MIX_2
from pipeline.kernels import cpu_sparse, plain
from pipeline.kernels.plain import EdgeCursor
from pipeline.kernels.simd import add_scaled, lanes_for, load, maximum, prefetch, store, where_positive, zeros
from pipeline.kernels.threads import LINE, as_array, kernel, reordering_kernel, run
from pipeline.runtime.block import Block
from pipeline.runtime.memory import empty

mix, adamw = plain.mix, plain.adamw  # these gain from a kernel only on a GPU
densify, sparse_linear = cpu_sparse.densify, cpu_sparse.sparse_linear

_ROWS_AT_ONCE = 9  # are added while as many are fetched; memory serves a few long streams faster than many short ones
# Sources are taken in blocks that stay in the last-level cache, if a node has enough edges into each to pay for it.
_BLOCK_BYTES = 6 << 20
_EDGES_PER_VISIT = 6
_EDGES_AHEAD = 4  # a source's row is fetched so many edges before it is added
# A hub's sum goes through partial sums. Else its terms would become small beside it, and be rounded all one way.
_HUB_DEGREE = 1024
_MESSAGE_LANES, _FUSED_INPUTS, _NODES_PER_PART = 32, 128, 256  # with more inputs, a matrix product is faster
_FILTER = 1 << 16  # flags, by the low bits of a node's number, that rule out most nodes at once


@numba.njit(inline="always")
def _mix(x: Any) -> Any:
    x = x + np.uint64(GOLDEN)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    return x ^ (x >> np.uint64(31))


def pick(nodes: Tensor, degrees: Tensor, fanout: int, key: Tensor) -> Tensor:
    picks = torch.empty(len(nodes), fanout, dtype=torch.int64)
    run(_pick, len(nodes), picks.numel() * fanout, picks.numpy(), as_array(nodes), as_array(degrees), int(key))
    return picks


sample = functools.partial(plain.sample, pick=pick)


@kernel
def _pick(start: int, stop: int, picks: Any, nodes: Any, degrees: Any, key: int) -> None:
    fanout = picks.shape[1]
    for i in range(start, stop):
        stream = _mix(np.uint64(nodes[i] ^ key))
        for draw in range(fanout):
            position = draw
            if degrees[i] > fanout:
                last = degrees[i] - fanout + draw
                position = (np.int64(_mix(stream + np.uint64(draw)) >> np.uint64(32)) * (last + 1)) >> 32
                taken = False
                for earlier in range(draw):
                    taken |= picks[i, earlier] == position
                position = last if taken else position
            picks[i, draw] = position


def count_before(starts: Tensor, degrees: Tensor, edge_times: Tensor, times: Tensor) -> Tensor:
    counts = torch.empty(len(starts), dtype=torch.int64)
    run(
        _count_before,
        len(starts),
        64 * len(starts),
        counts.numpy(),
        *map(as_array, (starts, degrees, edge_times, times)),
    )
    return counts


@kernel
def _count_before(start: int, stop: int, counts: Any, starts: Any, degrees: Any, edge_times: Any, times: Any) -> None:
    for i in range(start, stop):
        first = starts[i]  # a bisection without branches or slices, since most lists are short
        left = degrees[i]
        while left > 0:
            half = left >> 1
            is_before = edge_times[first + half] < times[i]
            first += (half + 1) * is_before
            left = left - half - 1 if is_before else half
        counts[i] = first - starts[i]


def coefficients(counts: Tensor, fanout: int, edge_weights: Tensor | None) -> Tensor:
    if edge_weights is not None:
        return plain.coefficients(counts, fanout, edge_weights)
    out = torch.empty(len(counts), fanout)
    run(_equal_parts, len(counts), out.numel(), out.numpy(), as_array(counts))
    return out


@kernel
def _equal_parts(start: int, stop: int, out: Any, counts: Any) -> None:
    for i in range(start, stop):
        part = np.float32(1) / np.float32(max(counts[i], 1))
        for place in range(out.shape[1]):
            out[i, place] = part if place < counts[i] else np.float32(0)


def linked(rows: Tensor, candidates: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out, (ordered, columns) = np.zeros((len(rows), len(candidates)), bool), candidates.sort()
    may_be = np.zeros(_FILTER, bool)
    may_be[ordered.numpy() % _FILTER] = True
    run(_linked, len(rows), out.size, out, may_be, *map(as_array, (rows, ordered, columns, indptr, indices)))
    return torch.from_numpy(out)


@kernel
def _linked(
    start: int, stop: int, out: Any, may_be: Any, rows: Any, ordered: Any, columns: Any, indptr: Any, indices: Any
) -> None:
    """Looks each neighbour up among the sorted candidates, or for a hub each candidate among the neighbours."""
    for i in range(start, stop):
        neighbours = indices[indptr[rows[i]] : indptr[rows[i] + 1]]
        if len(neighbours) > 16 * len(ordered):
            for at in range(len(ordered)):
                place = np.searchsorted(neighbours, ordered[at])
                out[i, columns[at]] = place < len(neighbours) and neighbours[place] == ordered[at]
            continue
        for node in neighbours:
            if may_be[node & (_FILTER - 1)]:
                at = np.searchsorted(ordered, node)
                while at < len(ordered) and ordered[at] == node:
                    out[i, columns[at]] = True
                    at += 1


def adagrad_rows(table: Tensor, squares: Tensor, reads: plain.SortedReads, gradients: Tensor, rate: float) -> None:
    arrays = table.numpy(), squares.numpy(), tuple(map(as_array, reads)), as_array(gradients)
    run(_adagrad_rows, len(reads.rows), len(reads.rows) * table.shape[1], *arrays, np.float32(rate))


@reordering_kernel
def _adagrad_rows(start: int, stop: int, table: Any, squares: Any, reads: Any, gradients: Any, rate: Any) -> None:
    """Takes the rows whose first read is in the range. A row's gradient is applied at once, and is never in memory."""
    rows, outputs, factors = reads
    width = table.shape[1]
    total = np.empty(width, np.float32)
    for first in range(start, stop):
        number = rows[first]
        if number < 0 or (first > 0 and rows[first - 1] == number):
            continue
        for offset in range(0, width, LINE // 4):
            prefetch(table, number, offset)
            prefetch(table, rows[min(first + 4, stop - 1)], offset)
        total[:] = 0
        read = first
        while read < len(rows) and rows[read] == number:
            gradient, factor = gradients[outputs[read]], factors[read]
            for column in range(width):
                total[column] += factor * gradient[column]
            read += 1
        square = np.float32(0)
        for column in range(width):
            square += total[column] * total[column]
        squares[number] += square / np.float32(width)
        row, step = table[number], rate / np.sqrt(max(squares[number], np.float32(plain.TINY)))
        for column in range(width):
            row[column] -= step * total[column]


def normalize(rows: Tensor, relu: bool) -> Tensor:
    out: Tensor = _Normalize.apply(rows.float(), relu)
    return out


class _Normalize(torch.autograd.Function):
    """ReLU and the normalisation take one pass over the rows each way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, relu: bool) -> Tensor:
        out, lengths = empty(*rows.shape), torch.empty(len(rows))
        run(_normalize, len(rows), 2 * rows.numel(), out.numpy(), lengths.numpy(), as_array(rows), relu)
        ctx.save_for_backward(out, lengths)
        ctx.relu = relu
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        grad_rows = empty(*grad_out.shape)
        arrays = map(as_array, (grad_out, *ctx.saved_tensors))
        run(_normalize_gradient, len(grad_out), 2 * grad_out.numel(), grad_rows.numpy(), *arrays, ctx.relu)
        return grad_rows, None


@reordering_kernel
def _normalize(start: int, stop: int, out: Any, lengths: Any, rows: Any, relu: bool) -> None:
    lowest = np.float32(0 if relu else -np.inf)
    for i in range(start, stop):
        row, result, square = rows[i], out[i], np.float32(0)
        for column in range(len(row)):
            value = lowest if row[column] < lowest else row[column]  # which keeps a NaN, so that it reaches the loss
            result[column] = value
            square += value * value
        length = np.sqrt(square)
        lengths[i] = np.float32(plain.SHORTEST) if length < plain.SHORTEST else length
        scale = np.float32(1) / lengths[i]
        for column in range(len(row)):
            result[column] *= scale


@reordering_kernel
def _normalize_gradient(
    start: int, stop: int, grad_rows: Any, grad_out: Any, out: Any, lengths: Any, relu: bool
) -> None:
    lowest = np.float32(0 if relu else -np.inf)
    for i in range(start, stop):
        result, gradient, unit, along = grad_rows[i], grad_out[i], out[i], np.float32(0)
        for column in range(len(unit)):
            along += gradient[column] * unit[column]
        scale = np.float32(1) / lengths[i]
        for column in range(len(unit)):
            value = (gradient[column] - along * unit[column]) * scale
            result[column] = np.float32(0) if unit[column] <= lowest else value


def own_and_sum(h_src: Tensor, block: Block, coefficients: Tensor, num_own: int) -> tuple[Tensor, Tensor]:
    both: tuple[Tensor, Tensor] = _OwnAndSum.apply(h_src.float(), block.index, coefficients, num_own)
    return both


class _OwnAndSum(torch.autograd.Function):
    """Both gradients go into one matrix, where autograd would fill one for each and add them up."""

    @staticmethod
    def forward(ctx: Any, h_src: Tensor, index: Tensor, coefficients: Tensor, num_own: int) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(index, coefficients)
        ctx.shape = h_src.shape
        own = empty(num_own, h_src.shape[1]).copy_(h_src[:num_own])
        return own, sum_rows(h_src, index, coefficients)

    @staticmethod
    def backward(ctx: Any, grad_own: Tensor, grad_sums: Tensor) -> tuple[Tensor, None, None, None]:
        index, coefficients = ctx.saved_tensors
        grad_src = empty(*ctx.shape)
        work = (len(grad_src) + index.numel()) * grad_src.shape[1]
        arrays = map(as_array, (grad_own, grad_sums, index, coefficients))
        run(_own_and_sum_gradient, len(grad_src), work, grad_src.numpy(), *arrays)
        return grad_src, None, None, None


@kernel
def _own_and_sum_gradient(
    start: int, stop: int, grad_src: Any, grad_own: Any, grad_sums: Any, index: Any, factors: Any
) -> None:
    """Takes a range of the sources, and looks through all edges for theirs. So no two threads add to one row."""
    width = grad_src.shape[1]
    for source in range(start, stop):
        row = grad_src[source]
        if source < len(grad_own):
            for column in range(width):
                row[column] = grad_own[source, column]
        else:
            row[:] = 0
    for i in range(len(index)):
        for j in range(index.shape[1]):
            if start <= index[i, j] < stop and factors[i, j] != 0:
                row, gradient, factor = grad_src[index[i, j]], grad_sums[i], factors[i, j]
                for column in range(width):
                    row[column] += factor * gradient[column]


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
    width = table.shape[1]
    out = empty(len(index), width) if out is None else out
    # A kernel for contiguous rows serves some columns of a matrix too, if it is told of that matrix's whole rows.
    whole_rows = out.as_strided((len(out), max(out.stride(0), width)), out.stride(), 0)
    arrays = whole_rows.numpy(), out.storage_offset(), as_array(table), as_array(index), as_array(coefficients)
    run(_sum_rows(min(lanes_for(width), 64)), len(index), index.numel() * width, *arrays)
    return out


@functools.cache
def _sum_rows(lanes: int) -> Callable[..., None]:
    """Compiles the kernel for vectors of `lanes` values. A row's last vector overlaps the one before it."""

    @kernel
    def sum_rows(start: int, stop: int, out: Any, first: int, table: Any, index: Any, factors: Any) -> None:
        width, fanout, line = table.shape[1], index.shape[1], LINE // table.itemsize
        all_rows, all_factors, last = index.reshape(-1), factors.reshape(-1), stop * fanout - 1
        for i in range(start, stop):
            for group in range(0, fanout, _ROWS_AT_ONCE):
                edges = range(i * fanout + group, i * fanout + min(group + _ROWS_AT_ONCE, fanout))
                for tile in range(0, width, lanes):
                    column, total = min(tile, width - lanes), zeros(lanes)
                    if group:
                        total = load(out, i, first + column, total)
                    for edge in edges:
                        at, later = np.uint64(edge), np.uint64(min(edge + _ROWS_AT_ONCE, last))
                        if all_factors[later] != 0:
                            for offset in range(0, lanes, line):
                                prefetch(table, all_rows[later], tile + offset)
                        if all_factors[at] != 0:
                            total = add_scaled(total, all_factors[at], load(table, all_rows[at], column, total))
                    store(out, i, first + column, total, tile - column if group else 0)

    return sum_rows


def sum_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor) -> Tensor:
    if not _fuses_messages(weight):
        return plain.sum_messages(inputs, weight, bias, coefficients)
    counts = torch.full((len(inputs),), inputs.shape[1])
    return sum_listed_messages(inputs.flatten(0, 1), weight, bias, coefficients.flatten(), counts)


def sum_listed_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor, counts: Tensor) -> Tensor:
    if not _fuses_messages(weight):
        return plain.sum_listed_messages(inputs, weight, bias, coefficients, counts)
    out: Tensor = _SumMessages.apply(inputs, weight, bias, coefficients, counts)
    return out


def _fuses_messages(weight: Tensor) -> bool:
    return len(weight) == _MESSAGE_LANES and weight.shape[1] <= _FUSED_INPUTS


class _SumMessages(torch.autograd.Function):
    """A message stays in registers, and the backward pass computes it again, so that none is ever in memory."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor, counts: Tensor) -> Tensor:
        out = torch.empty(len(counts), len(weight))
        linear_map = torch.cat([weight.T, bias[None]])
        indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
        ctx.arrays = as_array(inputs), as_array(linear_map), as_array(coefficients), as_array(indptr)
        run(_sum_messages, len(out), 4 * inputs.numel(), out.numpy(), *ctx.arrays)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None, None]:
        inputs, linear_map, _, _ = ctx.arrays
        parts = torch.zeros(-(-len(gradient) // _NODES_PER_PART), *linear_map.shape)
        run(_message_gradients, len(parts), 8 * inputs.size, parts.numpy(), as_array(gradient), *ctx.arrays)
        total = parts.sum(0)
        return None, total[:-1].T, total[-1], None, None


@numba.njit(inline="always")
def _message(inputs: Any, edge: int, linear_map: Any) -> Any:
    total = load(linear_map, inputs.shape[1], 0, zeros(_MESSAGE_LANES))
    for column in range(inputs.shape[1]):
        total = add_scaled(total, inputs[edge, column], load(linear_map, column, 0, total))
    return total


@kernel
def _sum_messages(start: int, stop: int, out: Any, inputs: Any, linear_map: Any, factors: Any, indptr: Any) -> None:
    for i in range(start, stop):
        total = zeros(_MESSAGE_LANES)
        for edge in range(indptr[i], indptr[i + 1]):
            if factors[edge] != 0:
                message = maximum(_message(inputs, edge, linear_map), zeros(_MESSAGE_LANES))
                total = add_scaled(total, factors[edge], message)
        store(out, i, 0, total, 0)


@kernel
def _message_gradients(
    start: int, stop: int, parts: Any, gradients: Any, inputs: Any, linear_map: Any, factors: Any, indptr: Any
) -> None:
    """Each part sums a fixed range of nodes, so that the number of threads changes no bit."""
    width, nothing = inputs.shape[1], zeros(_MESSAGE_LANES)
    for number in range(start, stop):
        part = parts[number]
        for i in range(number * _NODES_PER_PART, min((number + 1) * _NODES_PER_PART, len(gradients))):
            for edge in range(indptr[i], indptr[i + 1]):
                if factors[edge] != 0:
                    gradient = where_positive(_message(inputs, edge, linear_map), load(gradients, i, 0, nothing))
                    for column in range(width):
                        scale = factors[edge] * inputs[edge, column]
                        store(part, column, 0, add_scaled(load(part, column, 0, nothing), scale, gradient), 0)
                    store(part, width, 0, add_scaled(load(part, width, 0, nothing), factors[edge], gradient), 0)


def add_rows(out: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    total: Tensor = _AddRows.apply(out, index, rows)
    return total


class _AddRows(torch.autograd.Function):
    """Unlike `index_add_`, it does not keep the added rows for the backward pass."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, index: Tensor, rows: Tensor) -> Tensor:
        run(_add_rows, len(index), rows.numel(), out.detach().numpy(), as_array(index), as_array(rows))
        ctx.mark_dirty(out)
        ctx.save_for_backward(index)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None, Tensor]:
        (index,) = ctx.saved_tensors
        return grad_out, None, torch.index_select(grad_out, 0, index, out=empty(len(index), grad_out.shape[1]))


@kernel
def _add_rows(start: int, stop: int, out: Any, index: Any, rows: Any) -> None:
    for i in range(start, stop):
        total = out[index[i]]
        row = rows[i]
        for column in range(len(row)):
            total[column] += row[column]


def max_rows(table: Tensor, index: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.zeros(len(index), table.shape[1])
    argmax = torch.zeros(largest.shape, dtype=torch.int32)
    arrays = largest.numpy(), argmax.numpy(), as_array(table), as_array(index), as_array(counts)
    run(_max_rows, len(index), index.numel() * table.shape[1], *arrays)
    return largest, argmax


@kernel
def _max_rows(start: int, stop: int, largest: Any, argmax: Any, table: Any, index: Any, counts: Any) -> None:
    for i in range(start, stop):
        best, whose = largest[i], argmax[i]
        for j in range(counts[i]):
            for offset in range(0, len(best), LINE // 4):
                prefetch(table, index[i, j + 1] if j + 1 < counts[i] else index[min(i + 1, stop - 1), 0], offset)
            row, source = table[index[i, j]], np.int32(index[i, j])
            for column in range(len(best)):
                wins = (j == 0) | (row[column] > best[column])
                best[column] = row[column] if wins else best[column]
                whose[column] = source if wins else whose[column]


def accumulate(out: Tensor, table: Tensor, first: int, edges: EdgeCursor, reduction: plain.Reduction) -> None:
    if not len(out) or not len(table):
        return
    width, num_edges, rounded = out.shape[1], int(edges.indptr[-1] - edges.indptr[0]), reduction == "rounded sum"
    blocks = -(-table.nbytes // (1 + rounded) // _BLOCK_BYTES)
    step = -(-len(table) // blocks) if num_edges >= _EDGES_PER_VISIT * blocks * len(out) else len(table)
    nothing = np.empty(0, np.float32)
    lists = *map(as_array, edges[:3]), nothing if edges.edge_weights is None else as_array(edges.edge_weights)
    compiled, work = _accumulate(lanes_for(width), reduction == "max"), num_edges * width * step // len(table)
    for start in range(0, len(table), step):
        rows = table[start : start + step]
        rows, scales = _to_int16(rows) if rounded else (rows, torch.empty(0))
        run(compiled, len(out), work, out.numpy(), as_array(rows), as_array(scales), first + start, lists)


def _to_int16(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int16 rows, and a scale for each. A scale for each column would let one outlier blur all other rows."""
    rounded, scales = torch.empty(rows.shape, dtype=torch.int16), torch.empty(len(rows))
    run(_round_rows, len(rows), 4 * rows.numel(), rounded.numpy(), scales.numpy(), as_array(rows))
    return rounded, scales


@kernel
def _round_rows(start: int, stop: int, rounded: Any, scales: Any, rows: Any) -> None:
    bits = rows.view(np.int32)  # the sizes of floats are ordered as their bits are, with NaN the largest
    for i in range(start, stop):
        largest = np.int32(0)
        for column in range(rows.shape[1]):
            largest = max(largest, np.int32(bits[i, column] & 0x7FFFFFFF))
        scales[i] = max(np.int32(largest).view(np.float32) / np.float32(32767), np.float32(plain.TINY))
        inverse = np.float32(1) / scales[i]
        for column in range(rows.shape[1]):
            rounded[i, column] = np.int32(np.rint(rows[i, column] * inverse))


@functools.cache
def _accumulate(lanes: int, largest: bool) -> Callable[..., None]:
    """Compiles the kernel. It adds a node's edges in order, so that where a block of sources ends changes no bit."""

    @kernel
    def accumulate(start: int, stop: int, out: Any, table: Any, scales: Any, first: int, lists: Any) -> None:
        cursor, indptr, indices, edge_weights = lists
        width, limit, edge_lines = out.shape[1], first + len(table), indices.reshape(1, -1)
        line_values = LINE // table.itemsize
        for i in range(start, stop):
            for line in range(3):
                prefetch(edge_lines, 0, cursor[min(i + 4, stop - 1)] + line * LINE // 4)
            begin = end = cursor[i]
            while end < indptr[i + 1] and indices[end] < limit:
                end += 1
            cursor[i], is_hub = end, not largest and indptr[i + 1] - indptr[i] > _HUB_DEGREE
            for offset in range(0, width, LINE // 4):
                prefetch(out, i + 2, offset)
            for piece in range(begin, end, _HUB_DEGREE):
                for tile in range(0, width, lanes):
                    column, total = min(tile, width - lanes), zeros(lanes)
                    total = total if is_hub else load(out, i, column, total)
                    for edge in range(piece, min(piece + _HUB_DEGREE, end)):
                        at = np.uint64(edge)  # unsigned, so that numba does not test for a negative index
                        source = np.uint64(indices[at] - first)
                        later = indices[np.uint64(min(edge + _EDGES_AHEAD, end - 1))] - first
                        for offset in range(0, lanes, line_values):
                            prefetch(table, later, column + offset)
                        if largest:
                            total = maximum(total, load(table, source, column, total))
                        else:
                            factor = edge_weights[at] if len(edge_weights) else np.float32(1)
                            factor = factor * scales[source] if len(scales) else factor
                            total = add_scaled(total, factor, load(table, source, column, total))
                    if is_hub:
                        total = add_scaled(total, np.float32(1), load(out, i, column, total))
                    store(out, i, column, total, tile - column)

    return accumulate
