"""The Triton kernels that take weighted sums over a sampled block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.kernels import plain
from pipeline.kernels.gpu.launch import MAX_FANOUT, launch_over_rows, row_constants

_TINY = tl.constexpr(plain.TINY)


def coefficients(counts: Tensor, fanout: int, edge_weights: Tensor | None) -> Tensor:
    if fanout > MAX_FANOUT:
        return plain.coefficients(counts, fanout, edge_weights)
    out = counts.new_empty(len(counts), fanout, dtype=torch.float32)
    if edge_weights is not None:
        edge_weights = edge_weights.contiguous()
    is_weighted = edge_weights is not None
    launch_over_rows(coefficients_kernel, out.shape, out, counts.contiguous(), edge_weights, WEIGHTED=is_weighted)
    return out


@triton.jit
def coefficients_kernel(
    out: tl.tensor, counts: tl.tensor, edge_weights: tl.tensor, num_nodes: tl.tensor,
    WEIGHTED: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    slots = tl.arange(0, COLUMNS)[None, :]
    cells = i[:, None] * WIDTH + slots
    is_edge = slots < tl.load(counts + i, mask=i < num_nodes, other=0)[:, None]
    weights = tl.load(edge_weights + cells, mask=is_edge, other=0.0) if WEIGHTED else is_edge.to(tl.float32)
    totals = tl.maximum(tl.sum(weights, 1), _TINY)[:, None]
    tl.store(out + cells, weights / totals, mask=(i[:, None] < num_nodes) & (slots < WIDTH))


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
    if coefficients.shape != index.shape:
        raise ValueError(f"There are {tuple(coefficients.shape)} coefficients for {tuple(index.shape)} rows.")
    num_nodes, fanout = index.shape
    width = table.shape[1]
    if out is None:
        out = torch.empty(num_nodes, width, dtype=torch.float32, device=table.device)
    if not index.numel():
        return out.zero_()
    constants = row_constants(width)
    constants["ROWS"] = min(constants["ROWS"], triton.next_power_of_2(fanout))
    grid = (num_nodes, triton.cdiv(width, constants["COLUMNS"]))
    inputs = table.contiguous(), index.contiguous(), coefficients.contiguous()
    sum_rows_kernel[grid](out, *inputs, STRIDE=out.stride(0), FANOUT=fanout, **constants)
    return out


@triton.jit
def sum_rows_kernel(
    out: tl.tensor, table: tl.tensor, index: tl.tensor, coefficients: tl.tensor,
    STRIDE: tl.constexpr, FANOUT: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first_slot in range(0, FANOUT, ROWS):
        slots = first_slot + tl.arange(0, ROWS)
        weights = tl.load(coefficients + i * FANOUT + slots, mask=slots < FANOUT, other=0.0)[:, None]
        sources = tl.load(index + i * FANOUT + slots, mask=slots < FANOUT, other=0).to(tl.int64)[:, None]
        is_needed = (weights != 0) & (columns[None, :] < WIDTH)
        values = tl.load(table + sources * WIDTH + columns[None, :], mask=is_needed, other=0.0)
        totals += weights * values.to(tl.float32)
    tl.store(out + i * STRIDE + columns, tl.sum(totals, 0), mask=columns < WIDTH)
