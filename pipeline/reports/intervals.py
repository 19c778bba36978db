"""95% intervals for the difference between a model's score and a baseline's, on the same rows.

They tell how much the difference depends on which nodes were scored, and nothing of other periods or trainings.
"""

from collections.abc import Callable

import numpy as np

from partitioning.formats.id_hashes import mix
from pipeline.reports.evidence import Comparison, Jackknife

_GROUPS = 20
_STANDARD_ERRORS = 2.09  # Student's t, for so many groups
_FEWEST_ROWS = 2 * _GROUPS

Score = Callable[[np.ndarray], float | None]
"""From a mask of some rows to their score."""


def jackknife(nodes: np.ndarray, score: Score) -> Jackknife:
    """Scores some rows, and again without each group of their `nodes`."""
    groups = _groups_of(nodes)
    scores_without = [score(groups != group) for group in range(_GROUPS)] if _are_enough(groups) else []
    return Jackknife(groups, score(groups >= 0), scores_without)


def compare_by_jackknife(metric: str, ours: Jackknife, baseline: str, score: Score) -> Comparison | None:
    """`score` is the baseline's."""
    theirs = score(ours.groups >= 0)
    if ours.score is None or theirs is None:
        return None
    theirs_without = [score(ours.groups != group) for group in range(len(ours.scores_without))]
    differences = np.array(ours.scores_without, float) - np.array(theirs_without, float)
    interval = None
    if len(differences) and np.isfinite(differences).all():
        interval = _around(ours.score - theirs, float(np.sqrt((_GROUPS - 1) * differences.var())))
    return Comparison(metric, baseline, ours.score, theirs, interval)


def compare_means(metric: str, ours: np.ndarray, baseline: str, theirs: np.ndarray) -> Comparison:
    """Does the same for a score that is the mean of one value for each node."""
    differences = ours - theirs
    interval = None
    if len(differences) >= _GROUPS:
        interval = _around(float(differences.mean()), float(differences.std(ddof=1) / np.sqrt(len(differences))))
    return Comparison(metric, baseline, float(ours.mean()), float(theirs.mean()), interval)


def interval_of_mean(nodes: np.ndarray, differences: np.ndarray) -> tuple[float, float] | None:
    """Does the same for the mean of a matrix, whose rows belong to `nodes` and whose columns are a sample too."""
    row_groups = _groups_of(nodes)
    column_groups = np.arange(differences.shape[1]) % _GROUPS
    if not _are_enough(row_groups) or len(column_groups) < _GROUPS:
        return None
    means = [(differences @ (column_groups != group))[row_groups != group].mean() for group in range(_GROUPS)]
    columns_left = len(column_groups) - np.bincount(column_groups)
    standard_error = np.sqrt((_GROUPS - 1) * np.var(means / columns_left))
    return _around(float(differences.mean()), float(standard_error))


def _groups_of(nodes: np.ndarray) -> np.ndarray:
    return (mix(nodes.astype(np.uint64)) % np.uint64(_GROUPS)).astype(np.int64)


def _are_enough(groups: np.ndarray) -> bool:
    return len(groups) >= _FEWEST_ROWS and len(np.unique(groups)) > _GROUPS // 2


def _around(difference: float, standard_error: float) -> tuple[float, float]:
    return difference - _STANDARD_ERRORS * standard_error, difference + _STANDARD_ERRORS * standard_error
