"""What all heads for numbers share. That of --task regression is in `regression.py`.

Shapes: B examples, K the outputs of one.
"""

from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from partitioning.formats.manifest import LabelScale, ModelManifest, Scores
from partitioning.io import InputError
from pipeline.config.settings import TrainSettings
from pipeline.heads.head import LabelHead, TrainingLabels
from pipeline.heads.labels import Numbers
from pipeline.runtime.process_group import ALONE, ProcessGroup
from pipeline.runtime.quantiles import quantile

_DEVIATIONS = 1.645  # of a normal distribution, within which nine tenths of it lie
_FARTHEST = 1e6  # of a scaled label, so that it stays finite in float32


class NumberHead(LabelHead):
    """Predicts a number. A subclass writes `loss`, and may add to `metrics` and `columns`.

    `predict` gives float64 [B, K] in the label's units. Its first column is the `prediction`, which is scored,
    explained and checked every night.
    """

    unit = "label"
    num_outputs: ClassVar[int] = 1
    kind: Numbers

    def __init__(self, dim: int, label_scale: LabelScale) -> None:
        super().__init__(dim, self.num_outputs)
        self.kind = Numbers()
        self.label_scale = label_scale

    @classmethod
    def fit(cls, labels: TrainingLabels, settings: TrainSettings) -> Self:
        return cls(settings.dim, robust_scale(labels))

    @classmethod
    def from_manifest(cls, manifest: ModelManifest) -> Self:
        assert manifest.label_scale
        return cls(manifest.settings["dim"], manifest.label_scale)

    def manifest_fields(self) -> dict[str, Any]:
        return {"label_scale": self.label_scale}

    def scaled(self, labels: Tensor) -> Tensor:
        """Returns the float32 outputs [B] for which `predict` would give exactly the labels."""
        scaled = (labels - self.label_scale.center) / self.label_scale.scale
        return scaled.clamp(-_FARTHEST, _FARTHEST).float()

    def predict(self, outputs: Tensor) -> Tensor:
        return self.label_scale.center + self.label_scale.scale * outputs.double()

    def metrics(self, predictions: np.ndarray, labels: np.ndarray, group: ProcessGroup = ALONE) -> Scores:
        return self.kind.scores(predictions[:, 0], labels, group)

    def columns(self, predictions: np.ndarray) -> dict[str, Any]:
        return {"prediction": predictions[:, 0]}


def robust_scale(labels: TrainingLabels) -> LabelScale:
    """Returns the labels' median, and a scale that nine tenths of them decide. A collective."""
    values = labels.values.numpy()
    group = labels.group
    if not group.total(len(values)):
        raise InputError(f"No training node of {labels.where} has a label. Check its label and split columns.")
    center = quantile(values, 0.5, group)
    distances = np.abs(values - center)
    nonzero_distances = distances[distances > 0]
    if not group.total(len(nonzero_distances)):
        raise InputError(
            f"All training labels in {labels.where} are {center:g}. Check --label-column and --split-column."
        )
    scale = quantile(distances, 0.9, group) / _DEVIATIONS
    if scale == 0:  # nine tenths of the labels are equal, as amounts that are mostly zero are
        scale = quantile(nonzero_distances, 0.5, group)
    return LabelScale(center, scale)
