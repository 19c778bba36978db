"""The Triton kernels that hash random keys, and that sample and search neighbour lists."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from partitioning.formats.id_hashes import GOLDEN, MIX_1, MIX_2
from pipeline.kernels import plain
from pipeline.kernels.gpu.launch import MAX_FANOUT, launch_over_rows

_GOLDEN = tl.constexpr(GOLDEN)
_MIX_1 = tl.constexpr(MIX_1)
_MIX_2 = tl.constexpr(MIX_2)
_HASHES_PER_PROGRAM = 1024
_NODES_PER_PROGRAM = 128
_CANDIDATES_PER_PROGRAM = 256


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """SplitMix64, as in `pipeline.runtime.hashing.mix`."""
    x = x + _GOLDEN
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


def mix(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    if x.numel():
        grid = (triton.cdiv(x.numel(), _HASHES_PER_PROGRAM),)
        mix_kernel[grid](out, x.contiguous(), x.numel(), VALUES=_HASHES_PER_PROGRAM)
    return out


@triton.jit
def mix_kernel(out: tl.tensor, x: tl.tensor, count: tl.tensor, VALUES: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * VALUES + tl.arange(0, VALUES)
    in_bounds = i < count
    hashes = _mix(tl.load(x + i, mask=in_bounds, other=0).to(tl.uint64, bitcast=True))
    tl.store(out + i, hashes.to(tl.int64, bitcast=True), mask=in_bounds)


def sample(
    nodes: Tensor, fanout: int, key: Tensor, first_node: int, indptr: Tensor, indices: Tensor, with_positions: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    if fanout > MAX_FANOUT:
        return plain.sample(nodes, fanout, key, first_node, indptr, indices, with_positions)
    neighbours = nodes.new_empty(len(nodes), fanout)
    counts = nodes.new_empty(len(nodes))
    positions = torch.empty_like(neighbours) if with_positions else None
    outputs = neighbours, counts, positions
    inputs = nodes.contiguous(), key, first_node, indptr, indices, len(indices) - 1
    launch_over_rows(sample_kernel, neighbours.shape, *outputs, *inputs, POSITIONS=with_positions)
    return outputs


@triton.jit
def sample_kernel(
    neighbours: tl.tensor, counts: tl.tensor, positions: tl.tensor, nodes: tl.tensor, key: tl.tensor,
    first_node: tl.tensor, indptr: tl.tensor, indices: tl.tensor, last_edge: tl.tensor, num_nodes: tl.tensor,
    POSITIONS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Floyd's algorithm, as in `plain.pick`. WIDTH is the fanout."""
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    is_node = i < num_nodes
    node = tl.load(nodes + i, mask=is_node, other=0)
    start = tl.load(indptr + (node - first_node), mask=is_node, other=0)
    degree = tl.load(indptr + (node - first_node) + 1, mask=is_node, other=0) - start

    draw_key = _mix((node ^ tl.load(key)).to(tl.uint64, bitcast=True))
    slots = tl.arange(0, COLUMNS)[None, :]
    offsets = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for draw in range(WIDTH):
        highest = tl.maximum(degree - WIDTH, 0) + draw
        random_bits = (_mix(draw_key) >> 32).to(tl.int64)
        drawn = ((random_bits * (highest + 1)) >> 32).to(tl.int32)
        is_taken = tl.max((offsets == drawn[:, None]).to(tl.int32), 1) > 0
        offsets = tl.where(slots == draw, tl.where(is_taken, highest.to(tl.int32), drawn)[:, None], offsets)
        draw_key += 1

    edges = tl.minimum(start[:, None] + tl.where(degree[:, None] > WIDTH, offsets, slots), last_edge)
    cells = i[:, None] * WIDTH + slots
    in_bounds = (i[:, None] < num_nodes) & (slots < WIDTH)
    tl.store(neighbours + cells, tl.load(indices + edges, mask=in_bounds, other=0).to(tl.int64), mask=in_bounds)
    tl.store(counts + i, tl.minimum(degree, WIDTH), mask=is_node)
    if POSITIONS:
        tl.store(positions + cells, edges, mask=in_bounds)


def count_before(starts: Tensor, degrees: Tensor, edge_times: Tensor, times: Tensor) -> Tensor:
    counts = torch.empty_like(starts)
    if len(starts):
        grid = (triton.cdiv(len(starts), _NODES_PER_PROGRAM),)
        inputs = starts.contiguous(), degrees.contiguous(), edge_times, times.contiguous(), len(starts)
        count_before_kernel[grid](counts, *inputs, NODES=_NODES_PER_PROGRAM)
    return counts


@triton.jit
def count_before_kernel(
    counts: tl.tensor, starts: tl.tensor, degrees: tl.tensor, edge_times: tl.tensor, times: tl.tensor,
    num_nodes: tl.tensor, NODES: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * NODES + tl.arange(0, NODES)
    is_node = i < num_nodes
    start = tl.load(starts + i, mask=is_node, other=0)
    time = tl.load(times + i, mask=is_node, other=0.0)
    low = start
    high = start + tl.load(degrees + i, mask=is_node, other=0)
    while tl.max(high - low, 0) > 0:
        middle = (low + high) >> 1
        is_searching = low < high
        is_before = (tl.load(edge_times + middle, mask=is_searching, other=0.0) < time) & is_searching
        low = tl.where(is_before, middle + 1, low)
        high = tl.where(is_before, high, middle)
    tl.store(counts + i, low - start, mask=is_node)


def linked(rows: Tensor, candidates: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out = rows.new_empty(len(rows), len(candidates), dtype=torch.int8)
    if out.numel():
        grid = (len(rows), triton.cdiv(len(candidates), _CANDIDATES_PER_PROGRAM))
        inputs = rows.contiguous(), candidates.contiguous(), indptr, indices, len(candidates)
        linked_kernel[grid](out, *inputs, COLUMNS=_CANDIDATES_PER_PROGRAM)
    return out.view(torch.bool)


@triton.jit
def linked_kernel(
    out: tl.tensor, rows: tl.tensor, candidates: tl.tensor, indptr: tl.tensor, indices: tl.tensor,
    num_candidates: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(rows + i)
    is_candidate = columns < num_candidates
    candidate = tl.load(candidates + columns, mask=is_candidate, other=0)
    start = tl.load(indptr + row)
    degree = tl.load(indptr + row + 1) - start

    # The last neighbour that is not above the candidate is always among the `remaining` from `positions` on.
    positions = start + tl.zeros((COLUMNS,), tl.int64)
    remaining = degree
    while remaining > 1:
        half = remaining // 2
        positions = tl.where(tl.load(indices + positions + half) <= candidate, positions + half, positions)
        remaining -= half
    found = tl.load(indices + positions, mask=positions < start + degree, other=-1) == candidate
    tl.store(out + i * num_candidates + columns, found.to(tl.int8), mask=is_candidate)
