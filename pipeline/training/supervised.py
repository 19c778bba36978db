"""Learning from labels: cross-entropy, or its sigmoid form for multi-label targets."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from partitioning.graph import TRAIN
from pipeline.model.sage import Sage
from pipeline.sampling.keys import Keys
from pipeline.stores.store import Store
from pipeline.training.labels import Labels
from pipeline.training.scores import Scores, classification_scores


def _logits(network: Sage, z: Tensor) -> Tensor:
    assert network.head is not None
    logits: Tensor = network.head(z).float()
    return logits


def _losses(logits: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
    if targets.dim() == 1:
        return F.cross_entropy(logits, targets.long(), class_weights, reduction="none")
    flags = targets[:, : logits.shape[1]].float()
    return F.binary_cross_entropy_with_logits(logits, flags, reduction="none", pos_weight=class_weights).mean(1)


class Supervised:
    def __init__(self, labels: Labels, balanced: bool, device: torch.device) -> None:
        self.seeds = labels.nodes(TRAIN)
        known, count = labels.values[self.seeds], len(labels.classes.names)
        # Only the training labels are kept, so that no other can reach a gradient.
        self._targets = torch.zeros_like(labels.values).index_copy_(0, self.seeds, known).to(device)
        self._multilabel = labels.classes.multilabel
        sizes = known[:, :count].sum(0) if self._multilabel else torch.bincount(known, minlength=count)
        self._priors = (sizes + 0.5) / (len(known) + 1)
        weights = (1 - self._priors) / self._priors if self._multilabel else len(known) / (count * sizes.clamp(min=1))
        self._class_weights = weights.to(device) if balanced else None

    def head_bias(self) -> Tensor | None:
        """Starts the head at the classes' shares, so that the first steps need not learn that a class is rare."""
        if self._class_weights is not None:
            return None
        return self._priors.logit() if self._multilabel else self._priors.log() - self._priors.log().mean()

    def expand(self, store: Store, seeds: Tensor, keys: Keys) -> Tensor:
        return seeds

    def loss(self, network: Sage, z: Tensor, seeds: Tensor, weights: Tensor) -> Tensor:
        return (_losses(_logits(network, z[: len(seeds)]), self._targets[seeds], self._class_weights) * weights).sum()


class LabelJudge:
    """Scores predictions for some labelled nodes."""

    def __init__(self, labels: Labels, nodes: Tensor, device: torch.device) -> None:
        self.nodes, self._labels = nodes, labels
        self._sorted, self._targets = nodes.to(device), labels.values[nodes].to(device)

    def observe(self, network: Sage, z: Tensor, nodes: Tensor) -> Tensor:
        """The loss, and then the probabilities; of many exclusive classes, only which is the likeliest."""
        classes, logits = self._labels.classes, _logits(network, z)
        targets = self._targets[torch.searchsorted(self._sorted, nodes)]
        if classes.multilabel:
            return torch.cat([_losses(logits, targets)[:, None], classes.probabilities(logits)], 1)
        known = targets < len(classes.names)
        confidence = classes.probabilities(logits)[:, classes.positive or 0]
        return torch.stack([_losses(logits, targets * known), logits.argmax(1).float(), confidence], 1)

    def score(self, observed: np.ndarray) -> Scores:
        classes, truth = self._labels.classes, self._labels.values[self.nodes].numpy()
        if classes.multilabel:
            scores = classification_scores(truth, classes.decide(observed[:, 1:]))
        else:
            scores = classification_scores(truth, observed[:, 1].astype(np.int64), classes.positive, observed[:, 2])
        losses = observed[:, 0] if classes.multilabel else observed[truth < len(classes.names), 0]
        return scores | {"loss": float(losses.mean(dtype=np.float64)) if len(losses) else None}
