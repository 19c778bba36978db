"""The head of a model that learns from edges: a pair's score is the cosine of its two embeddings.

Shapes: B examples, K the candidates of one, D the embeddings' width.
"""

from typing import Any, Self

import numpy as np
from torch import Tensor

from partitioning.formats.manifest import ModelManifest, Scores
from pipeline.heads.head import Head
from pipeline.heads.in_batch_softmax import MASKED_LOGIT, in_batch_softmax
from pipeline.heads.metrics import ranking_scores
from pipeline.runtime.process_group import ALONE, ProcessGroup


class SimilarityHead(Head):
    """Compares embeddings, which have length 1. It has no weights.

    Both its losses are a softmax in which a node must pick its partner from some candidates.

    Args:
        temperature: Cosines are divided by it, to become logits.
    """

    unit = "cosine"

    def __init__(self, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature

    @classmethod
    def from_manifest(cls, manifest: ModelManifest) -> Self:
        return cls(manifest.settings["temperature"])

    def forward(self, *ends: Tensor) -> Tensor:
        """Returns the cosines [B, K] of nodes [B, D] with their candidates, which are [B, K, D], or [B, D] for one."""
        z, candidates = ends
        if candidates.dim() == 2:
            candidates = candidates[:, None]
        return (candidates * z[:, None]).sum(2)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Returns the cross-entropies [B] of picking each node's first candidate, which is its partner.

        Args:
            outputs: The cosines [B, K].
            labels: Booleans [B, K], true for the other candidates that are no negatives, and so are left out.
        """
        logits = (outputs.float() / self.temperature).masked_fill(labels, MASKED_LOGIT)
        return -logits.log_softmax(1)[:, 0]

    def in_batch_loss(
        self, z: Tensor, loss_weights: Tensor, false_negative_mask: Tensor, log_q: Tensor | None, group: ProcessGroup
    ) -> Tensor:
        """Returns the weighted sum of the cross-entropies, with the partners of the whole global batch as candidates.

        A collective. `in_batch_softmax` explains the arguments.
        """
        return in_batch_softmax(z, loss_weights, false_negative_mask, log_q, self.temperature, group)

    def predict(self, outputs: Tensor) -> Tensor:
        return outputs

    def metrics(self, predictions: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        """Returns how well the cosines [B, 1] tell the pairs whose `labels` are true from the others."""
        return ranking_scores(labels.astype(bool), predictions[:, 0], group)

    def columns(self, predictions: np.ndarray) -> dict[str, Any]:
        return {"score": predictions[:, 0]}
