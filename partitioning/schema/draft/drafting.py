"""Puts the guesses about a folder's tables together, as the entries of a schema."""

import math
from dataclasses import dataclass, field
from typing import Any

from partitioning.io import Folder, InputError, TableSettings, listed
from partitioning.schema.database import MAX_TABLES
from partitioning.schema.draft.columns import Guess, follows_a_count, guess_feature, guess_time
from partitioning.schema.draft.keys import Key, Reference, guess_key, guess_references
from partitioning.schema.draft.profiles import ColumnProfile, TableProfile, profile_folder, words_of
from partitioning.schema.sql import Session, open_session
from partitioning.tables.checks import GOODS, PEOPLE


@dataclass
class DraftEntry:
    """One entry of `tables`.

    Attributes:
        values: Its keys, as the schema has them.
        reasons: Why each was guessed, by the key, or by the key and a column under it.
        left_out: The columns that are no features, each with the reason.
    """

    values: dict[str, Any] = field(default_factory=dict)
    reasons: dict[tuple[str, ...], str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    def guess(self, key: str, value: Any, reason: str) -> None:
        self.values[key] = value
        self.reasons[key,] = reason


@dataclass(frozen=True)
class Draft:
    """The entries of a schema's `tables`, and what in the folder is not among them, with the reason."""

    entries: dict[str, DraftEntry]
    skipped: dict[str, str]


def draft_schema(folder: Folder) -> Draft:
    with open_session() as session:
        tables, skipped = profile_folder(session, folder, MAX_TABLES)
        if not tables:
            raise InputError(f"{folder} has no table that can be read. Give a folder of Parquet or CSV tables.")
        guesses = _Guesses(session, tables)
        entries = guesses.entries_without_tables()
        for table in tables:
            if guesses.is_linked(table):
                entries[table.name] = guesses.entry(table)
            else:
                skipped[table.name] = "No column was found that links it to another table."
    if not entries:
        raise InputError(
            f"No column of {listed([table.name for table in tables])} in {folder} seems to hold another table's keys. "
            "Write the schema by hand, with `key` and `references`."
        )
    return Draft(entries, skipped)


class _Guesses:
    """The keys, references and times of all tables, from which each one's entry follows."""

    def __init__(self, session: Session, tables: list[TableProfile]) -> None:
        self._session = session
        self._tables = {table.name: table for table in tables}
        keys = {table: guess_key(table, tables) for table in tables}
        self._keys: dict[TableProfile, Key] = {table: key for table, key in keys.items() if key}
        self._references = guess_references(session, tables, self._keys)
        self._times = {table: guess_time(table, self._id_columns(table)) for table in tables}
        self._time_from: dict[TableProfile, Reference] = {}
        for _ in tables:  # a chain of `time-from` grows by at least one table a round
            for table in tables:
                self._inherit_time(table)

    def _id_columns(self, table: TableProfile) -> list[ColumnProfile]:
        key = [self._keys[table].column] if table in self._keys else []
        return key + [reference.column for reference in self._references[table]]

    def _referring(self, table: TableProfile) -> list[Reference]:
        return [found for of_table in self._references.values() for found in of_table if found.target == table.name]

    def _is_timed(self, table: TableProfile) -> bool:
        return bool(self._times[table]) or table in self._time_from

    def _is_event(self, table: TableProfile) -> bool:
        """A customer's row has a time too, but what refers to it did not happen then."""
        is_thing = bool((PEOPLE | GOODS).intersection(words_of(table.name)[-1:])) and bool(self._referring(table))
        return self._is_timed(table) and bool(self._references[table]) and not is_thing

    def _inherit_time(self, table: TableProfile) -> None:
        if self._is_timed(table):
            return
        parents = [found for found in self._references[table] if found.target in self._tables]
        events = [found for found in parents if self._is_event(self._tables[found.target])]
        complete = [found for found in events if found.column.filled >= 0.9 * table.table.rows]
        if complete:
            self._time_from[table] = max(complete, key=lambda found: found.column.distinct)

    def is_linked(self, table: TableProfile) -> bool:
        return bool(self._references[table] or self._referring(table))

    def entries_without_tables(self) -> dict[str, DraftEntry]:
        entries: dict[str, DraftEntry] = {}
        for reference in (found for of_table in self._references.values() for found in of_table):
            if reference.target not in self._tables and reference.target not in entries:
                entries[reference.target] = DraftEntry()
                entries[reference.target].guess(
                    "key", reference.column.name, "no table lists them, so there is no path"
                )
        return entries

    def entry(self, table: TableProfile) -> DraftEntry:
        entry = DraftEntry({"path": table.table.url})
        if table in self._keys:
            entry.guess("key", self._keys[table].column.name, self._keys[table].reason)
        time = self._times[table]
        if time:
            entry.guess("time-column", time.name, "the earliest time that every row has. A row is known from then on")
        if table in self._time_from:
            parent = self._time_from[table]
            reason = f"it has no time of its own. Check that a row is known as soon as its row of {parent.target} is"
            entry.guess("time-from", parent.column.name, reason)
        self._add_references(entry, table)
        for column in table.columns:
            if column is not time and column not in self._id_columns(table):
                self._add_column(entry, column.name, self._feature(table, column))
        has_content = any(key.endswith("-columns") or key == "references" for key in entry.values)
        if not self._is_timed(table) and has_content and self._referring(table):
            reason = "CHECK THIS: it has no time, so it is taken never to change. If it does, give it a time-column"
            entry.guess("static", True, reason)
        return entry

    def _add_references(self, entry: DraftEntry, table: TableProfile) -> None:
        for reference in self._references[table]:
            entry.values.setdefault("references", {})[reference.column.name] = reference.target
            entry.reasons["references", reference.column.name] = reference.reason
        dangling = max((reference.dangling for reference in self._references[table]), default=0)
        if dangling > TableSettings.max_dangling:
            reason = f"{dangling:.1%} of its rows name a key that is not there, and lose that link"
            entry.guess("max-dangling", math.ceil(100 * dangling) / 100, reason)

    def _add_column(self, entry: DraftEntry, name: str, guess: Guess) -> None:
        if guess.role:
            entry.values.setdefault(guess.role, []).append(name)
            entry.reasons[guess.role, name] = guess.reason
        else:
            entry.left_out[name] = guess.reason

    def _feature(self, table: TableProfile, column: ColumnProfile) -> Guess:
        is_event = self._is_event(table)
        guess = guess_feature(table, column, is_event)
        if guess.role and not is_event:
            for reference in self._referring(table):
                if follows_a_count(self._session, column, self._keys[table].column, reference.column):
                    return Guess(None, "it grows with the rows that refer to it, as today's total does, and would leak")
        return guess
