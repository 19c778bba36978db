"""The head of --task regression. It predicts the mean, so that predictions add up, or with --metric mae the median.

Its output y becomes a prediction through a link function, as in a generalised linear model:

    prediction = positive * exp(slope * y) - negative * exp(-slope * y)

`positive` and `negative` follow the sizes of the labels' positive and negative parts. For labels that are never
negative this is Poisson regression, whose predictions are never negative either. For labels around zero it is close to
a line. The loss is the link's deviance, whose gradient is the prediction less the label. So it is least at the mean.

Shapes: B examples.
"""

import math
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from partitioning.formats.manifest import LabelLink, LabelScale, ModelManifest, Scores
from partitioning.io import log
from pipeline.config.settings import TrainSettings
from pipeline.heads.head import Head, TrainingLabels
from pipeline.heads.metrics import mean_over_workers
from pipeline.heads.numbers import NumberHead, robust_scale
from pipeline.runtime.process_group import ProcessGroup

_LARGEST_EXPONENT = 40.0
_MEDIAN_EXPONENT = 12.0  # a median of zero is learnt as so small a number
_MEDIAN_REACH = 10  # of labels, in robust scales from their median, for fitting a median's link
_STRAIGHTENING = 16
_FARTHEST_LEVEL = 1.5
_WILD = 1000  # times the robust scale, as a mean deviation


class RegressionHead(NumberHead):
    """Predicts the mean of a number, or if `is_median` its median."""

    is_median = False

    @classmethod
    def fit(cls, labels: TrainingLabels, settings: TrainSettings) -> Self:
        scale = robust_scale(labels)
        values = labels.values.numpy()
        is_median = settings.metric == "mae"
        if is_median:
            reach = _MEDIAN_REACH * scale.scale
            values = values.clip(scale.center - reach, scale.center + reach)
        link = _fit_link(values, labels.group)
        if _spread(link) > _WILD * scale.scale:
            log.warning(
                f"A few labels of {labels.where} are so far from the usual {scale.center:.4g} that they dominate the "
                "mean. If they are mistakes, remove them. To predict a typical value, give --metric mae."
            )
        head = cls(settings.dim, replace(scale, link=link))
        head.is_median = is_median
        return head

    @classmethod
    def from_manifest(cls, manifest: ModelManifest) -> Self:
        head = super().from_manifest(manifest)
        head.is_median = manifest.settings.get("metric") == "mae"
        return head

    def predict(self, outputs: Tensor) -> Tensor:
        return _to_labels(outputs, self.label_scale)

    def scaled(self, labels: Tensor) -> Tensor:
        link = self.label_scale.link
        if link is None:
            return super().scaled(labels)
        return (_exponents(labels, link).clamp(-_MEDIAN_EXPONENT, _MEDIAN_EXPONENT) / link.slope).float()

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        link = self.label_scale.link
        if self.is_median:  # a link keeps the order, so the median of the outputs stands for that of the labels
            return (outputs[:, 0].float() - self.scaled(labels)).abs()
        if link is None:
            return (outputs[:, 0].float() - self.scaled(labels)).square() / 2
        wanted = _exponents(labels, link)
        errors = link.slope * outputs[:, 0].double() - wanted
        errors = errors.clamp(-2 * _LARGEST_EXPONENT, 2 * _LARGEST_EXPONENT)
        above = link.positive * wanted.exp() * (errors.expm1() - errors)
        below = link.negative * (-wanted).exp() * ((-errors).expm1() + errors)
        return ((above + below) / (link.slope * _spread(link))).float()

    @torch.no_grad()
    def init_weights(self, earlier: Head | None) -> None:
        """Starts with the `earlier` head's weights, and with its very predictions if its link suits today's labels."""
        if not isinstance(earlier, RegressionHead):
            return
        self.load_state_dict(earlier.state_dict())
        link = self.label_scale.link
        earlier_link = earlier.label_scale.link
        if link and earlier_link and _are_alike(link, earlier_link):
            self.label_scale = replace(self.label_scale, link=earlier_link)

    def calibrate(self, scores: Scores, labels: Tensor, period_variance: float, group: ProcessGroup) -> None:
        """Scales the predictions toward that period's total, since a business grows or shrinks after training.

        The less surely the totals differ, the smaller the step. So neither one large order nor a season moves a
        forecast much. A period that is far off, as after a holiday or a gap in the data, is not followed at all.
        """
        link = self.label_scale.link
        ratio = scores.get("total_ratio")
        rmse = scores.get("rmse")
        if self.is_median or link is None or not ratio or ratio < 0 or not rmse:
            return
        if not 1 / _FARTHEST_LEVEL < ratio < _FARTHEST_LEVEL:
            log.warning(
                f"On validation the predictions add up to {ratio:.3g} times the labels. If that period is typical, "
                "later totals will be just as wrong. In that case, train on more recent data."
            )
            return
        mean = mean_over_workers(labels.numpy(), group) or 0.0
        squared_error = ((ratio - 1) * mean) ** 2
        squared_noise = rmse**2 / group.total(len(labels)) + period_variance
        factor = 1 + (1 / ratio - 1) * squared_error / (squared_error + squared_noise)
        scaled = replace(link, positive=factor * link.positive, negative=factor * link.negative)
        self.label_scale = replace(self.label_scale, link=scaled)
        log.info(
            "Predictions are scaled by %.3f, to bring their total closer to the actual total of the validation period.",
            factor,
        )

    @torch.no_grad()
    def exported(self) -> nn.Module:
        """Its output is in the label's units."""
        return nn.Sequential(super().exported(), _ToLabels(self.label_scale))


class _ToLabels(nn.Module):
    def __init__(self, label_scale: LabelScale) -> None:
        super().__init__()
        self.label_scale = label_scale

    def forward(self, outputs: Tensor) -> Tensor:
        return _to_labels(outputs, self.label_scale).to(outputs.dtype)


def _to_labels(outputs: Tensor, scale: LabelScale) -> Tensor:
    """Returns float64 predictions. A model of format version 3 has no link."""
    link = scale.link
    if link is None:
        return scale.center + scale.scale * outputs.double()
    exponents = (link.slope * outputs.double()).clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    return link.positive * exponents.exp() - link.negative * (-exponents).exp()


def _exponents(labels: Tensor, link: LabelLink) -> Tensor:
    """Inverts the link: returns `slope * y` [B] for each label. One beyond its range, such as 0, gets the nearest."""
    if not link.negative:
        exponents = (labels.clamp(min=0) / link.positive).log()
    elif not link.positive:
        exponents = -(-labels.clamp(max=0) / link.negative).log()
    else:
        middle = math.log(link.negative / link.positive) / 2  # where the prediction is 0
        exponents = middle + (labels / (2 * math.sqrt(link.positive * link.negative))).asinh()
    return exponents.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)


def _fit_link(labels: np.ndarray, group: ProcessGroup) -> LabelLink:
    """Returns the link by which an output of 0 is the mean, and 1 is about a mean deviation more. A collective."""

    def mean(values: np.ndarray) -> float:
        return mean_over_workers(values, group) or 0.0

    positive = mean(labels.clip(min=0))
    negative = mean((-labels).clip(min=0))
    deviation = mean(np.abs(labels - (positive - negative)))
    # Adding to both terms keeps the mean and straightens the curve, which suits labels that are balanced around zero.
    straightening = _STRAIGHTENING * min(positive, negative) ** 2 / max(positive, negative)
    positive += straightening
    negative += straightening
    return LabelLink(positive, negative, slope=min(deviation / (positive + negative), 1.0))


def _spread(link: LabelLink) -> float:
    """Returns how fast the prediction grows with the output, at the mean."""
    return link.slope * (link.positive + link.negative)


def _are_alike(link: LabelLink, other: LabelLink) -> bool:
    """Returns whether two links allow the same signs, and have about the same mean and spread."""
    if (bool(link.positive), bool(link.negative)) != (bool(other.positive), bool(other.negative)):
        return False
    shift = (link.positive - link.negative) - (other.positive - other.negative)
    return abs(shift) < 2 * _spread(link) and 1 / 3 < _spread(link) / _spread(other) < 3
