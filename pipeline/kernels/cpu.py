"""The kernels of `plain`, compiled by numba for the CPU. They run on as many threads as torch does."""

import functools
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from torch import Tensor

from partitioning.formats.id_hashes import GOLDEN, MIX_1, MIX_2
from pipeline.kernels import plain
from pipeline.kernels.plain import EdgeCursor

mix, coefficients, normalize = plain.mix, plain.coefficients, plain.normalize  # these gain from fusing only on a GPU

_LINE = 64  # bytes in a cache line
_NODES_PER_TASK = 64
# Sources are swept in blocks that stay in the last-level cache, if a node has enough edges into each to pay for it.
_BLOCK_BYTES = 6 << 20
_EDGES_PER_VISIT = 6
# A hub's sum goes through partial sums. Else its terms would become small beside it, and be rounded all one way.
_HUB_DEGREE = 1024

_kernel = numba.njit(cache=True, parallel=True, nogil=True, fastmath={"contract"}, error_model="numpy")
_inline = numba.njit(inline="always")


@intrinsic
def _value(_context: Any, stored: Any) -> Any:
    """Converts a table's entry to float32. numba has no float16, so such entries come as their 16 bits."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if stored == types.float32:
            return arguments[0]
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(stored), generate


@intrinsic
def _prefetch(_context: Any, address: Any) -> Any:
    """Asks the CPU to start loading the cache line at an address."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), int32(0), int32(3), int32(1)])

    return types.void(types.int64), generate


@_inline
def _prefetch_row(table: Any, row: Any) -> None:
    start = np.int64(table.ctypes.data) + row * table.strides[0]
    for offset in range(0, table.strides[0], _LINE):
        _prefetch(start + offset)


@_inline
def _mix(x: Any) -> Any:
    x = x + np.uint64(GOLDEN)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    return x ^ (x >> np.uint64(31))


def _threads() -> int:
    """Gives numba as many threads as torch has, and returns their number."""
    wanted = torch.get_num_threads()
    threads: int = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # the two share OpenMP, and numba's start resets it
        torch.set_num_threads(wanted)
    return threads


def _array(tensor: Tensor) -> np.ndarray:
    """Returns a tensor as the contiguous NumPy array that a kernel takes, with float16 as int16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.float16 else tensor).contiguous().numpy()


def pick(nodes: Tensor, degrees: Tensor, fanout: int, key: Tensor) -> Tensor:
    picks = torch.empty(len(nodes), fanout, dtype=torch.int64)
    _threads()
    _pick(picks.numpy(), _array(nodes), _array(degrees), int(key))
    return picks


sample = functools.partial(plain.sample, pick=pick)


@_kernel
def _pick(picks: Any, nodes: Any, degrees: Any, key: int) -> None:
    fanout = picks.shape[1]
    for i in prange(len(nodes)):
        stream = _mix(np.uint64(nodes[i] ^ key))
        for draw in range(fanout):
            place = draw
            if degrees[i] > fanout:
                last = degrees[i] - fanout + draw
                place = (np.int64(_mix(stream + np.uint64(draw)) >> np.uint64(32)) * (last + 1)) >> 32
                taken = False
                for earlier in range(draw):
                    taken |= picks[i, earlier] == place
                place = last if taken else place
            picks[i, draw] = place


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor) -> Tensor:
    out = torch.empty(len(index), table.shape[1])
    _sum_rows(out.numpy(), _array(table), _array(index), _array(coefficients), _threads())
    return out


@_kernel
def _sum_rows(out: Any, table: Any, index: Any, coefficients: Any, threads: int) -> None:
    count, fanout = index.shape
    rows, factors, ahead = index.reshape(-1), coefficients.reshape(-1), 4
    for thread in prange(threads):
        for i in range(count * thread // threads, count * (thread + 1) // threads):
            total = out[i]
            total[:] = 0
            for place in range(i * fanout, (i + 1) * fanout):
                if place + ahead < len(rows) and factors[place + ahead] != 0:
                    _prefetch_row(table, rows[place + ahead])
                coefficient = factors[place]
                if coefficient != 0:
                    row = table[rows[place]]
                    for column in range(len(total)):
                        total[column] += coefficient * _value(row[column])


def accumulate(out: Tensor, table: Tensor, first: int, edges: EdgeCursor, largest: bool) -> None:
    cursor, indptr, indices, edge_weights = edges
    if not len(out) or not len(table):
        return
    degree = int(indptr[-1] - indptr[0]) / len(out)
    blocks = -(-table.nbytes // _BLOCK_BYTES)
    step = -(-len(table) // blocks) if degree >= _EDGES_PER_VISIT * blocks else len(table)
    arrays = _array(indptr), _array(indices), np.empty(0, np.float32) if edge_weights is None else _array(edge_weights)
    for start in range(0, len(table), step):
        block = _array(table[start : start + step])
        _accumulate(out.numpy(), block, first + start, cursor.numpy(), *arrays, largest, _threads())


@_kernel
def _accumulate(
    out: Any, table: Any, first: int, cursor: Any, indptr: Any, indices: Any, factors: Any, largest: bool, threads: int
) -> None:
    limit = first + len(table)
    for thread in prange(threads):
        partial = np.empty(out.shape[1], np.float32)
        for start in range(thread * _NODES_PER_TASK, len(out), threads * _NODES_PER_TASK):
            for i in range(start, min(start + _NODES_PER_TASK, len(out))):
                if i + 2 < len(out):
                    _prefetch(np.int64(indices.ctypes.data) + 4 * cursor[i + 2])
                    _prefetch(np.int64(indices.ctypes.data) + 4 * cursor[i + 2] + _LINE)
                    _prefetch_row(out, i + 1)
                begin = end = cursor[i]
                while end < indptr[i + 1] and indices[end] < limit:
                    end += 1
                cursor[i] = end
                total = out[i]
                if largest:
                    _fold_max(total, table, first, indices, begin, end)
                elif indptr[i + 1] - indptr[i] <= _HUB_DEGREE:
                    _fold_sum(total, table, first, indices, factors, begin, end)
                else:
                    for piece in range(begin, end, _HUB_DEGREE):
                        partial[:] = 0
                        _fold_sum(partial, table, first, indices, factors, piece, min(piece + _HUB_DEGREE, end))
                        for column in range(len(total)):
                            total[column] += partial[column]


@_inline
def _fold_sum(total: Any, table: Any, first: int, indices: Any, factors: Any, begin: int, end: int) -> None:
    """Adds some edges' rows to `total`, four in each pass.

    They are added in order, so no bit depends on where a block ends.
    """
    wa = wb = wc = wd = np.float32(1)
    edge = begin
    while edge + 4 <= end:
        a, b = table[indices[edge] - first], table[indices[edge + 1] - first]
        c, d = table[indices[edge + 2] - first], table[indices[edge + 3] - first]
        if len(factors):
            wa, wb, wc, wd = factors[edge], factors[edge + 1], factors[edge + 2], factors[edge + 3]
        for column in range(len(total)):
            total[column] = total[column] + wa * a[column] + wb * b[column] + wc * c[column] + wd * d[column]
        edge += 4
    while edge < end:
        a = table[indices[edge] - first]
        if len(factors):
            wa = factors[edge]
        for column in range(len(total)):
            total[column] = total[column] + wa * a[column]
        edge += 1


@_inline
def _fold_max(total: Any, table: Any, first: int, indices: Any, begin: int, end: int) -> None:
    for edge in range(begin, end, 4):
        a, b = table[indices[edge] - first], table[indices[min(edge + 1, end - 1)] - first]
        c, d = table[indices[min(edge + 2, end - 1)] - first], table[indices[min(edge + 3, end - 1)] - first]
        for column in range(len(total)):
            total[column] = max(total[column], max(max(a[column], b[column]), max(c[column], d[column])))
