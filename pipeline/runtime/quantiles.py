"""Exact quantiles of values that stay spread over the workers."""

import numpy as np

from pipeline.runtime.process_group import ProcessGroup


def _ordered_bits(bits: np.ndarray) -> np.ndarray:
    """Maps the bits of floats to integers in the floats' order, and back."""
    mapped: np.ndarray = bits ^ (bits >> 63 & 2**63 - 1)  # a negative float has all but its sign bit flipped
    return mapped


def quantile(values: np.ndarray, fraction: float, group: ProcessGroup) -> float:
    """Returns the value that has `fraction` of all workers' values below it. A collective; there must be some.

    It bisects the 2^64 possible floats, and at each step the workers share only how many of theirs are not above it.
    """
    ordered = (values.astype(np.float64) + 0.0).view(np.int64)  # adding zero turns -0.0 into 0.0
    ordered = np.sort(_ordered_bits(ordered))
    total = group.total(len(values))
    wanted_position = min(int(fraction * total), total - 1)
    low = -(2**63)
    high = 2**63 - 1
    while low < high:
        middle = (low + high) // 2
        num_up_to_middle = group.total(int(np.searchsorted(ordered, middle, "right")))
        if num_up_to_middle > wanted_position:
            high = middle
        else:
            low = middle + 1
    return float(_ordered_bits(np.array([low], np.int64)).view(np.float64)[0])


def start_of_latest(times: np.ndarray, share: float, group: ProcessGroup) -> float | None:
    """Returns the time at which about the latest `share` of all workers' times begin. A collective.

    Equal times stay together, and some always come before it. If all are equal, it returns None.
    """
    if not group.total(len(times)):
        return None
    start = quantile(times, 1 - share, group)
    if group.total(int((times < start).sum())):
        return start
    later = times[times > start]
    if not group.total(len(later)):
        return None
    return quantile(later, 0, group)
