"""Numeric columns."""

import numpy as np
from torch import Tensor

from pipeline.encoders.column_encoder import ColumnEncoder, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema


class NumberEncoder(ColumnEncoder):
    """Passes the numbers on, or under --feature-transform log their signed logarithms."""

    @classmethod
    def choose(cls, table: TrainingTable) -> bool:
        return table.settings.feature_transform == "log"

    def __init__(self, schema: ColumnSchema, takes_log: bool) -> None:
        super().__init__(schema, takes_log)
        self.names = schema.numbers
        self._takes_log = takes_log

    def forward(self, columns: Columns) -> Tensor:
        assert columns.numbers is not None
        return signed_log(columns.numbers) if self._takes_log else columns.numbers

    def profile(self, columns: Columns) -> tuple[list[str], np.ndarray]:
        """Returns the numbers themselves, since a logarithm would hide a change of units."""
        assert columns.numbers is not None
        return self.names, columns.numbers.numpy()


def signed_log(x: Tensor) -> Tensor:
    """Returns sign(x) log(1 + |x|)."""
    return x.abs().log1p().copysign(x)
