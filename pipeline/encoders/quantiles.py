"""--quantile-codes: more inputs for each numeric column of nodes, from which a model can learn steps and bands."""

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH
from partitioning.formats.id_hashes import mix
from pipeline.config.sizing import MAX_CODED_COLUMNS
from pipeline.encoders.column_encoder import ColumnEncoder, TrainingTable
from pipeline.encoders.columns import Columns, ColumnSchema

_SAMPLED_NODES = 16_384


class QuantileEncoder(ColumnEncoder):
    """Gives a column codes that rise from 0 to 1 one after another, each between two of its quantiles.

    A linear map of them can be any piecewise-linear function of the column (Gorishniy et al. 2022).
    """

    is_derived = True

    @classmethod
    def choose(cls, table: TrainingTable) -> list[list[float]]:
        """Returns each column's quantiles.

        A column with two values gets none. Nor does any column of a wide table, which is likely words or a vector.
        """
        num_codes = table.settings.quantile_codes
        if not num_codes or table.schema.is_of_edges or not 0 < len(table.schema.numbers) <= MAX_CODED_COLUMNS:
            return []
        quantiles = [_quantiles(column, num_codes) for column in _sample_numbers(table).T]
        return quantiles if any(quantiles) else []

    def __init__(self, schema: ColumnSchema, quantiles: list[list[float]]) -> None:
        super().__init__(schema, quantiles)
        self._quantiles = quantiles
        self.names = []
        for name, knots in zip(schema.numbers, quantiles, strict=False):
            self.names += [name] * len(knots[1:])

    def forward(self, columns: Columns) -> Tensor:
        numbers = columns.numbers
        assert numbers is not None
        codes = []
        for column, quantiles in enumerate(self._quantiles):
            if quantiles:
                knots = torch.tensor(quantiles, dtype=torch.float64, device=numbers.device)
                progress = (numbers[:, column, None] - knots[:-1]) / knots.diff()
                codes.append(progress.clamp_(0, 1).float())
        return torch.cat(codes, 1)


def _sample_numbers(table: TrainingTable) -> np.ndarray:
    """Returns the numbers of some training nodes, which are the same on any number of workers. A collective."""
    num_nodes = table.group.total(sum(int(mask.sum()) for _, _, mask in table.masks()))
    share = _SAMPLED_NODES / max(num_nodes, 1)
    pieces = [np.empty((0, len(table.schema.numbers)))]
    for node_set, shard, mask in table.masks():
        id_hashes = node_set.read(shard, [ID_HASH])[0].to_numpy()
        is_drawn = mix(id_hashes) / 2.0**64 < share
        pieces.append(node_set.read_features(shard)[is_drawn & mask])
    return table.group.all_gather(torch.from_numpy(np.concatenate(pieces))).numpy()


def _quantiles(column: np.ndarray, num_codes: int) -> list[float]:
    values = np.sort(column[np.isfinite(column)])
    if not len(values):
        return []
    places = np.linspace(0, len(values) - 1, num_codes + 1).astype(int)
    knots = np.unique(values[places])
    return knots.tolist() if len(knots) > 2 else []
