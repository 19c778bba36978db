"""Says whether a day of a table is unusual, from the table's own earlier days.

Every array has one value for each day, the newest first. Medians are used throughout, so that a few bad days in the
past neither raise an alarm now nor hide one.
"""

import numpy as np

WEEK = 7
_LEVEL_DAYS = 14
_FEWEST_WEEKS = 2
_FEWEST_DAYS = 6
_RECENT_WEEKS = 8
_WEEKS_A_QUARTER = 13
_WEEKS_A_YEAR = 52
_LONG_WEEKEND = 3
_STANDARD_ERRORS = 4.5
_SURE_OF_ROWS = 9  # a count that chance makes 0 only once in 8,000 days
_VANISHING = 10
_MONTHS_AGO = (range(28, 32), range(58, 63))


def _medians(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Returns the median of the known `values` that each row of the mask `chosen` selects, or NaN if there are none."""
    ordered = np.sort(np.where(chosen, values, np.nan), axis=1)  # np.nanmedian would warn of empty rows
    counts = (~np.isnan(ordered)).sum(1)
    rows = np.arange(len(ordered))
    medians: np.ndarray = (ordered[rows, (counts - 1) // 2] + ordered[rows, counts // 2 % len(values)]) / 2
    return medians


def forecast(values: np.ndarray, new_days: int) -> np.ndarray:
    """Returns what each day was expected to be: the level of the days before it, plus what its weekday adds.

    Weekdays are learnt without the first `new_days`. NaN is a day without a value, or with too few before it.
    """
    days = np.arange(len(values))
    older_by = days - days[:, None]  # [day, other day]
    same_weekday = (older_by % WEEK == 0) & (days >= new_days) & ~np.isnan(values)
    before = (older_by > 0) & (older_by <= _LEVEL_DAYS)
    before[-WEEK:] = days >= len(values) - _LEVEL_DAYS  # the oldest days have too few before them
    level = _medians(values - _medians(values, same_weekday), before)
    # Each day is left out of its own forecast, so that an old day is forecast no better than a new one.
    weekday = _medians(values - level, same_weekday & (older_by != 0))
    return np.where(same_weekday.sum(1) >= _FEWEST_WEEKS, level + weekday, np.nan)


def surprises(misses: np.ndarray, errors: np.ndarray, new_days: int, follows_a_night: bool) -> np.ndarray:
    """Returns how far each new day is from its forecast, or 0 if the earlier days explain that.

    `misses` are the values less their forecasts, and `errors` the standard errors that their few rows give them.
    """
    found = np.zeros(new_days)
    old = np.flatnonzero(~np.isnan(misses[new_days:])) + new_days
    if len(old) < _FEWEST_DAYS:
        return found
    errors = np.maximum(errors, np.median(errors[old]))
    # Real days differ by more than their rows' noise. Both quantiles are scaled to a normal's standard deviation.
    sizes = np.abs(misses[old]) / errors[old]
    dispersion = max(1.0, np.median(sizes) / 0.674, np.quantile(sizes, 0.9, method="lower") / 1.645)
    # That is itself an estimate, so it is widened as Student's t would be.
    chance = _STANDARD_ERRORS * (1 + 2 / len(old)) * dispersion * errors
    for day in np.flatnonzero(np.abs(misses[:new_days]) > chance[:new_days]):
        miss = misses[day]
        # Those of the same sign and at least half the size.
        alike = misses / miss >= 0.5
        monthly = all(alike[day + ago.start : day + ago.stop].any() for ago in _MONTHS_AGO)
        # A change that a night has published, by --force if need be, is where later days start from.
        published = follows_a_night and alike[old[0]] and abs(miss - misses[old[0]]) <= chance[day]
        if not monthly and not published:
            found[day] = abs(miss)
    return found


def vanished(shares: np.ndarray, rows: np.ndarray, new_days: int, follows_a_night: bool) -> np.ndarray:
    """Returns which new days have nearly none of a value that had some share of every earlier day's `rows`."""
    old = shares[new_days:][~np.isnan(shares[new_days:])]
    if len(old) < _FEWEST_WEEKS * WEEK:
        return np.zeros(new_days, bool)
    lowest = np.sort(old)[1]  # one earlier day may have been bad too
    if follows_a_night:
        lowest = min(lowest, old[0])
    is_sure = lowest * rows[:new_days] >= _SURE_OF_ROWS
    found: np.ndarray = is_sure & (shares[:new_days] < lowest / _VANISHING)
    return found


def missing_days(counts: np.ndarray, empty: range) -> int:
    """Returns 0 if a run of `empty` days is usual for a table. Otherwise it counts those that should have had rows.

    It is usual if the table is closed on those weekdays, or often on holidays and on one lately, or has too few rows
    to tell.
    """
    with_rows = np.flatnonzero(counts[empty.stop :]) + empty.stop
    if not len(with_rows):
        return len(empty)
    counts = counts[: with_rows[-1] + 1]
    steps = np.sort(np.diff(with_rows))
    # A table that is filled once a month, or that has a season, has had long pauses before.
    long_pause = 1.25 * (steps[-2] - 1) if len(steps) > 1 else 0
    if WEEK <= len(empty) <= long_pause:
        return 0
    too_long = len(empty) > max(_LONG_WEEKEND, long_pause, 3 * np.quantile(steps, 0.9) if len(steps) else 0)
    if not too_long and not _usually_has_rows(counts, empty):
        return 0
    earlier_weeks = [counts[day::WEEK][(empty.stop - day + WEEK - 1) // WEEK :][:_RECENT_WEEKS] for day in empty]
    closed = sum(len(weeks) > 0 and np.median(weeks) == 0 for weeks in earlier_weeks)
    return max(len(empty) - int(closed), 1)


def _usually_has_rows(counts: np.ndarray, days: range) -> bool:
    """Returns whether the same days of earlier weeks had rows, and too many for chance to leave none."""
    shifts = range(WEEK, len(counts) - days.stop + 1, WEEK)
    totals = np.array([counts[days.start + shift : days.stop + shift].sum() for shift in shifts])
    if len(totals) < _FEWEST_WEEKS:
        return False
    closed = totals == 0
    # Any other holiday cannot be told from an export that has not run, and to hold a night is the smaller harm.
    lately_or_last_year = closed[:_RECENT_WEEKS].any() or closed[_WEEKS_A_YEAR - 1 : _WEEKS_A_YEAR].any()
    if closed.sum() >= max(2, len(totals) / _WEEKS_A_QUARTER) and lately_or_last_year:
        return False
    # The square root gives every count about the same noise. Differences between weeks leave growth out.
    roots = np.sqrt(totals[:_RECENT_WEEKS])
    noise = np.median(np.abs(np.diff(roots))) / 0.954
    return bool(np.median(roots) >= max(np.sqrt(_SURE_OF_ROWS), 3 * noise))
