"""Standardises inputs, from statistics that are gathered a chunk and a worker at a time."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Moments:
    """Statistics of each column, in float64, over the values that are not missing. Those of two chunks can be added."""

    count: Tensor
    mean: Tensor
    squares: Tensor  # the sum of squared deviations from the mean
    nonzero: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> Self:
        rows = rows.double()
        count = torch.full(rows.shape[1:], len(rows), dtype=torch.float64)
        total = rows.sum(0)
        nonzero = rows.sign().abs_().sum(0)  # the sign of NaN is 0
        if total.isnan().any():
            count = count - rows.isnan().sum(0)
            total = rows.nansum(0)
        mean = total / count.clamp(min=1)
        return cls(count, mean, (rows - mean).square_().nansum(0), nonzero)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        gap = other.mean - self.mean
        fraction = other.count / count.clamp(min=1)
        squares = self.squares + other.squares + gap.square() * self.count * fraction
        return Moments(count, self.mean + gap * fraction, squares, self.nonzero + other.nonzero)


class Scaler(NamedTuple):
    """Maps x to (x - mean) / scale, and a missing value to 0."""

    mean: Tensor
    scale: Tensor

    @classmethod
    def identity(cls, width: int) -> Self:
        return cls(torch.zeros(width), torch.ones(width))

    @classmethod
    def from_moments(cls, moments: Moments) -> Self:
        # Dividing by the values that are not zero, and not by all, gives a dense column its standard deviation and
        # leaves a rare word's 1 near 1, where standardising would blow it up to the root of the number of nodes.
        scale = (moments.squares / moments.nonzero.clamp(min=1)).sqrt()
        is_constant = scale <= 1e-12 * moments.mean.abs() + 1e-30
        scale = torch.where(is_constant, moments.mean.abs().clamp(min=1), scale)
        rounding_error = (moments.mean.float() - moments.mean).abs()
        if (rounding_error > 1e-3 * scale).any():  # as for epoch milliseconds, whose mean needs float64
            return cls(moments.mean, scale.float())
        return cls(moments.mean.float(), scale.float())

    def spread(self, mask: Tensor) -> "Scaler":
        """Returns a scaler of wider rows, which scales the columns in `mask` and leaves the others as they are."""
        mean = self.mean.new_zeros(len(mask)).masked_scatter(mask, self.mean)
        scale = self.scale.new_ones(len(mask)).masked_scatter(mask, self.scale)
        return Scaler(mean, scale)

    def standardize(self, rows: Tensor) -> Tensor:
        return (rows - self.mean).div_(self.scale).float().nan_to_num_(0.0)
