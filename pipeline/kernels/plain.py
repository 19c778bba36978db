"""The kernels in plain torch, for any device. They are the definitions that the compiled kernels are tested against.

Many loops here run a fixed number of times, and many shapes are padded. That way the host never waits for a GPU.

Shapes: N nodes, K the fanout, W the width of a row, E edges, H the width of a message.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from pipeline.kernels.plain_products import product_at, top_of_product  # noqa: F401
from pipeline.runtime.block import Block
from pipeline.runtime.hashing import below, mix
from pipeline.runtime.sparse import SparseRows

TINY = torch.finfo(torch.float32).tiny
MIN_NORM = 1e-12  # `normalize` divides a shorter row by this, and not by its norm
ADAM_BETA_1 = 0.9
ADAM_BETA_2 = 0.999
ADAM_EPSILON = 1e-8
_VALUES_PER_CHUNK = 1 << 24


Reduction = Literal["sum", "rounded sum", "max"]
"""A rounded sum may first quantize each row to 16 bits, which halves the bytes read for an edge. Only `cpu` does."""


class EdgeCursor(NamedTuple):
    """The neighbour lists of some nodes in CSC form, and how far `accumulate` has read each list."""

    cursor: Tensor  # [N] positions in `indices`
    indptr: Tensor  # [N + 1]
    indices: Tensor  # [E]
    edge_weights: Tensor | None = None  # [E]


class SortedReads(NamedTuple):
    """The reads of an embedding lookup: `coefficients[j] * table[rows[j]]` was added to the output row `outputs[j]`.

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
    """Returns [N, K] offsets into each node's neighbour list, drawn uniformly without replacement.

    A node with at most K neighbours gets 0, 1, 2 and so on. The others use Floyd's algorithm: draw j takes an offset
    up to `degree - K + j`, or that highest offset itself if the one drawn is already taken.
    """
    draws = torch.arange(fanout, device=nodes.device)
    highest = (degrees[:, None] - fanout).clamp(min=0) + draws
    node_keys = mix(nodes ^ key)
    offsets = below(mix(node_keys[:, None] + draws), highest + 1)
    for draw in range(1, fanout):
        is_taken = (offsets[:, :draw] == offsets[:, draw, None]).any(1)
        offsets[:, draw] = torch.where(is_taken, highest[:, draw], offsets[:, draw])
    return torch.where(degrees[:, None] > fanout, offsets, draws)


def sample(
    nodes: Tensor,
    fanout: int,
    key: Tensor,
    first_node: int,
    indptr: Tensor,
    indices: Tensor,
    with_positions: bool,
    pick: Callable[..., Tensor] = pick,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Samples up to `fanout` neighbours of each node, uniformly and without replacement.

    Args:
        nodes: [N] graph-wide node numbers.
        fanout: K, the most neighbours that a node gets.
        key: The random key, a scalar. A node's sample depends only on the key and the node.
        first_node: The node whose neighbour list comes first in `indptr`.
        indptr: Node `first_node + i` has the neighbours `indices[indptr[i] : indptr[i + 1]]`.
        indices: [E] source nodes. It must not be empty.
        with_positions: Whether to return where the sampled edges are, so that their attributes can be read.
        pick: The function that draws the offsets.

    Returns:
        The neighbours [N, K], how many of each row are not padding [N], and their positions in `indices` or None.
    """
    rows = nodes - first_node if first_node else nodes
    starts = indptr[rows]
    degrees = indptr[1:][rows] - starts
    positions = starts[:, None] + pick(nodes, degrees, fanout, key)
    positions.clamp_(max=len(indices) - 1)  # padding may point past the end
    neighbours = indices.take(positions).long()
    counts = degrees.clamp(max=fanout)
    return neighbours, counts, positions if with_positions else None


def _lower_bound(values: Tensor, low: Tensor, high: Tensor, targets: Tensor | int, steps: int) -> Tensor:
    """Bisects each sorted `values[low:high]`, and returns the position of its first value not below its target."""
    for _ in range(steps):
        middle = (low + high) >> 1
        is_below = (values[middle.clamp(max=len(values) - 1)] < targets) & (low < high)
        low = torch.where(is_below, middle + 1, low)
        high = torch.where(is_below, high, middle)
    return low


def count_before(starts: Tensor, degrees: Tensor, edge_times: Tensor, times: Tensor) -> Tensor:
    """Returns [N]: how many of `edge_times[start : start + degree]`, which are sorted, are before each node's time."""
    steps = len(edge_times).bit_length()
    return _lower_bound(edge_times, starts, starts + degrees, times, steps) - starts


def linked(rows: Tensor, candidates: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    """Returns [N, candidates] booleans: which candidates are in each of the sorted neighbour lists `rows`.

    `indices` must not be empty.
    """
    starts = indptr[rows, None]
    ends = indptr[rows + 1, None]
    positions = _lower_bound(indices, starts, ends, candidates, len(indices).bit_length())
    return (positions < ends) & (indices[positions.clamp(max=len(indices) - 1)] == candidates)


def coefficients(counts: Tensor, fanout: int, edge_weights: Tensor | None) -> Tensor:
    """Returns [N, K] coefficients of a mean: row i has `counts[i]` edge weights, or ones, scaled to sum to one."""
    mask = torch.arange(fanout, device=counts.device) < counts[:, None]
    weights = mask.float() if edge_weights is None else edge_weights * mask
    return weights / weights.sum(1, keepdim=True).clamp(min=TINY)


def normalize(rows: Tensor, relu: bool) -> Tensor:
    """Returns [N, W] in float32: each row, after ReLU if `relu`, scaled to unit L2 norm. It is differentiable."""
    rows = rows.float()
    if relu:
        rows = rows.relu()
    return F.normalize(rows, eps=MIN_NORM)


def sum_rows(table: Tensor, index: Tensor, coefficients: Tensor, out: Tensor | None = None) -> Tensor:
    """Returns [N, W] in float32, like `embedding_bag`: the sum over j of `coefficients[i, j] * table[index[i, j]]`.

    Args:
        table: [rows, W] in float32 or float16.
        index: [N, K] rows of the table.
        coefficients: [N, K], with zero for padding.
        out: Where to write the result. It may be a range of columns of a wider matrix.
    """
    if out is None:
        out = torch.zeros(len(index), table.shape[1], device=table.device)
    else:
        out.zero_()
    for slot in range(index.shape[1]):
        out.addcmul_(table.index_select(0, index[:, slot]).float(), coefficients[:, slot, None])
    return out


def own_and_sum(h_src: Tensor, block: Block, coefficients: Tensor, num_dst: int) -> tuple[Tensor, Tensor]:
    """Returns the destinations' own rows, `h_src[:num_dst]`, and `block.sum` of `h_src`. Both are differentiable."""
    return h_src[:num_dst], block.sum(h_src, coefficients)


def densify(rows: SparseRows) -> Tensor:
    """Returns sparse rows as a dense [N, W] tensor in float32."""
    table = rows.table
    out = rows.coefficients.sum(1, keepdim=True) * table.background
    if not table.longest:
        return out
    offsets = torch.arange(table.longest, device=out.device)
    slots_per_chunk = max(rows.shape[1] // table.longest // 4, 1)  # keeps the temporaries smaller than the result
    index_chunks = rows.index.split(slots_per_chunk, 1)
    coefficient_chunks = rows.coefficients.split(slots_per_chunk, 1)
    for index, weights in zip(index_chunks, coefficient_chunks, strict=True):
        entries = table.indptr[index][:, :, None] + offsets
        is_stored = entries < table.indptr[index + 1][:, :, None]
        entries.clamp_(max=len(table.values) - 1)
        values = table.values[entries] * (weights[:, :, None] * is_stored)
        out.scatter_add_(1, table.columns[entries].flatten(1).long(), values.flatten(1))
    return out


def sparse_linear(rows: SparseRows, weight: Tensor) -> Tensor:
    """Returns `rows @ weight.T`. The weight gets a gradient."""
    return F.linear(densify(rows), weight)


def adamw(state: AdamState, rate: float | Tensor, weight_decay: float) -> None:
    """Takes one step of AdamW with the learning `rate`, and with torch's defaults for all else."""
    # The function and not the class, which imports torch's compiler: two seconds and 140 MB in every worker.
    torch_adamw(
        [state.weights],
        [state.gradient],
        [state.exp_avg],
        [state.exp_avg_sq],
        [],  # only AMSGrad has this state
        [state.steps],
        lr=rate,
        weight_decay=weight_decay,
        beta1=ADAM_BETA_1,
        beta2=ADAM_BETA_2,
        eps=ADAM_EPSILON,
        amsgrad=False,
        maximize=False,
        fused=True,
        capturable=state.weights.is_cuda,
    )


def sum_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor) -> Tensor:
    """Returns [N, H]: the sum over j of `coefficients[i, j] * relu(linear(inputs[i, j]))`.

    `inputs` are [N, K, W] edge features. Only `weight` and `bias` need get gradients.
    """
    return (F.linear(inputs, weight, bias).relu() * coefficients[:, :, None]).sum(1)


def sum_listed_messages(inputs: Tensor, weight: Tensor, bias: Tensor, coefficients: Tensor, counts: Tensor) -> Tensor:
    """Like `sum_messages`, for [E, W] edges without padding. They are sorted by node, and node i has `counts[i]`."""
    return sum_segments(F.linear(inputs, weight, bias).relu() * coefficients[:, None], counts)


def sum_segments(rows: Tensor, counts: Tensor) -> Tensor:
    """Returns [N, W]: the sum of the first `counts[0]` rows, the sum of the next `counts[1]`, and so on."""
    return torch.segment_reduce(rows.float(), "sum", lengths=counts, unsafe=True)


def add_rows(out: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    """Adds `rows` to `out[index]` in place, and returns `out`. No index may repeat. Both matrices get gradients."""
    return out.index_add_(0, index, rows)


def max_rows(table: Tensor, index: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the maximum [N, W] of `table[index[i, : counts[i]]]`, or 0 if that is empty, and its argmax [N, W]."""
    return Block(index, counts).max(table)


def adagrad_rows(table: Tensor, squares: Tensor, reads: SortedReads, gradients: Tensor, rate: float) -> None:
    """Takes one step of row-wise Adagrad on the rows of an embedding table that a lookup has read.

    Args:
        table: [rows, W] the embeddings, updated in place.
        squares: [rows] Adagrad's state, updated in place: each row's mean squared gradient, summed over all steps.
        reads: What the lookup has read.
        gradients: [outputs, W] the gradient of the lookup's output.
        rate: The learning rate.
    """
    # To keep all shapes fixed, every read of a row computes and writes the same new row.
    rows = reads.rows.clamp(min=0).long()
    first_read = torch.searchsorted(rows, rows)
    read_gradients = gradients[reads.outputs] * reads.coefficients[:, None]
    row_gradients = torch.zeros_like(read_gradients).index_add_(0, first_read, read_gradients)[first_read]
    new_squares = squares[rows] + row_gradients.square().mean(1)
    squares[rows] = new_squares
    step_sizes = rate / new_squares.sqrt().clamp(min=TINY**0.5)
    table[rows] -= row_gradients * step_sizes[:, None]


def accumulate(out: Tensor, table: Tensor, first_source: int, edges: EdgeCursor, reduction: Reduction) -> None:
    """Aggregates one range of source nodes into `out`: one piece of a sparse-dense matrix multiplication (SpMM).

    Args:
        out: [N, W] the running aggregates, updated in place.
        table: [sources, W] the rows of the sources from `first_source` on.
        first_source: The node that the table's first row belongs to.
        edges: Node i's edges are read from `cursor[i]` up to its first source that is past the table. The cursor
            moves there, ready for the next range of sources.
        reduction: Whether `out` takes the weighted sum or the maximum.
    """
    cursor, indptr, indices, edge_weights = edges
    starts = advance(cursor, indptr, indices, first_source + len(table))
    cumulative_counts = (cursor - starts).cumsum(0)
    num_edges = int(cumulative_counts[-1]) if len(cumulative_counts) else 0
    edges_per_chunk = max(_VALUES_PER_CHUNK // table.shape[1], 1)
    for first_edge in range(0, num_edges, edges_per_chunk):
        edge_numbers = torch.arange(first_edge, min(first_edge + edges_per_chunk, num_edges), device=out.device)
        dst = torch.searchsorted(cumulative_counts, edge_numbers, right=True)
        positions = edge_numbers + (cursor - cumulative_counts)[dst]
        messages = table.index_select(0, indices[positions] - first_source)
        if reduction == "max":
            out.scatter_reduce_(0, dst[:, None].expand_as(messages), messages, "amax")
            continue
        messages = messages.double()
        if edge_weights is not None:
            messages = messages * edge_weights[positions, None]
        first_dst = int(dst[0])
        num_dst = int(dst[-1]) + 1 - first_dst
        dst_rows = slice(first_dst, first_dst + num_dst)
        out[dst_rows] += messages.new_zeros(num_dst, messages.shape[1]).index_add_(0, dst - first_dst, messages)


def advance(cursor: Tensor, indptr: Tensor, indices: Tensor, limit: int) -> Tensor:
    """Moves each cursor to its node's first source of `limit` or more, and returns where the cursors were."""
    starts = cursor.clone()
    if not len(indices) or not len(cursor):
        return starts
    ends = indptr[1:]
    reaches_end = (indices[(ends - 1).clamp(min=0)] < limit) | (cursor == ends)
    if bool(reaches_end.all()):
        cursor.copy_(ends)
    else:
        steps = int((ends - cursor).max()).bit_length()
        cursor.copy_(_lower_bound(indices, cursor, ends, limit, steps))
    return starts
