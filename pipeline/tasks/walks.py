"""Short random walks, which give each node a partner to be near."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from partitioning.formats.graph import EdgeSet
from partitioning.formats.types import EdgeType
from partitioning.io import InputError
from pipeline import kernels
from pipeline.runtime.hashing import below
from pipeline.runtime.process_group import ProcessGroup
from pipeline.sampling.minibatch import RandomKeys
from pipeline.stores import Store, View, Worker
from pipeline.tasks.negatives import ContrastiveSeeds


class Walks(NamedTuple):
    """The edges that walks follow, as training sees them. Between two types, a walk goes back and forth."""

    edge_types: tuple[EdgeType, ...]  # of the first step, which leads to the seeds' type, and of any reverse
    degrees: Tensor  # in the first, of the worker's own nodes of the seeds' type
    out_degrees: Tensor  # and of its own nodes of the ends' type

    @classmethod
    def on(cls, worker: Worker, edge_set: EdgeSet, view: View) -> Self:
        """Refuses a view that has no edges. A collective."""
        degrees = worker.edges.own(edge_set, view).degrees()
        if not worker.group.total(int(degrees.sum())):
            raise InputError(
                f"Training sees no edges in {worker.graph.folder}, so there are no walks to learn from. Check the edge "
                "table and --inductive, or give labels and use --objective supervised."
            )
        return cls(edge_set.both_directions, degrees, worker.edges.out_degrees(edge_set, view))

    def starts(self, group: ProcessGroup) -> ContrastiveSeeds:
        """Returns the worker's own nodes from which a walk can start. A collective."""
        first, _ = group.position(len(self.degrees))
        _, _, start_type = self.edge_types[0]
        return ContrastiveSeeds(start_type, self.degrees.nonzero().flatten() + first)


def walk_ends(store: Store, edge_types: tuple[EdgeType, ...], starts: Tensor, longest: int, keys: RandomKeys) -> Tensor:
    """Returns, for each of the seeds `starts`, where a random walk of 1 to `longest` steps ends.

    A walk is drawn hop by hop from the store, so it works wherever the sampler does. One that returns to its start ends
    at the node before, and so does one between two types that returns to its start's type. A start with no neighbours
    is paired with itself, or between two types with node 0.

    Args:
        store: The graph as training sees it.
        edge_types: The one that every step follows, or the two that steps between two types follow in turn.
        starts: The nodes to start from.
        longest: The most steps.
        keys: The step's random keys.
    """
    store = store.for_walks()
    mix = kernels.on(starts.device).mix
    one_type = len(edge_types) == 1
    lengths = 1 + below(mix(starts ^ keys.walk_length), longest)
    current = starts
    ends = starts if one_type else torch.zeros_like(starts)
    is_walking = lengths > 0
    for hop, key in enumerate(mix(keys.walk + torch.arange(longest, device=starts.device))):
        block = store.sample(edge_types[hop % len(edge_types)], current, fanout=1, key=key, nodes_are_seeds=hop == 0)
        current = block.index[:, 0]
        is_walking = is_walking & (block.counts > 0) & (hop < lengths)
        if one_type:
            ends = torch.where(is_walking & (current != starts), current, ends)
        elif hop % 2 == 0:
            ends = torch.where(is_walking, current, ends)
    return ends
