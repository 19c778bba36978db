"""Checks the rows that a relation with times has gained since the last night, each day of them on its own.

Among all of a table's rows, one bad day would be too few to show. It is compared with the table's earlier days, so
this works on a root's first night and in a backfill too. Rows from the night's own time on are passed over.
"""

import datetime
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from partitioning.formats.findings import Finding, NewRows
from partitioning.formats.graph import CATEGORIES, FEATURES, TIE, TIME, TIMESTAMPS, WEIGHT, Edges, EdgeSet
from partitioning.formats.time_units import DAY, TICKS_PER_SECOND, YYYYMMDD
from partitioning.formats.times import Timeline, time_zone, visible_before
from partitioning.formats.types import RelationSchema
from pipeline.nights.days import WEEK, forecast, missing_days, surprises, vanished

_COUNTED_DAYS = 53 * WEEK
_MOST_NEW_DAYS = 13 * WEEK
_REFERENCE_DAYS = 11 * WEEK
_MOST_EDGES = 1 << 26  # that are read. They lead to the first nodes, which are a random sample.
_ROWS_A_DAY = 4096
_FEWEST_ROWS = 8
_MOST_OF_A_LIST = 8  # places that are checked of a column of lists
_TOP_NUMBERS = 3
_TOP_CATEGORIES = 8
# The changes of a share that count as 1, as a factor of two does. Missing and repeated rows are seldom real.
_SHARE = 0.5
_FAULTY_SHARE = 0.2
_SHARE_OF_ONE_NODE = 1.5  # on a quiet day, one customer may really have half of the rows
_SUMMED_COLUMNS = 8
_REWRITTEN = 0.15  # the relative change in a day's summary. Late rows change it less.


@dataclass(frozen=True)
class Period:
    """The days that a night adds to one relation. They are numbered backward, starting at 0."""

    timeline: Timeline
    visible_before: float
    newest: float  # the time of the last row before that
    dated: bool  # the rows are dated by the day
    day: float  # its length: in seconds, or else in the user's own numbers if those stand for no moments
    days: int  # since the night before, or 0 if there is none
    late_days: int  # the last days, which the export may lack or have in part

    @functools.cached_property
    def _end(self) -> float:
        end = float(self._in_seconds(self.visible_before))
        if not self.dated:
            return end
        # Each date lies in the middle of its day, so that summer time cannot move it to another.
        newest = float(self._in_seconds(self.newest))
        return newest + ((end - newest) // self.day + 0.5) * self.day

    def _in_seconds(self, times: np.ndarray | float) -> np.ndarray:
        times = np.asarray(times)
        if self.timeline.unit != YYYYMMDD:
            return times / TICKS_PER_SECOND.get(self.timeline.unit or "", 1)
        dates = times.astype(np.int64)
        months = (12 * (dates // 10_000 - 1970) + dates // 100 % 100 - 1).astype("datetime64[M]")
        return (months.astype("datetime64[D]").astype(np.int64) + dates % 100 - 1) * float(DAY)

    def day_of(self, times: np.ndarray | float) -> np.ndarray:
        days = np.ceil((self._end - self._in_seconds(times)) / self.day) - 1
        return np.clip(days, 0, _COUNTED_DAYS).astype(np.int64)

    def time_of_day(self, times: np.ndarray) -> np.ndarray:
        """Returns how much of its day has passed at each time, from 0 to 1."""
        return np.asarray((self._in_seconds(times) - self._end) / self.day % 1)

    def name(self, day: int) -> str:
        start = self._end - (day + (0.5 if self.dated else 1)) * self.day
        if not self.timeline.unit:
            return f"the day from {self.timeline.show(start)}"
        noon = datetime.datetime.fromtimestamp(start + DAY / 2, time_zone(self.timeline.zone))
        return (noon - datetime.timedelta(seconds=1)).date().isoformat()


@dataclass(frozen=True)
class Figure:
    """Something to average over a day's rows."""

    values: np.ndarray  # for each row; NaN where it does not apply
    unit: float  # the change that counts as 1
    words: str
    is_share: bool = True  # or else the values are the log2 of sizes
    is_common_value: bool = False  # whose share may be small, but must not vanish

    @classmethod
    def of_sizes(cls, name: str, values: np.ndarray, unit: float) -> Self:
        sizes = np.log2(np.abs(values), out=np.full(len(values), np.nan), where=values != 0)
        return cls(sizes, unit, f"the values of {name} are", is_share=False)

    def describe(self, found: float, expected: float) -> str:
        if self.is_share:
            return f"{self.words} in {found:.0%} of the rows, where {np.clip(expected, 0, 1):.0%} is usual"
        return f"{self.words} {np.exp2(found - expected):.3g} times as large as usual"


def count_before(edge_set: EdgeSet, at: float | None) -> tuple[int, float | None]:
    """Returns the number of a relation's edges that are visible at a time, and the time of the newest, if any."""
    if at is None or not edge_set.timed:
        return edge_set.num_edges, None
    read = 0
    before = 0
    newest = -np.inf
    for edges in first_batches(edge_set):
        visible = edges.edata[TIME] < visible_before(at, edge_set.delay)
        read += len(visible)
        before += int(visible.sum())
        newest = edges.edata[TIME].max(initial=newest, where=visible)
    return edge_set.num_edges * before // max(read, 1), float(newest) if before else None


def first_batches(edge_set: EdgeSet) -> Iterator[Edges]:
    """Streams all edges, or of a huge relation those of its first nodes."""
    read = 0
    for shard in edge_set.shards:
        for edges in edge_set.read(shard):
            yield edges
            read += len(edges.src)
            if read >= _MOST_EDGES:
                return


def rows_once(edge_set: EdgeSet, edges: Edges) -> np.ndarray:
    """Returns a mask that selects one edge for each of the user's rows. An undirected row is stored twice."""
    return edges.src < edges.dst if edge_set.reverse == edge_set.type else np.ones(len(edges.src), bool)


def check_new_rows(edge_set: EdgeSet, relation: RelationSchema, period: Period, before: NewRows | None) -> NewRows:
    """`before` is what the last night has found."""
    new_days = period.days + period.late_days
    if before and before.newest is not None:  # days that had no rows then may have got them since
        new_days = max(new_days, int(period.day_of(before.newest)))
    new_days = min(new_days if period.days else WEEK, _MOST_NEW_DAYS)
    counts, sample = _read_days(edge_set, period, new_days + _REFERENCE_DAYS)
    last_days = _summaries(counts, sample, period)
    rewritten_days = _rewritten_days(last_days, before)
    new_days = max(new_days, rewritten_days)
    # The table's first day may be a part of one.
    days = min(int(np.flatnonzero(counts).max(initial=0)), new_days + _REFERENCE_DAYS)
    if not period.days:
        new_days = int(np.clip(days - 4 * WEEK, 1 + period.late_days, max(WEEK, 1 + period.late_days)))
    missing = _missing_days(counts, period, max(period.days + period.late_days, rewritten_days))
    if days <= new_days:
        return NewRows(period.newest, missing, last_days=last_days)
    sample = sample.where(period.day_of(sample.edata[TIME]) < days)
    row_days = period.day_of(sample.edata[TIME])
    figures = [*_figures(sample, relation, row_days, new_days), _late_in_the_day(sample, row_days, period)]
    features = [_check_figure(figure, row_days, days, new_days, period) for figure in figures]
    largest = max(features, key=lambda finding: finding.value)
    return NewRows(period.newest, missing, _check_count(counts[:days], new_days, period), largest, last_days)


def _summaries(counts: np.ndarray, sample: Edges, period: Period) -> dict[str, list[float]]:
    """Returns the rows of each day of the last week, the newest first, and the mean and spread of some columns."""
    row_days = period.day_of(sample.edata[TIME])
    absent = np.empty((len(row_days), 0))
    features = np.arcsinh(np.nan_to_num(sample.edata.get(FEATURES, absent)[:, :_SUMMED_COLUMNS]))
    categories = sample.edata.get(CATEGORIES, absent)[:, :_SUMMED_COLUMNS] % 256  # a byte of each one's hash
    columns = np.hstack([features, categories])
    summaries = {}
    for day in range(WEEK):
        rows = columns[row_days == day] if (row_days == day).any() else np.zeros((1, columns.shape[1]))
        summary = np.concatenate([counts[day : day + 1], rows.mean(0), rows.std(0)])
        summaries[period.name(day)] = summary.round(3).tolist()
    return summaries


def _rewritten_days(last_days: dict[str, list[float]], before: NewRows | None) -> int:
    """Returns how many days lead back to the oldest that is not as the last night saw it. They count as new again."""
    earlier = before.last_days if before and before.last_days else {}
    days = 0
    for day, (name, now) in enumerate(last_days.items()):
        then = earlier.get(name, now)
        if len(then) == len(now) and not np.allclose(now, then, rtol=_REWRITTEN, atol=0.01):
            days = day + 1
    return days


def _read_days(edge_set: EdgeSet, period: Period, sampled_days: int) -> tuple[np.ndarray, Edges]:
    """Returns each day's number of rows, and a sample of the latest days' in which repeated rows stay together."""
    counts = np.zeros(_COUNTED_DAYS + 1, np.int64)
    sample = edge_set.empty()
    rows_a_day = max(_ROWS_A_DAY * 64 // max(edge_set.columns.itemsize, 64), 64)
    highest = np.full(_COUNTED_DAYS + 1, np.iinfo(np.int64).max)  # of the hashes that each day's sample still takes
    for edges in first_batches(edge_set):
        rows = np.flatnonzero(rows_once(edge_set, edges) & (edges.edata[TIME] < period.visible_before))
        days = period.day_of(edges.edata[TIME][rows])
        counts += np.bincount(days, minlength=len(counts))
        rows = rows[(days < sampled_days) & (edges.edata[TIE][rows] <= highest[days])]
        sample = Edges.joined([sample, edges.where(rows)])
        days = period.day_of(sample.edata[TIME])
        order = np.lexsort((sample.edata[TIE], days))
        places = np.arange(len(order)) - np.searchsorted(days[order], days[order])
        last = order[places == rows_a_day - 1]
        highest[days[last]] = sample.edata[TIE][last]
        sample = sample.where(order[places < rows_a_day])
    return counts[:-1], sample


def _missing_days(counts: np.ndarray, period: Period, new_days: int) -> Finding:
    """Looks at the days after the newest row, and at any new days without rows before it."""
    silent = int(period.day_of(period.newest))
    days = missing_days(counts, range(silent)) if silent else 0
    problem = (
        f"the export looks stale: its newest row is from {period.timeline.show(period.newest)}, and later ones are due"
    )
    found = [Finding(days, problem)]
    empty = np.flatnonzero(counts[:new_days] == 0)
    empty = empty[(empty > silent) & (empty < np.flatnonzero(counts).max(initial=0))]
    for run in np.split(empty, np.flatnonzero(np.diff(empty) > 1) + 1) if len(empty) else []:
        days = missing_days(counts, range(run[0], run[-1] + 1))
        when = period.name(run[-1]) + (f" and the {len(run) - 1} after it" if len(run) > 1 else "")
        # Lateness does not explain a day that is missing before others that are there.
        found.append(Finding(days and days + period.late_days, f"there are no rows for {when}, which usually has some"))
    return max(found, key=lambda finding: finding.value)


def _check_count(counts: np.ndarray, new_days: int, period: Period) -> Finding:
    values = np.log2(np.where(counts > 0, counts, np.nan))
    values[: period.late_days] = np.nan
    expected = forecast(values, new_days)
    # As for a Poisson count between the one that was found and the one that was expected.
    errors = np.exp2(-(values + expected) / 4) / np.log(2)
    found = surprises(values - expected, errors, new_days, period.days > 0)
    day = int(found.argmax())
    if not found[day]:
        return Finding()
    usual = np.exp2(expected[day])
    return Finding(
        float(found[day]), f"{period.name(day)} has {counts[day]:,} rows, where about {usual:,.0f} are usual"
    )


def _check_figure(figure: Figure, row_days: np.ndarray, days: int, new_days: int, period: Period) -> Finding:
    applies = ~np.isnan(figure.values)
    values = figure.values[applies]
    row_days = row_days[applies]
    rows = np.bincount(row_days, minlength=days).astype(float)
    rows[rows < _FEWEST_ROWS] = np.nan
    means = np.bincount(row_days, values, days) / rows
    if np.isnan(means).all() or np.nanmax(means) == np.nanmin(means):
        return Finding()
    if figure.is_common_value:
        gone = np.flatnonzero(vanished(means, rows, new_days, period.days > 0))
        if len(gone):
            day = int(gone[0])
            return Finding(1.0, f"on {period.name(day)}, {figure.describe(means[day], np.nanmedian(means[new_days:]))}")
    variances = np.bincount(row_days, np.square(values - means[row_days]), days) / rows
    # A day's own variance is 0 if all its rows are wrong alike, and one row more or less is always chance.
    variances = np.maximum(variances, np.nanmedian(variances))
    errors = np.sqrt(variances / rows + 1 / rows**2)
    expected = forecast(means, new_days)
    found = surprises(means - expected, errors, new_days, period.days > 0)
    day = int(found.argmax())
    if not found[day]:
        return Finding()
    problem = f"on {period.name(day)}, {figure.describe(means[day], expected[day])}"
    return Finding(float(found[day]) / figure.unit, problem)


def _figures(sample: Edges, relation: RelationSchema, row_days: np.ndarray, new_days: int) -> Iterator[Figure]:
    """Yields what is compared between days. `sample` is sorted by day, and then by the hash of the whole row."""
    edata = sample.edata
    repeated = np.diff(edata[TIE], prepend=0) == 0
    yield Figure(repeated.astype(float), _FAULTY_SHARE, "another row is repeated")
    for column, nodes in [(relation.tables.src_column, sample.src), (relation.tables.dst_column, sample.dst)]:
        yield Figure(_has_its_days_commonest(nodes, row_days), _SHARE_OF_ONE_NODE, f"column '{column}' has the same id")
    for name, values in _numbers(sample, relation):
        yield from _of_numbers(name, values, row_days, new_days)
    start = 0
    for name, width in relation.categorical_columns.items():
        yield from _of_categories(f"column '{name}'", edata[CATEGORIES][:, start : start + width], row_days, new_days)
        start += width


def _late_in_the_day(sample: Edges, row_days: np.ndarray, period: Period) -> Figure:
    """An export that was cut off lacks its last hours. That shows even where the days differ much in size."""
    time_of_day = period.time_of_day(sample.edata[TIME])
    applies = (row_days >= period.late_days) & (not period.dated)
    is_late = time_of_day > (np.quantile(time_of_day, 0.75) if len(time_of_day) else 1)
    words = "the export may have been cut off: the time is in the last hours of the day"
    return Figure(np.where(applies, is_late, np.nan), 1, words, is_common_value=True)


def _has_its_days_commonest(nodes: np.ndarray, row_days: np.ndarray) -> np.ndarray:
    """Returns 1 for the rows of each day's most frequent node, as when a default has replaced the ids, and else 0."""
    found = np.zeros(len(nodes))
    for day in np.unique(row_days):
        of_day = row_days == day
        distinct, counts = np.unique(nodes[of_day], return_counts=True)
        found[of_day] = nodes[of_day] == distinct[counts.argmax()]
    return found


def _numbers(sample: Edges, relation: RelationSchema) -> Iterator[tuple[str, np.ndarray]]:
    edata = sample.edata
    if WEIGHT in edata:
        yield f"column '{relation.tables.weight_column}'", edata[WEIGHT].astype(float)
    start = 0
    for name, width in relation.feature_columns.items():
        for place in range(0, width, -(-width // _MOST_OF_A_LIST)):
            yield f"column '{name}'" + (f"[{place}]" if width > 1 else ""), edata[FEATURES][:, start + place]
        start += width
    for place, name in enumerate(relation.timestamp_columns):
        yield f"the time since column '{name}'", edata[TIME] - edata[TIMESTAMPS][:, place]


def _of_numbers(name: str, values: np.ndarray, row_days: np.ndarray, new_days: int) -> Iterator[Figure]:
    missing = np.isnan(values)
    yield Figure(missing.astype(float), _FAULTY_SHARE, f"{name} is missing")
    old = np.sort(values[~missing & (row_days >= new_days)])
    if not len(old) or _describes_the_day(values[~missing], row_days[~missing], new_days):
        return

    def share(of_rows: np.ndarray, words: str) -> Figure:
        return Figure(np.where(missing, np.nan, of_rows), _SHARE, f"{name} is {words}")

    yield Figure.of_sizes(name, values, 1)
    yield share(values == 0, "zero")
    yield share(values < 0, "negative")
    middle = old[len(old) // 2]
    yield share(values > middle, f"above {middle:.4g}")
    low = old[len(old) // 100]
    high = old[-1 - len(old) // 100]
    yield share((values < low) | (values > high), f"outside {low:.4g} to {high:.4g}")
    distinct, counts = np.unique(old, return_counts=True)
    for common in distinct[np.argsort(counts)[-_TOP_NUMBERS:]]:
        yield replace(share(values == common, f"{common:.6g}"), is_common_value=True)
    # A default that has taken the place of the real values.
    new, counts = np.unique(values[~missing & (row_days < new_days)], return_counts=True)
    if len(new):
        commonest = new[counts.argmax()]
        yield share(values == commonest, f"{commonest:.6g}")


def _of_categories(name: str, hashes: np.ndarray, row_days: np.ndarray, new_days: int) -> Iterator[Figure]:
    """`hashes` is [rows, the most values that a row has], with 0 for none."""
    missing = ~hashes.any(1)
    yield Figure(missing.astype(float), _FAULTY_SHARE, f"{name} is missing")
    if missing.all() or _describes_the_day(hashes.sum(1)[~missing], row_days[~missing], new_days):
        return

    def share(of_entries: np.ndarray, words: str) -> Figure:
        of_rows = np.bincount(rows[of_entries], minlength=len(hashes)) > 0
        return Figure(np.where(missing, np.nan, of_rows), _SHARE, f"{name} has {words}")

    rows, places = hashes.nonzero()
    _, words, counts = np.unique(hashes[rows, places], return_inverse=True, return_counts=True)
    is_old = row_days[rows] >= new_days
    old_pairs = np.unique(words[is_old] * _COUNTED_DAYS + row_days[rows][is_old])
    old_days_with = np.bincount(old_pairs // _COUNTED_DAYS, minlength=len(counts))
    yield share(old_days_with[words] == is_old, "a category that no other day has")
    newest_counts = np.bincount(words[~is_old], minlength=len(counts))
    for word in {*np.argsort(counts)[-_TOP_CATEGORIES:], newest_counts.argmax()}:
        yield replace(share(words == word, "one of its categories"), is_common_value=True)


def _describes_the_day(values: np.ndarray, row_days: np.ndarray, new_days: int) -> bool:
    """Returns whether a column is one such as the month, with one value for each day but not the same for all."""
    is_old = row_days >= new_days
    differs = np.diff(values[is_old]) != 0
    same_day = np.diff(row_days[is_old]) == 0
    return bool(differs.any() and not (differs & same_day).any())
