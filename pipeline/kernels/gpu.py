"""The kernels of `plain` in Triton, for CUDA. Offsets are 64-bit, and no sum uses atomics, so results repeat."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from partitioning import keys
from pipeline.kernels import plain

EDGES_PER_SEGMENT = 1024  # the most that one program reads, so that a hub holds up no other node
_WIDEST_PICK = 256  # a node's picks stay in registers
_GOLDEN, _MIX_1, _MIX_2 = (tl.constexpr(value) for value in (keys.GOLDEN, keys.MIX_1, keys.MIX_2))


def pick_constants(fanout: int) -> dict[str, Any]:
    padded = triton.next_power_of_2(fanout)
    return {"FANOUT": fanout, "DRAWS": padded, "NODES": min(1024 // padded, 128)}


def row_constants(width: int) -> dict[str, Any]:
    return {"WIDTH": width, "COLUMNS": min(triton.next_power_of_2(width), 128), "ROWS": 32}


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x + _GOLDEN
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


def pick(nodes: Tensor, degrees: Tensor, fanout: int, key: Tensor) -> Tensor:
    if fanout > _WIDEST_PICK or not len(nodes):
        return plain.pick(nodes, degrees, fanout, key)
    picks, constants = nodes.new_empty(len(nodes), fanout), pick_constants(fanout)
    grid = (triton.cdiv(len(nodes), constants["NODES"]),)
    pick_kernel[grid](picks, nodes.contiguous(), degrees.contiguous(), key, len(nodes), **constants)
    return picks


@triton.jit
def pick_kernel(
    picks: tl.tensor, nodes: tl.tensor, degrees: tl.tensor, key: tl.tensor, count: tl.tensor,
    FANOUT: tl.constexpr, DRAWS: tl.constexpr, NODES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    degree = tl.load(degrees + i, mask=i < count, other=0)
    stream = _mix((tl.load(nodes + i, mask=i < count, other=0) ^ tl.load(key)).to(tl.uint64, bitcast=True))
    draws = tl.arange(0, DRAWS)[None, :]
    chosen = tl.full((NODES, DRAWS), -1, tl.int32)
    for draw in range(FANOUT):
        last = tl.maximum(degree - FANOUT, 0) + draw
        place = (((_mix(stream) >> 32).to(tl.int64) * (last + 1)) >> 32).to(tl.int32)
        taken = tl.max((chosen == place[:, None]).to(tl.int32), 1) > 0
        chosen = tl.where(draws == draw, tl.where(taken, last.to(tl.int32), place)[:, None], chosen)
        stream += 1
    chosen = tl.where(degree[:, None] > FANOUT, chosen, draws)
    tl.store(picks + i[:, None] * FANOUT + draws, chosen.to(tl.int64), mask=(i[:, None] < count) & (draws < FANOUT))


def sum_rows(table: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    (count, fanout), constants = index.shape, row_constants(table.shape[1])
    out = torch.empty(count, table.shape[1], dtype=torch.float32, device=table.device)
    constants |= {"FANOUT": fanout, "ROWS": min(constants["ROWS"], triton.next_power_of_2(fanout))}
    if count:
        grid = (count, triton.cdiv(table.shape[1], constants["COLUMNS"]))
        sum_rows_kernel[grid](out, table.contiguous(), index.contiguous(), shares.contiguous(), **constants)
    return out


@triton.jit
def sum_rows_kernel(
    out: tl.tensor, table: tl.tensor, index: tl.tensor, shares: tl.tensor,
    FANOUT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, FANOUT, ROWS):
        places = start + tl.arange(0, ROWS)
        share = tl.load(shares + i * FANOUT + places, mask=places < FANOUT, other=0.0)[:, None]
        rows = tl.load(index + i * FANOUT + places, mask=places < FANOUT, other=0).to(tl.int64)[:, None]
        wanted = (share != 0) & (columns[None, :] < WIDTH)
        total += share * tl.load(table + rows * WIDTH + columns[None, :], mask=wanted, other=0.0).to(tl.float32)
    tl.store(out + i * WIDTH + columns, tl.sum(total, 0), mask=columns < WIDTH)


def accumulate(
    out: Tensor,
    table: Tensor,
    first: int,
    cursor: Tensor,
    indptr: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    largest: bool,
) -> None:
    ends = cursor.clone()
    begins = plain.advance(ends, indptr, indices, first + len(table))
    nodes = (begins < ends).nonzero().flatten()
    _fold(out, nodes, begins[nodes], ends[nodes], table.contiguous(), first, indices, weights, largest)
    cursor.copy_(ends)


def _fold(
    out: Tensor,
    targets: Tensor,
    begins: Tensor,
    ends: Tensor,
    table: Tensor,
    first: int,
    indices: Tensor,
    weights: Tensor | None,
    largest: bool,
) -> None:
    """A node's first segment goes straight to `out`. A hub's others each make a row, and those are folded in turn."""
    if not len(targets):
        return
    constants = row_constants(out.shape[1]) | {"WEIGHTED": weights is not None, "LARGEST": largest}

    def launch(into: Tensor, rows: Tensor, starts: Tensor, limits: Tensor) -> None:
        grid, stops = (len(rows), triton.cdiv(out.shape[1], constants["COLUMNS"])), starts + EDGES_PER_SEGMENT
        shares = table if weights is None else weights
        fold_kernel[grid](into, rows, starts, stops.minimum(limits), table, first, indices, shares, **constants)

    launch(out, targets, begins, ends)
    hubs = (ends - begins > EDGES_PER_SEGMENT).nonzero().flatten()
    if len(hubs):
        further = (ends - begins - 1)[hubs] // EDGES_PER_SEGMENT
        hub, stops = torch.repeat_interleave(further), further.cumsum(0)
        rows = torch.arange(len(hub), device=out.device)
        starts = begins[hubs][hub] + (1 + rows - (stops - further)[hub]) * EDGES_PER_SEGMENT
        partial = out.new_full((len(rows), out.shape[1]), -torch.inf if largest else 0)
        launch(partial, rows, starts, ends[hubs][hub])
        _fold(out, targets[hubs], stops - further, stops, partial, 0, rows.int(), None, largest)


@triton.jit
def fold_kernel(
    out: tl.tensor, targets: tl.tensor, begins: tl.tensor, ends: tl.tensor,
    table: tl.tensor, first: tl.tensor, indices: tl.tensor, weights: tl.tensor,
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
            values *= tl.load(weights + edges, mask=edges < end, other=0.0)[:, None]
        total = tl.maximum(total, values) if LARGEST else total + values
        start += ROWS
    place = out + tl.load(targets + segment) * WIDTH + columns
    before = tl.load(place, mask=columns < WIDTH)
    tl.store(
        place, tl.maximum(before, tl.max(total, 0)) if LARGEST else before + tl.sum(total, 0), mask=columns < WIDTH
    )
