"""What a batch knows of time: when each of its nodes is asked about, and how old its edges and timestamps are then."""

from typing import NamedTuple

import torch
from torch import Tensor

from partitioning.formats.graph import TIME, TIMESTAMPS

AGES = "ages"  # an edge attribute: its own age if it has a time, and then those of its timestamp features
VISIBLE = "visible"  # an attribute of a sampled, timed edge: how many edges its destination had at the time
# Beside its TIME, a node of a timed batch has this datum. It takes the place of the node's number in random draws,
# since that number depends on which nodes the future will bring.
TREE_KEY = "tree key"


class When(NamedTuple):
    """As of when the neighbours of some nodes are sampled, and which."""

    times: Tensor  # float64, for each node. Only edges strictly before it are visible.
    keys: Tensor | None  # each node's `TREE_KEY`. Without, evenly spaced edges take the place of random ones.
    recent: bool  # of timed edges, the latest are taken


def ages_at(times: Tensor | float, timestamps: Tensor) -> Tensor:
    """Returns ages in float32. One that is not positive would tell of the future, so it is NaN, as a missing one is."""
    ages: Tensor = times - timestamps
    return ages.float().masked_fill_(ages <= 0, torch.nan)


def with_ages(edata: dict[str, Tensor], times: Tensor | float) -> dict[str, Tensor]:
    """Returns edge attributes with `AGES` in place of times. `times` must broadcast against [edges..., columns]."""
    columns = [edata[TIME][..., None]] if TIME in edata else []
    columns += [edata[TIMESTAMPS]] if TIMESTAMPS in edata else []
    if not columns:
        return edata
    others = {name: values for name, values in edata.items() if name not in (TIME, TIMESTAMPS)}
    return others | {AGES: ages_at(times, torch.cat(columns, -1) if columns[1:] else columns[0])}
