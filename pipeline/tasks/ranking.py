"""Scores link prediction as recommenders are scored: for each source, all destinations are ranked.

Every worker has the scored sources, whose number is bounded, and ranks the destinations that it owns.

Shapes: Q scored sources, B some of them, N the destinations that this worker owns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.graph import SPLITS, UNUSED, EdgeSet
from partitioning.formats.manifest import Scores
from partitioning.formats.types import EdgeType, NodeType
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.top_k import top_k
from pipeline.stores import Seeds
from pipeline.stores.book import PartitionBook
from pipeline.stores.edge_splits import edge_splits
from pipeline.stores.view import View
from pipeline.stores.worker import Worker
from pipeline.tasks.repeated_relations import refuse_repeated_relations
from pipeline.tasks.task import own_seeds

K = 20
# All sources are scored, unless their number times that of the edges, which is the work of the item-cosine baseline,
# is above this. Then a sample of them is, within these bounds.
_MOST_WORK, _FEWEST_SOURCES, _MOST_SOURCES = 1e11, 2048, 100_000
_EDGES_PER_DESTINATION = 16  # that ranking one costs about as much as
_SCORES_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


@dataclass(frozen=True)
class RankingEvaluator:
    """recall@20, NDCG@20 and the reciprocal rank of a source's best held-out destination, each a mean over sources.

    The destinations that an earlier split links a source to are not ranked.
    """

    edge_type: EdgeType
    split: int
    sources: Tensor  # [Q], sorted
    edges: Tensor  # [src, dst, split] of theirs that lead to this worker's nodes, sorted by source
    books: dict[NodeType, PartitionBook]
    device: torch.device
    view: View  # the edges that the ranking, and so any baseline, may know

    @property
    def seeds(self) -> list[Seeds]:
        src, _, dst = self.edge_type
        span = self.books[dst].own_span
        return [own_seeds(src, self.sources, self.books[src].own_span), Seeds(dst, torch.arange(span.start, span.stop))]

    def of_at_most(self, count: int) -> "RankingEvaluator":
        sources = self.sources[:: -(-len(self.sources) // count)].contiguous()
        return replace(self, sources=sources, edges=self.edges[torch.isin(self.edges[:, 0], sources)])

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        return z.float()

    def score(self, done: list[Seeds], group: ProcessGroup) -> Scores:
        """The seeds must have been computed by their owners, as exact inference does."""
        of_src, of_dst = (
            group.all_gather(done[0].data["outputs"]).to(self.device),
            done[1].data["outputs"].to(self.device),
        )
        return self.rank(lambda rows: of_src[rows] @ of_dst.T, group)

    def edges_of(self, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the edges of some of the sources, as their rows and columns in [B, N], and their splits."""
        sources = self.sources[rows]
        start, stop = np.searchsorted(self.edges[:, 0].numpy(), [int(sources[0]), int(sources[-1]) + 1])
        src, dst, split = self.edges[start:stop].T.contiguous()
        return torch.searchsorted(sources, src), dst - self.books[self.edge_type[2]].own_span.start, split

    def rank(self, scores_of: Callable[[slice], Tensor], group: ProcessGroup) -> Scores:
        """Returns the metrics of a function from some of the sources to their scores [B, N]. A collective."""
        widest = max(len(span) for node_type in self.edge_type[::2] for span in self.books[node_type].spans)
        step, totals = max(_SCORES_AT_ONCE[self.device.type] // widest, 16), torch.zeros(3, dtype=torch.float64)
        for start in range(0, len(self.sources), step):
            totals += self._sums(scores_of(rows := slice(start, start + step)), rows, group)
        return dict(zip(["recall_at_20", "ndcg_at_20", "mrr"], (totals / len(self.sources)).tolist(), strict=True))

    def _sums(self, scores: Tensor, rows: slice, group: ProcessGroup) -> Tensor:
        """Returns the sum of each metric over some of the sources. It overwrites their `scores`."""
        book, count = self.books[self.edge_type[2]], len(scores)
        row, column, split = (each.to(scores.device) for each in self.edges_of(rows))
        scores[row[split < self.split], column[split < self.split]] = -math.inf
        if self.edge_type[0] == self.edge_type[2]:  # no node is recommended to itself
            own = self.sources[rows].to(scores.device) - book.own_span.start
            here = ((own >= 0) & (own < scores.shape[1])).nonzero().flatten()
            scores[here, own[here]] = -math.inf
        row, column = row[split == self.split], column[split == self.split]
        best = scores.new_full((count,), -math.inf).scatter_reduce_(0, row, scores[row, column], "amax")
        values, columns = top_k(scores, K)
        hits = torch.isin(torch.arange(count, device=row.device)[:, None] << 32 | columns, row << 32 | column)
        values, hits, best = (group.all_gather(each.T.cpu()).T for each in (values, hits.float(), best[:, None]))
        # Each destination ahead of the best counts 1, each behind it -1, and a tie 0, which makes it half ahead.
        lead = scores.sub_(best.amax(1, keepdim=True).to(scores.device)).sign_().sum(1).cpu().double()
        lead, relevant = group.all_reduce(torch.stack([lead, row.cpu().bincount(minlength=count).double()]))
        hits = hits.gather(1, values.argsort(dim=1, descending=True, stable=True)[:, :K]).double()
        gains = 1 / torch.arange(2, K + 2).double().log2()
        ndcg = hits @ gains[: hits.shape[1]] / gains.cumsum(0)[relevant.long().clamp(max=K) - 1]
        return torch.stack([hits.sum(1) / relevant, ndcg, 2 / (lead + book.num_nodes + 1)]).sum(1)


def ranking_evaluators(worker: Worker, edge_set: EdgeSet, view: View) -> dict[str, RankingEvaluator]:
    """Returns an evaluator for the validation edges and one for the test edges, where there are any. A collective."""
    refuse_repeated_relations(worker.graph, edge_set)
    work = max(edge_set.num_edges, _EDGES_PER_DESTINATION * edge_set.dst.num_nodes)
    most, marked = min(max(_MOST_WORK / work, _FEWEST_SOURCES), _MOST_SOURCES), edge_set.split or {}
    held_out = max(
        marked.get("val", 0), marked.get("test", 0), 0 if marked.get("val") else view.fraction * edge_set.num_edges, 1
    )
    limit, found = most / min(edge_set.src.num_nodes, held_out) * 2**32, [np.empty((0, 3), np.int64)]
    for edges, split, _, src_hashes in edge_splits(view, edge_set, worker.books):
        found.append(np.stack([edges.src, edges.dst, split], 1)[src_hashes < limit])
    own = torch.from_numpy(np.concatenate(found))
    if edge_set.repeats:  # a pair counts in its earliest split
        pairs, which = (own[:, 0] << 32 | own[:, 1]).unique(return_inverse=True)
        own = torch.stack(
            [
                pairs >> 32,
                pairs & 2**32 - 1,
                torch.full_like(pairs, UNUSED).scatter_reduce_(0, which, own[:, 2], "amin"),
            ],
            1,
        )
    own, evaluators = own[own[:, 0].argsort(stable=True)], {}
    for name in ("val", "test"):
        sources = worker.group.all_gather(own[own[:, 2] == SPLITS[name], 0].unique()).unique()
        if len(sources):
            theirs = own[torch.isin(own[:, 0], sources)]
            evaluators[name] = RankingEvaluator(
                edge_set.type, SPLITS[name], sources, theirs, worker.books, worker.device, view
            )
    return evaluators
