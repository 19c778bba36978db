"""Turns an age into inputs, whatever its unit: that of an edge, or of a timestamp feature."""

import math

import torch
from torch import Tensor, nn

from partitioning.formats.manifest import AGE_CODES
from pipeline.kernels.plain import TINY
from pipeline.runtime.process_group import ProcessGroup

_NARROWEST = 1e-3  # of a step, in the logarithm of the age


class AgeEncoder(nn.Module):
    """Gives each age `AGE_CODES` codes, which rise from -0.5 to 0.5 one after another as its logarithm grows.

    The steps lie between quantiles of the ages that training sees, and more of them among the young. So a linear map
    of the codes can be any piecewise-linear function of the age, and an age past all of those counts as the oldest. A
    missing one gives zeros.

    An age that is not positive lies in the future. Where training rows have times of their own, it would tell them what
    is to come, and so it counts as missing unless `reads_future` is set.
    """

    knots: Tensor  # [columns, AGE_CODES + 1]

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.zeros(columns, AGE_CODES + 1))
        self.reads_future = False

    def known(self, ages: Tensor) -> Tensor:
        """Returns the ages with NaN for those that the model may not know."""
        return ages if self.reads_future else ages.masked_fill(ages <= 0, torch.nan)

    def fit(self, ages: Tensor, group: ProcessGroup) -> None:
        """Sets the steps from a sample [rows, columns] on every worker. A collective."""
        for knots, column in zip(self.knots, group.all_gather(self.known(ages).cpu()).T, strict=True):
            present = column[~column.isnan()].sort().values
            if len(present):
                quantiles = _close_to_now(float((present < 0).double().mean()))
                knots.copy_(self._logs(present[(quantiles * (len(present) - 1)).long()]))

    def forward(self, ages: Tensor) -> Tensor:
        """Maps [..., columns] to [..., columns * AGE_CODES]."""
        slopes = self.knots.diff().clamp(min=_NARROWEST).reciprocal()
        codes = torch.addcmul(-0.5 - self.knots[:, :-1] * slopes, self._logs(self.known(ages))[..., None], slopes)
        return codes.clamp_(-0.5, 0.5).nan_to_num_(0.0).flatten(-2)

    def _logs(self, ages: Tensor) -> Tensor:
        """Returns the logarithm, which for the future goes on downward as its mirror image."""
        logs = ages.abs().clamp_(min=TINY).log_()
        return torch.where(ages < 0, 2 * math.log(TINY) - logs, logs) if self.reads_future else logs


def _close_to_now(future_share: float) -> Tensor:
    """Returns the quantiles at which the steps lie. They are densest where the future meets the past."""
    roots = torch.linspace(-math.sqrt(future_share), math.sqrt(1 - future_share), AGE_CODES + 1, dtype=torch.float64)
    return (future_share + roots * roots.abs()).clamp(0, 1)
