"""Turns an age into inputs, whatever its unit: that of an edge, or of a timestamp feature."""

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
    """

    knots: Tensor  # [columns, AGE_CODES + 1]

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("knots", torch.zeros(columns, AGE_CODES + 1))

    def fit(self, ages: Tensor, group: ProcessGroup) -> None:
        """Sets the steps from a sample [rows, columns] on every worker. A collective."""
        for knots, column in zip(self.knots, group.all_gather(ages.cpu()).T, strict=True):
            if len(logs := _logs(column[~column.isnan()]).sort().values):
                knots.copy_(
                    logs[(torch.linspace(0, 1, len(knots), dtype=torch.float64).square() * (len(logs) - 1)).long()]
                )

    def forward(self, ages: Tensor) -> Tensor:
        """Maps [..., columns] to [..., columns * AGE_CODES]."""
        slopes = self.knots.diff().clamp(min=_NARROWEST).reciprocal()
        codes = torch.addcmul(-0.5 - self.knots[:, :-1] * slopes, _logs(ages)[..., None], slopes)
        return codes.clamp_(-0.5, 0.5).nan_to_num_(0.0).flatten(-2)


def _logs(ages: Tensor) -> Tensor:
    return ages.clamp(min=TINY).log_()
