"""The kernels of `plain`, compiled by numba for the CPU. They run on as many threads as torch does.

Each compiled function takes a range of rows and releases the GIL. Our own threads take such ranges in turn and sleep
when there are none, so a core that another process is using holds nothing up.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from partitioning.formats.id_hashes import GOLDEN, MIX_1, MIX_2
from pipeline.kernels import plain
from pipeline.kernels.plain import EdgeCursor
from pipeline.kernels.simd import add_scaled, lanes_for, load, maximum, prefetch, store, where_positive, zeros

mix, coefficients = plain.mix, plain.coefficients  # these gain from fusing only on a GPU

_LINE = 64  # bytes in a cache line
_VALUES_PER_RANGE = 1 << 19  # the least work that is worth waking a thread for
_RANGES_PER_THREAD = 8
_PREFETCHED_FANOUT = 63  # more rows than this would push each other out of the cache
# Sources are taken in blocks that stay in the last-level cache, if a node has enough edges into each to pay for it.
_BLOCK_BYTES = 6 << 20
_EDGES_PER_VISIT = 6
# A hub's sum goes through partial sums. Else its terms would become small beside it, and be rounded all one way.
_HUB_DEGREE = 1024
_MESSAGE_LANES, _FUSED_INPUTS, _NODES_PER_PART = 32, 128, 256  # with more inputs, a matrix product is faster
_FILTER = 1 << 16  # flags, by the low bits of a node's number, that rule out most nodes at once

_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True)


@functools.cache
def _pool(_process: int, threads: int) -> ThreadPoolExecutor:
    """Returns this process's helper threads. A forked process has none of its parent's."""
    return ThreadPoolExecutor(threads)


def _run(kernel: Callable[..., None], count: int, values: int, *arguments: Any) -> None:
    """Calls `kernel(start, stop, *arguments)` on ranges that cover `count` rows. `values` measures all their work."""
    threads = torch.get_num_threads()
    ranges = max(min(values // _VALUES_PER_RANGE, _RANGES_PER_THREAD * threads), 1)
    numbers = iter(range(ranges))

    def work() -> None:
        for number in numbers:
            kernel(count * number // ranges, count * (number + 1) // ranges, *arguments)

    helpers = [_pool(os.getpid(), threads - 1).submit(work) for _ in range(min(threads, ranges) - 1)]
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def _array(tensor: Tensor) -> np.ndarray:
    """Returns a tensor as the contiguous NumPy array that a kernel takes, with float16 as uint16."""
    array = tensor.detach().contiguous().numpy()
    return array.view(np.uint16) if tensor.dtype == torch.float16 else array


@numba.njit(inline="always")
def _mix(x: Any) -> Any:
    x = x + np.uint64(GOLDEN)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    return x ^ (x >> np.uint64(31))


def pick(nodes: Tensor, degrees: Tensor, fanout: int, key: Tensor) -> Tensor:
    picks = torch.empty(len(nodes), fanout, dtype=torch.int64)
    _run(_pick, len(nodes), picks.numel() * fanout, picks.numpy(), _array(nodes), _array(degrees), int(key))
    return picks


sample = functools.partial(plain.sample, pick=pick)


@_kernel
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
    _run(
        _count_before, len(starts), 64 * len(starts), counts.numpy(), *map(_array, (starts, degrees, edge_times, times))
    )
    return counts


@_kernel
def _count_before(start: int, stop: int, counts: Any, starts: Any, degrees: Any, edge_times: Any, times: Any) -> None:
    for i in range(start, stop):
        counts[i] = np.searchsorted(edge_times[starts[i] : starts[i] + degrees[i]], times[i])


def linked(rows: Tensor, candidates: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out, (ordered, columns) = np.zeros((len(rows), len(candidates)), bool), candidates.sort()
    may_be = np.zeros(_FILTER, bool)
    may_be[ordered.numpy() % _FILTER] = True
    _run(_linked, len(rows), out.size, out, may_be, *map(_array, (rows, ordered, columns, indptr, indices)))
    return torch.from_numpy(out)


@_kernel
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


def adagrad_rows(table: Tensor, squares: Tensor, rows: Tensor, bags: plain.SortedBags, rate: float) -> None:
    arrays = table.numpy(), squares.numpy(), _array(rows), tuple(map(_array, bags))
    _run(_adagrad_rows, len(rows), len(bags.rows) * table.shape[1], *arrays, np.float32(rate))


@numba.njit(cache=True, nogil=True, error_model="numpy", no_cfunc_wrapper=True, fastmath={"reassoc", "contract"})
def _adagrad_rows(start: int, stop: int, table: Any, squares: Any, rows: Any, bags: Any, rate: Any) -> None:
    """Sums a row's gradient and applies it at once, so that the rows' gradients are never written to memory."""
    gradients, index, factors, offsets = bags
    width = table.shape[1]
    total = np.empty(width, np.float32)
    for i in range(start, stop):
        for offset in range(0, width, _LINE // 4):
            prefetch(table, rows[min(i + 2, stop - 1)], offset)
        total[:] = 0
        for j in range(offsets[i], offsets[i + 1]):
            gradient, factor = gradients[index[j]], factors[j]
            for column in range(width):
                total[column] += factor * gradient[column]
        square = np.float32(0)
        for column in range(width):
            square += total[column] * total[column]
        squares[rows[i]] += square / np.float32(width)
        row, step = table[rows[i]], rate / np.sqrt(max(squares[rows[i]], np.float32(plain.TINY)))
        for column in range(width):
            row[column] -= step * total[column]


def normalize(rows: Tensor, relu: bool) -> Tensor:
    out: Tensor = _Normalize.apply(rows, relu)
    return out


class _Normalize(torch.autograd.Function):
    """It needs no kernel of ours. But autograd's own backward pass would go over the rows three times as often."""

    @staticmethod
    def forward(context: Any, rows: Tensor, relu: bool) -> Tensor:
        out = rows.float().relu() if relu else rows.to(torch.float32, copy=True)
        lengths = torch.linalg.vector_norm(out, dim=1, keepdim=True).clamp_(min=plain.SHORTEST)
        context.save_for_backward(out.div_(lengths), lengths)
        context.relu = relu
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        out, lengths = context.saved_tensors
        of_rows = gradient * out  # and all that follows is written into it, since fresh memory is slow
        torch.addcmul(gradient, out, of_rows.sum(1, keepdim=True), value=-1, out=of_rows).div_(lengths)
        if context.relu:
            torch.ops.aten.threshold_backward.grad_input(of_rows, out, 0, grad_input=of_rows)
        return of_rows, None


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor) -> Tensor:
    out, width = torch.empty(len(index), table.shape[1]), table.shape[1]
    arrays = out.numpy(), _array(table), _array(index), _array(coefficients)
    _run(_sum_rows(min(lanes_for(width), 64)), len(index), index.numel() * width, *arrays)
    return out


@functools.cache
def _sum_rows(lanes: int) -> Callable[..., None]:
    """Compiles the kernel for vectors of `lanes` values. A row's last vector overlaps the one before it."""

    @_kernel
    def sum_rows(start: int, stop: int, out: Any, table: Any, index: Any, factors: Any) -> None:
        width, fanout, line = out.shape[1], index.shape[1], _LINE // table.itemsize
        ahead = 1 + 8 // fanout  # the node whose rows are fetched from memory while this one's are added
        for i in range(start, stop):
            later = min(i + ahead, stop - 1)
            for tile in range(0, width, lanes):
                column, total = min(tile, width - lanes), zeros(lanes)
                for j in range(fanout):
                    if fanout <= _PREFETCHED_FANOUT and factors[later, j] != 0:
                        for offset in range(0, lanes, line):
                            prefetch(table, index[later, j], min(tile + offset, width - 1))
                    if factors[i, j] != 0:
                        total = add_scaled(total, factors[i, j], load(table, index[i, j], column, total))
                store(out, i, column, total, 0)

    return sum_rows


def sum_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor) -> Tensor:
    fused = len(weight) == _MESSAGE_LANES and weight.shape[1] <= _FUSED_INPUTS
    out: Tensor = (_SumMessages.apply if fused else plain.sum_messages)(inputs, weight, bias, coefficients)
    return out


class _SumMessages(torch.autograd.Function):
    """A message stays in registers, and the backward pass computes it again, so that none is ever in memory."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor) -> Tensor:
        out, linear_map = torch.empty(len(inputs), len(weight)), torch.cat([weight.T, bias[None]])
        context.arrays = _array(inputs), _array(linear_map), _array(coefficients)
        _run(_sum_messages, len(out), 4 * inputs.numel(), out.numpy(), *context.arrays)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor, None]:
        inputs, linear_map, _ = context.arrays
        parts = torch.zeros(-(-len(inputs) // _NODES_PER_PART), *linear_map.shape)
        _run(_message_gradients, len(parts), 8 * inputs.size, parts.numpy(), _array(gradient), *context.arrays)
        total = parts.sum(0)
        return None, total[:-1].T, total[-1], None


@numba.njit(inline="always")
def _message(inputs: Any, i: int, j: int, linear_map: Any) -> Any:
    total = load(linear_map, inputs.shape[2], 0, zeros(_MESSAGE_LANES))
    for column in range(inputs.shape[2]):
        total = add_scaled(total, inputs[i, j, column], load(linear_map, column, 0, total))
    return total


@_kernel
def _sum_messages(start: int, stop: int, out: Any, inputs: Any, linear_map: Any, factors: Any) -> None:
    for i in range(start, stop):
        total = zeros(_MESSAGE_LANES)
        for j in range(inputs.shape[1]):
            if factors[i, j] != 0:
                total = add_scaled(
                    total, factors[i, j], maximum(_message(inputs, i, j, linear_map), zeros(_MESSAGE_LANES))
                )
        store(out, i, 0, total, 0)


@_kernel
def _message_gradients(
    start: int, stop: int, parts: Any, gradients: Any, inputs: Any, linear_map: Any, factors: Any
) -> None:
    """Each part sums a fixed range of nodes, so that the number of threads changes no bit."""
    width, nothing = inputs.shape[2], zeros(_MESSAGE_LANES)
    for number in range(start, stop):
        part = parts[number]
        for i in range(number * _NODES_PER_PART, min((number + 1) * _NODES_PER_PART, len(inputs))):
            for j in range(inputs.shape[1]):
                if factors[i, j] != 0:
                    gradient = where_positive(_message(inputs, i, j, linear_map), load(gradients, i, 0, nothing))
                    for column in range(width):
                        scale = factors[i, j] * inputs[i, j, column]
                        store(part, column, 0, add_scaled(load(part, column, 0, nothing), scale, gradient), 0)
                    store(part, width, 0, add_scaled(load(part, width, 0, nothing), factors[i, j], gradient), 0)


def max_rows(table: Tensor, index: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.zeros(len(index), table.shape[1])
    argmax = torch.zeros(largest.shape, dtype=torch.int32)
    arrays = largest.numpy(), argmax.numpy(), _array(table), _array(index), _array(counts)
    _run(_max_rows, len(index), index.numel() * table.shape[1], *arrays)
    return largest, argmax


@_kernel
def _max_rows(start: int, stop: int, largest: Any, argmax: Any, table: Any, index: Any, counts: Any) -> None:
    for i in range(start, stop):
        best, whose = largest[i], argmax[i]
        for j in range(counts[i]):
            for offset in range(0, len(best), _LINE // 4):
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
    lists = *map(_array, edges[:3]), nothing if edges.edge_weights is None else _array(edges.edge_weights)
    kernel, work = _accumulate(lanes_for(width), reduction == "max"), num_edges * width * step // len(table)
    for start in range(0, len(table), step):
        rows = table[start : start + step]
        rows, scales = _to_int16(rows) if rounded else (rows, torch.empty(0))
        _run(kernel, len(out), work, out.numpy(), _array(rows), _array(scales), first + start, lists)


def _to_int16(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns int16 rows, and a scale for each. A scale for each column would let one outlier blur all other rows."""
    rounded, scales = torch.empty(rows.shape, dtype=torch.int16), torch.empty(len(rows))
    _run(_round_rows, len(rows), 4 * rows.numel(), rounded.numpy(), scales.numpy(), _array(rows))
    return rounded, scales


@_kernel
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

    @_kernel
    def accumulate(start: int, stop: int, out: Any, table: Any, scales: Any, first: int, lists: Any) -> None:
        cursor, indptr, indices, edge_weights = lists
        width, limit, edge_lines = out.shape[1], first + len(table), indices.reshape(1, -1)
        for i in range(start, stop):
            for line in range(3):
                prefetch(edge_lines, 0, cursor[min(i + 4, stop - 1)] + line * _LINE // 4)
            begin = end = cursor[i]
            while end < indptr[i + 1] and indices[end] < limit:
                end += 1
            cursor[i], is_hub = end, not largest and indptr[i + 1] - indptr[i] > _HUB_DEGREE
            for offset in range(0, width, _LINE // 4):
                prefetch(out, i + 2, offset)
            for piece in range(begin, end, _HUB_DEGREE):
                for tile in range(0, width, lanes):
                    column, total = min(tile, width - lanes), zeros(lanes)
                    total = total if is_hub else load(out, i, column, total)
                    for edge in range(piece, min(piece + _HUB_DEGREE, end)):
                        at = np.uint64(edge)  # unsigned, so that numba does not test for a negative index
                        source = np.uint64(indices[at] - first)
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
