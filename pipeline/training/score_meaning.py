"""Checks, before training, that the flags about `score` fit the labels."""

from partitioning.io import InputError, listed, log
from pipeline.config.positive_class import find_class, positive_by_name
from pipeline.config.settings import ThresholdSettings
from pipeline.config.thresholds import check_two_classes
from pipeline.config.train_spec import TrainSpec
from pipeline.tasks.task import Task


def check_classes(spec: TrainSpec, task: Task) -> None:
    """Refuses a --positive-class or a threshold that the labels do not fit, and logs what `score` will mean."""
    learnt = task.head.manifest_fields()
    classes = learnt.get("classes") or []
    positive = learnt.get("positive_class")
    wanted = spec.settings.positive_class
    is_found = positive is not None and find_class(classes, wanted) is not None
    if wanted is not None and not is_found and "positive_class" not in spec.inherited:
        names = listed([repr(name) for name in classes]) if classes else "none"
        raise InputError(
            f"--positive-class {wanted} must be one of two classes, with one class for each node or edge, and the "
            f"training labels' classes are: {names}. " + ("Leave it out." if positive is None else "Give one of them.")
        )
    if "threshold" not in spec.inherited:
        check_two_classes(spec.threshold, positive is not None)
    if positive is None:
        return
    by_rarity = not is_found and positive_by_name(classes) is None
    reason = (
        ", the rarer class. Give --positive-class to keep this choice even if the class frequencies change"
        if by_rarity
        else ""
    )
    log.info("`score` is the probability of %r%s.", positive, reason)
    flags = list(spec.threshold.changed(ThresholdSettings))
    if flags and spec.threshold.fixed_threshold is None and not task.split.validation:
        raise InputError(
            f"{flags[0]} needs validation labels of both classes, and there are none. Check the split, or give "
            "--threshold a number."
        )
