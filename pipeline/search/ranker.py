"""The second half of recommending: it orders a source's candidates by one rule, and says why each is there.

The pair head is one rule, and each baseline is another. So whichever is best on validation can be published.

Shapes: B sources, C candidates, K results.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from partitioning.formats.manifest import Ranking
from pipeline.search.interactions import MIN_REPEAT_SHARE, Interactions
from pipeline.search.pair_head import PairHead, pair_inputs
from pipeline.search.retrieval import Candidates

PAIR_HEAD = "pair head"
COSINE = "cosine"
ITEM_COSINE = "item cosine"
_MEMORIES = ("short", "medium", "long", "all time")  # for each of `HALF_LIVES`
POPULARITY = tuple(f"popularity ({memory})" for memory in _MEMORIES)
BUY_AGAIN = tuple(f"buy again ({memory})" for memory in _MEMORIES)

REASONS = ("bought before", "bought with", "similar customers", "popular", "new item", "filler")
BOUGHT_BEFORE, BOUGHT_WITH, SIMILAR_CUSTOMERS, POPULAR, NEW_ITEM, FILLER = range(len(REASONS))


class TopList(NamedTuple):
    """Each source's results [B, K], the best first. Where it has too few, the scores are minus infinity."""

    rows: Tensor  # in the catalogue
    scores: Tensor
    reasons: Tensor  # places in `REASONS`
    reason_nodes: Tensor  # what it is bought with, or -1
    is_cold: Tensor  # [B]: nothing is known of the source, so it gets what is popular


def default_ranking(interactions: Interactions) -> Ranking:
    """Returns the ranking by the cosine alone, for embeddings that come without a pair head."""
    return Ranking(
        rule=COSINE,
        rule_for_new=COSINE,
        popular_rule=POPULARITY[1],
        repeat_share=interactions.repeat_share,
        span=interactions.span,
    )


def pairs_recur(ranking: Ranking) -> bool:
    return ranking.repeat_share >= MIN_REPEAT_SHARE


@dataclass(frozen=True)
class Ranker:
    """Scores candidates.

    Attributes:
        ranking: What validation has chosen.
        head: The pair head, if there is one.
        timed: Whether the relation has times.
        places_new: Whether the embedding of a destination without edges means anything, as it does with features.
    """

    ranking: Ranking
    head: PairHead | None
    timed: bool
    places_new: bool

    def rule(self, include_linked: bool) -> str:
        return self.ranking.rule if include_linked else self.ranking.rule_for_new

    def scores(self, candidates: Candidates, rule: str, folds: Tensor | None = None) -> Tensor:
        """Returns [B, C], with minus infinity for padding. `folds` is for the pair head on its own validation."""
        if rule == COSINE:
            return candidates.cosines.where(candidates.is_valid, -math.inf)
        if rule == PAIR_HEAD:
            assert self.head is not None
            logits = self.head(pair_inputs(candidates, self.timed), folds)
            scores = logits.where(candidates.is_valid & ~candidates.is_new, -1e4).softmax(1)
        elif rule in POPULARITY:
            scores = candidates.popularity[:, :, POPULARITY.index(rule)]
        elif rule == ITEM_COSINE:
            scores = self._or_else_popular(candidates, candidates.two_hop.sums)
        else:
            counts = candidates.history[:, :, BUY_AGAIN.index(rule)]
            tie_breakers = 1 + 1e-3 * self._popularity(candidates).log1p()  # for the items of one basket
            scores = self._or_else_popular(candidates, counts * tie_breakers)
        return scores.where(candidates.is_valid, -math.inf)

    def with_new_placed(self, scores: Tensor, candidates: Candidates) -> Tensor:
        """Gives a destination without edges the place that its cosine earns it, within the ranking's `new_spacing`."""
        spacing = self.ranking.new_spacing
        is_new = candidates.is_valid & candidates.is_new
        if not spacing or not self.places_new or not is_new.any():
            return scores
        is_unlinked = candidates.is_valid & ~candidates.is_linked
        places = _places(candidates.cosines.where(is_unlinked, -math.inf))
        earliest_places = spacing * (_places(candidates.cosines.where(is_new, -math.inf)) + 1) - 1
        scores = _at_places(scores, is_new, places.maximum(earliest_places), is_unlinked)
        has_only_new = (is_new == candidates.is_valid).all(1, keepdim=True)
        return scores.where(~(is_new & has_only_new), candidates.cosines)

    def _or_else_popular(self, candidates: Candidates, scores: Tensor) -> Tensor:
        """Puts the candidates whose score is 0 below 0, in the order of their popularity."""
        return scores.where(scores > 0, -1 / (1 + self._popularity(candidates)))

    def _popularity(self, candidates: Candidates) -> Tensor:
        return candidates.popularity[:, :, POPULARITY.index(self.ranking.popular_rule)]

    def top_k(self, candidates: Candidates, k: int, include_linked: bool, is_cold: Tensor) -> TopList:
        """Returns the best `k` of each source by the chosen rule, or for those that are `is_cold` the most popular."""
        rule = self.rule(include_linked)
        scores = self.with_new_placed(self.scores(candidates, rule), candidates)
        if include_linked and not self.timed and self.ranking.val and pairs_recur(self.ranking):
            scores = _with_share_of_repeats(scores, candidates, self.ranking.repeat_share)
        popularity = self._popularity(candidates).where(candidates.is_valid, -math.inf)
        scores = popularity.where(is_cold[:, None], scores)
        scores, best = best_first(scores, k)
        reasons = (
            self._reasons(candidates, rule).masked_fill(is_cold[:, None] & ~candidates.is_new, POPULAR).gather(1, best)
        )
        reason_nodes = candidates.two_hop.largest_from.gather(1, best).where(reasons == BOUGHT_WITH, -1)
        return TopList(candidates.rows.gather(1, best), scores, reasons, reason_nodes, is_cold)

    def _reasons(self, candidates: Candidates, rule: str) -> Tensor:
        """Returns [B, C]. Of the signals that speak for a candidate, the one that ranks it highest is its reason."""
        is_unlinked = candidates.is_valid & ~candidates.is_linked
        # Each signal in the order of `REASONS`, less the value up to which it says nothing for a candidate.
        signals = torch.stack([candidates.two_hop.sums, candidates.cosines, self._popularity(candidates) - 1])
        if rule == PAIR_HEAD:
            places = torch.stack([_places(signal.where(is_unlinked, -math.inf)) for signal in signals])
        else:
            order = {ITEM_COSINE: [0, 2, 1], COSINE: [2, 0, 1]}.get(rule, [1, 2, 0])
            places = torch.tensor(order)[:, None, None].expand_as(signals)
        reasons = BOUGHT_WITH + places.where(signals > 0, 2**31).min(0).indices
        reasons[~(signals > 0).any(0)] = FILLER
        reasons[candidates.is_new] = NEW_ITEM
        reasons[candidates.is_linked] = BOUGHT_BEFORE
        return reasons


def best_first(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Like `topk`, but equal scores keep their order, so that no source's list depends on the others of its batch."""
    bits = (scores + 0.0).view(torch.int32).long()
    ordered_bits = bits.where(bits >= 0, bits ^ 0x7FFFFFFF)  # these sort as the scores do
    keys = (ordered_bits << 32) - torch.arange(scores.shape[1])
    best = keys.topk(min(k, scores.shape[1])).indices
    return scores.gather(1, best), best


def _places(values: Tensor) -> Tensor:
    """Returns [B, C]: each value's place in its row, from 0 for the largest."""
    order = values.argsort(dim=1, descending=True, stable=True)
    return torch.empty_like(order).scatter_(1, order, torch.arange(values.shape[1]).expand_as(order))


def _at_places(scores: Tensor, is_moved: Tensor, places: Tensor, is_in_list: Tensor) -> Tensor:
    """Gives some candidates the scores that put them at `places` in a list of others, or after its end."""
    if not is_moved.any():
        return scores
    is_other = is_in_list & ~is_moved
    ordered = scores.where(is_other, -math.inf).sort(descending=True).values
    num_others = is_other.sum(1, keepdim=True)
    found = ordered.gather(1, places.minimum(num_others - 1).clamp(min=0)).where(num_others > 0, 0)
    # Those after the end keep their own order, and the rest go just ahead of the candidate that has their place.
    steps = torch.where(places < num_others, 1, num_others - 1 - places)
    return scores.where(~is_moved, found + steps * (1e-6 * found.abs() + 1e-30))


def _with_share_of_repeats(scores: Tensor, candidates: Candidates, share: float) -> Tensor:
    """Gives linked candidates their share of a list's places. Without times no rule can learn that, nor be scored."""
    is_linked = candidates.is_valid & candidates.is_linked
    among_linked = _places(scores.where(is_linked, -math.inf))
    places = ((among_linked + 0.5) * (1 - share) / share).round().long()
    return _at_places(scores, is_linked, places, candidates.is_valid)
