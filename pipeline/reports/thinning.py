"""Thins a baseline's training rows without starving a rare class."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.heads.labels import Classes, LabelKind
from pipeline.runtime.process_group import ProcessGroup
from pipeline.tasks.subsets import take_evenly


class Thinned(NamedTuple):
    """The places of a worker's rows that are kept, and for each class how many rows one of those stands for."""

    places: Tensor
    class_factors: np.ndarray | None


def thin(labels: Tensor, kind: LabelKind, most: int, group: ProcessGroup) -> Thinned:
    """Keeps at most `most` of all workers' rows, the same on any number of workers. A collective.

    Rows that each have one class are thinned class by class, and any others evenly.
    """
    if isinstance(kind, Classes) and not kind.multilabel and group.total(len(labels)) > most:
        return _thin_by_class(labels, len(kind.names), most, group)
    return Thinned(take_evenly(torch.arange(len(labels)), most, group), None)


def _thin_by_class(labels: Tensor, num_classes: int, most: int, group: ProcessGroup) -> Thinned:
    """Up to half of the kept rows are shared equally among the classes, and the rest in proportion to their sizes."""
    classes = labels.numpy().clip(max=num_classes)  # those that training never saw count as one more class
    own_counts = np.bincount(classes, minlength=num_classes + 1)
    counts_by_worker = np.array(group.all_gather_object(own_counts))
    counts = counts_by_worker.sum(0)
    assured = np.minimum(counts, most // (2 * num_classes))
    others = (counts - assured).cumsum()
    quotas = assured + np.diff(others * (most - assured.sum()) // others[-1], prepend=0)

    order = np.argsort(classes, kind="stable")
    sorted_classes = classes[order]
    first_ranks = counts_by_worker[: group.rank].sum(0) - (own_counts.cumsum() - own_counts)
    ranks = np.arange(len(classes)) + first_ranks[sorted_classes]  # among all workers' rows of that class
    kept = ranks * quotas[sorted_classes] % counts[sorted_classes] < quotas[sorted_classes]
    factors = counts.clip(min=1) / quotas.clip(min=1)
    return Thinned(torch.from_numpy(np.sort(order[kept])), factors[:num_classes])


def unthinned(probabilities: np.ndarray, class_factors: np.ndarray | None) -> np.ndarray:
    """Corrects the probabilities [rows, classes] of a model that was fitted to thinned rows."""
    if class_factors is None:
        return probabilities
    weighted = probabilities * class_factors
    corrected: np.ndarray = weighted / weighted.sum(1, keepdims=True)
    return corrected
