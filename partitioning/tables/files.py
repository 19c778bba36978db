"""A file of a table, as it was when it was listed, and whether it has changed since."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.io import InputError, filesystem


@dataclass(frozen=True)
class SnapshotEntry:
    """What the log of a Delta or Iceberg table says of one of its Parquet files."""

    snapshot: dict[str, Any]
    columns: list[tuple[str, str | int]]  # the table's, each with a name or a field id that it has in files
    deleted: np.ndarray  # rows of the file, sorted

    def applied_to(self, schema: pa.Schema, constants: dict[str, Any]) -> tuple[pa.Schema, dict[str, str]]:
        """Returns the table's schema for a file that has `schema`, and the file's own name for each column.

        A column that was added to the table after the file was written is null.
        """
        stored: dict[str | int, pa.Field] = {own.name: own for own in schema}
        stored |= {
            int(own.metadata[b"PARQUET:field_id"]): own for own in schema if b"PARQUET:field_id" in (own.metadata or {})
        }
        found = {name: stored[source] for name, source in self.columns if source in stored}
        absent = {name: pa.null() for name, _ in self.columns if name not in constants}
        types = absent | {name: own.type for name, own in found.items()}
        return pa.schema(types), {name: own.name for name, own in found.items()}


@dataclass(frozen=True)
class TableFile:
    """One data file of a table. `version` changes when the file is rewritten."""

    url: str
    size: int
    version: str
    hive: tuple[tuple[str, str | None], ...]  # columns that folder names such as split=train give
    snapshot_entry: SnapshotEntry | None = field(default=None, compare=False)

    @property
    def deleted(self) -> np.ndarray:
        """The sorted numbers of the file's rows that a Delta or Iceberg table has deleted."""
        return self.snapshot_entry.deleted if self.snapshot_entry else np.empty(0, np.int64)

    @property
    def identity(self) -> list[Any]:
        """A JSON value that changes when the file's rows do."""
        snapshot_entry = (
            [self.snapshot_entry.columns, hashlib.sha256(self.deleted.data).hexdigest()] if self.snapshot_entry else []
        )
        return [self.url, self.version, *snapshot_entry]

    def check_unchanged(self) -> None:
        """Refuses a file that has been rewritten or removed since it was listed."""
        fs, path = filesystem(self.url)
        try:
            same = version_of(fs.info(path)) == self.version
        except FileNotFoundError:
            same = False
        if not same:
            raise changed_mid_job(self.url)


def changed_mid_job(url: str) -> InputError:
    return InputError(f"{url} changed while it was being read. Wait until its writer has finished, then run again.")


def version_of(info: dict[str, Any]) -> str:
    """Returns a stamp that changes with a file's content, from whichever field of fsspec's `info` its store fills."""
    stamps = (info[key] for key in ("ETag", "etag", "generation", "mtime", "created") if info.get(key))
    stamp = next(stamps, "")  # a listing and a look-up may give one time in two forms
    return f"{info['size']}:{stamp.timestamp() if isinstance(stamp, datetime) else stamp}"
