"""What a root's published nights teach about its checks. `history` has their metrics, in order.

Nothing that went wrong may loosen a limit. So a night teaches only if it passed, on tables that had changed.
"""

import datetime
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

History = Sequence[dict[str, Any]]

_FEWEST_NIGHTS = 3
_MOST_NIGHTS = 30
_TIMES_USUAL = 5
_MARGIN = 1.5
_WEEK = 7
_LONG_WEEKEND = 3


@dataclass(frozen=True)
class PastValue:
    """The value of one check on an earlier night."""

    date: str
    value: float
    forced: bool


def days_between(earlier: str, later: str) -> int:
    return (datetime.date.fromisoformat(later) - datetime.date.fromisoformat(earlier)).days


def changed_nights(history: History) -> History:
    """Returns the nights whose tables were not those of the night before."""
    graphs_before = [None, *(night.get("graph") for night in history)]
    return [
        night
        for night, before in zip(history, graphs_before, strict=False)
        if not night.get("unchanged") and (before is None or night.get("graph") != before)
    ]


def learnt_limit(past: Sequence[PastValue], default: float, floor: float, days: int) -> tuple[float, float] | None:
    """Returns a limit for a night that is `days` after the last, and the usual value that it follows from.

    Some tables change more than the default allows on every night. Where a root has failed a check from its very first
    comparison on, those nights are all there is to learn from, and they alone can raise the limit far.
    """
    opening = list(itertools.takewhile(lambda night: night.value > default, past))
    nights = [night for night in past[len(opening) :] if not night.forced]
    ceiling = default
    if len(opening) >= _FEWEST_NIGHTS:
        nights = opening + nights
        ceiling = statistics.median(night.value for night in opening)
    nights = nights[-_MOST_NIGHTS:]
    if len(nights) < _FEWEST_NIGHTS:
        return None
    upper_quartile = sorted(night.value for night in nights)[3 * len(nights) // 4]
    usual_days = statistics.median(days_between(a.date, b.date) for a, b in itertools.pairwise(nights))
    usual = min(upper_quartile * max(days / usual_days, 1), ceiling)
    return max(floor, min(default, _TIMES_USUAL * usual), _MARGIN * usual), usual


def unusual_pause(history: History, table: str, fingerprint: str, date: str) -> str | None:
    """Returns the date since which a table has had this `fingerprint`, if until then it changed nearly every night."""
    nights = [night for night in history if table in night.get("tables", {})]
    runs = [list(run) for _, run in itertools.groupby(nights, lambda night: night["tables"][table])]
    if len(runs) <= _FEWEST_NIGHTS or runs[-1][0]["tables"][table] != fingerprint:
        return None
    pauses = []
    for first, *others in runs[:-1][-_MOST_NIGHTS:]:
        passed = [night["date"] for night in others if night["status"] == "passed"]
        pauses.append(days_between(first["date"], max(passed, default=first["date"])))
    if statistics.median(pauses) > 0 or max(pauses) > _LONG_WEEKEND:
        return None
    allowed = max(pauses) + 1 if len(pauses) >= _WEEK else _LONG_WEEKEND
    since: str = runs[-1][0]["date"]
    return since if days_between(since, date) > allowed else None
