"""Node classification, with one class a node or several: the task and its evaluator."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.graph import TEST, VAL
from partitioning.formats.manifest import ModelManifest, Scores
from partitioning.io import log
from pipeline.config.settings import TrainSettings
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores import Seeds, Worker
from pipeline.tasks.examples import Examples
from pipeline.tasks.label_task import LabelTask
from pipeline.tasks.labels import Classes, Labels, read_labels
from pipeline.tasks.metrics import classification_scores, mean_over_workers
from pipeline.tasks.task import choose_metric

_MANY_CLASSES = 10


class NodeClassification(LabelTask):
    """Learns from labelled nodes with a linear head and cross-entropy, or binary cross-entropy for multi-label."""

    def __init__(self, labels: Labels, balanced: bool, device: torch.device) -> None:
        """A collective. With `balanced`, each class counts in inverse proportion to its frequency.

        A weighted loss is lowest at the true logits plus the logarithms of the weights. So the loss adds those to the
        head's outputs, and the head learns the true ones: its probabilities stay calibrated.
        """
        super().__init__(labels)
        group = labels.group
        known, count, multilabel = self.seeds.known_labels, len(labels.classes.names), labels.classes.multilabel
        sizes = group.all_reduce(known[:, :count].sum(0) if multilabel else torch.bincount(known, minlength=count))
        self._priors = (sizes + 0.5) / ((total := group.total(len(known))) + 1)
        inverses = (1 - self._priors) / self._priors if multilabel else total / (count * sizes.clamp(min=1))
        self._class_weights = inverses.to(device) if balanced else None
        if balanced:
            self.labels = replace(labels, classes=replace(labels.classes, weights=inverses.tolist()))

    @classmethod
    def from_examples(cls, worker: Worker, settings: TrainSettings, examples: Examples) -> Self:
        labels = read_labels(examples, worker.group, positive_class=settings.positive_class)
        task, binary = (
            cls(labels, settings.class_weight == "balanced", worker.device),
            labels.classes.positive is not None,
        )
        metrics = ["average_precision", "roc_auc"] * binary + ["micro_f1", "macro_f1"]
        task.metric = choose_metric(settings, metrics, "two classes" if binary else "these labels")
        if not settings.task and examples.labels.type == pa.int64() and len(labels.classes.names) > _MANY_CLASSES:
            log.info(
                "The labels are %d classes. If they are amounts, give --task regression.", len(labels.classes.names)
            )
        task.prepare(worker, settings)
        if unseen := labels.count_unseen(torch.cat([labels.of_split(VAL), labels.of_split(TEST)])):
            log.warning(
                f"{unseen:,} validation and test nodes have a class that no training node has. They count as wrong, "
                "and the loss is that of the others."
            )
        return task

    def evaluator(self, seeds: Seeds) -> "LabelEvaluator":
        return LabelEvaluator(self.labels.classes, seeds, self._class_weights)

    def manifest_fields(self) -> dict[str, Any]:
        classes = self.labels.classes
        positive_class = None if classes.positive is None else classes.names[classes.positive]
        threshold = None
        if classes.weights and classes.positive is not None:  # where the two weighted probabilities are equal
            threshold = classes.weights[1 - classes.positive] / sum(classes.weights)
        return {
            "classes": classes.names,
            "multilabel": classes.multilabel,
            "positive_class": positive_class,
            "class_weights": classes.weights,
            "threshold": threshold,
        }

    @torch.no_grad()
    def init_head(self, head: nn.Module | None, start: tuple[Model, ModelManifest] | None) -> None:
        """Starts the bias at the classes' frequencies, so that the first steps need not learn that a class is rare.

        A class that the model of --init-from has too takes that model's row.
        """
        assert isinstance(head, nn.Linear)
        logs = self._priors.log()
        prior_logits = self._priors.logit() if self.labels.classes.multilabel else logs - logs.mean()
        head.bias.copy_(prior_logits)
        if start and start[1].classes and isinstance(old := start[0].head, nn.Linear):
            old_rows = {name: row for row, name in enumerate(start[1].classes)}
            # Up to format version 3, --class-weight gave the logits of classes that are equally frequent.
            uncalibrated = start[1].settings.get("class_weight") and not start[1].class_weights
            for row, name in enumerate(self.labels.classes.names):
                if name in old_rows:
                    head.weight[row], head.bias[row] = old.weight[old_rows[name]], old.bias[old_rows[name]]
                    if uncalibrated:
                        head.bias[row] += prior_logits[row]

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        assert head is not None
        logits = head(z[: len(seeds)]).float()
        if self._class_weights is not None:
            logits = logits + self._class_weights.log()
        return (_cross_entropies(logits, seeds.known_labels, self._class_weights) * loss_weights).sum()


def _cross_entropies(logits: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Returns each node's loss. `targets` are class numbers, or for multi-label rows of flags."""
    if targets.dim() == 1:
        return F.cross_entropy(logits, targets.long(), class_weights, reduction="none")
    flags = targets[:, : logits.shape[1]].float()
    return F.binary_cross_entropy_with_logits(logits, flags, reduction="none", pos_weight=class_weights).mean(1)


class LabelEvaluator:
    """Scores the head's predictions for some labelled nodes."""

    def __init__(self, classes: Classes, seeds: Seeds, class_weights: Tensor | None = None) -> None:
        """`class_weights` are those of `classes`, on the device."""
        self.seeds = [seeds]
        self._classes = classes
        self._log_weights = None if class_weights is None else class_weights.log()
        self.scored: tuple[np.ndarray, np.ndarray] | None = None  # of two classes: the last scores, and the truth

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        """Returns each node's loss, its predicted class and the positive class's probability.

        For multi-label, the loss is followed by every class's probability.
        """
        assert head is not None
        classes, logits, targets = self._classes, head(z).float(), seeds.known_labels
        if classes.multilabel:
            return torch.cat([_cross_entropies(logits, targets)[:, None], classes.probabilities(logits)], 1)
        known = targets < len(classes.names)
        confidence = classes.probabilities(logits)[:, classes.positive or 0]
        predicted = (logits if self._log_weights is None else logits + self._log_weights).argmax(1)
        return torch.stack([_cross_entropies(logits, targets * known), predicted.float(), confidence], 1)

    def score(self, done: list[Seeds], group: ProcessGroup) -> Scores:
        classes, truth, rows = self._classes, done[0].known_labels.numpy(), done[0].data["outputs"].numpy()
        if classes.multilabel:
            scores = classification_scores(truth, classes.decide(rows[:, 1:]), group=group)
        else:
            scores = classification_scores(truth, rows[:, 1].astype(np.int64), classes.positive, rows[:, 2], group)
        if classes.positive is not None:
            self.scored = np.nan_to_num(rows[:, 2]), truth == classes.positive
        losses = rows[:, 0] if classes.multilabel else rows[truth < len(classes.names), 0]
        return scores | {"loss": mean_over_workers(losses, group)}
