"""The kernels in plain torch, for any device. They are the definitions that the compiled ones are tested against.

Shapes: N nodes, K a fanout, W the width of a row.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from pipeline.runtime.block import Block
from pipeline.runtime.hashing import below, mix
from pipeline.runtime.sparse import SparseRows

TINY = torch.finfo(torch.float32).tiny
SHORTEST = 1e-12  # a row shorter than this is divided by it, and not by its length
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8  # of Adam
_CHUNK_VALUES = 1 << 24


Reduction = Literal["sum", "rounded sum", "max"]
"""A rounded sum may first round each row to 16 bits, which halves the bytes that an edge moves. Only `cpu` does."""


class EdgeCursor(NamedTuple):
    """The neighbour lists of some nodes, and how far `accumulate` has read each of them."""

    cursor: Tensor  # [N] positions in `indices`
    indptr: Tensor
    indices: Tensor
    edge_weights: Tensor | None = None


class SortedReads(NamedTuple):
    """What a lookup has read: `coefficients[j]` times the table's row `rows[j]` went into its result `outputs[j]`.

    `rows` is sorted. A row of -1 is padding, and has the coefficient zero.
    """

    rows: Tensor
    outputs: Tensor
    coefficients: Tensor


class AdamState(NamedTuple):
    """A flat vector of weights, its gradient, Adam's two moments, and the number of steps taken, in float32."""

    weights: Tensor
    gradient: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    steps: Tensor


def pick(nodes: Tensor, degrees: Tensor, fanout: int, key: Tensor) -> Tensor:
    """Returns [N, K] distinct, uniform positions in each node's neighbour list, or 0, 1, 2... if it has no more than K.

    This is Floyd's algorithm: draw j takes a position up to `degree - K + j`, or that last one if its own is taken.
    """
    draws = torch.arange(fanout, device=nodes.device)
    last = (degrees[:, None] - fanout).clamp(min=0) + draws
    picks = below(mix(mix(nodes ^ key)[:, None] + draws), last + 1)
    for draw in range(1, fanout):
        taken = (picks[:, :draw] == picks[:, draw, None]).any(1)
        picks[:, draw] = torch.where(taken, last[:, draw], picks[:, draw])
    return torch.where(degrees[:, None] > fanout, picks, draws)


def sample(
    nodes: Tensor,
    fanout: int,
    key: Tensor,
    first: int,
    indptr: Tensor,
    indices: Tensor,
    with_positions: bool,
    pick: Callable[..., Tensor] = pick,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Samples neighbours. Returns their numbers [N, K], how many of each row count, and perhaps the edges' positions.

    Node `first + i` has the neighbours `indices[indptr[i] : indptr[i + 1]]`, and `indices` must not be empty.
    """
    rows = nodes - first if first else nodes
    starts = indptr[rows]
    degrees = indptr[1:][rows] - starts
    edges = (starts[:, None] + pick(nodes, degrees, fanout, key)).clamp_(max=len(indices) - 1)
    return indices.take(edges).long(), degrees.clamp(max=fanout), edges if with_positions else None


def count_before(starts: Tensor, degrees: Tensor, edge_times: Tensor, times: Tensor) -> Tensor:
    """Returns how many of each node's `degrees` edges from `starts` on are before its time. Theirs must be sorted."""
    low, high = starts, starts + degrees
    for _ in range(len(edge_times).bit_length()):  # a fixed number, so that the host need not wait for a GPU
        middle = (low + high) >> 1
        before = (edge_times[middle.clamp(max=len(edge_times) - 1)] < times) & (low < high)
        low, high = torch.where(before, middle + 1, low), torch.where(before, high, middle)
    return low - starts


def linked(rows: Tensor, candidates: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    """Returns [N, candidates] booleans: which of the candidates are in each of the sorted neighbour lists `rows`.

    `indices` must not be empty.
    """
    low, ends, last = indptr[rows, None], indptr[rows + 1, None], len(indices) - 1
    high = ends
    for _ in range(len(indices).bit_length()):  # a fixed number, so that the host need not wait for a GPU
        middle = (low + high) >> 1
        before = (indices[middle.clamp(max=last)] < candidates) & (low < high)
        low, high = torch.where(before, middle + 1, low), torch.where(before, high, middle)
    return (low < ends) & (indices[low.clamp(max=last)] == candidates)


def coefficients(counts: Tensor, fanout: int, edge_weights: Tensor | None) -> Tensor:
    """Returns [N, K]: the first `counts[i]` edge weights of row i, or ones, scaled to sum to one, and then zeros."""
    mask = torch.arange(fanout, device=counts.device) < counts[:, None]
    masked = mask.float() if edge_weights is None else edge_weights * mask
    return masked / masked.sum(1, keepdim=True).clamp(min=TINY)


def normalize(rows: Tensor, relu: bool) -> Tensor:
    """Returns [N, W] in float32: each row, after ReLU if `relu`, scaled to unit length. It has a gradient."""
    return F.normalize(rows.float().relu() if relu else rows.float(), eps=SHORTEST)


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns [N, W] in float32: the sum over j of `coefficients[i, j] * table[index[i, j]]`.

    The table may be float16. The result is written to `out`, if that is given: some columns of a matrix.
    """
    out = torch.zeros(len(index), table.shape[1], device=table.device) if out is None else out.zero_()
    for column in range(index.shape[1]):
        out.addcmul_(table.index_select(0, index[:, column]).float(), coefficients[:, column, None])
    return out


def own_and_sum(h_src: Tensor, block: Block, coefficients: Tensor, num_own: int) -> tuple[Tensor, Tensor]:
    """Returns the first `num_own` rows of `h_src`, and `block.sum` of it. `h_src` gets the gradient of both."""
    return h_src[:num_own], block.sum(h_src, coefficients)


def densify(rows: SparseRows) -> Tensor:
    """Writes sparse rows out, as [N, W] in float32. All shapes are fixed, so the host need not wait for a GPU."""
    table, width = rows.table, rows.shape[1]
    out = rows.coefficients.sum(1, keepdim=True) * table.background
    if not table.longest:
        return out
    places, at_once = torch.arange(table.longest, device=out.device), max(width // table.longest // 4, 1)
    for index, factors in zip(rows.index.split(at_once, 1), rows.coefficients.split(at_once, 1), strict=True):
        entries = table.indptr[index][:, :, None] + places
        is_stored = entries < table.indptr[index + 1][:, :, None]
        entries = entries.clamp_(max=len(table.values) - 1)
        values = table.values[entries] * (factors[:, :, None] * is_stored)
        out.scatter_add_(1, table.columns[entries].flatten(1).long(), values.flatten(1))
    return out


def sparse_linear(rows: SparseRows, weight: Tensor) -> Tensor:
    """Returns `rows @ weight.T`. The weight gets a gradient."""
    return F.linear(densify(rows), weight)


def adamw(state: AdamState, rate: float | Tensor, weight_decay: float) -> None:
    """Takes a step of AdamW, with torch's defaults for all else."""
    # The function and not the class, which imports torch's compiler: two seconds and 140 MB in every worker.
    options: dict[str, Any] = {"lr": rate, "weight_decay": weight_decay, "capturable": state.weights.is_cuda}
    options |= {"beta1": BETA_1, "beta2": BETA_2, "eps": EPSILON, "amsgrad": False, "maximize": False, "fused": True}
    torch_adamw([state.weights], [state.gradient], [state.exp_avg], [state.exp_avg_sq], [], [state.steps], **options)


def sum_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor) -> Tensor:
    """Returns [N, H]: the sum over j of `coefficients[i, j] * relu(linear(inputs[i, j]))`. The map gets gradients."""
    return (F.linear(inputs, weight, bias).relu() * coefficients[:, :, None]).sum(1)


def sum_listed_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor, counts: Tensor) -> Tensor:
    """Does what `sum_messages` does for edges without padding: node after node, with `counts` [N] for each."""
    return sum_segments(F.linear(inputs, weight, bias).relu() * coefficients[:, None], counts)


def sum_segments(rows: Tensor, counts: Tensor) -> Tensor:
    """Returns [N, W]: the sum of the first `counts[0]` rows, that of the next `counts[1]`, and so on."""
    return torch.segment_reduce(rows.float(), "sum", lengths=counts, unsafe=True)


def add_rows(out: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Adds `rows` to `out[index]`, in place, and returns `out`. No index may repeat. Both matrices get gradients."""
    return out.index_add_(0, index, rows)


def max_rows(table: Tensor, index: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns [N, W] twice: the maximum of `table[index[i, : counts[i]]]`, or 0 if that is empty, and its argmax."""
    return Block(index, counts).max(table)


def adagrad_rows(table: Tensor, squares: Tensor, reads: SortedReads, gradients: Tensor, rate: float) -> None:
    """Takes a step of row-wise Adagrad on the rows of `table` that were read, given the gradients of the results.

    `squares` has one value for each row of the table: the sum, over all steps, of its gradient's mean square. All
    shapes are fixed: each read of a row computes, and writes, the same new row.
    """
    rows = reads.rows.clamp(min=0).long()
    first_read = torch.searchsorted(rows, rows)
    terms = gradients[reads.outputs] * reads.coefficients[:, None]
    totals = torch.zeros_like(terms).index_add_(0, first_read, terms)[first_read]
    new_squares = squares[rows] + totals.square().mean(1)
    squares[rows] = new_squares
    table[rows] -= totals * (rate / new_squares.sqrt().clamp(min=TINY**0.5))[:, None]


def accumulate(out: Tensor, table: Tensor, first: int, edges: EdgeCursor, reduction: Reduction) -> None:
    """Adds one range of source nodes into the aggregates `out`: a sparse-dense matrix product, a piece at a time.

    `table` has the rows of the sources from `first` on. `out[i]` gains the weighted sum, or the maximum,
    over node i's edges from `cursor[i]` up to the first whose source is past the table. The cursor moves there, ready
    for the table of the next sources.
    """
    cursor, indptr, indices, edge_weights = edges
    begin = advance(cursor, indptr, indices, first + len(table))
    ends = (cursor - begin).cumsum(0)
    total, step = int(ends[-1]) if len(ends) else 0, max(_CHUNK_VALUES // table.shape[1], 1)
    for start in range(0, total, step):
        numbers = torch.arange(start, min(start + step, total), device=out.device)
        nodes = torch.searchsorted(ends, numbers, right=True)
        positions = numbers + (cursor - ends)[nodes]
        rows = table.index_select(0, indices[positions] - first)
        if reduction == "max":
            out.scatter_reduce_(0, nodes[:, None].expand_as(rows), rows, "amax")
        else:
            low, high = int(nodes[0]), int(nodes[-1]) + 1
            rows = rows.double() if edge_weights is None else rows.double() * edge_weights[positions, None]
            out[low:high] += rows.new_zeros(high - low, rows.shape[1]).index_add_(0, nodes - low, rows)


def advance(cursor: Tensor, indptr: Tensor, indices: Tensor, limit: int) -> Tensor:
    """Moves each cursor to its node's first source of `limit` or more, by bisection, and returns where they were."""
    begin, high = cursor.clone(), indptr[1:]
    if not len(indices) or not len(cursor):
        return begin
    if bool(((indices[(high - 1).clamp(min=0)] < limit) | (cursor == high)).all()):
        cursor.copy_(high)
        return begin
    for _ in range(int((high - cursor).max()).bit_length()):
        middle = (cursor + high) >> 1
        before = (indices[middle.clamp(max=len(indices) - 1)] < limit) & (cursor < high)
        cursor.copy_(torch.where(before, middle + 1, cursor))
        high = torch.where(before, high, middle)
    return begin
