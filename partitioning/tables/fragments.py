"""A fragment is as much of one file as a task reads, in batches, whatever the file's format."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from partitioning.io import Flag, InputError, redacted
from partitioning.io.storage import reading_parquet
from partitioning.tables.cells import convert
from partitioning.tables.files import TableFile
from partitioning.tables.types import is_text, plain

_MOST_JOINED_BYTES = 8 << 20


@dataclass(frozen=True)
class ReadOptions:
    """What a reader is told of the columns beforehand, so that it can find a header and leave ids as they are spelt."""

    id_columns: tuple[str, ...]  # the id, or an edge's two ends
    verbatim: tuple[str, ...] = ()  # other columns that are never numbers
    others: tuple[str, ...] = ()  # any more names that a header may have
    label: str = ""
    header: str = "auto"  # this and the next two are the flags of those names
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

    @property
    def rows(self) -> int:
        return sum(origin.rows for origin in self.origins)

    def locate(self, row: int) -> tuple[str, int]:
        """Returns the file of one of the batch's rows, and the row's number there, from 0."""
        for origin in self.origins:
            if row < origin.rows:
                break
            row -= origin.rows
        return origin.url, origin.first_row + int(row)

    def refuse(self, row: int, *problem: str | Flag) -> InputError:
        """Returns an error that names the file and the row."""
        url, row = self.locate(row)
        return InputError(f"{url}, row {row + 1}: ", *problem)

    def only(self, keep: np.ndarray) -> "Batch":
        """Returns some rows of a batch of one file. They keep their numbers."""
        ((url, first_row, _),) = self.origins
        runs = np.flatnonzero(np.diff(keep, prepend=False, append=False)).reshape(-1, 2).tolist()
        origins = [Origin(url, first_row + start, stop - start) for start, stop in runs]
        return Batch(origins, {name: column.filter(keep) for name, column in self.columns.items()})


@dataclass(frozen=True)
class AddedColumns:
    """Columns that we have worked out for a user's table. They lie in one Parquet file, in the order of its rows."""

    ROWS_PER_GROUP: ClassVar[int] = 1 << 15

    url: str
    names: tuple[str, ...]
    start: int  # the place there of a fragment's first row
    required: str | None  # the rows in which this column is null are left out

    def read(self, start: int, count: int) -> dict[str, pa.Array]:
        """Reads some of a fragment's rows."""
        start += self.start
        with reading_parquet(self.url, "Run the same command again.") as file:
            sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
            starts = np.cumsum([0, *sizes])
            first, last = np.searchsorted(starts, [start, start + count - 1], "right") - 1
            rows = file.read_row_groups(range(first, last + 1), use_threads=False).slice(start - starts[first], count)
        return {name: rows[name].combine_chunks() for name in self.names}


class RowCounter(NamedTuple):
    """A column that is not stored, and counts a file's rows."""

    name: str
    start: int
    step: int


@dataclass(frozen=True, kw_only=True)
class Fragment:
    """A range of one file's rows. Each format has a subclass, which reads them in `stored`."""

    file: TableFile
    schema: pa.Schema  # the file's columns, and then those that its folders' names give
    rows: int
    first_row: int = 0
    skipped: dict[str, int] = field(default_factory=dict)  # the file's other rows, by why they are not read
    named: bool = True  # or else its columns have only their positions
    aliases: dict[str, str] = field(default_factory=dict)
    pinned: dict[str, str] = field(default_factory=dict)  # the names that positions stand for, in all files
    counter: RowCounter | None = None
    added: AddedColumns | None = None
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
        name = self.unpinned(name)
        spellings = self._spellings.get(name.strip().casefold(), [])
        if spellings.count(name) == 1:
            return name
        if len(spellings) > 1:
            raise InputError(f"{self.file.url} has more than one column '{name}': {spellings}. Rename all but one.")
        if not spellings and name.isdecimal() and 1 <= int(name) <= len(self.schema):
            return str(self.schema[int(name) - 1].name)
        return spellings[0] if spellings else self.aliases.get(name)

    def unpinned(self, name: str) -> str:
        """Returns the name that a position stands for in all files of the table, or else `name` itself."""
        return self.pinned.get(name, name) if self.named else name

    def type_of(self, name: str) -> pa.DataType:
        """Returns the `plain` type of a column that the file has."""
        return plain(self.schema.field(self.find(name)).type)

    def holds_text(self, name: str) -> bool:
        """Returns whether the file has a column, and it is of strings."""
        return self.find(name) is not None and is_text(self.type_of(name))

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

    def check_unchanged(self) -> None:
        self.file.check_unchanged()

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        """Yields the named columns, `rows` at a time, including any that come from folder names or row numbers."""
        own_names = {name: self.find(name) or name for name in names}
        wanted = list(dict.fromkeys(own_names.values()))
        for name in self.unsaved.intersection(wanted):
            raise InputError(f"Column '{name}' of the data frame was not saved. Give the table as a file.")
        first_row = self.first_row
        self.check_unchanged()
        try:
            for count, stored in self.stored(self._without_added(wanted), rows):
                if self.added and count:
                    stored = stored | self.added.read(first_row - self.first_row, count)
                columns = {name: self._column(own, stored, first_row, count) for name, own in own_names.items()}
                batch = Batch([Origin(redacted(self.file.url), first_row, count)], columns)
                required = stored.get(self.added.required or "") if self.added else None
                if required is not None and required.null_count:
                    batch = batch.only(required.is_valid().to_numpy(zero_copy_only=False))
                yield batch
                first_row += count
        except InputError:
            self.check_unchanged()  # a rewrite is the likelier cause
            raise
        self.check_unchanged()

    def _without_added(self, names: list[str]) -> list[str]:
        """Returns the file's own among some columns. If there is none, any will do to count the rows."""
        if not self.added:
            return names
        return [name for name in names if name not in self.added.names] or self.readable_names[:1]

    def _column(self, name: str, stored: dict[str, pa.Array], first_row: int, count: int) -> pa.Array:
        """Returns one column of a batch of `count` rows, be it `stored` or not."""
        if self.counter and name == self.counter.name:
            return pa.array(self.counter.start + self.counter.step * np.arange(first_row, first_row + count))
        column = stored[name] if name in stored else self._constant_column(name, count)
        if name not in self.blanks:
            return column
        is_blank = pc.is_in(column, pa.array(self.blanks[name], column.type))
        return pc.if_else(is_blank, None, column)

    def _constant_column(self, name: str, count: int) -> pa.Array:
        """Returns a column that the file does not store: the value that a folder's name gives it, or else nulls."""
        kind = self.schema.field(name).type
        folder_values = dict(self.file.hive)
        if name not in folder_values:
            return pa.nulls(count, kind)
        return convert(pa.repeat(pa.scalar(folder_values[name], pa.string()), count), kind)


def read_batches(fragments: list[Fragment], names: Sequence[str], rows: int) -> Iterator[Batch]:
    """Yields the named columns of all fragments, in batches of up to `rows`.

    Small batches of the same types are joined. Spark writes thousands of small files, and converting each by itself
    would take far longer than reading it.
    """
    held: list[Batch] = []
    held_rows = held_bytes = 0
    for batch in (batch for fragment in fragments if fragment.rows for batch in fragment.batches(names, rows)):
        batch_bytes = sum(column.get_total_buffer_size() for column in batch.columns.values())
        fits = held_rows + batch.rows <= rows and held_bytes + batch_bytes <= _MOST_JOINED_BYTES
        if held and not (fits and _same_types(batch, held[0])):
            yield _joined(held)
            held = []
            held_rows = held_bytes = 0
        held.append(batch)
        held_rows += batch.rows
        held_bytes += batch_bytes
    if held:
        yield _joined(held)


def _same_types(one: Batch, other: Batch) -> bool:
    return all(column.type == other.columns[name].type for name, column in one.columns.items())


def _joined(batches: list[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    columns = {name: pa.concat_arrays([batch.columns[name] for batch in batches]) for name in batches[0].columns}
    return Batch([origin for batch in batches for origin in batch.origins], columns)
