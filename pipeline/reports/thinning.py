"""Thins a baseline's training rows without starving a rare class."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.runtime.process_group import ProcessGroup
from pipeline.tasks.labels import NUMBERS, Classes
from pipeline.tasks.task import take_evenly


class Thinned(NamedTuple):
    """The places of a worker's rows that are kept, and for each class how many rows one of those stands for."""

    places: Tensor
    class_factors: np.ndarray | None


def thin_by_class(labels: Tensor, classes: Classes, most: int, group: ProcessGroup) -> Thinned:
    """Keeps at most `most` of all workers' rows, the same on any number of workers. A collective.

    Up to half of those are shared equally among the classes, and the rest in proportion to their sizes.
    """
    if classes == NUMBERS or classes.multilabel or group.total(len(labels)) <= most:
        return Thinned(take_evenly(torch.arange(len(labels)), most, group), None)
    num_classes = len(classes.names)
    values = labels.numpy().clip(max=num_classes)  # those that training never saw count as one more class
    own_counts = np.bincount(values, minlength=num_classes + 1)
    counts_by_worker = np.array(group.all_gather_object(own_counts))
    counts = counts_by_worker.sum(0)
    assured = np.minimum(counts, most // (2 * num_classes))
    others = (counts - assured).cumsum()
    quotas = assured + np.diff(others * (most - assured.sum()) // others[-1], prepend=0)

    order = np.argsort(values, kind="stable")
    of_row = values[order]
    first_ranks = counts_by_worker[: group.rank].sum(0) - (own_counts.cumsum() - own_counts)
    ranks = np.arange(len(values)) + first_ranks[of_row]  # among all workers' rows of that class
    kept = ranks * quotas[of_row] % counts[of_row] < quotas[of_row]
    factors = counts.clip(min=1) / quotas.clip(min=1)
    return Thinned(torch.from_numpy(np.sort(order[kept])), factors[:num_classes])
