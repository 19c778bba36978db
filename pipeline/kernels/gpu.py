"""The kernels of `plain` in Triton, for CUDA. Offsets are 64-bit, and no sum uses atomics, so results repeat.

A launch costs a GPU more than a small operation does, so the chains of small ones in a step are fused here too.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from partitioning.formats.id_hashes import GOLDEN, MIX_1, MIX_2
from pipeline.kernels import plain
from pipeline.kernels.plain import EdgeCursor

pick, max_rows, sum_messages, own_and_sum = plain.pick, plain.max_rows, plain.sum_messages, plain.own_and_sum
sum_listed_messages = plain.sum_listed_messages
add_rows = plain.add_rows
densify, sparse_linear = plain.densify, plain.sparse_linear  # a GPU multiplies a batch's zeros in no time

EDGES_PER_SEGMENT = 1024  # the most that one program reads, so that a hub holds up no other node
_WIDEST_SAMPLE = 256  # a node's picks stay in registers
_GOLDEN, _MIX_1, _MIX_2 = (tl.constexpr(value) for value in (GOLDEN, MIX_1, MIX_2))
_TINY, _SHORTEST = tl.constexpr(plain.TINY), tl.constexpr(plain.SHORTEST)
_BETA_1, _BETA_2, _EPSILON = (tl.constexpr(value) for value in (plain.BETA_1, plain.BETA_2, plain.EPSILON))
_LOG_BETA_1, _LOG_BETA_2 = tl.constexpr(math.log(plain.BETA_1)), tl.constexpr(math.log(plain.BETA_2))


def tile_constants(width: int) -> dict[str, Any]:
    """Returns the compile-time constants of a kernel whose programs each hold a few whole rows."""
    padded = triton.next_power_of_2(width)
    return {"WIDTH": width, "COLUMNS": padded, "ROWS": min(max(1024 // padded, 1), 128)}


def _over_rows(kernel: Any, shape: Sequence[int], *arguments: Any, **flags: bool) -> None:
    """Launches a kernel that takes `tile_constants` over a matrix of `shape`."""
    count, constants = shape[0], tile_constants(shape[1])
    if count:
        kernel[(triton.cdiv(count, constants["ROWS"]),)](*arguments, count, **flags, **constants)


def row_constants(width: int) -> dict[str, Any]:
    """Returns the compile-time constants of a kernel whose programs each sum up to 128 columns for one node."""
    return {"WIDTH": width, "COLUMNS": min(triton.next_power_of_2(width), 128), "ROWS": 32}


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x + _GOLDEN
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


def mix(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel():
        mix_kernel[(triton.cdiv(x.numel(), 1024),)](out, x.contiguous(), x.numel(), VALUES=1024)
    return out


@triton.jit
def mix_kernel(out: tl.tensor, x: tl.tensor, count: tl.tensor, VALUES: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    mixed = _mix(tl.load(x + i, mask=i < count, other=0).to(tl.uint64, bitcast=True))
    tl.store(out + i, mixed.to(tl.int64, bitcast=True), mask=i < count)


def sample(
    nodes: Tensor, fanout: int, key: Tensor, first: int, indptr: Tensor, indices: Tensor, with_positions: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    if fanout > _WIDEST_SAMPLE:
        return plain.sample(nodes, fanout, key, first, indptr, indices, with_positions)
    index, counts = nodes.new_empty(len(nodes), fanout), nodes.new_empty(len(nodes))
    positions = torch.empty_like(index) if with_positions else None
    arguments = index, counts, positions, nodes.contiguous(), key, first, indptr, indices, len(indices) - 1
    _over_rows(sample_kernel, index.shape, *arguments, POSITIONS=with_positions)
    return index, counts, positions


@triton.jit
def sample_kernel(
    index: tl.tensor, counts: tl.tensor, positions: tl.tensor, nodes: tl.tensor, key: tl.tensor, first: tl.tensor,
    indptr: tl.tensor, indices: tl.tensor, last_edge: tl.tensor, count: tl.tensor,
    POSITIONS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    node = tl.load(nodes + i, mask=i < count, other=0)
    start = tl.load(indptr + (node - first), mask=i < count, other=0)
    degree = tl.load(indptr + (node - first) + 1, mask=i < count, other=0) - start
    stream = _mix((node ^ tl.load(key)).to(tl.uint64, bitcast=True))
    draws = tl.arange(0, COLUMNS)[None, :]
    chosen = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for draw in range(WIDTH):
        last = tl.maximum(degree - WIDTH, 0) + draw
        place = (((_mix(stream) >> 32).to(tl.int64) * (last + 1)) >> 32).to(tl.int32)
        repeats = tl.max((chosen == place[:, None]).to(tl.int32), 1) > 0
        chosen = tl.where(draws == draw, tl.where(repeats, last.to(tl.int32), place)[:, None], chosen)
        stream += 1
    edges = tl.minimum(start[:, None] + tl.where(degree[:, None] > WIDTH, chosen, draws), last_edge)
    places, inside = i[:, None] * WIDTH + draws, (i[:, None] < count) & (draws < WIDTH)
    tl.store(index + places, tl.load(indices + edges, mask=inside, other=0).to(tl.int64), mask=inside)
    tl.store(counts + i, tl.minimum(degree, WIDTH), mask=i < count)
    if POSITIONS:
        tl.store(positions + places, edges, mask=inside)


def count_before(starts: Tensor, degrees: Tensor, edge_times: Tensor, times: Tensor) -> Tensor:
    counts = torch.empty_like(starts)
    if len(starts):
        arguments = counts, starts.contiguous(), degrees.contiguous(), edge_times, times.contiguous(), len(starts)
        count_before_kernel[(triton.cdiv(len(starts), 128),)](*arguments, NODES=128)
    return counts


@triton.jit
def count_before_kernel(
    counts: tl.tensor, starts: tl.tensor, degrees: tl.tensor, edge_times: tl.tensor, times: tl.tensor, count: tl.tensor,
    NODES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    start, time = tl.load(starts + i, mask=i < count, other=0), tl.load(times + i, mask=i < count, other=0.0)
    low, high = start, start + tl.load(degrees + i, mask=i < count, other=0)
    while tl.max(high - low, 0) > 0:
        middle = (low + high) >> 1
        before = (tl.load(edge_times + middle, mask=low < high, other=0.0) < time) & (low < high)
        low, high = tl.where(before, middle + 1, low), tl.where(before, high, middle)
    tl.store(counts + i, low - start, mask=i < count)


def linked(rows: Tensor, candidates: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), len(candidates), dtype=torch.int8)
    if out.numel():
        arguments = out, rows.contiguous(), candidates.contiguous(), indptr, indices, len(candidates)
        linked_kernel[(len(rows), triton.cdiv(len(candidates), 256))](*arguments, COLUMNS=256)
    return out.view(torch.bool)


@triton.jit
def linked_kernel(
    out: tl.tensor, rows: tl.tensor, candidates: tl.tensor, indptr: tl.tensor, indices: tl.tensor, count: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    i, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row, wanted = tl.load(rows + i), tl.load(candidates + columns, mask=columns < count, other=0)
    start = tl.load(indptr + row)
    degree = tl.load(indptr + row + 1) - start
    places, left = start + tl.zeros((COLUMNS,), tl.int64), degree
    while left > 1:  # the last neighbour that is not above the candidate is among the `left` from `places` on
        half = left // 2
        places = tl.where(tl.load(indices + places + half) <= wanted, places + half, places)
        left -= half
    found = tl.load(indices + places, mask=places < start + degree, other=-1) == wanted
    tl.store(out + i * count + columns, found.to(tl.int8), mask=columns < count)


def coefficients(counts: Tensor, fanout: int, edge_weights: Tensor | None) -> Tensor:
    if fanout > _WIDEST_SAMPLE:
        return plain.coefficients(counts, fanout, edge_weights)
    out = counts.new_empty(len(counts), fanout, dtype=torch.float32)
    edge_weights = None if edge_weights is None else edge_weights.contiguous()
    _over_rows(
        coefficients_kernel, out.shape, out, counts.contiguous(), edge_weights, WEIGHTED=edge_weights is not None
    )
    return out


@triton.jit
def coefficients_kernel(
    out: tl.tensor, counts: tl.tensor, edge_weights: tl.tensor, count: tl.tensor,
    WEIGHTED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    places, counted = i[:, None] * WIDTH + columns, columns < tl.load(counts + i, mask=i < count, other=0)[:, None]
    values = tl.load(edge_weights + places, mask=counted, other=0.0) if WEIGHTED else counted.to(tl.float32)
    totals = tl.maximum(tl.sum(values, 1), _TINY)[:, None]
    tl.store(out + places, values / totals, mask=(i[:, None] < count) & (columns < WIDTH))


def normalize(rows: Tensor, relu: bool) -> Tensor:
    out: Tensor = _Normalize.apply(rows.contiguous(), relu)
    return out


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, relu: bool) -> Tensor:
        context.save_for_backward(rows)
        context.relu, out = relu, torch.empty_like(rows, dtype=torch.float32)
        _over_rows(normalize_kernel, rows.shape, out, rows, None, RELU=relu, BACKWARD=False)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (rows,) = context.saved_tensors
        out = torch.empty_like(rows)
        _over_rows(normalize_kernel, rows.shape, out, rows, gradient.contiguous(), RELU=context.relu, BACKWARD=True)
        return out, None


@triton.jit
def normalize_kernel(
    out: tl.tensor, rows: tl.tensor, gradients: tl.tensor, count: tl.tensor,
    RELU: tl.constexpr, BACKWARD: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    places, inside = i[:, None] * WIDTH + columns, (i[:, None] < count) & (columns < WIDTH)
    x = tl.load(rows + places, mask=inside, other=0.0).to(tl.float32)
    if RELU:
        x = tl.where(x < 0, 0.0, x)  # which keeps a NaN, so that it reaches the loss
    lengths = tl.maximum(tl.sqrt(tl.sum(x * x, 1)), _SHORTEST)[:, None]
    result = x / lengths
    if BACKWARD:
        gradient = tl.load(gradients + places, mask=inside, other=0.0)
        result = (gradient - result * tl.sum(gradient * result, 1)[:, None]) / lengths
        if RELU:
            result = tl.where(x > 0, result, 0.0)
    tl.store(out + places, result.to(out.dtype.element_ty), mask=inside)


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
    (count, fanout), constants = index.shape, row_constants(table.shape[1])
    if coefficients.shape != index.shape:
        raise ValueError(f"There are {tuple(coefficients.shape)} coefficients for {tuple(index.shape)} rows.")
    out = torch.empty(count, table.shape[1], dtype=torch.float32, device=table.device) if out is None else out
    constants |= {
        "STRIDE": out.stride(0),
        "FANOUT": fanout,
        "ROWS": min(constants["ROWS"], triton.next_power_of_2(fanout)),
    }
    if count:
        grid = (count, triton.cdiv(table.shape[1], constants["COLUMNS"]))
        sum_rows_kernel[grid](out, table.contiguous(), index.contiguous(), coefficients.contiguous(), **constants)
    return out


@triton.jit
def sum_rows_kernel(
    out: tl.tensor, table: tl.tensor, index: tl.tensor, coefficients: tl.tensor,
    STRIDE: tl.constexpr, FANOUT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, FANOUT, ROWS):
        places = start + tl.arange(0, ROWS)
        coefficient = tl.load(coefficients + i * FANOUT + places, mask=places < FANOUT, other=0.0)[:, None]
        rows = tl.load(index + i * FANOUT + places, mask=places < FANOUT, other=0).to(tl.int64)[:, None]
        wanted = (coefficient != 0) & (columns[None, :] < WIDTH)
        total += coefficient * tl.load(table + rows * WIDTH + columns[None, :], mask=wanted, other=0.0).to(tl.float32)
    tl.store(out + i * STRIDE + columns, tl.sum(total, 0), mask=columns < WIDTH)


def adamw(state: plain.AdamState, rate: float | Tensor, weight_decay: float) -> None:
    """torch's fused Adam gives a thread block to each 65,536 values, which leaves most of a GPU idle on our models."""
    state.steps.add_(1)
    count, constants = len(state.weights), {"SCHEDULED": isinstance(rate, Tensor), "VALUES": 1024}
    adamw_kernel[(triton.cdiv(count, constants["VALUES"]),)](*state, rate, float(weight_decay), count, **constants)


@triton.jit
def adamw_kernel(
    weights: tl.tensor, gradients: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, steps: tl.tensor,
    rate: tl.tensor, decay: tl.tensor, count: tl.tensor, SCHEDULED: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    step, step_size = tl.load(steps), tl.load(rate) if SCHEDULED else rate
    gradient = tl.load(gradients + i, mask=i < count, other=0.0)
    mean = _BETA_1 * tl.load(exp_avg + i, mask=i < count, other=0.0) + (1 - _BETA_1) * gradient
    square = _BETA_2 * tl.load(exp_avg_sq + i, mask=i < count, other=0.0) + (1 - _BETA_2) * gradient * gradient
    unbiased_mean = mean / (1 - tl.exp(step * _LOG_BETA_1))
    unbiased_square = square / (1 - tl.exp(step * _LOG_BETA_2))
    weight = tl.load(weights + i, mask=i < count, other=0.0) * (1 - step_size * decay)
    tl.store(weights + i, weight - step_size * unbiased_mean / (tl.sqrt(unbiased_square) + _EPSILON), mask=i < count)
    tl.store(exp_avg + i, mean, mask=i < count)
    tl.store(exp_avg_sq + i, square, mask=i < count)


def adagrad_rows(table: Tensor, squares: Tensor, reads: plain.SortedReads, gradients: Tensor, rate: float) -> None:
    if count := len(reads.rows):
        arguments = table, squares, *reads, gradients.contiguous(), float(rate), count
        adagrad_kernel[(count,)](*arguments, **tile_constants(table.shape[1]))


@triton.jit
def adagrad_kernel(
    table: tl.tensor, squares: tl.tensor, rows: tl.tensor, outputs: tl.tensor, coefficients: tl.tensor,
    gradients: tl.tensor, rate: tl.tensor, count: tl.tensor,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """There is a program for each read. That of a row's first read takes all of its reads, and the others end."""
    read, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    row = tl.load(rows + read).to(tl.int64)
    if (row >= 0) & (tl.load(rows + read - 1, mask=read > 0, other=-1) != row):
        terms = tl.zeros((ROWS, COLUMNS), tl.float32)
        while tl.load(rows + read, mask=read < count, other=-1) == row:
            reads = read + tl.arange(0, ROWS)
            of_row = tl.load(rows + reads, mask=reads < count, other=-1) == row
            places = tl.load(outputs + reads, mask=of_row, other=0).to(tl.int64)[:, None] * WIDTH + columns[None, :]
            values = tl.load(gradients + places, mask=of_row[:, None] & (columns[None, :] < WIDTH), other=0.0)
            terms += tl.load(coefficients + reads, mask=of_row, other=0.0)[:, None] * values.to(tl.float32)
            read += ROWS
        gradient, place = tl.sum(terms, 0), table + row * WIDTH + columns
        square = tl.load(squares + row) + tl.sum(gradient * gradient, 0) / WIDTH
        moved = tl.load(place, mask=columns < WIDTH) - gradient * (rate / tl.sqrt(tl.maximum(square, _TINY)))
        tl.debug_barrier()  # every thread has read the old values
        tl.store(squares + row, square)
        tl.store(place, moved, mask=columns < WIDTH)


def accumulate(out: Tensor, table: Tensor, first: int, edges: EdgeCursor, reduction: plain.Reduction) -> None:
    ends = edges.cursor.clone()
    begins = plain.advance(ends, edges.indptr, edges.indices, first + len(table))
    nodes = (begins < ends).nonzero().flatten()
    _fold(out, nodes, edges._replace(cursor=begins[nodes]), ends[nodes], table.contiguous(), first, reduction == "max")
    edges.cursor.copy_(ends)


def _fold(
    out: Tensor, targets: Tensor, edges: EdgeCursor, ends: Tensor, table: Tensor, first: int, largest: bool
) -> None:
    """Aggregates the edges from the cursors to `ends` into the rows `targets` of `out`.

    A node's first segment of edges goes straight to `out`. A hub's other segments each make a partial row, and those
    are aggregated in turn.
    """
    if not len(targets):
        return None
    begins, _, indices, edge_weights = edges
    constants = row_constants(out.shape[1]) | {"WEIGHTED": edge_weights is not None, "LARGEST": largest}

    def launch(into: Tensor, rows: Tensor, starts: Tensor, limits: Tensor) -> None:
        grid, stops = (len(rows), triton.cdiv(out.shape[1], constants["COLUMNS"])), starts + EDGES_PER_SEGMENT
        factors = table if edge_weights is None else edge_weights  # a kernel must be given some pointer
        fold_kernel[grid](into, rows, starts, stops.minimum(limits), table, first, indices, factors, **constants)

    hubs = (ends - begins > EDGES_PER_SEGMENT).nonzero().flatten()
    if not len(hubs):
        return launch(out, targets, begins, ends)
    further = (ends - begins - 1)[hubs] // EDGES_PER_SEGMENT
    hub, stops = torch.repeat_interleave(further), further.cumsum(0)
    rows = torch.arange(len(hub), device=out.device)
    starts = begins[hubs][hub] + (1 + rows - (stops - further)[hub]) * EDGES_PER_SEGMENT
    partial, rest = (out.new_full((len(each), out.shape[1]), -torch.inf if largest else 0) for each in (rows, hubs))
    launch(partial, rows, starts, ends[hubs][hub])
    _fold(rest, rows[: len(hubs)], EdgeCursor(stops - further, stops, rows.int()), stops, partial, 0, largest)
    launch(out, targets, begins, ends)
    out[targets[hubs]] = (torch.maximum if largest else torch.add)(out[targets[hubs]], rest)
    return None


@triton.jit
def fold_kernel(
    out: tl.tensor, targets: tl.tensor, begins: tl.tensor, ends: tl.tensor,
    table: tl.tensor, first: tl.tensor, indices: tl.tensor, edge_weights: tl.tensor,
    WEIGHTED: tl.constexpr, LARGEST: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    segment, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(begins + segment), tl.load(ends + segment)
    nothing: tl.constexpr = -float("inf") if LARGEST else 0.0
    total = tl.full((ROWS, COLUMNS), nothing, tl.float32)
    while start < end:
        edges = start + tl.arange(0, ROWS)
        rows = tl.load(indices + edges, mask=edges < end, other=0).to(tl.int64)[:, None] - first
        wanted = (edges[:, None] < end) & (columns[None, :] < WIDTH)
        values = tl.load(table + rows * WIDTH + columns[None, :], mask=wanted, other=nothing)
        if WEIGHTED:
            values *= tl.load(edge_weights + edges, mask=edges < end, other=0.0)[:, None]
        total = tl.maximum(total, values) if LARGEST else total + values
        start += ROWS
    place = out + tl.load(targets + segment) * WIDTH + columns
    before = tl.load(place, mask=columns < WIDTH)
    tl.store(
        place, tl.maximum(before, tl.max(total, 0)) if LARGEST else before + tl.sum(total, 0), mask=columns < WIDTH
    )
