"""Which nodes a seed may be contrasted with. A true neighbour must not be pushed away as a negative.

Shapes: B this worker's seeds, G the candidates of all workers.
"""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from partitioning.formats.graph import NodeSet
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Adjacency, PartitionBook, Seeds, View, Worker


@dataclass(frozen=True, kw_only=True)
class ContrastiveSeeds(Seeds):
    """Seeds that must each pick their partner from some candidates."""

    # [B, candidates], true for those that are no negatives. Only a batch has it, from its `nodes_to_embed`.
    false_negative_mask: Tensor | None = None


def false_negatives(neighbours: Adjacency, seeds: Tensor, candidates: Tensor, one_type: bool) -> Tensor:
    """Returns [B, candidates] booleans: those that are a seed's own `neighbours`, or the seed itself."""
    linked = neighbours.linked(seeds, candidates)
    return linked | (seeds[:, None] == candidates) if one_type else linked


def in_batch_mask(
    neighbours: Adjacency, seeds: Tensor, partners: Tensor, one_type: bool, group: ProcessGroup
) -> Tensor:
    """Returns [B, G] booleans: the other partners that are no negatives for a seed. A collective."""
    all_partners, own_rows = group.all_gather_in_step(partners)
    mask = false_negatives(neighbours, seeds, all_partners, one_type)
    mask.diagonal(own_rows.start).fill_(False)
    return mask


class NodePool:
    """The nodes of one type that have an edge in a view, numbered from 0. Negatives are drawn from them."""

    def __init__(self, worker: Worker, node_set: NodeSet, view: View, device: torch.device) -> None:
        """A collective."""
        book = worker.books[node_set.type]
        own_nodes = worker.edges.has_edges(node_set, view).nonzero().flatten() + book.own_span.start
        offsets = [0, *itertools.accumulate(worker.group.all_gather_int(len(own_nodes)))]
        spans = [range(start, stop) for start, stop in itertools.pairwise(offsets)]
        self.size = offsets[-1]
        self._book = PartitionBook(spans, book.group) if worker.partitioned else None
        self._nodes = (own_nodes if worker.partitioned else worker.group.all_gather(own_nodes)).to(device)

    def take(self, numbers: Tensor) -> Tensor:
        """Returns the nodes that have some numbers. A collective."""
        flat = numbers.flatten()
        nodes = self._book.fetch(self._nodes, flat) if self._book else self._nodes[flat]
        return nodes.view_as(numbers)
