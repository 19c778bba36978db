"""A fragment is as much of one file as a task reads, in batches, whatever the file's format."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import InputError, redacted
from partitioning.tables.cells import convert
from partitioning.tables.files import TableFile

_MOST_JOINED_BYTES = 8 << 20


@dataclass(frozen=True)
class ReadOptions:
    """What a reader is told of the columns beforehand, so that it can find a header and leave ids as they are spelt."""

    id_columns: tuple[str, ...]  # the id, or an edge's two ends
    verbatim: tuple[str, ...] = ()  # others that are never numbers
    others: tuple[str, ...] = ()
    label: str = ""
    header: str = "auto"
    separator: str | None = None
    quoting: str = "auto"
    first_id: int | None = None  # if the ids are the rows' numbers
    categories: tuple[str, ...] = ()  # names, patterns or ranges of columns whose values are names
    index_may_be_id: bool = False  # whether a pandas index that has no name may stand in for the column `id`
    local_times: bool = False  # INT96 timestamps have no time zone, as for a model whose times had none

    @property
    def of_edges(self) -> bool:
        return len(self.id_columns) == 2

    @property
    def names(self) -> set[str]:
        names = (*self.id_columns, *self.verbatim, *self.categories, *self.others, self.label)
        return {name.casefold() for name in names if name}


def named_positions(columns: Sequence[str], given: Iterable[str]) -> set[int]:
    """Returns the columns, counted from 1, that any of some names, patterns (f*), positions or ranges stands for."""
    folded = [name.strip().casefold() for name in columns]
    names = set()
    positions: set[int] = set()
    for wanted in given:
        names.add(wanted.strip().casefold())
        span = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", wanted)
        if span:
            positions.update(range(int(span[1]), min(int(span[2] or span[1]), len(columns)) + 1))
        elif "*" in wanted:
            names.update(name for name in folded if fnmatch.fnmatchcase(name, wanted.casefold()))
    return positions | {position for position, name in enumerate(folded, 1) if name in names}


class Origin(NamedTuple):
    """Where some consecutive rows of a batch stand in a file."""

    url: str
    first_row: int
    rows: int


@dataclass(frozen=True)
class Batch:
    """Some rows of one file, or of several small ones, with the columns under the names that were asked for."""

    origins: list[Origin]
    columns: dict[str, pa.Array]

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the file of one of the batch's rows, and the row's number there, from 0."""
        for origin in self.origins:
            if row < origin.rows:
                break
            row -= origin.rows
        return origin.url, origin.first_row + int(row)

    def refuse(self, row: int, problem: str) -> InputError:
        """Returns an error that names the file and the row."""
        url, row = self.locate(row)
        return InputError(f"{url}, row {row + 1}: {problem}")


@dataclass(frozen=True, kw_only=True)
class Fragment:
    """A range of one file's rows. `ParquetFragment` and `TextFragment` know how to read theirs."""

    file: TableFile
    schema: pa.Schema  # the file's columns, and then those that its folders' names give
    rows: int
    first_row: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # the file's other rows, by why they are not read
    named: bool = True  # or else its columns have only their positions
    aliases: dict[str, str] = field(default_factory=dict)
    pinned: dict[str, str] = field(default_factory=dict)  # the names that positions stand for, in all files
    counted: tuple[str, int, int] | None = None  # a column that counts the file's rows: its name, start and step
    unsaved: frozenset[str] = frozenset()  # the unused columns of a data frame, which have a type and no values
    blanks: dict[str, list[str]] = field(default_factory=dict)  # for some columns of text, the words that mean null

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.schema.names:
            spellings.setdefault(name.strip().casefold(), []).append(name)
        return spellings

    def find(self, name: str) -> str | None:
        """Returns this file's name for a column that is asked for in any letter case, or by its position from 1."""
        name = self.pinned.get(name, name) if self.named else name
        spellings = self._spellings.get(name.strip().casefold(), [])
        spellings = [name] if spellings.count(name) == 1 else spellings
        if len(spellings) > 1:
            raise InputError(f"{self.file.url} has more than one column '{name}': {spellings}. Rename all but one.")
        if not spellings and name.isdecimal() and 1 <= int(name) <= len(self.schema):
            return str(self.schema[int(name) - 1].name)
        return spellings[0] if spellings else self.aliases.get(name)

    @property
    def readable_names(self) -> list[str]:
        """The columns that can be read: those that are there once, and of a data frame only those that were saved."""
        return [
            spellings[0]
            for spellings in self._spellings.values()
            if len(spellings) == 1 and spellings[0] not in self.unsaved
        ]

    def joined(self, following: "Fragment") -> "Fragment | None":
        """Returns this and the following fragment as one, if they can be read in one pass."""
        return None

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Yields each batch's length, with those of the named columns that the file itself stores, in plain types."""
        raise NotImplementedError

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        """Yields the named columns, `rows` at a time, including any that come from folder names or row numbers."""
        own = {name: self.find(name) or name for name in names}
        first_row, hive = self.first_row, dict(self.file.hive)
        for name in self.unsaved.intersection(own.values()):
            raise InputError(f"Column '{name}' of the data frame was not saved. Give the table as a file.")
        self.file.check_unchanged()
        try:
            for count, stored in self.stored(list(dict.fromkeys(own.values())), rows):
                if self.counted:
                    name, start, step = self.counted
                    stored[name] = pa.array(start + step * np.arange(first_row, first_row + count))
                for name in set(own.values()) - set(stored):
                    same = pa.repeat(pa.scalar(hive[name], pa.string()), count) if name in hive else pa.nulls(count)
                    kind = self.schema.field(name).type
                    stored[name] = convert(same, kind) if name in hive else pa.nulls(count, kind)
                for name in self.blanks.keys() & stored.keys():
                    is_blank = pc.is_in(stored[name], pa.array(self.blanks[name], stored[name].type))
                    stored[name] = pc.if_else(is_blank, None, stored[name])
                origin = Origin(redacted(self.file.url), first_row, count)
                yield Batch([origin], {name: stored[there] for name, there in own.items()})
                first_row += count
        except InputError:
            self.file.check_unchanged()  # a rewrite is the likelier cause
            raise
        self.file.check_unchanged()


def read_batches(fragments: list[Fragment], names: Sequence[str], rows: int) -> Iterator[Batch]:
    """Yields the named columns of all fragments, in batches of up to `rows`.

    Small batches of the same types are joined. Spark writes thousands of small files, and converting each by itself
    would take far longer than reading it.
    """
    held: list[Batch] = []
    filled = size = 0
    for batch in (batch for fragment in fragments if fragment.rows for batch in fragment.batches(names, rows)):
        count, more = batch.origins[0].rows, sum(column.get_total_buffer_size() for column in batch.columns.values())
        alike = all(column.type == held[0].columns[name].type for name, column in batch.columns.items() if held)
        if held and (filled + count > rows or size + more > _MOST_JOINED_BYTES or not alike):
            yield _joined(held)
            held, filled, size = [], 0, 0
        held.append(batch)
        filled, size = filled + count, size + more
    if held:
        yield _joined(held)


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = {name: pa.concat_arrays([batch.columns[name] for batch in batches]) for name in batches[0].columns}
    return Batch([batch.origins[0] for batch in batches], columns)
