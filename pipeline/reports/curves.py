"""For two classes, counts what each of some hundred thresholds would flag. The scores stay spread over the workers."""

from collections.abc import Iterable

import numpy as np
import torch

from partitioning.formats.manifest import Curve
from pipeline.heads.classes import ClassHead
from pipeline.runtime.process_group import ProcessGroup
from pipeline.tasks.evaluator import Computed
from pipeline.tasks.subsets import take_evenly
from pipeline.tasks.supervised import LabelEvaluator
from pipeline.tasks.task import Evaluation

_TOP = 10_001
_TOP_RANKS = np.unique(np.concatenate([np.geomspace(1, 10_000, 161).round(), range(1, 101)])).astype(int)
_SAMPLED = 100_000
_EVEN_STEPS = 400


def threshold_curves(
    results: Iterable[tuple[Evaluation, list[Computed]]], fixed_threshold: float | None, group: ProcessGroup
) -> dict[str, Curve]:
    """Returns the curve of each split whose labels are of two classes, and have both. A collective.

    A curve has the thresholds of --threshold and --class-weight, each hundredth, its own, and those of the splits
    before it. So what is chosen on validation owes nothing to the test, and can be looked up there.

    Args:
        results: Each evaluation, with what was computed for it.
        fixed_threshold: --threshold, if that is a number.
        group: The workers.
    """
    curves = {}
    thresholds = np.array([fixed_threshold or 0.0, *np.arange(101) / 100])
    for (split, evaluator, _), computed in results:
        head = evaluator.head if isinstance(evaluator, LabelEvaluator) else None
        if not isinstance(head, ClassHead) or head.kind.positive is None:
            continue
        seeds, summaries = computed[0]
        scores = head.positive_scores(summaries.numpy())
        by_weights = head.manifest_fields()["threshold"] or 0.0
        thresholds = np.unique(np.concatenate([thresholds, [by_weights], _between_ranks(scores, group)]))
        curve = _curve(scores, seeds.known_labels.numpy() == head.kind.positive, thresholds, group)
        if 0 < curve.positives[-1] < curve.flagged[-1]:
            curves[split] = curve
    return curves


def _curve(scores: np.ndarray, is_positive: np.ndarray, thresholds: np.ndarray, group: ProcessGroup) -> Curve:
    """Counts at rising `thresholds`, of which the first is 0. A collective."""
    places = np.searchsorted(thresholds, scores, "right") - 1
    own_counts = np.stack([np.bincount(places, weights, len(thresholds)) for weights in (None, is_positive, scores)])
    counts = group.all_reduce(torch.from_numpy(own_counts)).numpy()
    flagged, positives, score_sums = counts[:, ::-1].cumsum(1)
    return Curve(
        thresholds=thresholds[::-1].tolist(),
        flagged=flagged.astype(int).tolist(),
        positives=positives.astype(int).tolist(),
        score_sums=score_sums.round(4).tolist(),
    )


def _between_ranks(scores: np.ndarray, group: ProcessGroup) -> np.ndarray:
    """Returns thresholds at many of the top ranks, and at even ones. Each lies midway between two scores."""
    own_top = torch.from_numpy(np.sort(scores)[-_TOP:])
    top = np.sort(group.all_gather(own_top).numpy())[::-1][:_TOP]
    sample = np.sort(group.all_gather(take_evenly(torch.tensor(scores), _SAMPLED, group)).numpy())
    levels = np.unique(np.concatenate([top, sample])).astype(np.float64)
    at_top_ranks = top[_TOP_RANKS[len(top) >= _TOP_RANKS] - 1]
    at_even_ranks = sample[:: len(sample) // _EVEN_STEPS + 1]
    places = np.searchsorted(levels, np.concatenate([at_top_ranks, at_even_ranks]))
    midpoints: np.ndarray = ((levels[places] + levels[places - 1]) / 2)[places > 0]
    return midpoints
