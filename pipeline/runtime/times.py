"""What a batch knows of time: when each of its nodes is asked about, and how old its edges and timestamps are then."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from partitioning.formats.graph import TIME, TIMESTAMPS
from partitioning.formats.time_units import DAY, YYYYMMDD

AGES = "ages"  # an edge attribute: its own age if it has a time, and then those of its timestamp features
VISIBLE = "visible"  # an attribute of a sampled, timed edge: how many edges its destination had at the time


class When(NamedTuple):
    """How the neighbours of N nodes are sampled, if nodes or edges have times.

    Attributes:
        times: [N] float64. Only the edges strictly before a node's time are visible to it.
        keys: [N] what stands for each node in random draws. With None, evenly spaced edges are taken, not random ones.
        recent: Of edges that have times, the latest are taken, and not a uniform sample.
    """

    times: Tensor
    keys: Tensor | None
    recent: bool

    def select(self, rows: Tensor) -> "When":
        """Returns it for some of its nodes."""
        keys = None if self.keys is None else self.keys[rows]
        return When(self.times[rows], keys, self.recent)


def ages_at(times: Tensor | float, timestamps: Tensor) -> Tensor:
    """Returns the ages of date features in float32. One in the future is negative, and a missing one is NaN.

    A midnight stands for its whole day, so its age is 0 until that day is over.
    """
    ages: Tensor = times - timestamps
    same_day = (timestamps % DAY == 0) & (ages > 0) & (ages < DAY)
    return ages.float().masked_fill_(same_day, 0)


def with_ages(edata: dict[str, Tensor], times: Tensor | float) -> dict[str, Tensor]:
    """Returns edge attributes with `AGES` in place of times. `times` must broadcast against [edges..., columns]."""
    ages = []
    if TIME in edata:
        ages.append((times - edata[TIME][..., None]).float())
    if TIMESTAMPS in edata:
        ages.append(ages_at(times, edata[TIMESTAMPS]))
    if not ages:
        return edata
    attributes = {name: values for name, values in edata.items() if name not in (TIME, TIMESTAMPS)}
    attributes[AGES] = torch.cat(ages, -1) if len(ages) > 1 else ages[0]  # `cat` would copy even a single tensor
    return attributes


def converted(convert: Callable[[float, str], float], times: Tensor, unit: str | None) -> Tensor:
    """Applies `to_seconds` or `from_seconds` to some times. Those without a unit stay as they are."""
    if not unit:
        return times
    if unit != YYYYMMDD:
        return times * convert(1.0, unit)
    distinct, places = times.nan_to_num(19700101).unique(return_inverse=True)
    return times.new_tensor([convert(time, unit) for time in distinct.tolist()])[places]
