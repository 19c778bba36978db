"""A file of a table, as it was when it was listed, and whether it has changed since."""

import hashlib
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from partitioning.errors import InputError
from partitioning.storage import filesystem


@dataclass(frozen=True)
class Overlay:
    """What the log of a Delta or Iceberg table says of one of its Parquet files."""

    snapshot: dict[str, Any]
    columns: list[tuple[str, str | int]]  # the table's, each with a name or a field id that it has in files
    deleted: np.ndarray  # rows of the file, sorted

    def applied_to(self, schema: pa.Schema, constants: dict[str, Any]) -> tuple[pa.Schema, dict[str, str]]:
        """The table's columns, and the file's names for them. One that was added after the file is null."""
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
    url: str
    size: int
    version: str
    hive: tuple[tuple[str, str | None], ...]  # columns that folder names such as split=train give
    overlay: Overlay | None = field(default=None, compare=False)

    @property
    def deleted(self) -> np.ndarray:
        return self.overlay.deleted if self.overlay else np.empty(0, np.int64)

    @property
    def identity(self) -> list[Any]:
        """A JSON value that changes when the file's rows do."""
        overlay = [self.overlay.columns, hashlib.sha256(self.deleted.data).hexdigest()] if self.overlay else []
        return [self.url, self.version, *overlay]

    def check_unchanged(self) -> None:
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
    """What a store tells of a file's content without reading it. Each store has its own word for that."""
    stamps = (info[key] for key in ("ETag", "etag", "generation", "mtime", "created") if info.get(key))
    stamp = next(stamps, "")  # a listing and a look-up may give one time in two forms
    return f"{info['size']}:{stamp.timestamp() if isinstance(stamp, datetime) else stamp}"
