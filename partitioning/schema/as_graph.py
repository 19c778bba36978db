"""Turns a schema's `tables` into node types and relations, so that all later steps are those of `nodes` and `edges`.

A table with two references and nothing that refers to it is a relation. Any other is a node type, and each of its
references is a relation.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from partitioning.formats.manifest import TableSchema
from partitioning.formats.types import REVERSE
from partitioning.io import InputError, TableSettings
from partitioning.schema.database import Database, Link, TableEntry, reading_of
from partitioning.schema.entries import as_name
from partitioning.schema.schema import Schema, Source

ROW_ID = "id of the row"  # a column that is added to a table without a key, and another name for any other's key
TIME_FROM = "time from "


def time_name(entry: TableEntry) -> str | None:
    """Returns the column of a table's times, which for `time-from` is one that is added."""
    return TIME_FROM + entry.time_from if entry.time_from else entry.time_column


def shortcut_name(way: list[Link]) -> str:
    """Returns the added column that has the key at the end of several links."""
    return shortcut_column(way[-1].target, way[0].column)


def shortcut_column(last_table: str, first_column: str) -> str:
    return f"{last_table} by {first_column}"


def shortcut_time_name(database: Database, way: list[Link]) -> str | None:
    """Returns the added column that says from when a shortcut is known, if that may be after its event's own time."""
    clocks = {link.target for link in database.way_to_time(way[0].table)}
    if all(link.table in clocks or not database.tables[link.table].timed for link in way[1:]):
        return None
    return TIME_FROM + shortcut_name(way)


def joined_tables(graph: TableSchema) -> list[str]:
    """Returns the entries of `tables` that a graph or a model reads as more than one plain table of nodes or edges."""
    entries = [nodes.entry for nodes in graph.node_types.values()]
    entries += [relation.entry for relation in graph.relations.values()]
    joined = {name for name in entries if name and entries.count(name) > 1}
    for relation in graph.relations.values():
        if relation.entry and (relation.tables.time_column or "").startswith(TIME_FROM):
            joined.add(relation.entry)
    return sorted(joined)


def shortcuts(database: Database) -> dict[str, list[Link]]:
    """Returns the ways of several links from some question's events to its entity, by a relation's name.

    Each becomes a relation of its own, so that a customer's history has the lines of its orders.
    """
    found = {}
    for question in database.questions.values():
        with contextlib.suppress(InputError):  # a question is refused only when it is asked
            way = database.way_to_entity(question)
            if len(way) > 1:
                found[as_name(f"{question.events}_of_{question.entity}")] = way
    return dict(sorted(found.items()))


def schema_of(database: Database) -> Schema:
    nodes = {}
    edges: dict[str, Source] = {}
    for name, entry in database.tables.items():
        if database.is_relation(name):
            src, dst = database.links_from(name)
            _add(edges, name, _relation(entry, src, dst, is_whole_row=True))
        else:
            nodes[name] = _node_type(entry)
    for name in nodes:
        for link in database.links_from(name):
            entry = database.tables[name]
            _add(edges, as_name(f"{name}_{link.column}"), _relation(entry, _own_key(entry), link))
    for name, source in _shortcut_relations(database):
        _add(edges, name, source)
    return Schema(True, nodes, dict(sorted(edges.items())), database).checked(database.url)


def _shortcut_relations(database: Database) -> Iterator[tuple[str, Source]]:
    for name, way in shortcuts(database).items():
        entry = database.tables[way[0].table]
        src = way[0] if database.is_relation(entry.name) else _own_key(entry)
        dst = Link(entry.name, shortcut_name(way), way[-1].target)
        source = _relation(entry, src, dst, time=shortcut_time_name(database, way))
        yield name, replace(source, is_shortcut=True)


def _add(edges: dict[str, Source], name: str, source: Source) -> None:
    """Adds a relation, under another name if its own is taken."""
    taken = {known.casefold().removeprefix(REVERSE) for known in edges}
    free = name
    number = 1
    while free.casefold().removeprefix(REVERSE) in taken:
        number += 1
        free = f"{as_name(name)}_{number}"
    edges[free] = source


def _own_key(entry: TableEntry) -> Link:
    key_refers = (entry.key or "").casefold() in map(str.casefold, entry.references)
    return Link(entry.name, ROW_ID if key_refers or not entry.key else entry.key, entry.name)


def _node_type(entry: TableEntry) -> Source:
    settings = entry.settings
    keys = {
        "id_column": entry.key or (ROW_ID if entry.url else "id"),
        "node_time_column": time_name(entry),
        "feature_columns": settings.feature_columns or (),
        "categorical_columns": settings.categorical_columns,
        "text_columns": settings.text_columns,
        "label_column": settings.label_column or "",
        "split_column": settings.split_column or "",
    }
    return _source(entry, keys)


def _relation(entry: TableEntry, src: Link, dst: Link, is_whole_row: bool = False, time: str | None = None) -> Source:
    """The links of an event have its features too, since an entity's history sums those of its edges."""
    settings = entry.settings
    keys: dict[str, Any] = {
        "src_column": src.column,
        "src_type": src.target,
        "dst_column": dst.column,
        "dst_type": dst.target,
        "both_directions": src.target == dst.target,
        "time_column": time or time_name(entry),
        "edge_split_column": "",
    }
    if is_whole_row or entry.timed:
        keys["edge_feature_columns"] = settings.feature_columns or ()
        keys["edge_categorical_columns"] = settings.categorical_columns
    if is_whole_row:
        keys["edge_text_columns"] = settings.text_columns
    return _source(entry, keys)


def _source(entry: TableEntry, roles: dict[str, Any]) -> Source:
    reading = reading_of(entry.settings)
    keys = roles | {name: value for name, value in reading.items() if value != getattr(TableSettings, name)}
    urls = [entry.url] if entry.url else []
    return Source(urls, TableSettings(**keys), entry.where, keys, entry.static, table=entry.name)
