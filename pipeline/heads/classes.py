"""The head for classes, one an example or several.

Shapes: B examples, C classes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.formats.embeddings import as_lists
from partitioning.formats.manifest import ModelManifest, Scores
from pipeline.config.settings import TrainSettings
from pipeline.heads.head import Head, LabelHead, TrainingLabels
from pipeline.heads.labels import Classes
from pipeline.heads.metrics import classification_scores, mean_over_workers
from pipeline.runtime.process_group import ALONE, ProcessGroup

_FOR_TWO_CLASSES = ("average_precision", "roc_auc")


class ClassHead(LabelHead):
    """Outputs a logit for each class, and learns by cross-entropy, or by binary cross-entropy for multi-label.

    With --class-weight, a weighted loss is lowest at the true logits plus the logarithms of the weights. So the loss
    adds those to the outputs, and the head learns the true logits: its probabilities stay calibrated.
    """

    unit = "log-odds"
    kind: Classes

    def __init__(self, dim: int, classes: Classes) -> None:
        super().__init__(dim, len(classes.names))
        self.kind = classes
        self._priors: Tensor | None = None  # each class's share of the training labels, if it was fitted to them
        self._is_calibrated = True
        self._class_weights: dict[torch.device, Tensor] = {}  # no buffer, since the manifest has them

    @classmethod
    def fit(cls, labels: TrainingLabels, settings: TrainSettings) -> Self:
        classes = labels.kind
        assert isinstance(classes, Classes)
        num_classes = len(classes.names)
        if classes.multilabel:
            own_sizes = labels.values[:, :num_classes].sum(0)
        else:
            own_sizes = torch.bincount(labels.values, minlength=num_classes)
        sizes = labels.group.all_reduce(own_sizes)
        total = labels.group.total(len(labels.values))
        priors = (sizes + 0.5) / (total + 1)
        if settings.class_weight == "balanced":
            weights = (1 - priors) / priors if classes.multilabel else total / (num_classes * sizes.clamp(min=1))
            classes = replace(classes, weights=weights.tolist())
        head = cls(settings.dim, classes)
        head._priors = priors
        return head

    @classmethod
    def from_manifest(cls, manifest: ModelManifest) -> Self:
        head = cls(manifest.settings["dim"], Classes.from_manifest(manifest))
        # Up to format version 3, --class-weight gave the logits of classes that are equally frequent.
        head._is_calibrated = bool(manifest.class_weights) or not manifest.settings.get("class_weight")
        return head

    def manifest_fields(self) -> dict[str, Any]:
        classes = self.kind
        positive = classes.positive
        threshold = classes.threshold
        if threshold is None and classes.weights and positive is not None:
            threshold = classes.weights[1 - positive] / sum(classes.weights)  # both weighted probabilities are equal
        return {
            "classes": classes.names,
            "multilabel": classes.multilabel,
            "positive_class": None if positive is None else classes.names[positive],
            "class_weights": classes.weights,
            "threshold": threshold,
        }

    @torch.no_grad()
    def init_weights(self, earlier: Head | None) -> None:
        """Starts the bias at the classes' frequencies, so that the first steps need not learn that a class is rare.

        A class that the `earlier` head has too takes that head's row.
        """
        assert self._priors is not None
        log_priors = self._priors.log()
        prior_logits = self._priors.logit() if self.kind.multilabel else log_priors - log_priors.mean()
        self.bias.copy_(prior_logits)
        if not isinstance(earlier, ClassHead):
            return
        earlier_rows = {name: row for row, name in enumerate(earlier.kind.names)}
        for row, name in enumerate(self.kind.names):
            if name in earlier_rows:
                self.weight[row] = earlier.weight[earlier_rows[name]]
                self.bias[row] = earlier.bias[earlier_rows[name]]
                if not earlier._is_calibrated:
                    self.bias[row] += prior_logits[row]

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return _cross_entropies(self._weighted(outputs.float()), labels, self._weights_on(outputs.device))

    def predict(self, outputs: Tensor) -> Tensor:
        """Returns the probabilities [B, C]."""
        return outputs.float().sigmoid() if self.kind.multilabel else outputs.float().softmax(1)

    def metrics(self, predictions: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        return self.kind.scores(predictions, labels, group)

    @property
    def metric_names(self) -> list[str]:
        if self.kind.positive is None:
            return [name for name in super().metric_names if name not in _FOR_TWO_CLASSES]
        return super().metric_names

    def columns(self, predictions: np.ndarray) -> dict[str, Any]:
        columns = {"prediction": self.kind.predicted_labels(predictions), "probabilities": as_lists(predictions)}
        if self.kind.positive is not None:
            columns["score"] = predictions[:, self.kind.positive]
        return columns

    def summarize(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns each example's unweighted loss, and then its probabilities.

        With one class of more than two, only the predicted class and its probability follow, as there may be thousands.
        """
        logits = outputs.float()
        if not self.kind.multilabel:
            labels = labels.where(labels < len(self.kind.names), 0)  # `score` drops the losses of unseen classes
        losses = _cross_entropies(logits, labels)[:, None]
        if self._keeps_probabilities:
            return torch.cat([losses, self.predict(logits)], 1)
        predicted = self._weighted(logits).argmax(1, keepdim=True)
        return torch.cat([losses, predicted.float(), self.predict(logits).gather(1, predicted)], 1)

    def score(self, summaries: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        if self._keeps_probabilities:
            scores = self.metrics(summaries[:, 1:], labels, group)
        else:
            scores = classification_scores(labels, summaries[:, 1].astype(np.int64), group=group)
        losses = summaries[:, 0]
        if not self.kind.multilabel:
            losses = losses[labels < len(self.kind.names)]
        return scores | {"loss": mean_over_workers(losses, group)}

    @property
    def _keeps_probabilities(self) -> bool:
        has_other_metrics = type(self).metrics is not ClassHead.metrics  # a subclass's may need them
        return self.kind.multilabel or self.kind.positive is not None or has_other_metrics

    def positive_scores(self, summaries: np.ndarray) -> np.ndarray:
        """For two classes, returns the positive one's probabilities [B], from what `summarize` gave."""
        assert self.kind.positive is not None
        return np.nan_to_num(summaries[:, 1 + self.kind.positive])

    def predicted_classes(self, summaries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For one class in each row, returns the predicted one [B] and its probability, from what `summarize` gave."""
        if not self._keeps_probabilities:
            return summaries[:, 1].astype(np.int64), summaries[:, 2]
        predicted = self.kind.decide(summaries[:, 1:])
        return predicted, summaries[np.arange(len(predicted)), 1 + predicted]

    def explained(self, outputs: Tensor) -> Callable[[Tensor], Tensor]:
        """That is the log-odds of the positive class, or else of the one that `outputs` predict."""
        chosen = self._explained_classes(outputs)

        def log_odds(logits: Tensor) -> Tensor:
            own = logits.gather(1, chosen)[:, 0]
            if self.kind.multilabel or len(self.kind.names) == 1:
                return own
            return own - logits.scatter(1, chosen, -torch.inf).logsumexp(1)

        return log_odds

    def describe(self, outputs: Tensor) -> dict[str, Any]:
        description = {} if self.kind.threshold is None else {"threshold": self.kind.threshold}
        return description | {"class": self.kind.names[int(self._explained_classes(outputs))]}

    def _explained_classes(self, outputs: Tensor) -> Tensor:
        """Returns a class number [B, 1] for each example."""
        if self.kind.positive is None:
            return self._weighted(outputs).argmax(1, keepdim=True)
        return torch.full((len(outputs), 1), self.kind.positive, device=outputs.device)

    def _weighted(self, logits: Tensor) -> Tensor:
        """Returns the logits with any class weights applied. The largest is then the predicted class's."""
        weights = self._weights_on(logits.device)
        return logits if weights is None else logits + weights.log()

    def _weights_on(self, device: torch.device) -> Tensor | None:
        """Copies the class weights to a device only once, in a CUDA graph's warm-up, since a captured step may not."""
        if self.kind.weights is None:
            return None
        if device not in self._class_weights:
            self._class_weights[device] = torch.tensor(self.kind.weights, device=device)
        return self._class_weights[device]


def _cross_entropies(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """Returns each example's loss. `labels` are class numbers [B], or for multi-label rows of flags."""
    if labels.dim() == 1:
        return F.cross_entropy(logits, labels.long(), class_weights, reduction="none")
    flags = labels[:, : logits.shape[1]].float()
    return F.binary_cross_entropy_with_logits(logits, flags, reduction="none", pos_weight=class_weights).mean(1)
