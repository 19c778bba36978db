"""Finds the tables in a folder, and measures their columns: all values of possible keys, and a sample of the rest."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import Folder, InputError, log
from partitioning.schema.entries import as_name
from partitioning.schema.sql import Session
from partitioning.tables.finding import PANDAS_INDEX
from partitioning.tables.fragments import Batch, ReadOptions, read_batches
from partitioning.tables.listing import list_files
from partitioning.tables.table import Table
from partitioning.tables.types import is_text, may_be_id
from partitioning.tables.values import category_names, read_ids, without_missing_ids
from partitioning.tables.words import is_free_text

_SAMPLED_ROWS = 1 << 16
_ROWS_AT_ONCE = 1 << 18
_EXTENSION = re.compile(r"(?i)(\.(parquet|parq|pq|csv|tsv|txt|psv))(\.(gz|bz2|zst|xz|lz4))?$")
_NOT_TABLES = re.compile(r"(?i)^[._]|^(readme|licen[cs]e)")


@dataclass(eq=False)
class ColumnProfile:
    """One column. The counts are of all its rows, and are 0 unless it could hold keys."""

    name: str
    sample: pa.Array
    number: int  # by which the session's table `cells` knows it
    filled: int = 0
    distinct: int = 0
    lowest: float | None = None  # this and the next are set if all values are integers
    highest: float | None = None

    @property
    def words(self) -> list[str]:
        return words_of(self.name)


@dataclass(eq=False)
class TableProfile:
    """One table of the folder."""

    name: str
    table: Table
    columns: list[ColumnProfile] = field(default_factory=list)

    def is_unique(self, column: ColumnProfile) -> bool:
        return column.distinct == self.table.rows


def words_of(name: str) -> list[str]:
    """Splits a name such as order_items or CustomerID into its words, in lower case and in the singular."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+", name)
    return [_singular(word.casefold()) for word in words]


def _singular(word: str) -> str:
    if word.endswith("ies"):
        return word.removesuffix("ies") + "y"
    if word.endswith(("sses", "xes", "ches", "shes", "tuses")):
        return word.removesuffix("es")
    return word if word.endswith(("ss", "us", "is")) else word.removesuffix("s")


def profile_folder(session: Session, folder: Folder, most: int) -> tuple[list[TableProfile], dict[str, str]]:
    """Returns the tables, and for each entry that is none the reason. It leaves the table `cells` in the session.

    That has `number`, `value` and `rows` for each distinct value of each column that could hold keys.
    """
    if folder.is_file() or not folder.exists():
        raise InputError(f"{folder} is not a folder. Give one that has a file or a folder for each table.")
    entries = [name for name in folder.names() if not _NOT_TABLES.match(name)]
    entries = [name for name in entries if _EXTENSION.search(name) or not (folder / name).is_file()]
    if len(entries) > most:
        raise InputError(f"{folder} has {len(entries):,} tables, and the limit is {most}. Give a folder with fewer.")
    session.run("CREATE TABLE cells (number INTEGER, value VARCHAR, rows BIGINT)")
    profiles: list[TableProfile] = []
    skipped = {}
    for position, entry in enumerate(entries):
        name = as_name(_EXTENSION.sub("", entry))
        if name.casefold() in (profile.name.casefold() for profile in profiles):
            name += f"_{position + 1}"
        try:
            first_number = sum(len(profile.columns) for profile in profiles)
            profiles.append(_profile(session, name, folder.url_of(entry), first_number))
        except InputError as error:
            log.warning("%s is left out. %s", entry, error)
            skipped[entry] = str(error)
    return profiles, skipped


def _profile(session: Session, name: str, url: str, first_number: int) -> TableProfile:
    table = Table.open(url, list_files(url), ReadOptions((), header="yes"))
    if not table.rows:
        raise InputError(f"{url} has no rows.")
    names = [name for name in table.fragments[0].readable_names if all(part.find(name) for part in table.fragments)]
    names = [name for name in names if name not in PANDAS_INDEX]
    sample = next(read_batches(table.fragments, names, _SAMPLED_ROWS))
    columns = [ColumnProfile(name, sample.columns[name], number) for number, name in enumerate(names, first_number)]
    counted = {column.number: column for column in columns if _could_hold_keys(sample, column.name)}
    if counted:
        session.load("counted", _value_counts(table, list(counted.values())))
        session.run("INSERT INTO cells SELECT number, value, sum(rows) FROM counted GROUP BY ALL")
    query = """SELECT number, sum(rows), count(*), count(whole), min(whole), max(whole)
        FROM (SELECT *, try_cast(value AS BIGINT) AS whole FROM cells WHERE number >= ?) GROUP BY number"""
    for number, filled, distinct, integers, lowest, highest in session.run(query, first_number):
        column = counted[number]
        column.filled = filled
        column.distinct = distinct
        if integers == distinct:
            column.lowest = lowest
            column.highest = highest
    return TableProfile(name, table, columns)


def _could_hold_keys(sample: Batch, name: str) -> bool:
    cells = sample.columns[name]
    if may_be_id(cells.type) and not (is_text(cells.type) and is_free_text(cells.drop_null())):
        with contextlib.suppress(InputError):
            read_ids(sample, name, required=False)
            return True
    return False


def _value_counts(table: Table, columns: list[ColumnProfile]) -> Iterator[pa.Table]:
    for batch in read_batches(table.fragments, [column.name for column in columns], _ROWS_AT_ONCE):
        for column in columns:
            cells = category_names(batch.columns[column.name])
            values, rows = pc.value_counts(without_missing_ids(cells)).flatten()
            yield pa.table({"number": np.full(len(rows), column.number), "value": values, "rows": rows})
