"""A piece of a table: as much of one file as a task reads, in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from partitioning.errors import InputError
from partitioning.tables.files import TableFile


@dataclass(frozen=True)
class Wanted:
    """What a reader is told of the columns, so that it can find a header and leave ids as they are."""

    keys: tuple[str, ...]  # the id, or an edge's two ends
    verbatim: tuple[str, ...] = ()  # others that are never numbers
    others: tuple[str, ...] = ()
    header: str = "auto"

    @property
    def names(self) -> set[str]:
        return {name.casefold() for name in (*self.keys, *self.verbatim, *self.others)}


@dataclass(frozen=True)
class Batch:
    """Rows of one file, by the column names that were asked for."""

    url: str
    first_row: int
    columns: dict[str, pa.Array]

    def refuse(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.url}, row {self.first_row + int(row) + 1}: {problem}")


@dataclass(frozen=True, kw_only=True)
class Piece:
    file: TableFile
    schema: pa.Schema  # the file's columns, and then those that its folders' names give
    rows: int
    first_row: int = 0
    aliases: dict[str, str] = field(default_factory=dict)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in self.schema.names:
            spellings.setdefault(name.strip().casefold(), []).append(name)
        return spellings

    def find(self, name: str) -> str | None:
        """This file's own name for a column, which is asked for in any letter case, or by its position from 1."""
        spellings = self._spellings.get(name.strip().casefold(), [])
        spellings = [name] if spellings.count(name) == 1 else spellings
        if len(spellings) > 1:
            raise InputError(f"{self.file.url} has more than one column '{name}': {spellings}. Rename all but one.")
        if not spellings and name.isdecimal() and 1 <= int(name) <= len(self.schema):
            return str(self.schema[int(name) - 1].name)
        return spellings[0] if spellings else self.aliases.get(name)

    def joined(self, following: "Piece") -> "Piece | None":
        """Both as one, if they are of one file."""
        return None

    def stored(self, names: list[str], rows: int) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        """Each batch's length, and those of the columns that the file itself has."""
        raise NotImplementedError

    def batches(self, names: Sequence[str], rows: int) -> Iterator[Batch]:
        own = {name: self.find(name) or name for name in names}
        first_row, hive = self.first_row, dict(self.file.hive)
        self.file.check_unchanged()
        try:
            for count, stored in self.stored(list(dict.fromkeys(own.values())), rows):
                for name in set(own.values()) - set(stored):
                    stored[name] = pa.repeat(pa.scalar(hive[name], pa.string()), count).cast(
                        self.schema.field(name).type
                    )
                yield Batch(self.file.url, first_row, {name: stored[there] for name, there in own.items()})
                first_row += count
        except InputError:
            self.file.check_unchanged()  # a rewrite is the likelier cause
            raise
        self.file.check_unchanged()
