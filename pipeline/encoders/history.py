"""A node's history: exact counts, sums and means of its earlier edges, which `pipeline/stores/history.py` takes.

A sample of 25 edges may be a single shopping basket, so it cannot tell how often a customer buys, or for how much.
"""

import torch
from torch import Tensor

from partitioning.formats.history import History
from pipeline.encoders.column_encoder import ColumnEncoder, Stage, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema
from pipeline.runtime.process_group import ProcessGroup
from pipeline.stores.history import history_names

_LINEAR_BELOW = 0.25  # of a column's typical size
_FARTHEST = 8.0  # standard deviations


class HistoryEncoder(ColumnEncoder):
    """Takes a signed logarithm of each value in units of its column's typical size, and then standardises it.

    So neither the currency nor a few huge customers decide the inputs' scale. A missing value gives 0.
    """

    stage = Stage.HISTORY
    unit: Tensor
    mean: Tensor
    scale: Tensor

    @classmethod
    def choose(cls, table: TrainingTable) -> History | None:
        return table.history

    def __init__(self, schema: ColumnSchema, state: History) -> None:
        super().__init__(schema, state)
        self.names = history_names(state)
        self.register_buffer("unit", torch.ones(len(self.names)))
        self.register_buffer("mean", torch.zeros(len(self.names)))
        self.register_buffer("scale", torch.ones(len(self.names)))

    def fit(self, sample: Columns, group: ProcessGroup) -> None:
        assert sample.history is not None
        values = group.all_gather(sample.history.cpu())
        sizes = values.abs().where(values != 0, torch.nan)
        self.unit.copy_(_LINEAR_BELOW * sizes.nanmedian(0).values.nan_to_num(1.0))
        logs = self._logs(values.to(self.unit.device)).double().cpu()
        mean = logs.nanmean(0).nan_to_num(0.0)
        deviation = (logs - mean).square().nanmean(0).sqrt().nan_to_num(0.0)
        self.mean.copy_(mean)
        # Training learns nothing of a column that never varies, so its random weights must not count later.
        self.scale.copy_(torch.where(deviation > 1e-6, 1 / deviation.clamp(min=0.1), 0))

    def forward(self, columns: Columns) -> Tensor:
        assert columns.history is not None
        scaled = (self._logs(columns.history) - self.mean) * self.scale
        return scaled.nan_to_num(0.0).clamp(-_FARTHEST, _FARTHEST)

    def _logs(self, values: Tensor) -> Tensor:
        return values.sign() * (values.abs() / self.unit).log1p()
