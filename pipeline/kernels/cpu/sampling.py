"""The CPU kernels that sample and search neighbour lists."""

import functools
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from partitioning.formats.id_hashes import GOLDEN, MIX_1, MIX_2
from pipeline.kernels import plain
from pipeline.kernels.cpu.threads import as_arrays, kernel, run

_WORK_PER_BISECTION = 64
_FILTER_SIZE = 1 << 16
_HUB_RATIO = 16  # a neighbour list this many times as long as the candidates is bisected, and not scanned


@numba.njit(inline="always")
def _mix(x: Any) -> Any:
    """SplitMix64, as in `pipeline.runtime.hashing.mix`."""
    x = x + np.uint64(GOLDEN)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(MIX_1)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(MIX_2)
    return x ^ (x >> np.uint64(31))


def pick(nodes: Tensor, degrees: Tensor, fanout: int, key: Tensor) -> Tensor:
    offsets = torch.empty(len(nodes), fanout, dtype=torch.int64)
    work = offsets.numel() * fanout
    run(_pick, len(nodes), work, offsets.numpy(), *as_arrays(nodes, degrees), int(key))
    return offsets


sample = functools.partial(plain.sample, pick=pick)


@kernel
def _pick(start: int, stop: int, offsets: Any, nodes: Any, degrees: Any, key: int) -> None:
    fanout = offsets.shape[1]
    for i in range(start, stop):
        node_key = _mix(np.uint64(nodes[i] ^ key))
        for draw in range(fanout):
            offset = draw
            if degrees[i] > fanout:
                highest = degrees[i] - fanout + draw
                random_bits = np.int64(_mix(node_key + np.uint64(draw)) >> np.uint64(32))
                offset = (random_bits * (highest + 1)) >> 32
                is_taken = False
                for earlier in range(draw):
                    is_taken |= offsets[i, earlier] == offset
                offset = highest if is_taken else offset
            offsets[i, draw] = offset


def count_before(starts: Tensor, degrees: Tensor, edge_times: Tensor, times: Tensor) -> Tensor:
    counts = torch.empty(len(starts), dtype=torch.int64)
    work = _WORK_PER_BISECTION * len(starts)
    run(_count_before, len(starts), work, counts.numpy(), *as_arrays(starts, degrees, edge_times, times))
    return counts


@kernel
def _count_before(start: int, stop: int, counts: Any, starts: Any, degrees: Any, edge_times: Any, times: Any) -> None:
    """Bisects without branches or slices, whose overhead would dominate since most lists are short."""
    for i in range(start, stop):
        low = starts[i]
        remaining = degrees[i]
        while remaining > 0:
            half = remaining >> 1
            is_before = edge_times[low + half] < times[i]
            low += (half + 1) * is_before
            remaining = remaining - half - 1 if is_before else half
        counts[i] = low - starts[i]


def linked(rows: Tensor, candidates: Tensor, indptr: Tensor, indices: Tensor) -> Tensor:
    out = np.zeros((len(rows), len(candidates)), bool)
    sorted_candidates, columns = candidates.sort()
    # A flag for each value of a node's low bits, like a Bloom filter. It rules out most neighbours without a search.
    maybe_candidate = np.zeros(_FILTER_SIZE, bool)
    maybe_candidate[sorted_candidates.numpy() % _FILTER_SIZE] = True
    inputs = as_arrays(rows, sorted_candidates, columns, indptr, indices)
    run(_linked, len(rows), out.size, out, maybe_candidate, *inputs)
    return torch.from_numpy(out)


@kernel
def _linked(
    start: int,
    stop: int,
    out: Any,
    maybe_candidate: Any,
    rows: Any,
    candidates: Any,
    columns: Any,
    indptr: Any,
    indices: Any,
) -> None:
    """Looks up each neighbour among the sorted candidates, or for a hub each candidate among the neighbours."""
    for i in range(start, stop):
        neighbours = indices[indptr[rows[i]] : indptr[rows[i] + 1]]
        if len(neighbours) > _HUB_RATIO * len(candidates):
            for j in range(len(candidates)):
                position = np.searchsorted(neighbours, candidates[j])
                out[i, columns[j]] = position < len(neighbours) and neighbours[position] == candidates[j]
            continue
        for neighbour in neighbours:
            if maybe_candidate[neighbour & (_FILTER_SIZE - 1)]:
                j = np.searchsorted(candidates, neighbour)
                while j < len(candidates) and candidates[j] == neighbour:  # a candidate may repeat
                    out[i, columns[j]] = True
                    j += 1
