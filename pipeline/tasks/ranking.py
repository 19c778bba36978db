"""The held-out pairs of link prediction, and each epoch's score: for each source, all destinations ranked by cosine.

Every worker has the scored sources, whose number is bounded, and ranks the destinations that it owns.

Shapes: Q scored sources, B some of them, N the destinations that this worker owns.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import FEATURES, SPLITS, EdgeSet
from partitioning.formats.manifest import Scores
from partitioning.formats.types import EdgeType, NodeType
from pipeline.nn.linear import linear
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.top_k import top_k
from pipeline.stores import PartitionBook, Seeds, View, Worker
from pipeline.stores.edge_splits import edge_splits
from pipeline.tasks.evaluator import Computed, Evaluator
from pipeline.tasks.repeated_relations import refuse_repeated_relations
from pipeline.tasks.subsets import own_seeds
from pipeline.tasks.task import Evaluation, HeldOut

K = 20
RANKING_METRICS = ("recall_at_20", "ndcg_at_20", "mrr")
# All sources are scored, unless their number times that of the destinations is above this. Then a sample of them is,
# within the next two bounds.
_MOST_WORK = 6e9
_FEWEST_SOURCES = 2048
_MOST_SOURCES = 100_000
_MOST_SOURCES_EACH_EPOCH = 4_096
_SCORES_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


@dataclass(frozen=True)
class RankingEvaluator(Evaluator):
    """recall@20, NDCG@20 and the reciprocal rank of a source's best held-out destination, each a mean over sources.

    The destinations that an earlier split links a source to are not ranked.
    """

    # Each worker ranks the destinations that it owns, and inference embeds all of them sooner than sampling would.
    needs_exact_inference = True

    edge_type: EdgeType
    sources: Tensor  # [Q], sorted
    edges: Tensor  # [src, dst, is held out] of theirs that lead to this worker's nodes, sorted by source
    books: dict[NodeType, PartitionBook]
    device: torch.device

    def seed_lists(self) -> list[Seeds]:
        src, _, dst = self.edge_type
        span = self.books[dst].own_span
        return [own_seeds(src, self.sources, self.books[src].own_span), Seeds(dst, torch.arange(span.start, span.stop))]

    def score(self, computed: list[Computed], group: ProcessGroup) -> Scores:
        z_src = group.all_gather(computed[0].outputs).to(self.device)
        z_dst = computed[1].outputs.to(self.device)
        src, _, dst = self.edge_type
        widest = max(len(span) for span in [*self.books[src].spans, *self.books[dst].spans])
        step = max(_SCORES_AT_ONCE[self.device.type] // widest, 16)
        totals = torch.zeros(len(RANKING_METRICS), dtype=torch.float64)
        for start in range(0, len(self.sources), step):
            rows = slice(start, start + step)
            totals += self._sums(linear(z_src[rows], z_dst, None).float(), rows, group)
        return dict(zip(RANKING_METRICS, (totals / len(self.sources)).tolist(), strict=True))

    def _edges_of(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the edges of some of the sources, as their rows and columns in [B, N], and which are held out."""
        sources = self.sources[rows]
        start, stop = np.searchsorted(self.edges[:, 0].numpy(), [int(sources[0]), int(sources[-1]) + 1])
        src, dst, is_held_out = self.edges[start:stop].T.contiguous()
        return torch.searchsorted(sources, src), dst - self._dst_book.own_span.start, is_held_out.bool()

    @property
    def _dst_book(self) -> PartitionBook:
        return self.books[self.edge_type[2]]

    def _sums(self, scores: Tensor, rows: slice, group: ProcessGroup) -> Tensor:
        """Returns the sum of each metric over some of the sources. It overwrites their `scores` [B, N]."""
        row, column, is_held_out = (part.to(scores.device) for part in self._edges_of(rows))
        is_known = ~is_held_out
        scores[row[is_known], column[is_known]] = -math.inf
        if self.edge_type[0] == self.edge_type[2]:  # no node is recommended to itself
            own_columns = self.sources[rows].to(scores.device) - self._dst_book.own_span.start
            owned = ((own_columns >= 0) & (own_columns < scores.shape[1])).nonzero().flatten()
            scores[owned, own_columns[owned]] = -math.inf
        row = row[is_held_out]
        column = column[is_held_out]

        hits = _hits_at_top(scores, row, column, group)
        own_lead = _lead_over_best(scores, row, column, group)
        own_relevant = row.cpu().bincount(minlength=len(scores)).double()
        lead, num_relevant = group.all_reduce(torch.stack([own_lead, own_relevant]))
        recall = hits.sum(1) / num_relevant
        gains = 1 / torch.arange(2, K + 2).double().log2()
        best_gains = gains.cumsum(0)[num_relevant.long().clamp(max=K) - 1]
        ndcg = hits @ gains[: hits.shape[1]] / best_gains
        reciprocal_rank = 2 / (lead + self._dst_book.num_nodes + 1)
        return torch.stack([recall, ndcg, reciprocal_rank]).sum(1)


def _side_by_side(columns: Tensor, group: ProcessGroup) -> Tensor:
    """Returns all workers' columns for the same B sources, on the host. A collective."""
    return group.all_gather(columns.T.cpu()).T


def _hits_at_top(scores: Tensor, row: Tensor, column: Tensor, group: ProcessGroup) -> Tensor:
    """Returns [B, K]: whether each source's best destinations of all workers are among the held-out (row, column)."""
    top_scores, top_columns = top_k(scores, K)
    top_pairs = torch.arange(len(scores), device=scores.device)[:, None] << 32 | top_columns
    hits = torch.isin(top_pairs, row << 32 | column).float()
    order = _side_by_side(top_scores, group).argsort(dim=1, descending=True, stable=True)[:, :K]
    return _side_by_side(hits, group).gather(1, order).double()


def _lead_over_best(scores: Tensor, row: Tensor, column: Tensor, group: ProcessGroup) -> Tensor:
    """Returns [B]: how many more own destinations are ahead of a source's best held-out one than behind it.

    A tie counts as neither, which makes it half ahead. This overwrites `scores`.
    """
    own_best = scores.new_full((len(scores),), -math.inf).scatter_reduce_(0, row, scores[row, column], "amax")
    best = _side_by_side(own_best[:, None], group).amax(1, keepdim=True)
    return scores.sub_(best.to(scores.device)).sign_().sum(1).cpu().double()


def held_out_pairs(worker: Worker, edge_set: EdgeSet, view: View) -> dict[str, HeldOut]:
    """Returns those of validation and of the test, where there are any. A collective."""
    refuse_repeated_relations(worker.graph, edge_set)
    hash_limit = _share_of_sources(edge_set, view) * 2**32
    quantity_place = worker.graph.manifest.relations[edge_set.relation].quantity_place
    found = [np.empty((0, 3), np.int64)]
    for edges, splits, _, src_hashes in edge_splits(view, edge_set, worker.books):
        is_scored = src_hashes < hash_limit
        if quantity_place is not None:  # a return is no purchase
            is_scored &= ~(edges.edata[FEATURES][:, quantity_place] < 0)
        found.append(np.stack([edges.src, edges.dst, splits], 1)[is_scored])
    src, dst, splits = torch.from_numpy(np.concatenate(found)).T
    pairs = src << 32 | dst
    held_out = {}
    for split in ("val", "test"):
        own_pairs = pairs[splits == SPLITS[split]].unique()
        earlier_pairs = pairs[splits < SPLITS[split]].unique()
        if not edge_set.timed:  # a pair that is in several splits counts in the earliest
            own_pairs = own_pairs[~torch.isin(own_pairs, earlier_pairs)]
        sources = worker.group.all_gather((own_pairs >> 32).unique())
        if len(sources):
            held_out[split] = HeldOut(view, own_pairs, earlier_pairs[torch.isin(earlier_pairs >> 32, sources)])
    return held_out


def ranking_validation(worker: Worker, edge_set: EdgeSet, splits: dict[str, HeldOut]) -> Evaluation | None:
    """Returns each epoch's scoring of the new pairs of validation, or None if there are none. A collective."""
    if "val" not in splits:
        return None
    held_out = splits["val"]
    new_pairs = held_out.pairs[~torch.isin(held_out.pairs, held_out.earlier_pairs)]
    sources = worker.group.all_gather((new_pairs >> 32).unique()).unique()
    if not len(sources):
        return None
    sources = sources[:: math.ceil(len(sources) / _MOST_SOURCES_EACH_EPOCH)].contiguous()
    pairs = torch.cat([held_out.earlier_pairs, new_pairs])
    is_held_out = torch.arange(len(pairs)) >= len(held_out.earlier_pairs)
    edges = torch.stack([pairs >> 32, pairs.int().long(), is_held_out], 1)[pairs.argsort()]
    edges = edges[torch.isin(edges[:, 0], sources)]
    return Evaluation(
        "val", RankingEvaluator(edge_set.type, sources, edges, worker.books, worker.device), held_out.view
    )


def _share_of_sources(edge_set: EdgeSet, view: View) -> float:
    """Returns the share of the sources that is scored. Above 1 it means all."""
    affordable = min(max(_MOST_WORK / edge_set.dst.num_nodes, _FEWEST_SOURCES), _MOST_SOURCES)
    marked = edge_set.split or {}
    num_val = marked.get("val") or view.fraction * edge_set.num_edges
    num_held_out = max(num_val, marked.get("test", 0), 1)
    return affordable / min(edge_set.src.num_nodes, num_held_out)
