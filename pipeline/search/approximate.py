"""Approximate top-k through a faiss inverted-file index, which searches only the clusters nearest to a source.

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
_FEWEST_PER_LIST, _TRAINED_ON_PER_LIST = 40, 64
_MOST_FETCHED = 4096  # a source that would need more, with those left out, is searched exactly
_RESULTS_AT_ONCE = 1 << 22


class ApproximateIndex:
    """An index of `candidates` [N, D], all in this process's memory."""

    def __init__(self, candidates: Tensor, k: int) -> None:
        self._candidates, self._k, (count, dim) = candidates, min(k, len(candidates)), candidates.shape
        lists = max(min(int(2 * count**0.5), count // _FEWEST_PER_LIST), 1)
        faiss.omp_set_num_threads(torch.get_num_threads())
        self._index = faiss.IndexIVFFlat(faiss.IndexFlatIP(dim), dim, lists, faiss.METRIC_INNER_PRODUCT)
        self._index.cp.min_points_per_centroid = 1  # or it prints a warning about a tiny catalogue
        self._index.train(candidates[:: max(count // (lists * _TRAINED_ON_PER_LIST), 1)].nan_to_num().numpy())
        self._index.add(candidates.numpy())

    def tune(self, sources: Tensor, left_out: Tensor) -> dict[str, Any]:
        """Searches more lists until half of some sources reach `TARGET_RECALL`, and measures it on the other half."""
        truth, index = exact_top_k(sources, self._candidates, left_out, self._k, HOST), self._index

        def recall(rows: slice) -> float:
            found = self.search(sources, left_out).candidates[rows]
            wanted, numbers = truth.scores[rows].isfinite(), torch.arange(len(found))[:, None] << 32
            hits = torch.isin(numbers | truth.candidates[rows], numbers | found)[wanted]
            return float(hits.float().mean()) if len(hits) else 1.0

        while index.nprobe < index.nlist and recall(slice(1, None, 2)) < TARGET_RECALL:
            index.nprobe = min(math.ceil(1.5 * index.nprobe), index.nlist)
        if 4 * index.nprobe > index.nlist:
            log.info("The index must search much of so few or such even candidates, so exact search may be faster.")
        measured = {"recall": recall(slice(0, None, 2)), "sample": len(sources[::2])}
        return measured | {"lists": index.nlist, "lists_searched": index.nprobe}

    def search(self, sources: Tensor, left_out: Tensor) -> TopK:
        """Does what `exact_top_k` does. A source for which the index finds too few is searched exactly."""
        k, pairs = self._k, left_out[:, 0] << 32 | left_out[:, 1]
        best = TopK(torch.full((len(sources), k), -math.inf), torch.zeros(len(sources), k, dtype=torch.int64))
        fetched = 2 ** (k + left_out[:, 0].bincount(minlength=len(sources))).log2().ceil().long()
        for count in fetched[fetched <= _MOST_FETCHED].unique().tolist():
            for rows in (fetched == count).nonzero().flatten().split(_RESULTS_AT_ONCE // count):
                scores, found = map(torch.from_numpy, self._index.search(sources[rows].numpy(), count))
                scores[(found < 0) | torch.isin(rows[:, None] << 32 | found, pairs)] = -math.inf
                best.scores[rows], places = scores.topk(k)
                best.candidates[rows] = found.gather(1, places)
        if (short := best.scores[:, -1].isinf()).any():
            theirs = left_out[short[left_out[:, 0]]]
            theirs[:, 0] = (short.cumsum(0) - 1)[theirs[:, 0]]
            best.scores[short], best.candidates[short] = exact_top_k(sources[short], self._candidates, theirs, k, HOST)
        return best
