"""Approximate top-k through a faiss inverted-file (IVF) index, which searches only the clusters nearest to a source.

faiss calls the clusters *lists*. To compare sets of (source, candidate) pairs, each pair is packed into one integer.

Shapes: Q sources, N candidates, D the embeddings' width.
"""

import math
from typing import Any

import faiss
import torch
from torch import Tensor

from partitioning.io import log
from pipeline.search.exact import TopK, exact_top_k
from pipeline.stores.worker import HOST

TARGET_RECALL = 0.95
_MIN_CANDIDATES_PER_LIST = 40
_TRAINING_ROWS_PER_LIST = 64
_MAX_FETCHED = 4096  # a source that would need more results, counting its excluded pairs, is searched exactly
_RESULTS_PER_CALL = 1 << 22


class ApproximateIndex:
    """An index of `candidates` [N, D], all in this process's memory."""

    def __init__(self, candidates: Tensor, k: int) -> None:
        num_candidates, dim = candidates.shape
        self._candidates = candidates
        self._k = min(k, num_candidates)

        num_lists = max(min(int(2 * num_candidates**0.5), num_candidates // _MIN_CANDIDATES_PER_LIST), 1)
        faiss.omp_set_num_threads(torch.get_num_threads())
        self._index = faiss.IndexIVFFlat(faiss.IndexFlatIP(dim), dim, num_lists, faiss.METRIC_INNER_PRODUCT)
        self._index.cp.min_points_per_centroid = 1  # or else it prints a warning about a tiny catalogue
        training_stride = max(num_candidates // (num_lists * _TRAINING_ROWS_PER_LIST), 1)
        self._index.train(candidates[::training_stride].nan_to_num().numpy())
        self._index.add(candidates.numpy())

    def tune(self, sources: Tensor, excluded: Tensor) -> dict[str, Any]:
        """Chooses how many lists to search, and returns a report of the recall that this gives.

        Half of a sample of `sources` must reach `TARGET_RECALL`. The reported recall is measured on the other half.
        """
        index = self._index
        exact = exact_top_k(sources, self._candidates, excluded, self._k, HOST)
        tuning_half = slice(1, None, 2)
        measured_half = slice(0, None, 2)

        def recall(rows: slice) -> float:
            found = self.search(sources, excluded, self._k).candidates[rows]
            row_numbers = torch.arange(len(found))[:, None]
            is_found = torch.isin(_pack(row_numbers, exact.candidates[rows]), _pack(row_numbers, found))
            is_found = is_found[exact.scores[rows].isfinite()]
            return float(is_found.float().mean()) if len(is_found) else 1.0

        while index.nprobe < index.nlist and recall(tuning_half) < TARGET_RECALL:
            index.nprobe = min(math.ceil(1.5 * index.nprobe), index.nlist)
        if 4 * index.nprobe > index.nlist:
            log.info(
                "The index has to search over a quarter of the candidates, because they are few or form no clusters. "
                "It may be faster without --approximate."
            )
        return {
            "recall": recall(measured_half),
            "sample": len(sources[measured_half]),
            "lists": index.nlist,
            "lists_searched": index.nprobe,
        }

    def search(self, sources: Tensor, excluded: Tensor, k: int) -> TopK:
        """Like `exact_top_k`. A source for which the index finds too few candidates is searched exactly."""
        k = min(k, len(self._candidates))
        best = TopK.empty(sources, k)
        excluded_pairs = _pack(excluded[:, 0], excluded[:, 1])
        # faiss cannot exclude pairs, so each source fetches that many more. Powers of two make for few distinct calls.
        num_needed = k + excluded[:, 0].bincount(minlength=len(sources))
        num_fetched = 2 ** num_needed.log2().ceil().long()
        for count in num_fetched[num_fetched <= _MAX_FETCHED].unique().tolist():
            for rows in (num_fetched == count).nonzero().flatten().split(_RESULTS_PER_CALL // count):
                scores, found = map(torch.from_numpy, self._index.search(sources[rows].numpy(), count))
                is_excluded = torch.isin(_pack(rows[:, None], found), excluded_pairs)
                scores[(found < 0) | is_excluded] = -math.inf
                best.scores[rows], winners = scores.topk(k)
                best.candidates[rows] = found.gather(1, winners)

        has_too_few = best.scores[:, -1].isinf()
        if has_too_few.any():
            row_among_those = has_too_few.cumsum(0) - 1
            their_excluded = excluded[has_too_few[excluded[:, 0]]]
            their_excluded[:, 0] = row_among_those[their_excluded[:, 0]]
            exact = exact_top_k(sources[has_too_few], self._candidates, their_excluded, k, HOST)
            best.scores[has_too_few] = exact.scores
            best.candidates[has_too_few] = exact.candidates
        return best


def _pack(sources: Tensor, candidates: Tensor) -> Tensor:
    return sources << 32 | candidates
