"""--objective link with times: each edge is predicted from those before it, and the latest are held out.

Shapes: B this worker's seeds, K the negatives that are drawn for each, D the embeddings' width.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.graph import ID_HASH, TIME, EdgeSet
from partitioning.formats.times import just_after
from partitioning.io import InputError
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.heads.in_batch_softmax import in_batch_bytes
from pipeline.heads.similarity import SimilarityHead
from pipeline.runtime.hashing import below
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.quantiles import start_of_latest
from pipeline.sampling.minibatch import RandomKeys
from pipeline.sampling.query import ColdStart, Query
from pipeline.stores import Seeds, Store, View, Worker
from pipeline.stores.view import WHOLE_GRAPH
from pipeline.tasks.edge_objective import EdgeObjective, cold_start, link_view, refuse_no_edges
from pipeline.tasks.examples import tree_keys
from pipeline.tasks.negatives import ContrastiveSeeds, NodePool
from pipeline.tasks.next_edges import NEXT_EDGE_METRICS, held_out_events, next_edge_evaluators
from pipeline.tasks.ranking import RANKING_METRICS, held_out_pairs, ranking_validation
from pipeline.tasks.task import Evaluation, Split, Task, warn_of_no_validation

_LARGE_POOL = 10_000  # of destinations, from which on the in-batch softmax counts in full


@dataclass(frozen=True, kw_only=True)
class TimedLinkSeeds(ContrastiveSeeds):
    """Training edges with their times. The nodes are their destinations."""

    src: Tensor
    log_q: Tensor  # the logarithm of the destination's frequency
    drawn_false_negative_mask: Tensor | None = None  # [B, K], in a batch: the drawn nodes that are the edge's own ends


class TimedLinkObjective(EdgeObjective[TimedLinkSeeds]):
    """Both ends of an edge are embedded as of its time, and the source must pick the destination twice, by a softmax.

    1. Among random nodes that are embedded at the same time, which teaches who is active.
    2. Among the batch's destinations of no later time, corrected for popularity, which gives the many negatives that a
       large catalogue needs. But those were all active when they were embedded, which blurs the first lesson, so in a
       small catalogue they count for less.

    An earlier partner is a negative too, since pairs recur.
    """

    draws_negatives = True

    def __init__(
        self, edge_set: EdgeSet, pool: NodePool, num_negatives: int, group: ProcessGroup, cold: ColdStart | None
    ) -> None:
        super().__init__(edge_set, group, cold)
        self._pool = pool
        self._num_negatives = num_negatives

    def nodes_to_embed(self, store: Store, seeds: TimedLinkSeeds, keys: RandomKeys) -> Query:
        """Returns the sources, the destinations, and then each edge's random negatives."""
        assert seeds.times is not None and seeds.tree_keys is not None
        src_type, _, dst_type = self.edge_set.type
        src = seeds.src.long()
        dst = seeds.nodes
        times = seeds.times
        mix = kernels.on(dst.device).mix
        edge_keys = mix(seeds.tree_keys ^ keys.negatives)
        draws = mix(edge_keys[:, None] + torch.arange(self._num_negatives, device=dst.device))  # [B, K]
        negatives = self._pool.take(below(draws, self._pool.size))
        sources = Seeds(src_type, src, times=times, tree_keys=~seeds.tree_keys)
        candidates = Seeds(
            dst_type,
            torch.cat([dst, negatives.flatten()]),
            times=torch.cat([times, times.repeat_interleave(self._num_negatives)]),
            tree_keys=torch.cat([seeds.tree_keys, draws.flatten()]),
        )

        gathered, own_rows = store.books[dst_type].group.all_gather_in_step(torch.stack([dst.double(), times], 1))
        is_later = gathered[:, 1] > times[:, None]
        in_batch_mask = self._are_ends(gathered[:, 0].long(), src, dst) | is_later
        in_batch_mask.diagonal(own_rows.start).fill_(False)
        drawn_mask = self._are_ends(negatives, src, dst)
        masked = replace(seeds, false_negative_mask=in_batch_mask, drawn_false_negative_mask=drawn_mask)
        return Query((sources, candidates), cold_start=self.cold_start, seeds=masked)

    def _are_ends(self, candidates: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        """Returns, for each edge, which of the candidates are its own ends."""
        are_ends = candidates == dst[:, None]
        return are_ends | (candidates == src[:, None]) if self.one_type else are_ends

    def loss(self, head: SimilarityHead, z: Tensor, seeds: TimedLinkSeeds, loss_weights: Tensor) -> Tensor:
        assert seeds.false_negative_mask is not None and seeds.drawn_false_negative_mask is not None
        size = len(seeds)
        z_src, z_dst, z_drawn = z.split([size, size, size * self._num_negatives])
        z_candidates = torch.cat([z_dst[:, None], z_drawn.view(size, self._num_negatives, z.shape[1])], 1)
        drawn_losses = head.loss(head(z_src, z_candidates), F.pad(seeds.drawn_false_negative_mask, (1, 0)))
        in_batch = head.in_batch_loss(z[: 2 * size], loss_weights, seeds.false_negative_mask, seeds.log_q, self.group)
        return min(self._pool.size / _LARGE_POOL, 1) * in_batch + (drawn_losses * loss_weights).sum()

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        """Each negative is drawn and given a time. Its embedding is copied and multiplied, and so is its gradient."""
        return in_batch_bytes(num_seeds, batch_size) + num_seeds * self._num_negatives * (64 + 12 * dim)


def timed_link_task(worker: Worker, settings: TrainSettings, edge_set: EdgeSet) -> Task:
    """Returns the task of predicting each edge of a timed relation from the graph before it. A collective."""
    metric = settings.metric or NEXT_EDGE_METRICS[0]
    view = _training_view(worker, edge_set, settings)
    head = SimilarityHead(settings.temperature)
    pool = NodePool(worker, edge_set.dst, view, worker.device)
    return Task(
        seeds=_training_edges(worker, edge_set, view),
        split=_split(worker, edge_set, view, head, metric),
        objective=TimedLinkObjective(
            edge_set, pool, settings.negatives, worker.group, cold_start(worker.graph, edge_set, settings)
        ),
        head=head,
        metric=metric,
        relation=edge_set.relation,
    )


def _training_view(worker: Worker, edge_set: EdgeSet, settings: TrainSettings) -> View:
    """Returns the graph up to the last training edge. Unless some are marked, the latest edges are held out."""
    group = worker.group
    view = link_view(edge_set, settings)
    times = worker.edges.own(edge_set, view).edata[TIME].numpy()
    refuse_no_edges(worker, edge_set, len(times))
    marked = edge_set.split or {}
    val_from = None if marked.get("val") else start_of_latest(times, view.fraction, group)
    if val_from is not None:
        test_from = None if marked.get("test") else start_of_latest(times[times >= val_from], 0.5, group)
        view = replace(view, held_from=(val_from, math.inf if test_from is None else test_from))
        times = times[times < val_from]
    last_time = max(group.all_gather_object(times.max(initial=-math.inf).item()))
    return replace(view, before=just_after(last_time))


def _training_edges(worker: Worker, edge_set: EdgeSet, view: View) -> TimedLinkSeeds:
    """Returns the edges into the worker's own nodes. A collective."""
    own = worker.edges.own(edge_set, view)
    rows = torch.repeat_interleave(own.degrees())
    times = own.edata[TIME]
    places = torch.arange(len(rows)) - own.indptr[rows]  # in the node's own list
    hashes = worker.read_column(edge_set.dst, ID_HASH)[rows] + places
    return TimedLinkSeeds(
        edge_set.dst.type,
        rows + own.first,
        times=times,
        tree_keys=tree_keys(hashes.numpy().view(np.uint64), times),
        src=own.indices,
        log_q=own.degrees().float().log()[rows],
    )


def _split(worker: Worker, edge_set: EdgeSet, view: View, head: SimilarityHead, metric: str) -> Split:
    """Scores the held-out edges twice: each at its own time, and as `recommend` would rank when their split began."""
    events, starts = held_out_events(worker, edge_set, view)
    next_edges = {
        split: Evaluation(split, evaluator, WHOLE_GRAPH)
        for split, evaluator in next_edge_evaluators(worker, edge_set, head, events, starts).items()
    }
    _refuse_unless_in_order(worker, edge_set, [view.before or 0.0, *map(just_after, starts.values())])
    held_out = {
        split: pairs._replace(view=replace(WHOLE_GRAPH, before=starts[split], at=starts[split]))
        for split, pairs in held_out_pairs(worker, edge_set, view).items()
    }
    validation = next_edges.get("val")
    if metric in RANKING_METRICS:
        validation = ranking_validation(worker, edge_set, held_out)
    if validation is None:
        warn_of_no_validation()
    final = list(next_edges.values())
    return Split(training_view=view, evaluation_view=WHOLE_GRAPH, validation=validation, final=final, held_out=held_out)


def _refuse_unless_in_order(worker: Worker, edge_set: EdgeSet, split_times: list[float]) -> None:
    if split_times != sorted(split_times):
        relation = worker.graph.manifest.relations[edge_set.relation]
        raise InputError(
            f"The column '{relation.tables.edge_split_column}' of {relation.inputs} is not in order of time, so "
            "training would see what follows the edges that it is scored on. Split the edges by time, or partition "
            "without --edge-split-column, which holds out the latest, or without --time-column."
        )
