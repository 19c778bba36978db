"""A node's degree, for --degree-features and for nodes that have nothing else."""

import torch
from torch import Tensor

from partitioning.formats.encoding import DEGREE_BUCKETS
from pipeline.encoders.column_encoder import ColumnEncoder, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema


class DegreeEncoder(ColumnEncoder):
    """Gives log(1 + degree), and then a one-hot of the power of two that the degree has reached."""

    is_derived = True

    @classmethod
    def choose(cls, table: TrainingTable) -> bool:
        return table.settings.degree_features and not table.schema.is_of_edges

    def __init__(self, schema: ColumnSchema, is_used: bool) -> None:
        super().__init__(schema, is_used)
        self.names = ["(degree)"] * (1 + DEGREE_BUCKETS) if is_used else []

    def forward(self, columns: Columns) -> Tensor:
        degrees = columns.degrees
        assert degrees is not None
        powers_of_two = 2 ** torch.arange(DEGREE_BUCKETS - 1)
        buckets = torch.bucketize(degrees, powers_of_two, right=True)
        return torch.cat([degrees.float().log1p()[:, None], torch.eye(DEGREE_BUCKETS)[buckets]], 1)
