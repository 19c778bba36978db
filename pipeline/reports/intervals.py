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
    groups = (mix(nodes.astype(np.uint64)) % np.uint64(_GROUPS)).astype(np.int64)
    is_enough = len(nodes) >= _FEWEST_ROWS and len(np.unique(groups)) > _GROUPS // 2
    scores_without = [score(groups != group) for group in range(_GROUPS)] if is_enough else []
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


def _around(difference: float, standard_error: float) -> tuple[float, float]:
    return difference - _STANDARD_ERRORS * standard_error, difference + _STANDARD_ERRORS * standard_error
