"""What training tells its listeners: tracking, Ray's dashboard and searches. It imports no torch."""

from dataclasses import dataclass

from partitioning.formats.manifest import Epoch
from partitioning.io.events import Event


@dataclass(frozen=True)
class EpochEnded(Event):
    """An epoch has been trained and validated.

    Args:
        number: Which epoch it is, from 1.
        steps: The steps of this and all earlier epochs.
        epoch: Its loss, time and validation scores.
        metric: The name of the score that picks the best epoch.
        merit: That score, negated if lower is better, so that higher always is. None if there is no such score.
    """

    number: int
    steps: int
    epoch: Epoch
    metric: str
    merit: float | None


@dataclass(frozen=True)
class TrialEnded(Event):
    """A trial of a search has been trained as far as it could be.

    Args:
        out_of_time: Whether --minutes ended it.
        in_feats: The width of the average node's input.
        nonzeros: How many of those values are stored, if any features are sparse.
    """

    out_of_time: bool
    in_feats: float
    nonzeros: float | None
