"""Answers a question for the past: a label for each entity at each of some times, evaluated by DuckDB.

Each event is copied to the windows that it falls in, and those are grouped. So the work grows with the events and with
the rows that come out, and never with entities times windows times events.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from partitioning.formats.graph import SPLITS, TEST
from partitioning.formats.layout import part_file
from partitioning.formats.manifest import Question, TargetsManifest
from partitioning.formats.time_units import to_seconds
from partitioning.formats.times import Timeline, utc_offset
from partitioning.io import Folder, InputError, log
from partitioning.schema.added import check_timeless
from partitioning.schema.database import explaining
from partitioning.schema.joins import Joins
from partitioning.schema.label import Label
from partitioning.schema.label_columns import LabelColumns
from partitioning.schema.opened import OpenDatabase
from partitioning.schema.sql import Session, SqlError, open_session, quoted
from partitioning.schema.windows import EventTimes, Span, Window, reaches, windows_of
from partitioning.tables.clock import TimeColumn, sketch
from partitioning.tables.times import time_type, times_as
from partitioning.tables.types import is_number, is_text


def write_targets(opened: OpenDatabase, question: Question, out: Folder) -> TargetsManifest:
    """Writes the rows of `id`, `time`, `label` and `split` in order of time and id, and returns their manifest."""
    database = opened.database
    where = database.where(question)
    with open_session() as session:
        with explaining(where):
            database.way_to_entity(question)
            label = Label.parse(session, question.label, question.events, zero_of_nothing=bool(question.active))
        table = opened.table(question.events)
        with explaining(where):
            columns = LabelColumns.of(opened, question.events, table, label)
            label_type = _label_type(session, question, label, columns)
        events = _Events(session, opened, question, columns)
        with explaining(where):
            times = events.times()
            windows = windows_of(question, times)
            try:
                events.make_labels(label, windows)
            except SqlError as error:
                raise InputError(f"The label `{question.label}` fails on the events: {error}.") from None
            split = _check_labels(session, question, windows, times.timeline, label_type)
        time = time_type(times.timeline.kind, times.timeline.zone)
        schema = pa.schema({"id": events.id_type, "time": time, "label": label_type, "split": pa.string()})
        with out.writing(part_file(0)) as path, pq.ParquetWriter(path, schema) as writer:
            for rows in _rows(session, windows, schema):
                writer.write_table(rows)
    unit = times.timeline.unit
    lengths = [to_seconds(end, unit) - to_seconds(time, unit) if unit else end - time for time, end, *_ in windows]
    return TargetsManifest(
        question=question,
        task="regression" if label_type == pa.float64() else "classification",
        horizon=min(lengths),
        label_products=columns.products,
        split=split,
    )


def active_entities(opened: OpenDatabase, question: Question, time: float, timeline: Timeline) -> pa.Array:
    """Returns the ids, as text, that have an event in a question's `active` span before `time`."""
    assert question.active
    time, timeline = _on_events_clock(opened, question, time, timeline)
    with explaining(opened.database.where(question)):
        start = Span.parse(question.active, "active", timeline).after(time, -1)
    with open_session() as session:
        _Events(session, opened, question, None)
        session.run(
            'CREATE TABLE active AS SELECT DISTINCT "#entity" AS id FROM events WHERE "#known" >= ? AND "#known" < ?',
            *(start, time),
        )
        pieces = [batch["id"].cast(pa.large_string()) for batch in session.batches("SELECT id FROM active")]
    return pa.chunked_array(pieces, pa.large_string()).combine_chunks()


def outcomes(opened: OpenDatabase, question: Question, times: list[float], timeline: Timeline) -> dict[float, pa.Table]:
    """Returns the `id`, as text, and the `label` at those of some sorted times whose horizon the events cover."""
    with open_session() as session, explaining(opened.database.where(question)):
        opened.database.way_to_entity(question)
        label = Label.parse(session, question.label, question.events, zero_of_nothing=bool(question.active))
        columns = LabelColumns.of(opened, question.events, opened.table(question.events), label)
        label_type = _label_type(session, question, label, columns)
        events = _Events(session, opened, question, columns)
        event_times = events.times()
        windows = {}
        for time in times:
            start, own_timeline = _on_events_clock(opened, question, time, timeline)
            horizon = Span.parse(question.horizon, "horizon", own_timeline)
            active_from = (
                Span.parse(question.active, "active", own_timeline).after(start, -1) if question.active else start
            )
            if reaches(event_times, horizon, horizon.after(start)):
                windows[time] = Window(start, horizon.after(start), active_from, TEST)
        if not windows:
            return {}
        try:
            events.make_labels(label, list(windows.values()))
        except SqlError as error:
            raise InputError(f"The label `{question.label}` fails on the events: {error}.") from None
        schema = pa.schema({"id": pa.large_string(), "label": label_type})
        column = "label::DOUBLE" if label_type == pa.float64() else "label"
        found = {}
        for number, time in enumerate(windows):
            batches = session.batches(f"SELECT entity, {column} FROM labels WHERE number = {number}")
            tables = [pa.table(batch.columns, schema.names).cast(schema) for batch in batches]
            found[time] = pa.concat_tables([schema.empty_table(), *tables])
    return found


def _on_events_clock(
    opened: OpenDatabase, question: Question, time: float, timeline: Timeline
) -> tuple[float, Timeline]:
    if timeline.zone and opened.time_kind(question.events) == "date":  # dates are stored as midnights in UTC
        return time + utc_offset(timeline.zone, time), replace(timeline, zone=None)
    return time, timeline


class _Events:
    """Loads a question's events as the table `events`, with "#entity", "#time" and the columns of any label.

    "#known" is from when an event is known to be its entity's. That is later if a row on the way is.
    """

    def __init__(
        self, session: Session, opened: OpenDatabase, question: Question, columns: LabelColumns | None
    ) -> None:
        self._session = session
        self._opened = opened
        self._question = question
        self._names = list(columns.types) if columns else []
        database = opened.database
        way = database.way_to_entity(question)
        entity = database.tables[question.entity]
        joins = Joins(session, opened)
        self._rows = joins.rows(
            question.events, {"#key": way[0].column}, self._names, columns.read if columns else None
        )
        if database.tables[question.events].time_from:
            check_timeless(session, self._rows, database.tables[question.events])
        tables = f"{self._rows} own"
        key = 'own."#key"'
        known = 'own."#time"'
        if len(way) > 1:
            tables += f" JOIN {joins.ends(way[1:])} way ON {key} = way.key"
            key = "way.target"
            known = 'greatest(own."#time", way.time)'
        selected = f'own.*, {key} AS "#entity", {known} AS "#known"'
        session.run(
            f'CREATE VIEW events AS SELECT {selected} FROM {tables} WHERE {key} IS NOT NULL AND "#time" IS NOT NULL'
        )
        self._entities = joins.first_times(entity.name) if entity.url else None
        if entity.url and entity.key:
            self.id_type = opened.id_type(entity.name, entity.key)
        else:
            self.id_type = opened.id_type(way[-1].table, way[-1].column)

    def times(self) -> EventTimes:
        name = self._question.events
        kind = self._opened.time_kind(name)
        zone = self._opened.zone(name)
        query = f'SELECT "#time" FROM {self._rows} WHERE "#time" IS NOT NULL ORDER BY 1'
        batches = self._session.batches(query)
        column = TimeColumn.of([piece for batch in batches for piece in sketch(batch[0].to_numpy())])
        timeline = Timeline(kind, column.earliest, column.latest, zone)
        last = column.last_honest(kind)
        if last < column.latest and not self._question.until:
            log.warning(
                f"A few rows of '{name}' are as late as {timeline.show(column.latest)}, long after all others. They "
                f"are treated as outliers, and the events end at {timeline.show(last)}. If those times are right, set "
                "`until` in the question."
            )
            timeline = replace(timeline, latest=last)
        return EventTimes(timeline, column.rows, by_day=kind == "date" or bool(column.delay(kind, zone)))

    def make_labels(self, label: Label, windows: list[Window]) -> None:
        """Makes the table `labels`, of `entity`, `number` (that of a window) and `label`."""
        session = self._session
        times, ends, active_from, _ = map(np.array, zip(*windows, strict=True))
        session.load("windows", [pa.table({"number": np.arange(len(times)), "time": times})])
        # Floats are added in the order of the rows, which must therefore depend on nothing but their content.
        columns = ", ".join(['"#window"', '"#entity"', '"#time"', *map(quoted, self._names)])
        session.run(
            f"CREATE TABLE in_windows AS SELECT {columns} FROM {self._copies('label', times, ends)} ORDER BY ALL"
        )
        labelled = (
            f'SELECT "#entity" AS entity, "#window" AS number, {label.sql} AS label FROM in_windows GROUP BY 1, 2'
        )
        if self._question.active:
            copies = self._copies("active", active_from, times, by="#known")
            active = f'SELECT DISTINCT "#entity" AS entity, "#window" AS number FROM {copies}'
            of_nothing = f"SELECT {label.sql} FROM in_windows WHERE false"
            labelled = (
                f"SELECT a.entity, a.number, CASE WHEN b.entity IS NULL THEN ({of_nothing}) ELSE b.label END AS label "
                f"FROM ({active}) a LEFT JOIN ({labelled}) b ON a.entity = b.entity AND a.number = b.number"
            )
        query = f"SELECT entity, number, label FROM ({labelled}) JOIN windows USING (number)"
        if self._entities:
            query += f" JOIN {self._entities} born ON entity = born.key AND born.time < windows.time"
        session.run(f"CREATE TABLE labels AS {query} WHERE label IS NOT NULL")

    def _copies(self, name: str, starts: np.ndarray, ends: np.ndarray, by: str = "#time") -> str:
        """Returns a subquery with a copy of each event for each range [start, end) that has it, as "#window"."""
        bounds = np.unique(np.concatenate([starts, ends]))
        first = np.searchsorted(ends, bounds, "right")
        stop = np.searchsorted(starts, bounds, "right")
        self._session.load(f"{name}_bounds", [pa.table({"#from": bounds, "#first": first, "#stop": stop})])
        return (
            f'(SELECT events.*, unnest(range("#first", "#stop")) AS "#window" '
            f'FROM events ASOF JOIN {name}_bounds ON {quoted(by)} >= "#from")'
        )


def _label_type(session: Session, question: Question, label: Label, columns: LabelColumns) -> pa.DataType:
    """Tries the label on no events, so that a mistake shows before any are read."""
    session.load("no_events", [pa.table({"#entity": pa.array([], pa.string())} | columns.empty())])
    try:
        kind = session.schema_of(f'SELECT {label.sql} FROM no_events GROUP BY "#entity"')[0].type
    except SqlError as error:
        raise InputError(
            f"The label `{question.label}` is not an aggregate over '{question.events}': {error}."
        ) from None
    if kind == pa.bool_():
        return kind
    if is_text(kind):
        return pa.string()
    if not is_number(kind):
        raise InputError(f"The label `{question.label}` gives {kind}. It must give a boolean, text or a number.")
    return pa.float64()


def _check_labels(
    session: Session, question: Question, windows: list[Window], timeline: Timeline, label_type: pa.DataType
) -> dict[str, int]:
    """Returns the rows of each split. Refuses a split without any, infinite labels, and labels that never vary."""
    if label_type == pa.float64():
        session.run("DELETE FROM labels WHERE isnan(label::DOUBLE)")
        entity = session.value("SELECT min(entity) FROM labels WHERE isinf(label::DOUBLE)")
        if entity is not None:
            raise InputError(
                f"The label `{question.label}` is infinite for {entity!r}. If it divides by x, divide by nullif(x, 0)."
            )
    by_window = dict(session.run("SELECT number, count(*) FROM labels GROUP BY number"))
    counts = {}
    for word, code in SPLITS.items():
        numbers = [number for number, window in enumerate(windows) if window.split == code]
        counts[word] = sum(by_window.get(number, 0) for number in numbers)
        if not counts[word]:
            raise InputError(
                f"The {word} split, from {timeline.show(windows[numbers[0]].time)} to "
                f"{timeline.show(windows[numbers[-1]].end)}, has no row: no '{question.entity}' has events and a label "
                "there. Check `label` and `references`, or choose other times with `val-from` and `test-from`."
            )
    ((least, most),) = session.run("SELECT min(label), max(label) FROM labels")
    if least == most:
        advice = "Check the label: SQL compares text with its letter case."
        if not question.active:
            advice += (
                f" Without `active`, only those of '{question.entity}' that have events in a window get a row. To ask "
                "about those without, give it, as in `active: 90 days`."
            )
        raise InputError(f"The label `{question.label}` is {least!r} in every row. {advice}")
    _log_labels(session, label_type)
    return counts


def _log_labels(session: Session, label_type: pa.DataType) -> None:
    if label_type == pa.float64():
        query = "SELECT min(label::DOUBLE), avg(label::DOUBLE), max(label::DOUBLE) FROM labels"
        ((least, mean, most),) = session.run(query)
        log.info(f"The labels run from {least:.4g} to {most:.4g}, with a mean of {mean:.4g}.")
        return
    query = "SELECT label, count(*) / sum(count(*)) OVER () FROM labels GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 6"
    log.info("The most common labels: %s.", ", ".join(f"{label!r} {share:.1%}" for label, share in session.run(query)))


def _rows(session: Session, windows: list[Window], schema: pa.Schema) -> Iterator[pa.Table]:
    times = times_as(np.array([window.time for window in windows]), schema.field("time").type)
    words = {code: word for word, code in SPLITS.items()}
    splits = pa.array([words[window.split] for window in windows])
    label = "label::DOUBLE" if schema.field("label").type == pa.float64() else "label"
    for batch in session.batches(f"SELECT entity, number, {label} FROM labels ORDER BY number, entity"):
        entities, numbers, labels = batch.columns
        yield pa.table([entities, pc.take(times, numbers), labels, pc.take(splits, numbers)], schema.names).cast(schema)
