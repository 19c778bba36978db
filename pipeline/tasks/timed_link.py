"""Link prediction with times: each edge is predicted from those before it, and the latest are held out."""

import math
from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.graph import ID_HASH, TIME, EdgeSet
from partitioning.formats.times import just_after
from partitioning.io import InputError, log
from pipeline import kernels
from pipeline.config.settings import TrainSettings
from pipeline.runtime.hashing import below
from pipeline.runtime.quantiles import start_of_latest
from pipeline.sampling.loader import RandomKeys
from pipeline.sampling.query import Query
from pipeline.stores import Seeds, Store, View, Worker
from pipeline.stores.view import WHOLE_GRAPH
from pipeline.tasks.contrastive import in_batch_bytes, in_batch_softmax
from pipeline.tasks.examples import tree_keys
from pipeline.tasks.link import HELD_OUT_FRACTION, MAX_VALIDATION_SOURCES, LinkPrediction
from pipeline.tasks.next_edges import NodePool, held_out_events, next_edge_evaluators
from pipeline.tasks.ranking import ranking_evaluators
from pipeline.tasks.task import NO_EARLY_STOPPING, choose_metric, refuse_class_weight

_MASKED_LOGIT = -1e4
_LARGE_POOL = 10_000  # of destinations, from which on the in-batch softmax counts in full


class TimedLinkPrediction(LinkPrediction):
    """Each training edge is an example, whose seed is its destination. Both ends are embedded as of the edge's time.

    The source must pick that destination twice, by a softmax each time. Among random nodes that are embedded at the
    same time, which teaches who is active. And among the batch's destinations of no later time, corrected for
    popularity, which gives the many negatives that a large catalogue needs. But those were all active when they were
    embedded, which blurs the first lesson, so in a small one they count for less. An earlier partner is a negative too,
    since pairs recur.
    """

    def __init__(self, worker: Worker, edge_set: EdgeSet, view: View, settings: TrainSettings) -> None:
        """A collective."""
        self.edge_set, self.relation, self.training_view, self.evaluation_view = (
            edge_set,
            edge_set.relation,
            view,
            WHOLE_GRAPH,
        )
        self._temperature, self._negatives, self._group = settings.temperature, settings.negatives, worker.group
        self._one_type, own = edge_set.src is edge_set.dst, worker.edges.own(edge_set, view)
        self._pool = NodePool(worker, edge_set.dst, view, worker.device)
        rows, times = torch.repeat_interleave(own.degrees()), own.edata[TIME]
        hashes = worker.read_column(edge_set.dst, ID_HASH)[rows] + torch.arange(len(rows)) - own.indptr[rows]
        data = {"src": own.indices, "log q": own.degrees().float().log()[rows]}
        keys = tree_keys(hashes.numpy().view(np.uint64), times)
        self.seeds = Seeds(edge_set.dst.type, rows + own.first, data, times=times, tree_keys=keys)

    @classmethod
    def from_graph(cls, worker: Worker, settings: TrainSettings) -> Self:
        rankings = ["recall_at_20", "ndcg_at_20", "mrr"]
        metric = choose_metric(settings, ["average_precision", "roc_auc", *rankings], "--objective link")
        refuse_class_weight(settings, "link")
        edge_set = worker.graph.predicted(settings.relation)
        task = cls(worker, edge_set, view := _training_view(worker, edge_set, settings), settings)
        events, starts = held_out_events(worker, edge_set, view)
        task.metric, task.evaluators = metric, next_edge_evaluators(worker, edge_set, events, starts)
        task.rankings, task.epoch_evaluator = ranking_evaluators(worker, edge_set, view), task.evaluators.get("val")
        times = [view.before or 0.0, *map(just_after, starts.values())]
        if times != sorted(times):
            relation = worker.graph.manifest.relations[edge_set.relation]
            raise InputError(
                f"The column '{relation.tables.edge_split_column}' of {relation.inputs} is not in order of time, so "
                "training would see what follows the edges that it is scored on. Split the edges by time, or partition "
                "without --edge-split-column, which holds out the latest, or without --time-column."
            )
        for name, ranking in task.rankings.items():  # as `recommend` would have ranked when that split began
            task.rankings[name] = replace(ranking, view=replace(WHOLE_GRAPH, before=starts[name], at=starts[name]))
        task.more_evaluations = [(each.view, {name: each}) for name, each in task.rankings.items()]
        if metric in rankings:
            of_val = task.rankings.get("val")
            task.epoch_evaluator = of_val and of_val.of_at_most(MAX_VALIDATION_SOURCES)
            task.validates_exactly = of_val.view if of_val else None
        if not task.epoch_evaluator:
            log.warning("There are too few edges to hold any out, so %s", NO_EARLY_STOPPING)
        return task

    def nodes_to_embed(self, store: Store, seeds: Seeds, keys: RandomKeys) -> Query:
        """Returns the sources, the destinations, and then each edge's random negatives."""
        (src_type, _, dst_type), src, dst = self.edge_set.type, seeds.data["src"].long(), seeds.nodes
        assert seeds.times is not None and seeds.tree_keys is not None
        times, mix = seeds.times, kernels.on(dst.device).mix
        draws = mix(mix(seeds.tree_keys ^ keys.negatives)[:, None] + torch.arange(self._negatives, device=dst.device))
        negatives = self._pool.take(below(draws, self._pool.size))
        dst_times = torch.cat([times, times.repeat_interleave(self._negatives)])
        dst_keys = torch.cat([seeds.tree_keys, draws.flatten()])
        ends = (
            Seeds(src_type, src, times=times, tree_keys=~seeds.tree_keys),
            Seeds(dst_type, torch.cat([dst, negatives.flatten()]), times=dst_times, tree_keys=dst_keys),
        )
        everyones, own = store.books[dst_type].group.all_gather_in_step(torch.stack([dst.double(), times], 1))
        in_batch = self._are_ends(everyones[:, 0].long(), src, dst) | (everyones[:, 1] > times[:, None])
        in_batch.diagonal(own.start).fill_(False)
        masks = {"no negatives": in_batch, "drawn ends": self._are_ends(negatives, src, dst)}
        return Query(ends, seeds=replace(seeds, data=seeds.data | masks))

    def _are_ends(self, candidates: Tensor, src: Tensor, dst: Tensor) -> Tensor:
        return (candidates == dst[:, None]) | ((candidates == src[:, None]) & self._one_type)

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        """Each negative is drawn and given a time. Its embedding is copied and multiplied, and so is its gradient."""
        return in_batch_bytes(num_seeds, batch_size) + num_seeds * self._negatives * (64 + 12 * dim)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        of_src, of_dst, drawn = z.split([len(seeds), len(seeds), len(seeds) * self._negatives])
        candidates = torch.cat([of_dst[:, None], drawn.view(len(seeds), self._negatives, z.shape[1])], 1)
        logits = (candidates * of_src[:, None]).sum(2).float() / self._temperature
        logits = logits.masked_fill(F.pad(seeds.data["drawn ends"], (1, 0)), _MASKED_LOGIT)
        mask, log_q = seeds.data["no negatives"], seeds.data["log q"]
        in_batch = in_batch_softmax(z[: 2 * len(seeds)], loss_weights, mask, log_q, self._temperature, self._group)
        return min(self._pool.size / _LARGE_POOL, 1) * in_batch - (logits.log_softmax(1)[:, 0] * loss_weights).sum()


def _training_view(worker: Worker, edge_set: EdgeSet, settings: TrainSettings) -> View:
    """Returns the graph up to the last training edge. Unless some are marked, the latest edges are held out."""
    view, marked = (
        View(edge_set.src.type if settings.inductive else None, edge_set.relation, HELD_OUT_FRACTION),
        edge_set.split or {},
    )
    times, group = worker.edges.own(edge_set, view).edata[TIME].numpy(), worker.group
    if not group.total(len(times)):
        raise InputError(
            f"Training sees no edges of {edge_set.relation} in {worker.graph.folder}. Check its table, "
            "its split and --inductive."
        )
    if not marked.get("val") and (val_from := start_of_latest(times, view.fraction, group)) is not None:
        test_from = None if marked.get("test") else start_of_latest(times[times >= val_from], 0.5, group)
        view, times = (
            replace(view, held_from=(val_from, math.inf if test_from is None else test_from)),
            times[times < val_from],
        )
    return replace(view, before=just_after(max(group.all_gather_object(times.max(initial=-math.inf).item()))))
