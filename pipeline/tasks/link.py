"""--objective link, as for recommendations: an edge's source must pick its destination from those of the batch."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from partitioning.formats.graph import EdgeSet
from pipeline.config.settings import TrainSettings
from pipeline.heads.in_batch_softmax import in_batch_bytes
from pipeline.heads.similarity import SimilarityHead
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.minibatch import RandomKeys
from pipeline.sampling.query import ColdStart, Query
from pipeline.stores import Adjacency, Seeds, Store, View, Worker
from pipeline.tasks.edge_objective import EdgeObjective, cold_start, link_view, refuse_no_edges
from pipeline.tasks.negatives import ContrastiveSeeds, in_batch_mask
from pipeline.tasks.ranking import RANKING_METRICS, held_out_pairs, ranking_validation
from pipeline.tasks.task import Split, Task, warn_of_no_validation
from pipeline.tasks.timed_link import timed_link_task


@dataclass(frozen=True, kw_only=True)
class LinkSeeds(ContrastiveSeeds):
    """Training edges. The nodes are their sources."""

    dst: Tensor
    log_q: Tensor  # [edges, 1 or 2]: the log frequency as a candidate of the destination, and in one type of the source


class LinkObjective(EdgeObjective[LinkSeeds]):
    """The in-batch softmax, corrected for popularity.

    A source's other destinations are no negatives, and the edge itself is hidden from both its ends. Within one type,
    the batch's sources are candidates too: a node that no edge leads to would otherwise never be a negative, and could
    rank first.
    """

    def __init__(self, edge_set: EdgeSet, out_edges: Adjacency, group: ProcessGroup, cold: ColdStart | None) -> None:
        super().__init__(edge_set, group, cold)
        self._out_edges = out_edges
        self.capturable = edge_set.reverse is not None  # or else the store has no out-edges to keep on a GPU

    def nodes_to_embed(self, store: Store, seeds: LinkSeeds, keys: RandomKeys) -> Query:
        """Returns the sources, and then the destinations."""
        src_type, _, dst_type = self.edge_set.type
        src = seeds.nodes
        dst = seeds.dst.long()
        out_edges = store.samplers[self.edge_set.reverse].adjacency if self.edge_set.reverse else self._out_edges
        candidates = torch.cat([dst, src]) if self.one_type else dst
        mask = in_batch_mask(out_edges, src, candidates, self.one_type, store.books[src_type].group)
        edges = torch.stack([src, dst], 1)
        return Query(
            (Seeds(src_type, src, excluded_edges=edges), Seeds(dst_type, dst, excluded_edges=edges)),
            exclude=self.edge_set.both_directions,
            cold_start=self.cold_start,
            seeds=replace(seeds, false_negative_mask=mask),
        )

    def loss(self, head: SimilarityHead, z: Tensor, seeds: LinkSeeds, loss_weights: Tensor) -> Tensor:
        assert seeds.false_negative_mask is not None
        if self.one_type:  # the sources again, as candidates
            z = torch.cat([z, z[: len(seeds)]])
        return head.in_batch_loss(z, loss_weights, seeds.false_negative_mask, seeds.log_q.T.flatten(), self.group)

    def loss_bytes(self, num_seeds: int, batch_size: int, dim: int) -> int:
        return in_batch_bytes(num_seeds, 2 * batch_size if self.one_type else batch_size)


def link_task(worker: Worker, settings: TrainSettings) -> Task:
    """Returns the task of predicting the edges of --relation, each of which is an example. A collective."""
    edge_set = worker.graph.predicted(settings.relation)
    if edge_set.timed:
        return timed_link_task(worker, settings, edge_set)
    view = link_view(edge_set, settings)
    out_edges = worker.edges.out_edges(edge_set, view)
    seeds = _training_edges(worker, edge_set, view, out_edges)
    held_out = held_out_pairs(worker, edge_set, view)
    validation = ranking_validation(worker, edge_set, held_out)
    if validation is None:
        warn_of_no_validation()
    return Task(
        seeds=seeds,
        split=Split(training_view=view, evaluation_view=view, validation=validation, held_out=held_out),
        objective=LinkObjective(edge_set, out_edges, worker.group, cold_start(worker.graph, edge_set, settings)),
        head=SimilarityHead(settings.temperature),
        metric=RANKING_METRICS[0],
        relation=edge_set.relation,
    )


def _training_edges(worker: Worker, edge_set: EdgeSet, view: View, out_edges: Adjacency) -> LinkSeeds:
    """Returns the edges from the worker's own sources. A collective."""
    own = out_edges.slice(worker.books[edge_set.src.type].own_span)
    refuse_no_edges(worker, edge_set, len(own.indices))
    one_type = edge_set.src is edge_set.dst
    src_rows = torch.repeat_interleave(own.degrees())
    frequencies = worker.edges.own(edge_set, view).degrees()  # with which the worker's own nodes are candidates
    if one_type:
        frequencies = frequencies + own.degrees()
    log_frequencies = frequencies.float().log()
    book = worker.books[edge_set.dst.type]
    dst_chunks = book.group.pad_to_longest(own.source_chunks(), own.indices[:0])
    log_q = [torch.cat([book.fetch(log_frequencies, dst) for dst in dst_chunks])]
    if one_type:
        log_q.append(log_frequencies[src_rows])
    return LinkSeeds(edge_set.src.type, src_rows + own.first, dst=own.indices, log_q=torch.stack(log_q, 1))
