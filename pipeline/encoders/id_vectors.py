"""Learned id vectors, as the last of a node's inputs. `pipeline.nn.id_table` holds and trains them."""

from torch import Tensor

from pipeline.encoders.column_encoder import ColumnEncoder, Stage, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema


class IdEncoder(ColumnEncoder):
    stage = Stage.LEARNED
    is_derived = True

    @classmethod
    def choose(cls, table: TrainingTable) -> int:
        return table.id_dim

    def __init__(self, schema: ColumnSchema, width: int) -> None:
        super().__init__(schema, width)
        self.names = ["(id vector)"] * width

    def forward(self, columns: Columns) -> Tensor:
        assert columns.id_vectors is not None
        return columns.id_vectors
