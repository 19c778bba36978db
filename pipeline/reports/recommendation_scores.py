"""Scores lists of recommendations against the pairs that came next.

Shapes: B sources, C candidates, K places of a list.
"""

import collections
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.manifest import Scores
from pipeline.runtime.process_group import ProcessGroup
from pipeline.search.ranker import best_first
from pipeline.search.retrieval import Candidates

LONGEST_LIST = 20
_SHORT_LIST = 10
RECALL = "recall_at_20"
NEW_RECALL = "new_recall_at_20"
REPEAT_RECALL = "repeat_recall_at_20"


class Outcome(NamedTuple):
    """What some sources went on to have."""

    is_hit: Tensor  # [B, C]: which of their candidates
    num_new: Tensor  # [B]: of all their held-out pairs, be those among the candidates or not
    num_repeats: Tensor  # [B]


class Tally:
    """The sums of each metric over the sources that it applies to, for one rule."""

    def __init__(self, has_repeats: bool) -> None:
        self._has_repeats = has_repeats
        self._recalls = [torch.empty(0, dtype=torch.float64)]
        self._sums: dict[str, Tensor] = collections.defaultdict(lambda: torch.zeros(2, dtype=torch.float64))

    def add(self, scores: Tensor, candidates: Candidates, outcome: Outcome) -> None:
        """Counts in some sources, with their candidates' scores [B, C]."""
        num_wanted = outcome.num_new + outcome.num_repeats
        hits = _hits(scores, outcome.is_hit)
        gains = 1 / torch.arange(2, LONGEST_LIST + 2).double().log2()
        best_gains = gains.cumsum(0)[num_wanted.clamp(1, LONGEST_LIST) - 1]
        reciprocal_ranks = hits / torch.arange(1, hits.shape[1] + 1)
        recalls = hits.sum(1) / num_wanted
        self._recalls.append(recalls[num_wanted > 0])
        self._add(RECALL, recalls, num_wanted)
        self._add("recall_at_10", hits[:, :_SHORT_LIST].sum(1) / num_wanted, num_wanted)
        self._add("precision_at_10", hits[:, :_SHORT_LIST].sum(1) / _SHORT_LIST, num_wanted)
        self._add("ndcg_at_20", hits @ gains[: hits.shape[1]] / best_gains, num_wanted)
        self._add("mrr", reciprocal_ranks.amax(1), num_wanted)
        if self._has_repeats:
            new_hits = _hits(scores.masked_fill(candidates.is_linked, -math.inf), outcome.is_hit)
            repeat_hits = _hits(scores.masked_fill(~candidates.is_linked, -math.inf), outcome.is_hit)
            self._add(NEW_RECALL, new_hits.sum(1) / outcome.num_new, outcome.num_new)
            self._add(REPEAT_RECALL, repeat_hits.sum(1) / outcome.num_repeats, outcome.num_repeats)

    def _add(self, metric: str, values: Tensor, num_wanted: Tensor) -> None:
        values = values[num_wanted > 0]
        self._sums[metric] += torch.tensor([float(values.sum()), len(values)], dtype=torch.float64)

    def recalls(self, group: ProcessGroup) -> np.ndarray:
        """Returns the recall of each of all workers' sources. A collective."""
        return group.all_gather(torch.cat(self._recalls)).numpy()

    def scores(self, group: ProcessGroup) -> Scores:
        """Returns the means over all workers' sources. A collective."""
        totals: dict[str, Tensor] = collections.defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        for sums in group.all_gather_object(dict(self._sums)):
            for metric, values in sums.items():
                totals[metric] += values
        return {metric: float(total / count) if count else None for metric, (total, count) in totals.items()}


def _hits(scores: Tensor, is_hit: Tensor) -> Tensor:
    """Returns [B, K]: 1 where a place of a source's list has a hit."""
    best_scores, best = best_first(scores, LONGEST_LIST)
    return (is_hit.gather(1, best) & best_scores.isfinite()).double()
