"""Picks items from a list that is spread over the workers, with the same result on any number of them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from partitioning.formats.types import NodeType
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Seeds


@dataclass(frozen=True, kw_only=True)
class NumberedSeeds(Seeds):
    """Seeds that know their places in all workers' list, so that results can be put back in that order."""

    numbers: Tensor

    def gather_in_order(self, rows: Tensor, group: ProcessGroup) -> Tensor:
        """Returns all workers' `rows`, one for each of their seeds, in the order of the numbers. A collective."""
        order = group.all_gather(self.numbers.cpu()).argsort()
        return group.all_gather(rows)[order]


def own_seeds(node_type: NodeType, nodes: Tensor, own_span: range) -> Seeds:
    """Returns as seeds those of some nodes that this worker owns."""
    return Seeds(node_type, nodes[(nodes >= own_span.start) & (nodes < own_span.stop)])


def take_at(own: Tensor, positions: Callable[[int], Tensor], group: ProcessGroup) -> Tensor:
    """Picks from the list of all workers' items, and returns the picks that are this worker's `own`. A collective.

    `positions` gets the length of that list.
    """
    first, total = group.position(len(own))
    picks = positions(total) - first
    return own[picks[(picks >= 0) & (picks < len(own))]]


def take_evenly(own: Tensor, most: int, group: ProcessGroup) -> Tensor:
    """Returns this worker's part of at most `most` evenly spaced items of all workers'. A collective."""
    return take_at(own, lambda total: torch.arange(min(total, most)) * max(total, most) // most, group)
