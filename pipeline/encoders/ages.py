"""Dates, as ages at the time that is asked about: an edge's own time, or a date column of a node or an edge."""

import math

import torch
from torch import Tensor

from partitioning.formats.encoding import AGE_CODES
from pipeline.encoders.column_encoder import ColumnEncoder, Stage, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.kernels.plain import TINY
from pipeline.runtime.process_group import ProcessGroup

_NARROWEST_STEP = 1e-3  # in the logarithm of the age


class AgeEncoder(ColumnEncoder):
    """Gives each age `AGE_CODES` codes, which rise from -0.5 to 0.5 one after another as its logarithm grows.

    The steps lie between quantiles of the ages that training sees, and more of them among the young. So a linear map
    of the codes can be any piecewise-linear function of the age, whatever its unit, and an age past all of those counts
    as the oldest. A missing one gives zeros.

    A negative age lies in the future. It is given only if the schema has `future_dates`.
    """

    stage = Stage.TIMED
    knots: Tensor  # [columns, AGE_CODES + 1]

    @classmethod
    def choose(cls, table: TrainingTable) -> int:
        return len(table.schema.ages)

    def __init__(self, schema: ColumnSchema, state: int) -> None:
        super().__init__(schema, state)
        self.names = [name for name in schema.ages for _ in range(AGE_CODES)]
        self._reads_future = schema.future_dates
        self.register_buffer("knots", torch.zeros(len(schema.ages), AGE_CODES + 1))

    def fit(self, sample: Columns, group: ProcessGroup) -> None:
        assert sample.ages is not None
        for knots, ages in zip(self.knots, group.all_gather(sample.ages.cpu()).T, strict=True):
            present = ages[~ages.isnan()].sort().values
            if len(present):
                future_share = float((present < 0).double().mean())
                places = _step_quantiles(future_share) * (len(present) - 1)
                knots.copy_(self._logs(present[places.long()]))

    def forward(self, columns: Columns) -> Tensor:
        assert columns.ages is not None
        slopes = self.knots.diff().clamp(min=_NARROWEST_STEP).reciprocal()
        intercepts = -0.5 - self.knots[:, :-1] * slopes
        codes = torch.addcmul(intercepts, self._logs(columns.ages)[..., None], slopes)
        return codes.clamp_(-0.5, 0.5).nan_to_num_(0.0).flatten(-2)

    def _logs(self, ages: Tensor) -> Tensor:
        """Returns the logarithm, which for the future goes on downward as its mirror image."""
        logs = ages.abs().clamp_(min=TINY).log_()
        if self._reads_future:
            return torch.where(ages < 0, 2 * math.log(TINY) - logs, logs)
        return logs


def _step_quantiles(future_share: float) -> Tensor:
    """Returns the quantiles at which the steps lie. They are densest where the future meets the past."""
    roots = torch.linspace(-math.sqrt(future_share), math.sqrt(1 - future_share), AGE_CODES + 1, dtype=torch.float64)
    return (future_share + roots * roots.abs()).clamp(0, 1)
