"""Exact top-k by dot product, over one block of sources and candidates at a time, so that memory stays bounded.

Shapes: Q sources, N candidates, D the embeddings' width, K the results of each source.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.nn.linear import linear
from pipeline.runtime.top_k import top_k
from pipeline.stores import release

_BLOCK_SHAPES = {"cpu": (1024, 1 << 16), "cuda": (2048, 1 << 16)}  # sources and candidates


class TopK(NamedTuple):
    """Each source's best candidates, the best first. Where it has too few, the scores are minus infinity."""

    scores: Tensor  # [Q, K]
    candidates: Tensor  # [Q, K]

    @classmethod
    def empty(cls, sources: Tensor, k: int) -> "TopK":
        """Returns the result before any candidate has been seen, on the sources' device."""
        scores = sources.new_full((len(sources), k), -math.inf)
        return cls(scores, sources.new_zeros(len(sources), k, dtype=torch.int64))


def exact_top_k(sources: Tensor, candidates: Tensor, excluded: Tensor, k: int, device: torch.device) -> TopK:
    """Finds the candidates with the largest dot product for each source. All tensors are in host memory.

    Args:
        sources: [Q, D] embeddings.
        candidates: [N, D] embeddings, which may be a mapped file. Each goes to the device once.
        excluded: [pairs, 2] rows of (source, candidate) that must not be returned, sorted by source.
        k: The number of results for each source.
        device: Where the scores are computed.
    """
    sources_per_block, candidates_per_block = _BLOCK_SHAPES[device.type]
    sources = sources.to(device)
    k = min(k, len(candidates))
    best = TopK.empty(sources, k)
    for first_candidate in range(0, len(candidates), candidates_per_block):
        end_candidate = first_candidate + candidates_per_block
        block = candidates[first_candidate:end_candidate].to(device)
        is_in_block = (excluded[:, 1] >= first_candidate) & (excluded[:, 1] < end_candidate)
        excluded_sources, excluded_candidates = excluded[is_in_block].T.contiguous()

        for first_source in range(0, len(sources), sources_per_block):
            rows = slice(first_source, first_source + sources_per_block)
            scores = linear(sources[rows], block, None).nan_to_num_(-math.inf)

            first_pair, end_pair = torch.searchsorted(excluded_sources, torch.tensor([rows.start, rows.stop])).tolist()
            excluded_rows = excluded_sources[first_pair:end_pair] - first_source
            excluded_columns = excluded_candidates[first_pair:end_pair] - first_candidate
            scores[excluded_rows.to(device), excluded_columns.to(device)] = -math.inf

            block_scores, block_columns = top_k(scores, k)
            merged_scores = torch.cat([best.scores[rows], block_scores], 1)
            merged_candidates = torch.cat([best.candidates[rows], block_columns + first_candidate], 1)
            best.scores[rows], winners = merged_scores.topk(k)
            best.candidates[rows] = merged_candidates.gather(1, winners)
        release(candidates[first_candidate:end_candidate])
    return TopK(best.scores.cpu(), best.candidates.cpu())
