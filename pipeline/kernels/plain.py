"""The kernels in plain torch, for any device. This is what the compiled ones are tested against.

Shapes: N nodes, K a fanout, W a row's width, E edges.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pipeline.hashing import below
from pipeline.hashing import mix as mix

TINY = torch.finfo(torch.float32).tiny
SHORTEST = 1e-12  # a row shorter than this is divided by it, and not by its length
_CHUNK_VALUES = 1 << 24


def pick(nodes: Tensor, degrees: Tensor, fanout: int, key: Tensor) -> Tensor:
    """[N, K]: distinct, uniform places in each node's neighbour list, or 0, 1, 2... where it has no more than K.

    Floyd's algorithm: draw j takes a place up to `degree - K + j`, or that last place if its own is taken.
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
    weights: Tensor | None,
    pick: Callable[[Tensor, Tensor, int, Tensor], Tensor] = pick,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The sources [N, K] of the edges that `pick` chooses, how many of each row count, and the edges' weights.

    Node `first + i` has the neighbours `indices[indptr[i] : indptr[i + 1]]`, and `indices` is not empty.
    """
    rows = nodes - first if first else nodes
    starts = indptr[rows]
    degrees = indptr[1:][rows] - starts
    edges = (starts[:, None] + pick(nodes, degrees, fanout, key)).clamp_(max=len(indices) - 1)
    return indices.take(edges).long(), degrees.clamp(max=fanout), None if weights is None else weights.take(edges)


def shares(counts: Tensor, fanout: int, weights: Tensor | None) -> Tensor:
    """[N, K]: the first `counts[i]` weights of row i, or ones, scaled to sum to one. The rest of the row is zero."""
    mask = torch.arange(fanout, device=counts.device) < counts[:, None]
    weights = mask.float() if weights is None else weights * mask
    return weights / weights.sum(1, keepdim=True).clamp(min=TINY)


def normalize(rows: Tensor, relu: bool) -> Tensor:
    """[N, W] in float32: each row, after ReLU if `relu`, scaled to unit length. It has a gradient."""
    return F.normalize(rows.float().relu() if relu else rows.float(), eps=SHORTEST)


def sum_rows(table: Tensor, index: Tensor, shares: Tensor) -> Tensor:
    """[N, W] in float32: `sum(shares[i, j] * table[index[i, j]])` over j, from a float32 or float16 table."""
    out = torch.zeros(len(index), table.shape[1], device=table.device)
    for column in range(index.shape[1]):
        out.addcmul_(table.index_select(0, index[:, column]).float(), shares[:, column, None])
    return out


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
    """Folds the rows of the source nodes from `first` on, which `table` holds, into the nodes that they lead to.

    `out[i]` gains the weighted sum, or with `largest` the maximum, over node i's edges from `cursor[i]` up to the first
    whose source is past the table. The cursor moves there, ready for the table of the next sources.
    """
    begin = advance(cursor, indptr, indices, first + len(table))
    ends = (cursor - begin).cumsum(0)
    total, step = int(ends[-1]) if len(ends) else 0, max(_CHUNK_VALUES // table.shape[1], 1)
    for start in range(0, total, step):
        numbers = torch.arange(start, min(start + step, total), device=out.device)
        nodes = torch.searchsorted(ends, numbers, right=True)
        edges = numbers + (cursor - ends)[nodes]
        rows = table.index_select(0, indices[edges] - first)
        if largest:
            out.scatter_reduce_(0, nodes[:, None].expand_as(rows), rows, "amax")
        else:
            low, high = int(nodes[0]), int(nodes[-1]) + 1
            rows = rows.double() if weights is None else rows.double() * weights[edges, None]
            out[low:high] += rows.new_zeros(high - low, rows.shape[1]).index_add_(0, nodes - low, rows)


def advance(cursor: Tensor, indptr: Tensor, indices: Tensor, limit: int) -> Tensor:
    """Moves each cursor to its node's first source of `limit` or more, by bisection. Returns where they were."""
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
