"""A schema's `tables` and `questions`, checked as far as that is possible without opening a table."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from partitioning.formats.manifest import Question
from partitioning.io import InputError, TableSettings, listed
from partitioning.io.errors import suggestion
from partitioning.schema.entries import Static, check_name, read_keys, resolved

EXAMPLE = "tables: {orders: {path: orders, time-column: at, references: {customer: customers}}}"
MAX_TABLES = 256
_COLUMN_LISTS = ["feature-columns", "categorical-columns", "text-columns"]
_OF_READING = ["header", "separator", "quoting", "max-dangling"]  # for which a flag is the default
_OF_TABLES = ["path", "key", "references", "time-column", "time-from", *_COLUMN_LISTS, "static"]
_OF_TABLES += ["label-column", "split-column", *_OF_READING]
_OF_QUESTIONS = ["entity", "events", "label", "horizon", "active", "every", "val-from", "test-from", "until"]
_REQUIRED = _OF_QUESTIONS[:4]
SPELLINGS = {key.replace("-", "_"): f"`{key}`" for key in _OF_TABLES}
SPELLINGS |= {f"edge_{key}".replace("-", "_"): f"`{key}`" for key in _COLUMN_LISTS}
SPELLINGS |= dict.fromkeys(["src_column", "dst_column", "src_type", "dst_type"], "`references`")
SPELLINGS |= {"nodes": "`path`", "id_column": "`key`", "node_time_column": "`time-column`"}
"""What messages about an entry of `tables` call each setting."""


@contextlib.contextmanager
def explaining(where: str) -> Iterator[None]:
    """Makes an input error of the block name a schema's entry, and speak of its keys and not of flags."""
    try:
        yield
    except InputError as error:
        raise error.within(where, SPELLINGS) from None


def reading_of(settings: TableSettings) -> dict[str, Any]:
    """Returns those settings that say how a table is read, and not what its columns are."""
    return {name: getattr(settings, name) for name in (key.replace("-", "_") for key in _OF_READING)}


@dataclass(frozen=True)
class TableEntry:
    """One entry of `tables`."""

    name: str
    where: str  # the schema's file and key
    url: str | None  # None if its keys are those that other tables name
    key: str | None
    references: dict[str, str]  # for each such column, the table whose key it holds
    time_from: str | None
    static: bool
    settings: TableSettings  # its time, features and label, and how it is read

    @property
    def time_column(self) -> str | None:
        return self.settings.time_column

    @property
    def timed(self) -> bool:
        return bool(self.time_column or self.time_from)

    @property
    def id_columns(self) -> list[str]:
        return list(dict.fromkeys(filter(None, [self.key, *self.references])))

    @property
    def features(self) -> list[str]:
        settings = self.settings
        return [*(settings.feature_columns or ()), *settings.categorical_columns, *settings.text_columns]


class Link(NamedTuple):
    """A column of one table that holds the key of another."""

    table: str
    column: str
    target: str


@dataclass(frozen=True)
class Database:
    """The tables of one schema's file, and the questions about them."""

    url: str
    tables: dict[str, TableEntry]
    questions: dict[str, Question]

    @classmethod
    def of(cls, url: str, content: dict[Any, Any], flags: TableSettings) -> Self:
        """Reads the content of the file at `url`. The `flags` say how text is read, where an entry does not."""
        tables = _section(url, content, "tables")
        if len(tables) > MAX_TABLES:
            raise InputError(f"{url} has {len(tables):,} tables, and the limit is {MAX_TABLES}. Leave some out.")
        _refuse_flags(url, flags)
        entries = {name: _read_table(url, name, entry, flags) for name, entry in sorted(tables.items())}
        questions = _section(url, content, "questions")
        database = cls(url, entries, {name: _read_question(url, name, entry) for name, entry in questions.items()})
        for entry in entries.values():
            with explaining(entry.where):
                database._check_references(entry)
        for entry in entries.values():
            with explaining(entry.where):
                database._check_links(entry)
        return database

    def with_reading(self, name: str, settings: TableSettings) -> Self:
        """Returns the database with one table read as `settings` say. The roles of its columns stay."""
        entry = self.tables[name]
        entry = replace(entry, settings=replace(entry.settings, **reading_of(settings)))
        return replace(self, tables=self.tables | {name: entry})

    def table(self, name: str, key: str) -> TableEntry:
        """Returns the table that the schema's `key` names."""
        if name not in self.tables:
            advice = suggestion(name, self.tables, f"They are: {listed(list(self.tables))}.")
            raise InputError(f"`{key}` names '{name}', which is none of the schema's tables. {advice}")
        return self.tables[name]

    def question(self, name: str) -> Question:
        if name not in self.questions:
            otherwise = f"It has: {listed(list(self.questions))}." if self.questions else "Add it under `questions`."
            raise InputError(f"{self.url} has no question '{name}'. {suggestion(name, self.questions, otherwise)}")
        return self.questions[name]

    def where(self, question: Question) -> str:
        return f"{self.url}, questions.{question.name}"

    def links_to(self, name: str) -> list[Link]:
        return [link for table in self.tables for link in self.links_from(table) if link.target == name]

    def links_from(self, name: str) -> list[Link]:
        return [Link(name, column, target) for column, target in self.tables[name].references.items()]

    def is_relation(self, name: str) -> bool:
        """Returns whether a table's rows are edges, which saves a hop. Those of any other table are nodes."""
        return len(self.tables[name].references) == 2 and not self.links_to(name)

    def way_to_time(self, name: str) -> list[Link]:
        """Returns the links of `time-from` that lead from a table to the one that has its time."""
        way: list[Link] = []
        entry = self.tables[name]
        while entry.time_from:
            link = Link(entry.name, entry.time_from, entry.references[entry.time_from])
            if link in way:
                raise InputError(f"`time-from` goes round in a circle, through '{entry.name}'. Give a `time-column`.")
            way.append(link)
            entry = self.tables[link.target]
        return way

    def clock_of(self, name: str) -> TableEntry:
        """Returns the table whose `time-column` gives a table's rows their times. That may be the table itself."""
        way = self.way_to_time(name)
        return self.tables[way[-1].target if way else name]

    def way_to_entity(self, question: Question) -> list[Link]:
        """Returns the links that lead from a question's events to its entity. Of several ways, the shortest counts."""
        entity = self.table(question.entity, "entity")
        events = self.table(question.events, "events")
        if not events.timed:
            raise InputError(f"The events '{events.name}' have no time. Give them a `time-column` or `time-from`.")
        ways = {events.name: [list[Link]()]}  # up to two of one length, to each table
        seen = {events.name}
        while ways:
            longer: dict[str, list[list[Link]]] = {}
            for table, to_table in ways.items():
                for link in self.links_from(table):
                    longer.setdefault(link.target, []).extend([*way, link] for way in to_table[:2])
            if entity.name in longer:
                return _only_way(longer[entity.name])
            ways = {table: found for table, found in longer.items() if table not in seen}
            seen.update(ways)
        raise InputError(
            f"No `references` lead from the events '{events.name}' to the entity '{entity.name}'. Add one."
        )

    def _check_references(self, entry: TableEntry) -> None:
        for column, name in entry.references.items():
            target = self.table(name, f"references.{column}")
            if target.url and not target.key:
                raise InputError(f"Column '{column}' refers to '{name}', which has no `key`. Give it one.")

    def _check_links(self, entry: TableEntry) -> None:
        if not entry.references and not self.links_to(entry.name):
            raise InputError("It has no `references`, and no table refers to it. Link it to another, or remove it.")
        clock = self.clock_of(entry.name)
        if entry.time_from and not clock.time_column:
            raise InputError(f"`time-from` leads to '{clock.name}', which has no time. Give that a `time-column`.")
        if self.is_relation(entry.name) and (entry.settings.label_column or entry.settings.split_column):
            raise InputError("Its rows are edges, so they take no `label-column` or `split-column`. Remove that key.")


def _only_way(ways: list[list[Link]]) -> list[Link]:
    if len(ways) > 1:
        one, other = (" -> ".join(f"{link.table}.{link.column}" for link in way) for way in ways[:2])
        raise InputError(
            f"The events reach the entity '{ways[0][-1].target}' in more than one way: by {one}, and by {other}. List "
            "the events' table again under another name, with just the reference that is meant, and ask about that."
        )
    return ways[0]


def _section(url: str, content: dict[Any, Any], section: str) -> dict[str, Any]:
    entries = content.get(section) or {}
    if not isinstance(entries, dict) or (section == "tables" and not entries):
        raise InputError(f"{url}: the key '{section}' must map names to their settings, as in `{EXAMPLE}`.")
    for name in entries:
        check_name(name, f"{url}, {section}")
    return entries


def _refuse_flags(url: str, flags: TableSettings) -> None:
    for flag in flags.changed(TableSettings):
        if flag.removeprefix("--") not in [*_OF_READING, "text-model"]:
            raise InputError(f"{url} says what the columns of its `tables` are. Leave out {flag}, and say it there.")


def _text(keys: dict[str, Any], key: str) -> str | None:
    """Takes out a key that holds one name."""
    value = keys.pop(key.replace("-", "_"), None)
    if value is not None and not isinstance(value, str):
        raise InputError(f"`{key}` must be one name or one line of text, not {value!r}.")
    return value or None


def _read_table(url: str, name: str, given: Any, flags: TableSettings) -> TableEntry:
    where = f"{url}, tables.{name}"
    with explaining(where):
        keys = read_keys("tables", given or {}, _OF_TABLES)
        path = keys.pop("path", None)
        key = _text(keys, "key")
        static = Static(static=keys.pop("static", False)).static
        if path is None and keys:
            raise InputError(f"Without a `path` it has only keys, and no `{min(keys).replace('_', '-')}`. Give one.")
        references = keys.pop("references", None) or {}
        if not isinstance(references, dict) or not all(isinstance(part, str) for part in sum(references.items(), ())):
            raise InputError("`references` must map columns to tables, as in {customer_id: customers}.")
        time_from = _text(keys, "time-from")
        settings = TableSettings(**flags.values(TableSettings) | keys)
        table_url = None if path is None else resolved(url, path)
        entry = TableEntry(name, where, table_url, key, references, time_from, static, settings)
        _check_roles(entry)
    return entry


def _check_roles(entry: TableEntry) -> None:
    if entry.time_from and entry.time_column:
        raise InputError("It has both `time-column` and `time-from`. Keep one.")
    if entry.time_from and entry.time_from not in entry.references:
        has = listed(list(entry.references)) or "none"
        raise InputError(f"`time-from` names '{entry.time_from}', which is not among its `references`. It has: {has}.")
    keys = {name.casefold() for name in entry.id_columns}
    for name in entry.features:
        if name.casefold() in keys:
            raise InputError(f"Column '{name}' holds keys, which are never features. Take it out of the features.")


def _read_question(url: str, name: str, given: Any) -> Question:
    with explaining(f"{url}, questions.{name}"):
        keys = read_keys("questions", given or {}, _OF_QUESTIONS)
        values: dict[str, Any] = {key.replace("-", "_"): _text(keys, key) for key in _OF_QUESTIONS}
        for key in _REQUIRED:
            if not values[key]:
                raise InputError(f"It lacks `{key}`. A question needs: {listed(_REQUIRED)}.")
    return Question(name=name, **values)
