"""Stops poor trials early, by asynchronous successive halving (ASHA)."""

import collections
import math

FIRST_RUNG_STEPS = 60
REDUCTION = 3  # each rung has so many times the steps of the last, and one trial in so many passes it


class Rungs:
    """The merits with which trials have reached 60 steps, 180 steps, 540 steps and so on, or their own such rungs."""

    def __init__(self) -> None:
        self._merits: dict[int, dict[int, float]] = collections.defaultdict(dict)  # by rung, and then by trial
        self._first_steps: dict[int, float] = {}  # by trial

    def enter(self, trial: int, first_steps: float) -> None:
        """Puts a trial's first rung at so many steps, and the others in proportion. At infinity it is never judged."""
        self._first_steps[trial] = first_steps

    def may_go_on(self, trial: int, steps: int, merit: float) -> bool:
        """Notes the end of an epoch. At a trial's first in a rung, it must be in the best third of those there so far.

        Args:
            trial: The trial's number.
            steps: How many it has taken in all.
            merit: Its best validation score so far, where higher is better.
        """
        first_steps = self._first_steps.get(trial, FIRST_RUNG_STEPS)
        if steps < first_steps:
            return True
        rung = 0
        while first_steps * REDUCTION ** (rung + 1) <= steps:
            rung += 1
        merits = self._merits[rung]
        if trial in merits:
            return True
        merits[trial] = merit
        better = sum(other > merit for other in merits.values())
        return better < math.ceil(len(merits) / REDUCTION)
