"""Node regression: the task and its evaluator."""

from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partitioning.formats.manifest import LabelScale, ModelManifest, Scores
from partitioning.io import InputError
from pipeline.config.settings import TrainSettings
from pipeline.nn.model import Model
from pipeline.runtime.process_group import ProcessGroup
from pipeline.runtime.quantiles import quantile
from pipeline.stores import Seeds, Worker
from pipeline.tasks.examples import Examples
from pipeline.tasks.label_task import LabelTask
from pipeline.tasks.labels import NUMBERS, Labels, read_labels
from pipeline.tasks.metrics import mean_over_workers, regression_scores
from pipeline.tasks.task import choose_metric

_DEVIATIONS = 1.645  # of a normal distribution, within which nine tenths of it lie


class NodeRegression(LabelTask):
    """Predicts a number, with the Huber loss: squared near the label and linear far off, so an outlier pulls no more.

    The head works on labels less their median, over a scale that nine tenths of them decide.
    """

    def __init__(self, labels: Labels, where: str) -> None:
        """A collective."""
        super().__init__(labels)
        known, group = self.seeds.known_labels.numpy(), labels.group
        if not group.total(len(known)):
            raise InputError(f"No training node of {where} has a label. Check its label and split columns.")
        gaps = np.abs(known - (center := quantile(known, 0.5, group)))
        if not group.total(len(others := gaps[gaps > 0])):
            raise InputError(f"All training labels in {where} are {center:g}. Check --label-column and --split-column.")
        scale = quantile(gaps, 0.9, group) / _DEVIATIONS or quantile(others, 0.5, group)  # most may be zero
        self.label_scale = LabelScale(center, scale)

    @classmethod
    def from_examples(cls, worker: Worker, settings: TrainSettings, examples: Examples) -> Self:
        if settings.class_weight:
            raise InputError("--class-weight needs classes, and these labels are numbers to predict. Leave it out.")
        task = cls(read_labels(examples, worker.group, NUMBERS), examples.where)
        task.metric = choose_metric(settings, ["mae", "rmse", "r2"], "regression")
        task.prepare(worker, settings)
        return task

    def evaluator(self, seeds: Seeds) -> "NumberEvaluator":
        return NumberEvaluator(self.label_scale, seeds)

    def manifest_fields(self) -> dict[str, Any]:
        return {"label_scale": self.label_scale}

    @torch.no_grad()
    def init_head(self, head: nn.Module | None, start: tuple[Model, ModelManifest] | None) -> None:
        """Under --init-from, it starts with that model's predictions, in the new scale."""
        assert isinstance(head, nn.Linear)
        if start and (before := start[1].label_scale) and isinstance(old := start[0].head, nn.Linear):
            head.weight.copy_(old.weight * (ratio := before.scale / self.label_scale.scale))
            head.bias.copy_(old.bias * ratio + (before.center - self.label_scale.center) / self.label_scale.scale)

    def loss(self, head: nn.Module | None, z: Tensor, seeds: Seeds, loss_weights: Tensor) -> Tensor:
        assert head is not None
        return (_losses(head(z[: len(seeds)]), seeds.known_labels, self.label_scale) * loss_weights).sum()


def _losses(outputs: Tensor, labels: Tensor, label_scale: LabelScale) -> Tensor:
    scaled = ((labels - label_scale.center) / label_scale.scale).clamp(-1e6, 1e6).float()
    return F.huber_loss(outputs[:, 0].float(), scaled, reduction="none")


def predicted_numbers(outputs: np.ndarray, label_scale: LabelScale) -> np.ndarray:
    """Turns the head's outputs into float64 numbers in the label's own units."""
    return label_scale.center + label_scale.scale * outputs[:, 0].astype(np.float64)


class NumberEvaluator:
    """Scores the head's predictions for some labelled seeds."""

    def __init__(self, label_scale: LabelScale, seeds: Seeds) -> None:
        self.seeds, self._label_scale = [seeds], label_scale

    def outputs(self, head: nn.Module | None, z: Tensor, seeds: Seeds) -> Tensor:
        assert head is not None
        outputs: Tensor = head(z).float()
        return outputs

    def score(self, done: list[Seeds], group: ProcessGroup) -> Scores:
        truth, outputs = done[0].known_labels, done[0].data["outputs"]
        scores = regression_scores(truth.numpy(), predicted_numbers(outputs.numpy(), self._label_scale), group)
        return scores | {"loss": mean_over_workers(_losses(outputs, truth, self._label_scale).numpy(), group)}
