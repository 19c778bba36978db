"""The training loop's sense of time: when --minutes are over, and how long the rest should take."""

import time

from pipeline.runtime.process_group import ProcessGroup

_MOST_STEPS_UNCHECKED = 100


class Deadline:
    """Tells all workers at the same step that training must end.

    They agree through a collective, which is too slow for every step. So they look at the clock the more often, the
    nearer the end is.
    """

    def __init__(self, ends_at: float | None, group: ProcessGroup) -> None:
        """`ends_at` is a time as `time.time` gives it, or None for no limit."""
        self._ends_at = ends_at
        self._group = group
        self.reserved_seconds = 0.0  # for the validation that must still follow
        self._steps_between_checks = 1
        self._steps_since_check = 0
        self._checked_at = time.time()

    def has_passed(self) -> bool:
        """Looks at the clock. A collective."""
        if self._ends_at is None:
            return False
        now = time.time()
        seconds_left = self._ends_at - now - self.reserved_seconds
        wanted = 0  # steps until the next check; none if the time is up
        if seconds_left > 0:
            step_seconds = (now - self._checked_at) / max(self._steps_since_check, 1)
            steps_that_fit = int(seconds_left / max(step_seconds, 1e-6))
            wanted = max(min(steps_that_fit // 2, 2 * self._steps_between_checks, _MOST_STEPS_UNCHECKED), 1)
        steps = min(self._group.all_gather_int(wanted))
        self._steps_between_checks = max(steps, 1)
        self._steps_since_check = 0
        self._checked_at = now
        return steps == 0

    def has_passed_after_step(self) -> bool:
        """Counts a step, and looks at the clock if that is due. A collective."""
        self._steps_since_check += 1
        return self._steps_since_check >= self._steps_between_checks and self.has_passed()

    def seconds_left(self) -> float:
        return float("inf") if self._ends_at is None else max(self._ends_at - time.time(), 0)


def in_words(seconds: float) -> str:
    """Rounds a duration as one would say it."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
