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

    Args:
        truth: Class numbers, or for multi-label rows of flags.
        predicted: The same.
        positive: With two classes, the number of the positive one.
        confidence: The probability of that class.
        group: The workers that have the other examples.
    """
    if truth.ndim == 2:
        num_unseen = truth.shape[1] - predicted.shape[1]
        predicted = np.pad(predicted.astype(bool), [(0, 0), (0, num_unseen)])
        own_hits = (truth.astype(bool) & predicted).sum(0)
        own_totals = truth.sum(0, dtype=np.int64) + predicted.sum(0)
    else:
        both = np.concatenate([truth, predicted])
        num_classes = max(group.all_gather_int(int(both.max(initial=0)))) + 1
        own_hits = np.bincount(truth[truth == predicted], minlength=num_classes)
        own_totals = np.bincount(both, minlength=num_classes)
    true_positives, totals = group.all_reduce(torch.from_numpy(np.stack([own_hits, own_totals]))).numpy()
    seen = totals > 0
    scores: Scores = {
        "micro_f1": float(2 * true_positives.sum() / max(totals.sum(), 1)),
        "macro_f1": float(np.mean(2 * true_positives[seen] / totals[seen])) if seen.any() else 0.0,
    }
    if positive is not None and confidence is not None:
        scores |= ranking_scores(truth == positive, confidence, group)
    return scores


def regression_scores(truth: np.ndarray, predicted: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
    """Returns the mean absolute error, the root of the mean squared one, and R². A collective; there must be labels.

    If most of the labels' size has one sign, it adds `total_ratio`: the predictions' total over the labels'.
    """

    def mean(values: np.ndarray) -> float:
        return mean_over_workers(values, group) or 0.0

    errors = predicted - truth
    squared_error = mean(errors**2)
    variance = mean((truth - mean(truth)) ** 2)
    scores: Scores = {
        "mae": mean(np.abs(errors)),
        "rmse": squared_error**0.5,
        "r2": 1 - squared_error / variance if variance else None,
    }
    if abs(mean(truth)) > mean(np.abs(truth)) / 2:
        scores["total_ratio"] = mean(predicted) / mean(truth)
    return scores


def mean_over_workers(values: np.ndarray, group: ProcessGroup) -> float | None:
    """Returns the mean of all workers' values, or None if there are none. A collective."""
    total, count = group.all_reduce(torch.tensor([values.sum(dtype=np.float64), len(values)], dtype=torch.float64))
    return float(total / count) if count else None


def ranking_scores(is_positive: np.ndarray, confidence: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
    """Returns ROC AUC and average precision, which are None without both classes. A collective.

    It sorts by confidence across the workers, each of which then adds up its own stretch of the two curves.
    """
    counts = _own_stretch(-confidence, np.stack([is_positive, ~is_positive], 1), group)
    counts_by_worker = np.array(group.all_gather_object(counts.sum(0)))
    num_positives, num_negatives = counts_by_worker.sum(0)
    if not num_positives or not num_negatives:
        return {"roc_auc": None, "average_precision": None}
    positives, negatives = counts.T
    true_positives, false_positives = (counts.cumsum(0) + counts_by_worker[: group.rank].sum(0)).T
    own_area = np.sum(negatives * (true_positives - positives / 2))
    own_precision = np.sum(positives * true_positives / (true_positives + false_positives))
    area, precision = group.all_reduce(torch.tensor([own_area, own_precision], dtype=torch.float64)).tolist()
    return {
        "roc_auc": float(area / num_positives / num_negatives),
        "average_precision": float(precision / num_positives),
    }


def _own_stretch(values: np.ndarray, counts: np.ndarray, group: ProcessGroup) -> np.ndarray:
    """Gives each worker one range of all values. Returns the counts at each distinct value in this one's, in order."""
    levels, counts = _by_level(values, counts)
    own_quantiles = levels[:: len(levels) // _QUANTILES + 1]
    quantiles = np.sort(np.concatenate(group.all_gather_object(own_quantiles)))
    bounds = quantiles[np.arange(1, group.size) * len(quantiles) // group.size] if len(quantiles) else quantiles
    ranks = torch.from_numpy(np.searchsorted(bounds, levels, "right"))
    received = Exchange(group).send(Addressed(ranks, [torch.from_numpy(levels), torch.from_numpy(counts)]))
    return _by_level(*(column.numpy() for column in received))[1]


def _by_level(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct values in order, and their counts of positives and negatives. Ties stand or fall as one."""
    levels, places = np.unique(values, return_inverse=True)
    sums = [np.bincount(places, column, len(levels)) for column in counts.T]
    return levels, np.stack(sums, 1).astype(np.float64)
