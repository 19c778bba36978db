"""Scores of classification and regression, over predictions that stay spread among the workers."""

import numpy as np
import torch

from partitioning.formats.manifest import Scores
from pipeline.runtime.exchange import Addressed, Exchange
from pipeline.runtime.process_group import ALONE, ProcessGroup

_QUANTILES = 256  # of each worker's confidences, from which their ranges are chosen


def classification_scores(
    truth: np.ndarray,
    predicted: np.ndarray,
    positive: int | None = None,
    confidence: np.ndarray | None = None,
    group: ProcessGroup = ALONE,
) -> Scores:
    """Returns F1 scores as scikit-learn defines them, and for two classes ROC AUC and average precision. A collective.

    `truth` and `predicted` are class numbers, or for multi-label rows of flags. `confidence` is the probability of the
    class `positive`.
    """
    if truth.ndim == 2:
        predicted = np.pad(predicted.astype(bool), [(0, 0), (0, truth.shape[1] - predicted.shape[1])])
        counts = [(truth.astype(bool) & predicted).sum(0), truth.sum(0, dtype=np.int64) + predicted.sum(0)]
    else:
        both = np.concatenate([truth, predicted])
        classes = max(group.all_gather_int(int(both.max(initial=0)))) + 1
        counts = [np.bincount(values, minlength=classes) for values in (truth[truth == predicted], both)]
    true_positives, denominators = group.all_reduce(torch.from_numpy(np.stack(counts))).numpy()
    seen = denominators > 0
    scores: Scores = {
        "micro_f1": float(2 * true_positives.sum() / max(denominators.sum(), 1)),
        "macro_f1": float(np.mean(2 * true_positives[seen] / denominators[seen])) if seen.any() else 0.0,
    }
    if positive is not None and confidence is not None:
        scores |= _ranking_scores(truth == positive, confidence, group)
    return scores


def regression_scores(truth: np.ndarray, predicted: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
    """Returns the mean absolute error, the root of the mean squared one, and R². A collective; there must be labels."""
    errors, center = predicted - truth, mean_over_workers(truth, group) or 0.0
    absolute, squared, variance = (
        mean_over_workers(each, group) or 0.0 for each in (np.abs(errors), errors**2, (truth - center) ** 2)
    )
    return {"mae": absolute, "rmse": squared**0.5, "r2": 1 - squared / variance if variance else None}


def mean_over_workers(values: np.ndarray, group: ProcessGroup) -> float | None:
    """Returns the mean of all workers' values, or None if there are none. A collective."""
    total, count = group.all_reduce(torch.tensor([values.sum(dtype=np.float64), len(values)], dtype=torch.float64))
    return float(total / count) if count else None


def _ranking_scores(is_positive: np.ndarray, confidence: np.ndarray, group: ProcessGroup) -> Scores:
    """Sorts by confidence across the workers, each of which then adds up its own stretch of the two curves."""
    levels, counts = _by_level(-confidence, np.stack([is_positive, ~is_positive], 1))
    quantiles = np.sort(np.concatenate(group.all_gather_object(levels[:: len(levels) // _QUANTILES + 1])))
    bounds = quantiles[np.arange(1, group.size) * len(quantiles) // group.size] if len(quantiles) else quantiles
    columns = [torch.from_numpy(levels), torch.from_numpy(counts)]
    received = Exchange(group).send(Addressed(torch.from_numpy(np.searchsorted(bounds, levels, "right")), columns))
    _, counts = _by_level(*(column.numpy() for column in received))
    totals = np.array(group.all_gather_object(counts.sum(0)))
    (positives, negatives), (found, false) = totals.sum(0), (counts.cumsum(0) + totals[: group.rank].sum(0)).T
    if not positives or not negatives:
        return {"roc_auc": None, "average_precision": None}
    sums = [np.sum(counts[:, 1] * (found - counts[:, 0] / 2)), np.sum(counts[:, 0] * found / (found + false))]
    area, precision = group.all_reduce(torch.tensor(sums, dtype=torch.float64)).tolist()
    return {"roc_auc": float(area / positives / negatives), "average_precision": float(precision / positives)}


def _by_level(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values in order, and their counts of positives and negatives. Ties stand or fall as one."""
    levels, which = np.unique(values, return_inverse=True)
    return levels, np.stack([np.bincount(which, column, len(levels)) for column in counts.T], 1).astype(np.float64)
