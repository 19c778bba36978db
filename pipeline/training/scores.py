"""Scores of predictions, as scikit-learn defines them. A score that the labels leave undefined is None."""

import numpy as np

Scores = dict[str, float | None]


def classification_scores(
    truth: np.ndarray, predicted: np.ndarray, positive: int | None = None, confidence: np.ndarray | None = None
) -> Scores:
    """`truth` and `predicted` are class numbers, or for multi-label rows of flags. `confidence` is in `positive`."""
    if truth.ndim == 2:
        predicted = np.pad(predicted.astype(bool), [(0, 0), (0, truth.shape[1] - predicted.shape[1])])
        hits, claims = (truth.astype(bool) & predicted).sum(0), truth.sum(0, dtype=np.int64) + predicted.sum(0)
    else:
        claims = np.bincount(np.concatenate([truth, predicted]))
        hits = np.bincount(truth[truth == predicted], minlength=len(claims))
    seen = claims > 0
    scores: Scores = {
        "micro_f1": float(2 * hits.sum() / max(claims.sum(), 1)),
        "macro_f1": float(np.mean(2 * hits[seen] / claims[seen])) if seen.any() else 0.0,
    }
    if positive is not None and confidence is not None:
        scores |= ranking_scores(truth == positive, confidence)
    return scores


def ranking_scores(is_positive: np.ndarray, confidence: np.ndarray) -> Scores:
    if is_positive.all() or not is_positive.any():
        return {"roc_auc": None, "average_precision": None}
    _, level = np.unique(-confidence, return_inverse=True)  # ties stand or fall together
    found = np.concatenate([[0], np.bincount(level, is_positive).cumsum()])
    flagged = np.concatenate([[0], np.bincount(level).cumsum()])
    recall, false_alarms = found / found[-1], (flagged - found) / (flagged[-1] - found[-1])
    return {
        "roc_auc": float(np.sum(np.diff(false_alarms) * (recall[1:] + recall[:-1]) / 2)),
        "average_precision": float(np.sum(np.diff(recall) * found[1:] / flagged[1:])),
    }
