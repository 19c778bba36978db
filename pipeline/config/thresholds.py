"""Reads a model's `Curve`s: the threshold that a user asks for, and precision at the top. It imports no torch."""

import math

import numpy as np

from partitioning.formats.manifest import Curve, ModelManifest
from partitioning.io import InputError
from pipeline.config.settings import ThresholdSettings

_TOPS = (10, 100, 1000, 10_000)
_FEWEST_FOUND = 10  # validation positives, from which on a precision is more than luck


def choose_threshold(wanted: ThresholdSettings, model: ModelManifest) -> float | None:
    """Returns the threshold that the flags ask for, by the validation scores alone, or else the model's own."""
    flags = list(wanted.changed(ThresholdSettings))
    if not flags:
        return model.threshold
    check_two_classes(wanted, model.positive_class is not None)
    if wanted.fixed_threshold is not None:
        return wanted.fixed_threshold
    curve = model.curves.get("val")
    if not curve:
        raise InputError(
            f"{flags[0]} needs validation scores of both classes, and the model has kept none. Give --threshold a "
            "number, or train again with such validation nodes."
        )
    precision, recall = precision_and_recall(curve)
    if wanted.target_recall is not None:
        return curve.thresholds[int(np.argmax(recall >= wanted.target_recall))]
    if wanted.target_precision is None:
        f1 = 2 * precision * recall / (precision + recall).clip(min=1e-12)
        return curve.thresholds[int(np.argmax(f1))]
    return _threshold_for_precision(curve, wanted.target_precision, model.positive_class)


def _threshold_for_precision(curve: Curve, target: float, positive_class: object) -> float:
    """Returns the threshold that finds most at that precision.

    The top score or two reach any precision by luck. So some threshold that finds more must come within two standard
    errors of the target too.
    """
    precision, recall = precision_and_recall(curve)
    reaches = (precision >= target) & (recall > 0)
    fewest = min(_FEWEST_FOUND, (curve.positives[-1] + 1) // 2)
    finds_enough = np.array(curve.positives) >= fewest
    standard_errors = np.sqrt(target * (1 - target) / np.clip(curve.flagged, 1, None))
    comes_near = finds_enough & (precision + 2 * standard_errors >= target)
    if not reaches.any() or not comes_near.any():
        best = math.floor(1000 * precision[finds_enough].max()) / 1000
        raise InputError(
            f"No threshold reaches --target-precision {target:g} on validation: the best that finds {fewest} or more "
            f"of the class {positive_class!r} has a precision of {best:g}. Ask for that or less, or give "
            "--threshold auto."
        )
    return curve.thresholds[int(np.argmax(recall * reaches))]


def check_two_classes(wanted: ThresholdSettings, binary: bool) -> None:
    """Refuses any flag about the threshold, unless the model is `binary`."""
    flags = list(wanted.changed(ThresholdSettings))
    if flags and not binary:
        raise InputError(f"{flags[0]} is for a model of two classes. Leave it out.")


def precision_and_recall(curve: Curve) -> tuple[np.ndarray, np.ndarray]:
    """Returns both at each threshold. One that flags nothing has a precision of 0."""
    positives = np.array(curve.positives)
    return positives / np.clip(curve.flagged, 1, None), positives / positives[-1]


def at_threshold(curve: Curve, threshold: float) -> dict[str, float]:
    """Returns the precision, the recall and the number flagged at one of the curve's thresholds."""
    place = int(np.argmin(np.abs(np.array(curve.thresholds) - threshold)))
    precision, recall = precision_and_recall(curve)
    return {"precision": float(precision[place]), "recall": float(recall[place]), "flagged": curve.flagged[place]}


def precision_at_top(curve: Curve) -> dict[str, float]:
    """Returns the share of positives among the k highest scores, for some k. Ties count at their average."""
    found = np.interp(_TOPS, [0, *curve.flagged], [0, *curve.positives])
    return {str(k): float(count / k) for k, count in zip(_TOPS, found, strict=True) if k <= curve.flagged[-1]}
