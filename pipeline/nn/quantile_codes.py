"""--quantile-codes: more inputs for each numeric column, from which a model can learn steps and bands."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from partitioning.formats.graph import ID_HASH, NodeSet
from partitioning.formats.id_hashes import mix
from pipeline.config.sizing import MAX_CODED_COLUMNS
from pipeline.runtime.process_group import ProcessGroup

_QUANTILE_NODES = 16_384


def fit_quantiles(
    node_set: NodeSet, shards: range, shown: Callable[[int], np.ndarray], group: ProcessGroup, codes: int
) -> list[list[float]]:
    """Returns `Encoding.quantiles`, from a sample that is the same on any number of workers. A collective.

    A column with two values gets no codes. Nor does any column of a wide table, which is likely words or a vector.
    """
    if not codes or not 0 < node_set.num_features <= MAX_CODED_COLUMNS:
        return []
    share = _QUANTILE_NODES / max(group.total(sum(int(shown(shard).sum()) for shard in shards)), 1)
    own = [np.empty((0, node_set.num_features))]
    for shard in shards:
        drawn = mix(node_set.read(shard, [ID_HASH])[0].to_numpy()) / 2.0**64 < share
        own.append(node_set.read_features(shard)[drawn & shown(shard)])
    quantiles = []
    for column in group.all_gather(torch.from_numpy(np.concatenate(own))).numpy().T:
        values = np.sort(column[np.isfinite(column)])
        knots = np.unique(values[np.linspace(0, len(values) - 1, codes + 1).astype(int)] if len(values) else values)
        quantiles.append(knots.tolist() if len(knots) > 2 else [])
    return quantiles if any(quantiles) else []


def quantile_codes(numeric: Tensor, quantiles: list[list[float]]) -> list[Tensor]:
    """Returns each coded column's codes, which rise from 0 to 1 one after another, each between two of its quantiles.

    A linear map of them can be any piecewise-linear function of the column (Gorishniy et al. 2022).
    """
    codes = []
    for column, of_column in enumerate(quantiles):
        if of_column:
            knots = torch.tensor(of_column, dtype=torch.float64, device=numeric.device)
            codes.append(((numeric[:, column, None] - knots[:-1]) / knots.diff()).clamp_(0, 1).float())
    return codes
