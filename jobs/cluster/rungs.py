"""Stops poor trials early, by asynchronous successive halving (ASHA)."""

import collections
import math

FIRST_RUNG_STEPS = 60
REDUCTION = 3  # each rung has so many times the steps of the last, and one trial in so many passes it


class Rungs:
    """The merits with which trials have reached 60 steps, 180 steps, 540 steps and so on."""

    def __init__(self) -> None:
        self._merits: dict[int, dict[int, float]] = collections.defaultdict(dict)  # by rung, and then by trial

    def may_go_on(self, trial: int, steps: int, merit: float) -> bool:
        """Notes the end of an epoch. At a trial's first in a rung, it must be in the best third of those there so far.

        Args:
            trial: The trial's number.
            steps: How many it has taken in all.
            merit: Its best validation score so far, where higher is better.
        """
        if steps < FIRST_RUNG_STEPS:
            return True
        rung = FIRST_RUNG_STEPS
        while rung * REDUCTION <= steps:
            rung *= REDUCTION
        merits = self._merits[rung]
        if trial in merits:
            return True
        merits[trial] = merit
        better = sum(other > merit for other in merits.values())
        return better < math.ceil(len(merits) / REDUCTION)
