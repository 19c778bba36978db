"""A file of a table, as it was when it was listed, and whether it has changed since."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from partitioning.io import InputError, filesystem
from partitioning.io.versions import identity_of, version_of

_FIELD_ID = b"PARQUET:field_id"


class LakeColumn(NamedTuple):
    """A column of a Delta or Iceberg table, and how to find it in a data file."""

    name: str
    type: pa.DataType  # as the table declares it
    field_id: int | None
    stored_names: list[str]  # that it may have in a file without field ids


@dataclass(frozen=True)
class SnapshotEntry:
    """What the log of a Delta or Iceberg table says of one of its Parquet files."""

    snapshot: dict[str, Any]
    columns: list[LakeColumn]
    constants: dict[str, pa.Scalar]  # the values of its partition
    deleted: np.ndarray  # rows of the file, sorted

    def applied_to(self, schema: pa.Schema) -> tuple[pa.Schema, dict[str, str]]:
        """Returns the table's schema for a file that has `schema`, and the file's own name for each column.

        A column that was added to the table after the file was written is null, even if an older one had its name.
        """
        by_id = {int(own.metadata[_FIELD_ID]): own for own in schema if _FIELD_ID in (own.metadata or {})}
        types = {}
        sources = {}
        for column in self.columns:
            if by_id and column.field_id is not None:
                own = by_id.get(column.field_id)
            else:
                own = next((schema.field(name) for name in column.stored_names if name in schema.names), None)
            if own is None:
                types[column.name] = column.type if column.name in self.constants else pa.null()
                continue
            sources[column.name] = own.name
            types[column.name] = own.type
            if pa.types.is_timestamp(own.type) and pa.types.is_timestamp(column.type):
                types[column.name] = pa.timestamp(own.type.unit, column.type.tz)  # INT96 records no time zone
        return pa.schema(types), sources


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

    def deleted_between(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self.deleted, [start, stop])
        return self.deleted[first:last]

    @property
    def identity(self) -> list[Any]:
        """A JSON value that changes when the file's rows do."""
        identity: list[Any] = identity_of(self.url, self.version)
        if self.snapshot_entry:
            columns = [[column.name, column.field_id, column.stored_names] for column in self.snapshot_entry.columns]
            identity += [columns, hashlib.sha256(self.deleted.data).hexdigest()]
        return identity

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
