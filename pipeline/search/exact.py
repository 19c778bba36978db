"""Exact top-k by dot product, over one block of sources and candidates at a time, so that memory stays bounded.

Shapes: Q sources, N candidates, D the embeddings' width, K the results of each source.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.runtime.top_k import top_k
from pipeline.stores import release

_BLOCKS = {"cpu": (256, 1 << 14), "cuda": (2048, 1 << 16)}  # sources and candidates


class TopK(NamedTuple):
    """Each source's best candidates, in falling order. Where it has too few, the scores are minus infinity."""

    scores: Tensor  # [Q, K]
    candidates: Tensor  # [Q, K]


def exact_top_k(sources: Tensor, candidates: Tensor, left_out: Tensor, k: int, device: torch.device) -> TopK:
    """Ranks `candidates` [N, D] for `sources` [Q, D], but for the pairs `left_out`: sorted rows of (source, candidate).

    All tensors are on the host. Each candidate goes to the device once.
    """
    height, width = _BLOCKS[device.type]
    sources, k = sources.to(device), min(k, len(candidates))
    best = TopK(sources.new_full((len(sources), k), -math.inf), sources.new_zeros(len(sources), k, dtype=torch.int64))
    for first in range(0, len(candidates), width):
        block = candidates[first : first + width].to(device)
        row, column = left_out[(left_out[:, 1] >= first) & (left_out[:, 1] < first + width)].T.contiguous()
        for start in range(0, len(sources), height):
            rows, pairs = (
                slice(start, start + height),
                slice(*torch.searchsorted(row, torch.tensor([start, start + height])).tolist()),
            )
            scores = (sources[rows] @ block.T).nan_to_num_(-math.inf)
            scores[(row[pairs] - start).to(device), (column[pairs] - first).to(device)] = -math.inf
            values, columns = top_k(scores, k)
            best.scores[rows], places = torch.cat([best.scores[rows], values], 1).topk(k)
            best.candidates[rows] = torch.cat([best.candidates[rows], columns + first], 1).gather(1, places)
        release(candidates[first : first + width])
    return TopK(best.scores.cpu(), best.candidates.cpu())
