"""Counts what each of some hundred thresholds would flag, over scores that stay spread among the workers."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from partitioning.formats.manifest import Curve
from pipeline.runtime.process_group import ProcessGroup
from pipeline.tasks.task import take_evenly

_TOP, _SAMPLED, _EVEN_STEPS = 10_001, 100_000, 400
_TOP_RANKS = np.unique(np.concatenate([np.geomspace(1, 10_000, 161).round(), range(1, 101)])).astype(int)


def score_curves(
    scored: Mapping[str, tuple[np.ndarray, np.ndarray]], given: Iterable[float], group: ProcessGroup
) -> dict[str, Curve]:
    """Returns the curve of each split that has both classes, from its scores and which are positive. A collective.

    A curve has the `given` thresholds, each hundredth, its own, and those of the splits before it. So what is chosen
    on validation owes nothing to the test, and can be looked up there.
    """
    curves, thresholds = {}, np.array([*given, *np.arange(101) / 100])
    for name, (scores, is_positive) in scored.items():
        thresholds = np.unique(np.concatenate([thresholds, _between_ranks(scores, group)]))
        places = np.searchsorted(thresholds, scores, "right") - 1
        counts = np.stack([np.bincount(places, each, len(thresholds)) for each in (None, is_positive, scores)])
        flagged, positives, sums = group.all_reduce(torch.from_numpy(counts)).numpy()[:, ::-1].cumsum(1)
        if 0 < positives[-1] < flagged[-1]:
            columns = thresholds[::-1], flagged.astype(int), positives.astype(int), sums.round(4)
            curves[name] = Curve(*(column.tolist() for column in columns))
    return curves


def _between_ranks(scores: np.ndarray, group: ProcessGroup) -> np.ndarray:
    """Returns thresholds at many of the top ranks, and at even ones. Each lies midway between two scores."""
    top = np.sort(group.all_gather(torch.from_numpy(np.sort(scores)[-_TOP:])).numpy())[::-1][:_TOP]
    sample = np.sort(group.all_gather(take_evenly(torch.tensor(scores), _SAMPLED, group)).numpy())
    levels = np.unique(np.concatenate([top, sample])).astype(np.float64)
    chosen = np.concatenate([top[_TOP_RANKS[len(top) >= _TOP_RANKS] - 1], sample[:: len(sample) // _EVEN_STEPS + 1]])
    places = np.searchsorted(levels, chosen)
    midpoints: np.ndarray = ((levels[places] + levels[places - 1]) / 2)[places > 0]
    return midpoints
