"""The Triton kernel of layer-wise inference: it aggregates over all of each node's neighbours, without sampling."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.kernels import plain
from pipeline.kernels.gpu.launch import row_constants
from pipeline.kernels.plain import EdgeCursor

EDGES_PER_SEGMENT = 1024  # the most that one program reads, so that a hub delays no other node


def accumulate(out: Tensor, table: Tensor, first_source: int, edges: EdgeCursor, reduction: plain.Reduction) -> None:
    ends = edges.cursor.clone()
    begins = plain.advance(ends, edges.indptr, edges.indices, first_source + len(table))
    dst = (begins < ends).nonzero().flatten()
    dst_edges = edges._replace(cursor=begins[dst])
    _fold(out, dst, dst_edges, ends[dst], table.contiguous(), first_source, takes_max=reduction == "max")
    edges.cursor.copy_(ends)


def _fold(
    out: Tensor, dst: Tensor, edges: EdgeCursor, ends: Tensor, table: Tensor, first_source: int, takes_max: bool
) -> None:
    """Aggregates the edges from each cursor up to its end into the rows `dst` of `out`.

    A node's first segment of edges goes straight to `out`. Each further segment of a hub makes a partial row, and a
    recursive call aggregates those.
    """
    if not len(dst):
        return
    begins, _, indices, edge_weights = edges
    width = out.shape[1]
    constants = row_constants(width) | {"WEIGHTED": edge_weights is not None, "LARGEST": takes_max}
    weights = table if edge_weights is None else edge_weights  # a kernel must be given some pointer

    def fold_one_segment(into: Tensor, rows: Tensor, starts: Tensor, limits: Tensor) -> None:
        grid = (len(rows), triton.cdiv(width, constants["COLUMNS"]))
        stops = (starts + EDGES_PER_SEGMENT).minimum(limits)
        fold_kernel[grid](into, rows, starts, stops, table, first_source, indices, weights, **constants)

    hubs = (ends - begins > EDGES_PER_SEGMENT).nonzero().flatten()
    if not len(hubs):
        fold_one_segment(out, dst, begins, ends)
        return

    # The hubs' further segments are numbered consecutively, hub after hub.
    segments_per_hub = (ends - begins - 1)[hubs] // EDGES_PER_SEGMENT
    hub_of_segment = torch.repeat_interleave(segments_per_hub)
    end_segments = segments_per_hub.cumsum(0)
    first_segments = end_segments - segments_per_hub
    segments = torch.arange(len(hub_of_segment), device=out.device)
    number_within_hub = 1 + segments - first_segments[hub_of_segment]
    segment_starts = begins[hubs][hub_of_segment] + number_within_hub * EDGES_PER_SEGMENT

    identity = -torch.inf if takes_max else 0
    segment_rows = out.new_full((len(segments), width), identity)
    hub_rows = out.new_full((len(hubs), width), identity)
    fold_one_segment(segment_rows, segments, segment_starts, ends[hubs][hub_of_segment])
    segments_as_edges = EdgeCursor(first_segments, end_segments, segments.int())
    _fold(hub_rows, segments[: len(hubs)], segments_as_edges, end_segments, segment_rows, 0, takes_max)

    fold_one_segment(out, dst, begins, ends)
    combine = torch.maximum if takes_max else torch.add
    out[dst[hubs]] = combine(out[dst[hubs]], hub_rows)


@triton.jit
def fold_kernel(
    out: tl.tensor, dst: tl.tensor, begins: tl.tensor, ends: tl.tensor,
    table: tl.tensor, first_source: tl.tensor, indices: tl.tensor, edge_weights: tl.tensor,
    WEIGHTED: tl.constexpr, LARGEST: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Aggregates one segment of edges into its row of `out`: by the maximum if LARGEST, and otherwise by the sum."""
    segment = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    start = tl.load(begins + segment)
    end = tl.load(ends + segment)
    identity: tl.constexpr = -float("inf") if LARGEST else 0.0
    totals = tl.full((ROWS, COLUMNS), identity, tl.float32)
    while start < end:
        edges = start + tl.arange(0, ROWS)
        sources = tl.load(indices + edges, mask=edges < end, other=0).to(tl.int64)[:, None] - first_source
        in_bounds = (edges[:, None] < end) & (columns[None, :] < WIDTH)
        values = tl.load(table + sources * WIDTH + columns[None, :], mask=in_bounds, other=identity)
        if WEIGHTED:
            values *= tl.load(edge_weights + edges, mask=edges < end, other=0.0)[:, None]
        totals = tl.maximum(totals, values) if LARGEST else totals + values
        start += ROWS
    out_pointers = out + tl.load(dst + segment) * WIDTH + columns
    so_far = tl.load(out_pointers, mask=columns < WIDTH)
    result = tl.maximum(so_far, tl.max(totals, 0)) if LARGEST else so_far + tl.sum(totals, 0)
    tl.store(out_pointers, result, mask=columns < WIDTH)
