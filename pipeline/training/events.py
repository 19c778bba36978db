"""What training tells its listeners: tracking, Ray's dashboard and `tune`. It imports no torch."""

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
